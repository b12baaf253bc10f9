from hypothesis import given
from hypothesis import strategies as st

from substrate.scheduler.jobs import Demand, Lane
from substrate.scheduler.scheduler import CHUNK_BESIDE_STREAMS, Scheduler


def roomy():
    return Lane(max_rows=256, max_outputs=64, page_rows=16, pages=4096)


def test_a_newcomer_is_in_the_very_next_step_cut_to_fit_beside_the_streams():
    scheduler, lane = Scheduler(), roomy()
    scheduler.admit(lane, {"stream": Demand(1, 50)})
    scheduler.finished(scheduler.next_step(), {"stream": Demand(1, 51)})
    scheduler.admit(lane, {"long": Demand(2000, 2000)})
    assert scheduler.next_step().turns == [("stream", 1), ("long", CHUNK_BESIDE_STREAMS)]


def test_a_short_prompt_does_not_wait_for_a_long_one():
    scheduler = Scheduler()
    scheduler.admit(roomy(), {"long": Demand(2000, 2000), "short": Demand(20, 20)})
    assert scheduler.next_step().turns == [("short", 20), ("long", 236)]


def test_lanes_take_turns():
    scheduler, order = Scheduler(), ""
    for job in "ab":
        scheduler.admit(roomy(), {job: Demand(1, 1)})
    for _ in range(4):
        plan = scheduler.next_step()
        order += plan.turns[0][0]
        scheduler.finished(plan, {order[-1]: Demand(1, 2)})
    assert order == "abab"


def test_a_full_queue_refuses_a_whole_request():
    scheduler, lane = Scheduler(max_jobs=2), roomy()
    assert scheduler.admit(lane, {1: Demand(1, 1)})
    assert not scheduler.admit(lane, {2: Demand(1, 1), 3: Demand(1, 1)})
    assert scheduler.next_step().turns == [(1, 1)]


def test_a_held_job_gives_up_its_pages_to_a_younger_one():
    scheduler, lane = Scheduler(), Lane(256, 64, 16, pages=4)
    scheduler.admit(lane, {"held": Demand(50, 50), "young": Demand(30, 30)})
    scheduler.finished(scheduler.next_step(), {"held": Demand(1, 51)})
    scheduler.hold("held", True)
    plan = scheduler.next_step()
    assert (plan.turns, plan.evicted) == ([("young", 30)], ["held"])


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 40), st.integers(1, 24), st.booleans()), max_size=25))
def test_every_job_ends_and_no_step_passes_a_limit(arrivals):
    scheduler, lane = Scheduler(), Lane(max_rows=16, max_outputs=4, page_rows=4, pages=16)
    computed, length, ended = {}, {}, []
    for tick in range(20_000):
        for job, (arrival, prompt, _, dense) in enumerate(arrivals):
            if arrival == tick:
                computed[job], length[job] = 0, prompt
                scheduler.admit(lane, {job: Demand(prompt, prompt, dense)})
        if not (plan := scheduler.next_step()):
            assert not computed
            if tick > 40:
                break
            continue
        computed |= dict.fromkeys(plan.evicted, 0)
        demands, outputs = {}, 0
        for job, rows in plan.turns:
            _, prompt, answer, dense = arrivals[job]
            assert 0 < rows <= length[job] - computed[job]
            computed[job] += rows
            outputs += rows if dense else computed[job] == length[job]
            length[job] += computed[job] == length[job]
            demands[job] = (
                Demand(length[job] - computed[job], length[job], dense) if length[job] < prompt + answer else None
            )
        assert sum(rows for _, rows in plan.turns) <= lane.max_rows
        assert outputs <= lane.max_outputs
        assert sum(map(lane.pages_for, computed.values())) <= lane.pages
        scheduler.finished(plan, demands)
        for job in [job for job, demand in demands.items() if not demand]:
            ended.append(job)
            del computed[job]
    assert sorted(ended) == list(range(len(arrivals)))
