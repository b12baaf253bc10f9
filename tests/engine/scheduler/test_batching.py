"""Work without a budget."""

from substrate.core.shares import Allotments
from substrate.engine.scheduler.costs import CHUNK_BESIDE_STREAMS
from substrate.engine.scheduler.jobs import Demand, Promise, Queue
from substrate.engine.scheduler.scheduler import MAX_BEST_EFFORT, Scheduler


def roomy():
    return Queue(max_rows=256, max_outputs=64, page_rows=16, pages=4096)


def admit(scheduler, queue, demands):
    return scheduler.admit(0, queue, {job: (demand, None) for job, demand in demands.items()}).refusal


def test_a_newcomer_is_in_the_very_next_step_cut_to_fit_beside_the_streams():
    scheduler, queue = Scheduler(Allotments()), roomy()
    admit(scheduler, queue, {"stream": Demand(1, 50)})
    scheduler.next_step(0)
    admit(scheduler, queue, {"long": Demand(2000, 2000)})
    scheduler.finished(1, {"stream": Demand(1, 51)})
    assert scheduler.next_step(1).turns == {"stream": 1, "long": CHUNK_BESIDE_STREAMS}


def test_a_short_prompt_does_not_wait_for_a_long_one():
    scheduler = Scheduler(Allotments())
    admit(scheduler, roomy(), {"long": Demand(2000, 2000), "short": Demand(20, 20)})
    assert scheduler.next_step(0).turns == {"short": 20, "long": 236}


def test_queues_take_turns():
    scheduler, order = Scheduler(Allotments()), ""
    for job in "ab":
        admit(scheduler, roomy(), {job: Demand(1, 1)})
    for now_ms in range(4):
        (job,) = scheduler.next_step(now_ms).turns
        order += job
        scheduler.finished(now_ms + 1, {job: Demand(1, 2)})
    assert order == "abab"


def test_a_full_queue_refuses_a_whole_request():
    scheduler, queue = Scheduler(Allotments()), roomy()
    assert not admit(scheduler, queue, dict.fromkeys(range(MAX_BEST_EFFORT - 1), Demand(1, 1)))
    assert admit(scheduler, queue, dict.fromkeys("ab", Demand(1, 1))) == "queue"
    assert not admit(scheduler, queue, {"c": Demand(1, 1)})


def test_a_window_bounds_a_jobs_pages_and_its_work():
    def promised(windows):
        scheduler, queue = Scheduler(Allotments()), Queue(256, 64, 16, pages=100, windows=windows)
        asked = {job: (Demand(1, 30_000), Promise(0, 1e6, 1, 30_000)) for job in "ab"}
        return scheduler.admit(0, queue, asked).refusal or scheduler.next_step(0).work[3:]

    assert promised((0,)) == promised((1024,)) == "pages"
    assert promised((512,)) == (2 * 512, 2 * 512)


def test_a_held_job_gives_up_its_pages_to_a_younger_one():
    scheduler, queue = Scheduler(Allotments()), Queue(256, 64, 16, pages=4)
    admit(scheduler, queue, {"held": Demand(50, 50), "young": Demand(30, 30)})
    scheduler.next_step(0)
    scheduler.finished(1, {"held": Demand(1, 51)})
    scheduler.hold("held", True)
    assert scheduler.next_step(1).turns == {"young": 30}
    assert scheduler.take_freed() == (["held"], [])
