"""The control loop, on a clock and a service that the test moves."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest

from substrate import BudgetError, ControlLoop, RequestError
from substrate.client import control
from substrate.client.calls import Chunk
from tests.support.servers import KEY, serving, until


class Bench:
    """Ten ticks a second. Action n of a chunk is [the tick that it was asked at, n]."""

    def __init__(self, monkeypatch):
        self.now, self.asked, self._replies, self._waiting = 0, [], queue.Queue(), threading.Event()
        monkeypatch.setattr(control, "time", types.SimpleNamespace(monotonic=lambda: self.now / 10))
        self.loop = ControlLoop(self, "arm", rate_hz=10, fallback=lambda: "own")
        self.playback, self.chunk_at = {}, lambda tick: [[tick, n] for n in range(10)]  # 0.1.0 tells no playback

    def act(self, model, task, state, images, budget_ms, fallback, **options):
        self.asked.append((state[0], budget_ms, images["top"], options))
        self._waiting.set()
        try:
            if error := self._replies.get():
                raise error
        except BudgetError:
            return fallback()
        vars(chunk := Chunk(self.chunk_at(state[0]))).update(self.playback)
        return chunk

    def ticks(self, count, task="go", image=b""):
        actions = []
        for _ in range(count):
            actions.append(self.loop.tick(task=task, state=[self.now], images={"top": image}))
            if self.loop._asking.is_alive():
                self._waiting.wait()
            self.now += 1
        return actions

    def reply(self, error=None):
        self._waiting.clear()
        self._replies.put(error)
        self.loop.close()


@pytest.fixture
def bench(monkeypatch):
    return Bench(monkeypatch)


def test_actions_whose_time_has_passed_are_dropped_and_the_next_chunk_is_asked_for_early(bench):
    assert bench.ticks(2) == ["own"] * 2
    bench.reply()
    assert bench.ticks(5) == [[0, n] for n in range(2, 7)]
    assert [each[:2] for each in bench.asked] == [(0, 10_000), (4, 500)]
    bench.reply()
    assert (bench.ticks(1), bench.loop.served) == ([[4, 3]], True)


def test_it_falls_back_when_it_runs_dry_and_comes_back(bench):
    bench.ticks(1)
    bench.reply()
    assert (bench.ticks(12)[8:], bench.loop.served) == ([[0, 9], "own", "own", "own"], False)
    assert len(bench.asked) == 2  # none is queued behind the one in flight
    bench.reply(BudgetError("late"))
    bench.ticks(3)
    bench.reply()
    ((asked_at, index),) = bench.ticks(1)
    assert (asked_at >= 14, asked_at + index) == (True, 16)


def test_a_refusal_makes_it_ask_sooner_with_a_longer_budget(bench):
    bench.ticks(1)
    bench.reply()
    bench.ticks(4)
    (refusal := BudgetError("refused")).predicted_ms = 600
    bench.reply(refusal)
    bench.ticks(3)
    assert bench.asked[-1][1] == pytest.approx(600)


@pytest.mark.parametrize(("max_delay", "delay"), [(10, 2), (1, 1), (None, None)])
def test_a_chunk_continues_the_last_where_the_policy_takes_that(bench, max_delay, delay):
    bench.playback = {"real_time_chunking": True, "max_delay": max_delay} if delay else {}
    bench.ticks(2)
    bench.reply()
    bench.ticks(3)
    continuation = {"previous": [[0, n] for n in range(4, 10)], "delay": delay}
    assert [each[3] for each in bench.asked] == [{}, continuation if delay else {}]


@pytest.mark.parametrize("param", ["previous", "delay"])
def test_a_swap_for_a_policy_that_cannot_continue_the_chunk_is_no_mistake(bench, param):
    bench.playback = {"real_time_chunking": True}
    bench.ticks(1)
    bench.reply()
    bench.ticks(4)
    bench.reply(RequestError("this policy takes less", param=param))
    bench.ticks(3)
    assert [bool(each[3]) for each in bench.asked] == [False, True, False]


def test_only_n_action_steps_of_a_chunk_run(bench):
    bench.playback = {"n_action_steps": 4}
    bench.ticks(1)
    bench.reply()
    assert (bench.ticks(4), bench.asked[1][:2]) == ([[0, 1], [0, 2], [0, 3], "own"], (1, 200))


@pytest.mark.parametrize("coefficient", ["0.01", "0.7", "-0.5"])
def test_temporal_ensembling_gives_what_lerobots_does(bench, coefficient):
    """The case is from ACTTemporalEnsembler of LeRobot 0.7.0, which has each tick's chunk within that tick."""
    case = json.loads((Path(__file__).parents[1] / "data/ensembling.json").read_text())
    bench.playback = {"temporal_ensemble_coeff": float(coefficient), "n_action_steps": 1}
    bench.chunk_at = case["chunks"].__getitem__
    for expected in case["actions"][coefficient]:
        bench.ticks(1)
        bench.now -= 1
        bench.reply()
        assert bench.ticks(1)[0] == pytest.approx(expected, abs=1e-5)


def test_it_says_why_it_falls_back_and_which_rate_would_hold(bench):
    bench.ticks(20)
    assert (bench.loop.reason, bench.loop.max_rate_hz) == ("the task's first chunk has not come yet", None)
    bench.reply()
    assert bench.ticks(1) == ["own"]
    assert bench.loop.reason == "the next chunk is late; the policy could hold 2.5 Hz, and not 10"
    (refusal := BudgetError("it needs 5 s")).predicted_ms = 5000
    bench.reply(refusal)
    bench.ticks(3)
    assert (bench.loop.reason.split(";")[0], bench.loop.max_rate_hz) == ("it needs 5 s", 1)
    bench.reply()
    bench.ticks(1)
    assert (bench.loop.served, bench.loop.reason) == (True, None)


def test_a_new_task_gets_no_action_of_the_old(bench):
    bench.ticks(1)
    bench.reply()
    assert bench.ticks(1, task="stop") == ["own"]
    bench.reply()
    assert bench.ticks(1, task="stop") == [[1, 1]]
    assert bench.ticks(1) + bench.ticks(1, task="stop") == ["own"] * 2


@pytest.mark.parametrize("as_view", [False, True])
def test_a_camera_may_reuse_its_buffer_and_a_mistake_is_raised(bench, as_view):
    frame = np.zeros(3, np.uint8)
    bench.ticks(1, image=frame.data if as_view else frame)
    frame += 1
    assert not any(bench.asked[0][2])
    bench.reply(RequestError("camera 'wrist' is missing"))
    with pytest.raises(RequestError, match="wrist"):
        bench.ticks(1)


def test_the_example_arm_loses_the_server_and_carries_on(policy):
    with serving(f"arm={policy}") as server:
        command = [sys.executable, "-u", Path(__file__).parents[2] / "examples/arm.py", "--seconds", "600"]
        environment = os.environ | {"SUBSTRATE_BASE_URL": server.url, "SUBSTRATE_API_KEY": KEY}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as arm:
            try:
                assert any("following the service" in line for line in arm.stdout)
                server.process.send_signal(signal.SIGSTOP)
                assert any("its own" in line for line in arm.stdout)
                server.process.send_signal(signal.SIGCONT)
                assert any("following the service" in line for line in arm.stdout)
                assert until(lambda: any(trace["fell_back"] for trace in server.traces(1)))
            finally:
                arm.kill()
