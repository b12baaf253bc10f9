"""A device whose steps cannot pause, and cost what their bucket does."""

import dataclasses
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from substrate.engine.scheduler.costs import work_of
from substrate.engine.scheduler.jobs import Demand, EncoderTask, Promise
from tests.engine.scheduler.test_promises import any_requests
from tests.support.simulator import GPU_1B, GPU_8B, GPU_70B, Host, Request, Simulator, poisson

PADDED_8B = dataclasses.replace(GPU_8B, is_padded=True)


def simulator(gpu, **more):
    return Simulator(noise=0.02, pages=32_768, gpu=gpu, host=Host(gap_ms=0.2, job_ms=0.02), **more)


def beside_long_prompts(gpu, steps):
    """For as long as so many of the smallest steps take: the outcomes of urgent requests, of chats and of long prompts
    with a budget. Long prompts without one keep two models busy all the while."""
    step_ms, seconds = gpu.least_ms, steps * gpu.least_ms / 1000
    urgent = poisson(1000 / (12 * step_ms), seconds, 0, prompt=128, outputs=1, budget_ms=11 * step_ms)
    chats = poisson(1000 / (60 * step_ms), seconds, 1, prompt=200, outputs=16, budget_ms=80 * step_ms, runs_ahead=True)
    long = poisson(1000 / (25 * gpu.full_ms), seconds, 2, prompt=6000, outputs=2, budget_ms=15 * gpu.full_ms)
    every_ms = 5 * gpu.full_ms
    patient = [Request(n * every_ms, 8000, 1, queue=n % 2) for n in range(int(seconds * 1000 / every_ms))]
    simulator(gpu).run([*urgent, *chats, *long, *patient])
    return [Counter(request.outcome for request in kind) for kind in (urgent, chats, long)]


@pytest.mark.parametrize("gpu", [GPU_1B, PADDED_8B, pytest.param(GPU_70B, marks=pytest.mark.full)])
def test_accepted_requests_are_on_time_beside_long_prompts(gpu):
    kinds = beside_long_prompts(gpu, 11_000)
    total = sum(kinds, Counter())
    assert total["answered"] > 1000 and total["missed"] <= total["answered"] / 1000
    assert all(kind["answered"] > 0.85 * kind.total() for kind in kinds)


def test_they_are_not_if_the_scheduler_counts_on_pauses():
    total = sum(beside_long_prompts(dataclasses.replace(GPU_8B, claims_to_pause=True), 1500), Counter())
    assert total["missed"] > total["answered"] / 10


@pytest.mark.parametrize("job_ms", [0.03, 0.1])
def test_a_flood_is_accepted_as_far_as_the_engines_own_time_allows(job_ms):
    """With a hundred jobs in a step of a small model, Python takes longer than the GPU."""
    flood = poisson(1200, 1.5, prompt=128, outputs=16, budget_ms=200, runs_ahead=True)
    Simulator(noise=0.02, pages=32_768, gpu=GPU_1B, host=Host(gap_ms=12 * job_ms, job_ms=job_ms)).run(flood)
    outcomes = Counter(request.outcome for request in flood)
    assert outcomes["refused"] > 300 and not outcomes["missed"]
    assert outcomes["answered"] > 0.4 * 1500 / (16 * job_ms + 128 * GPU_1B.full_ms / 2048)


@settings(max_examples=25)
@given(any_requests(3000, runs_ahead=st.booleans()), st.sampled_from([PADDED_8B, GPU_70B]))
def test_no_accepted_job_is_pushed_late_by_a_later_one(requests, gpu):
    for request in Simulator(noise=0, gpu=gpu).run(requests):
        assert request.outcome in ("answered", "refused")
        assert request.outcome == "refused" or not request.pace_ms or request.late_outputs == 0


@pytest.mark.parametrize("queue", [0, 1])
def test_best_effort_gets_its_share_of_a_flood_though_its_smallest_step_is_longer_than_a_slice(queue):
    flooded, patient = simulator(GPU_70B), Request(0, 8, 10**6, queue=queue, hang_up_ms=10_000)
    flood = poisson(60, 10, prompt=128, outputs=1, budget_ms=400)
    flooded.run([*flood, patient])
    outcomes = Counter(request.outcome for request in flood)
    assert outcomes["refused"] > 100 and outcomes["answered"] > 150 and not outcomes["missed"]
    assert flooded.best_effort_ms > 0.04 * 10_000


def test_an_encoder_task_that_cannot_be_cut_waits_for_its_time_and_smaller_ones_do_not_take_that():
    scheduler, (queue, other) = (device := Simulator(noise=0, gpu=GPU_8B)).scheduler, device.queues
    scheduler.admit(0, other, {"large": (Demand(encoder_task=EncoderTask(other, 1024, 64)), None)})
    now_ms, served = 0, []
    while "large" not in served and now_ms < 5000:
        scheduler.admit(now_ms, other, {object(): (Demand(encoder_task=EncoderTask(other, 8, 8)), None)})
        promise = Promise(now_ms, now_ms + 150, 1, 128)
        assert not scheduler.admit(now_ms, queue, {object(): (Demand(128, 128), promise)}).refusal or now_ms > 600
        served += (plan := scheduler.next_step(now_ms)).turns
        scheduler.finished(now_ms := now_ms + GPU_8B.true_ms(plan.work), dict.fromkeys(plan.turns))
    assert 600 < now_ms < 2500  # a twentieth of that is the 30 ms that it takes, and the margin for them


@pytest.mark.parametrize("budget_ms", [None, 600_000])
@pytest.mark.parametrize(("gpu", "longest_ms"), [(GPU_1B, 7), (PADDED_8B, 25), (GPU_70B, 60)])
def test_a_long_prompt_goes_in_short_steps_at_little_cost(gpu, longest_ms, budget_ms):
    alone = simulator(gpu)
    (prompt,) = alone.run([Request(0, 16_384, 1, budget_ms)])
    in_full_steps_ms = sum(gpu.true_ms(work_of([(Demand(2048, 2048 * n), 2048)])) for n in range(1, 9))
    assert alone.longest_step_ms < longest_ms
    assert prompt.ended_ms < 1.2 * in_full_steps_ms


@pytest.mark.parametrize("budget_ms", [None, 50])
def test_a_prompt_of_128_tokens_takes_one_step_beside_streams(budget_ms):
    streams, prompt = [Request(0, 20, 100, pace_ms=20) for _ in range(40)], Request(50, 128, 1, budget_ms)
    Simulator(noise=0, gpu=GPU_1B).run([*streams, prompt])
    assert sum(50 < at_ms <= prompt.ended_ms for at_ms in streams[0].output_times) <= 2  # one was under way


def test_promises_that_are_far_off_fill_the_cheap_rows():
    answers = simulator(GPU_8B).run([Request(0, 8, 50, budget_ms=10_000) for _ in range(120)])
    assert max(answer.ended_ms for answer in answers) < 600  # 24 at a time would take over 1,000 ms


def test_queues_share_the_time_equally_and_a_reservation_holds():
    shared = simulator(GPU_70B)
    stream, _ = shared.run([Request(0, 8, 10**6, hang_up_ms=9000), Request(0, 10**5, 1, queue=1, hang_up_ms=9000)])
    assert len(stream.output_times) * GPU_70B.least_ms == pytest.approx(4500, rel=0.1)

    reserving = simulator(GPU_70B, reserved={"a": 0.5})
    flood = poisson(40, 20, prompt=128, outputs=1, budget_ms=1000, share="b")
    reserving.run([*flood, Request(0, 8, 10**6, queue=1, share="a", hang_up_ms=20_000)])
    assert reserving.spent_ms["a"] > 0.4 * 20_000  # the other may run up a lead first
    assert "missed" not in {request.outcome for request in flood}


@pytest.mark.parametrize("gpu", [GPU_8B, PADDED_8B])
def test_calibration_finds_the_ladder_and_what_outputs_and_positions_cost(gpu):
    rates = (device := simulator(gpu)).scheduler._rates[device.queues[0]]
    prompts = [[(Demand(rows, at + rows), rows)] for rows in (1, 50, 130, 256, 600, 1100, 2048) for at in (0, 30_000)]
    for turns in [*prompts, *([(Demand(1, 2000), 1)] * streams for streams in (16, 100, 256))]:
        assert rates.of(work_of(turns)) == pytest.approx(gpu.true_ms(work_of(turns)), rel=0.12)
