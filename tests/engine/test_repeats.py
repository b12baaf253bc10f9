"""Steps of decoding that the device repeats by itself. They save Python, and no answer shows them."""

import asyncio
import dataclasses
import random

import pytest

from substrate.backends.cpu.program import RepeatedCpuStep
from substrate.core.errors import SubstrateError
from substrate.core.generation import join_deltas
from substrate.engine.decoder import Decoder
from substrate.engine.protocol import Hardware
from substrate.engine.request import EngineRequest
from tests.engine.test_loop import ENDLESS, answering, request, scores
from tests.support.adapters import make_adapter
from tests.support.admin import ok, put
from tests.support.architectures import WINDOW, save_model
from tests.support.checkpoints import RECITAL
from tests.support.servers import EnginesHere, GatedDevice, eventually, serving_here

SAMPLINGS = [{"temperature": 0}, {"top_p": 0.9, "logit_bias": {70: 3}}, {"temperature": 0.3, "top_k": 2}]


class PausingDevice(GatedDevice):
    """It leaves repeated steps as a pause between two seeded phases would, and notes how many steps were whole."""

    def __init__(self):
        super().__init__()
        self.random, self.paused_after = random.Random(0), set()

    async def run_own(self, step):
        if not isinstance(step, RepeatedCpuStep):
            return await super().run_own(step)
        run, phases = step.run, step.run.phases
        run.phases = min(run.phase + self.random.choice([2, 3, 50, 100, 10**6]), phases)
        await super().run_own(step)
        if run.phases < phases and not step.repeats.has_ended:
            run.phase, run.phases = run.phase - 1, phases
            self.paused_after.add(step.steps)
        return step.ended


class LingeringDevice(GatedDevice):
    """A repeated step is computed, but does not report its end until the test lets it."""

    def __init__(self):
        super().__init__()
        self.lingering, self.may_end = None, asyncio.Event()

    async def run_own(self, step):
        ended = await super().run_own(step)
        if isinstance(step, RepeatedCpuStep):
            self.lingering = step
            await self.may_end.wait()
        return ended


def on(device):
    return EnginesHere(lambda spec: (device, Hardware(spec.name)))


async def answer_to(node, asked, streamed):
    async with answering(node, asked, streamed) as call:
        return join_deltas([delta async for deltas in call for delta in deltas]), call.usage.output_tokens


async def answers_of(folder, adapter, **how):
    """Each alone, and then all at once; and how often Python started the device for the first."""
    asked = [request(seed, 21 + 7 * seed, 70, **SAMPLINGS[seed % 3]) for seed in range(4)]
    async with serving_here(tiny=folder, **how) as inside:
        if adapter:
            ok(await put(inside.http, "tuned", adapter, base="tiny"))
            asked[1] = dataclasses.replace(asked[1], model="tuned")
        before, alone = inside.device.steps, [await answer_to(inside.node, asked[0], False)]
        starts = inside.device.steps - before
        alone += [await answer_to(inside.node, each, index % 2 == 1) for index, each in enumerate(asked[1:])]
        together = (answer_to(inside.node, each, index == 3) for index, each in enumerate(asked))
        assert await asyncio.gather(*together) == alone
        await eventually(lambda: not inside.pages_held())
        return alone, starts


@pytest.mark.parametrize("kind", ["adapter", *(pytest.param(x, marks=pytest.mark.full) for x in ("mistral", "phi3"))])
async def test_tokens_and_scores_are_those_of_single_steps(tiny, tmp_path, kind):
    """Mistral has a window, and Phi's answers cross its longrope threshold."""
    adapter = make_adapter(tmp_path, tiny) if kind == "adapter" else None
    folder = tiny if adapter else save_model(tmp_path, kind, **WINDOW if kind == "mistral" else {})
    expected, single_starts = await answers_of(folder, adapter, speculates=False)
    actual, starts = await answers_of(folder, adapter, speculates=False, repeats=True)
    assert (actual, single_starts >= 70, starts < 35) == (expected, True, True)
    assert (await answers_of(folder, adapter, engines=on(device := PausingDevice())))[0] == expected
    assert 0 in device.paused_after and len(device.paused_after) > 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("changes", "text", "finish"),
    [
        ({}, RECITAL, "stop"),
        ({"stop": ("wx",)}, RECITAL.partition("wx")[0], "stop"),
        ({"max_tokens": 3}, "Hi ", "length"),
    ],
)
async def test_an_answer_that_ends_inside_a_run_has_its_own_text_and_usage(reciter, changes, text, finish, stream):
    asked, answers = dataclasses.replace(request(0, temperature=0), prompts=("a>",), ignore_eos=False, **changes), []
    for repeats in (False, True):
        async with serving_here(tiny=reciter, speculates=False, repeats=repeats) as inside:
            answers.append(await answer_to(inside.node, asked, stream))
    assert answers[0] == answers[1]
    assert (answers[1][0][0].text, answers[1][0][0].finish_reason) == (text, finish)


async def test_a_stream_gets_its_tokens_before_their_run_has_ended(tiny):
    async with (
        serving_here(tiny=tiny, speculates=False, repeats=True, engines=on(device := LingeringDevice())) as inside,
        answering(inside.node, request(0), streamed=True) as call,
    ):
        await eventually(lambda: device.lingering)
        assert device.lingering.is_watched and device.lingering.steps > 1
        device.lingering.on_progress()
        await eventually(lambda: call.usage.output_tokens == 1 + device.lingering.steps)
        device.may_end.set()


async def test_a_deadline_finds_the_tokens_of_a_run_that_has_not_ended(tiny):
    """The first token and a whole run are together the 16 that make an open answer acceptable."""
    async with serving_here(
        tiny=tiny, speculates=False, repeats=True, engines=on(device := LingeringDevice())
    ) as inside:
        body = ENDLESS | {"prompt": [5], "max_tokens": None, "budget_ms": 600_000}
        reply = asyncio.create_task(inside.http.post("/v1/completions", json=body))
        await eventually(lambda: device.lingering)
        inside.engine.steps._expire(*inside.engine._requests.values())
        assert ok(await reply)["usage"]["completion_tokens"] == 16
        device.may_end.set()
        await eventually(lambda: not inside.pages_held())


async def test_a_caller_that_hangs_up_in_a_run_is_counted_for_its_whole_steps(tiny):
    async with serving_here(
        tiny=tiny, speculates=False, repeats=True, engines=on(device := LingeringDevice())
    ) as inside:
        async with answering(inside.node, request(0)) as call:
            await eventually(lambda: device.lingering)
        await eventually(lambda: not inside.node.engines[0].listeners)
        assert call.usage.output_tokens == 1 + device.lingering.steps > 2
        device.may_end.set()
        await eventually(lambda: not inside.pages_held())


async def test_logits_that_are_not_finite_in_a_run_fail_its_request(tiny):
    async with serving_here(tiny=tiny, speculates=False, repeats=True) as inside:
        decoder = inside.model().decoder

        def spoiling(jobs, repeats, repeat=decoder.repeat):
            decoder.program.cache.bytes[:] = 0xFF  # every key and value is NaN
            return repeat(jobs, repeats)

        decoder.repeat = spoiling
        with pytest.raises(SubstrateError, match="not finite"):
            await scores(inside.node, request(0))
        await eventually(lambda: not inside.pages_held())


async def test_only_a_streams_first_token_is_reported_before_the_next_step_is_made(tiny, monkeypatch):
    events, batch, take_progress = [], Decoder.batch, EngineRequest.take_progress

    def note_batch(*arguments):
        events.append("step")
        return batch(*arguments)

    def note_report(own):
        events.extend(["token"] * len(own.outputs))
        return take_progress(own)

    async with serving_here(tiny=tiny, speculates=False, repeats=False) as inside:
        monkeypatch.setattr(Decoder, "batch", note_batch)
        monkeypatch.setattr(EngineRequest, "take_progress", note_report)
        await answer_to(inside.node, request(0, 5, 3), True)
    assert events == ["step", "token", "step", "step", "token", "token"]
