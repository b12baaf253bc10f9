"""Who holds a queue's pages. A promise is sure of all that it may need, and lends what it does not need yet."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable

from substrate.core.shares import Allotments
from substrate.engine.scheduler.jobs import Job, JobState, Queue


def in_fair_order(queue: Queue, entries: list[JobState[Job]], allotments: Allotments) -> list[JobState[Job]]:
    """Orders jobs by the pages that their own share wants for its older jobs, less the share's reservation and divided
    by its weight. Ties go to the older job."""
    if all(entry.share == entries[0].share for entry in entries):
        return entries
    wanted, places = Counter[str](), {}
    for entry in entries:
        reserved = allotments.reserved.get(entry.share, 0) * queue.pages if entry.demand.length else 0
        places[entry] = max(wanted[entry.share] - reserved, wanted[entry.share] / 1000) / allotments.weight(entry.share)
        wanted[entry.share] += queue.pages_for(entry.demand.length) or 1
    return sorted(entries, key=places.__getitem__)


def give_pages(
    queue: Queue, entries: Collection[JobState[Job]], evict: Callable[[JobState[Job]], None]
) -> list[JobState[Job]]:
    """Gives jobs the pages for their next rows: promised jobs first, and then the others in order. When pages run out,
    the last jobs are evicted.

    Returns the jobs without a deadline that can run. No other such job ever evicts the first of them, so every job ends
    at some time.
    """
    if not any(entry.demand.length for entry in entries):  # an encoder has no pages
        return [x for x in entries if x.due_ms is None and not (x.held or x.cancelled or x.plan)][: queue.max_outputs]
    # What was accepted when the queue had more pages may still use them.
    longest = queue.pages_for(max(max(entry.demand.length, entry.length_ahead) for entry in entries))
    promised = sum(entry.promised_pages for entry in entries if entry.promise)
    free = max(queue.pages, promised, longest) - sum(entry.pages for entry in entries)
    victims = [entry for entry in entries if entry.pages and not entry.promise]
    victims.sort(key=lambda entry: entry.held or entry.cancelled)
    ready: list[JobState[Job]] = []
    for entry in sorted(entries, key=lambda entry: not entry.promise):
        if not entry.promise and len(ready) >= queue.max_outputs:
            break
        if entry.held or entry.cancelled or entry.plan:
            continue
        wanted = queue.pages_for(max(entry.demand.length, entry.length_ahead)) - entry.pages
        # A newcomer leaves a page for each older job to grow into, or it would be evicted again at once.
        spare = 0 if entry.pages or entry.promise else len(ready)
        while wanted + spare > free and victims and _may_evict(entry, victims[-1], ready):
            free += victims[-1].pages
            evict(victims.pop())
        if wanted + spare <= free:
            free, entry.pages = free - wanted, entry.pages + wanted
            if entry.due_ms is None:
                ready.append(entry)
        elif not entry.pages:
            break  # no younger job may start before this one
    return ready


def give_pages_ahead(members: list[JobState[Job]], repeats: int, everyone: Iterable[JobState[Job]]) -> int:
    """Gives a step's jobs the pages for its repeats, and returns how many repeats it may have. They get further pages
    only if half of the queue's pages stay free, and no promise exceeds its own. Otherwise the repeats end as soon as
    some job's page is full."""
    queue = members[0].queue
    in_pages = min(-entry.demand.length % queue.page_rows for entry in members)
    if repeats <= in_pages:
        return repeats
    needs = {entry: queue.pages_for(max(entry.demand.length + repeats, entry.length_ahead)) for entry in members}
    held = sum(needs.get(entry, entry.pages) for entry in everyone if entry.queue is queue)
    if 2 * held > queue.pages or any(entry.promise and pages > entry.promised_pages for entry, pages in needs.items()):
        return in_pages
    for entry, pages in needs.items():
        entry.pages, entry.length_ahead = pages, max(entry.demand.length + repeats, entry.length_ahead)
    return repeats


def _may_evict(entry: JobState[Job], victim: JobState[Job], ready: list[JobState[Job]]) -> bool:
    """Evicting a job from a paused step throws that step away, which only a promise is worth."""
    return bool(entry.promise) or not (victim is entry or victim.plan or victim in ready)
