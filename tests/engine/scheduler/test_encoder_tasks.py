"""Work that cannot be cut, and jobs that go through several queues."""

import random
from functools import partial

import pytest

from tests.support.simulator import Request, Simulator, alone_ms, poisson

simulator = partial(Simulator, encoders=True)
TEXT = {"prompt": 0, "outputs": 0, "encoder_tasks": 1, "encoder_rows": 4, "encoder_queue": 2, "queue": 2}
PICTURE = {"prompt": 200, "outputs": 10, "encoder_tasks": 3, "encoder_rows": 1024, "encoder_queue": 3, "queue": 1}


def test_a_short_budget_is_kept_beside_steps_a_hundred_times_as_long():
    texts = poisson(20, 20, budget_ms=40, **TEXT)
    simulator().run([*texts, *(Request(0, **PICTURE) for _ in range(10)), Request(0, outputs=2000)])
    assert sum(text.outcome == "answered" for text in texts) >= 0.99 * len(texts)


def test_queues_share_best_effort_time_equally_however_long_their_steps():
    chat = Request(100, outputs=100)
    simulator(noise=0).run([Request(0, **PICTURE | {"encoder_tasks": 20}), chat])
    assert chat.ended_ms - chat.at_ms == pytest.approx(2 * alone_ms(outputs=100), rel=0.15)
    assert chat.output_times[0] - chat.at_ms < 100


def test_a_live_frame_takes_seven_eighths_of_the_time_and_chat_goes_on():
    shape = PICTURE | {"encoder_tasks": 10}
    frame, chat = Request(100, is_live=True, **shape), Request(0, outputs=2000)
    simulator(noise=0).run([chat, frame])
    assert frame.ended_ms - frame.at_ms == pytest.approx(8 / 7 * alone_ms(**shape), rel=0.1)
    assert max(later - earlier for earlier, later in zip(chat.output_times, chat.output_times[1:], strict=False)) < 300


@pytest.mark.parametrize(("share", "outcome"), [(0.9, "refused"), (2, "answered")])
@pytest.mark.parametrize(
    "shape", [PICTURE, PICTURE | {"encoder_tasks": 1, "outputs": 400}, TEXT | {"encoder_tasks": 30}]
)
def test_admission_counts_every_encoder_task_and_all_that_follows(shape, share, outcome):
    request = Request(0, budget_ms=share * alone_ms(**shape), **shape)
    assert simulator().run([request])[0].outcome == outcome


def test_encoder_tasks_of_different_callers_share_a_step():
    for budget_ms in (None, 500):
        texts = simulator(noise=0).run([Request(0, budget_ms=budget_ms, **TEXT) for _ in range(10)])
        assert len({text.ended_ms for text in texts}) <= 2  # the first had started


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_ends_once_and_keeps_nearly_all_its_promises(seed):
    draw, requests = random.Random(seed), []
    for shape, rate in [
        (TEXT, 20),
        (TEXT | {"encoder_tasks": 5, "encoder_rows": 300}, 0.2),
        (PICTURE, 0.3),
        ({"queue": 1}, 3),
    ]:
        typical_ms = alone_ms(**shape)
        for request in poisson(rate, 20, draw.random(), **shape):
            request.budget_ms = draw.choice([None, 3 * typical_ms, 10 * typical_ms])
            request.hang_up_ms = draw.choice([None] * 5 + [draw.uniform(0, 2 * typical_ms)])
            requests.append(request)
    outcomes = [request.outcome for request in simulator(seed, pages=48).run(requests) if request.budget_ms]
    assert outcomes.count("missed") <= 0.01 * outcomes.count("answered") > 0


def tensors(at_ms, rows=400, **request):
    return Request(at_ms, 0, 0, queue=4, encoder_tasks=1, encoder_rows=rows, encoder_queue=4, **request)


def test_a_foreign_step_is_waited_for_if_there_is_time_and_thrown_away_if_not():
    for budget_ms, overtakes in [(5000, False), (200, True)]:
        simulator = Simulator(encoders=True)
        slow, urgent = simulator.run([tensors(0), tensors(20, 64, budget_ms=budget_ms)])
        assert (slow.outcome, urgent.outcome, urgent.ended_ms < slow.ended_ms) == ("answered", "answered", overtakes)


def test_a_foreign_step_with_a_promise_is_never_thrown_away():
    first, second = Simulator(encoders=True).run([tensors(0, budget_ms=5000), tensors(20, 64, budget_ms=200)])
    assert (first.outcome, second.outcome) == ("answered", "refused")


def test_a_foreign_model_that_surprises_costs_the_others_nothing_and_is_soon_known():
    simulator = Simulator(encoders=True)
    cost_ms = simulator.step_ms
    simulator.step_ms = lambda plan: cost_ms(plan) * (30 if plan.queue.foreign else 1)
    odd = [tensors(at_ms, budget_ms=1500) for at_ms in range(0, 20_000, 2000)]
    texts = poisson(10, 20, prompt=0, outputs=0, queue=2, encoder_tasks=1, encoder_rows=4, budget_ms=60)
    simulator.run(odd + texts)
    assert [each.outcome for each in odd] == ["missed"] + ["refused"] * 9
    assert sum(each.outcome == "answered" for each in texts) >= 0.97 * len(texts)


@pytest.mark.parametrize("seed", range(5))
def test_a_foreign_queue_keeps_its_promises_in_a_mixed_load(seed):
    kinds = [(2, 300, None), (3, 64, 250), (1, 200, 1200), (2, 20, 3000)]
    requests = [
        tensors(each.at_ms, rows, budget_ms=budget_ms, hang_up_ms=100 if n % 7 == 0 else None)
        for index, (rate, rows, budget_ms) in enumerate(kinds)
        for n, each in enumerate(poisson(rate, 30, 10 * seed + index))
    ]
    outcomes = [each.outcome for each in Simulator(seed, encoders=True).run(requests + poisson(2, 30, budget_ms=600))]
    assert outcomes.count("missed") <= 0.01 * outcomes.count("answered")
    assert outcomes.count("answered") > 0.6 * len(outcomes)
