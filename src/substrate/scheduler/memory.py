"""Who holds a lane's pages. A promise is sure of all that it may need, and lends what it does not need yet."""

from collections.abc import Callable, Collection

from substrate.scheduler.jobs import Entry, Job, Lane


def can_promise(lane: Lane, entries: Collection[Entry[Job]]) -> bool:
    return _promised(lane, entries) <= lane.pages


def give_pages(lane: Lane, entries: Collection[Entry[Job]], evict: Callable[[Entry[Job]], None]) -> list[Entry[Job]]:
    """Gives jobs the pages for their next rows, promised jobs first and then the oldest, at the cost of the youngest.
    Returns the jobs without a deadline that can run. The oldest of them is never evicted by another, so all end."""
    # What was accepted when the lane had more pages may still use them.
    longest = lane.pages_for(max((entry.demand.length for entry in entries), default=0))
    free = max(lane.pages, _promised(lane, entries), longest) - sum(entry.pages for entry in entries)
    victims = [entry for entry in entries if entry.pages and not entry.promise]
    victims.sort(key=lambda entry: entry.held or entry.cancelled)
    ready: list[Entry[Job]] = []
    for entry in sorted(entries, key=lambda entry: not entry.promise):
        if not entry.promise and len(ready) >= lane.max_outputs:
            break
        if entry.held or entry.cancelled or entry.plan:
            continue
        wanted = lane.pages_for(entry.demand.length) - entry.pages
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
            break  # nobody younger starts before it
    return ready


def _promised(lane: Lane, entries: Collection[Entry[Job]]) -> int:
    return sum(lane.pages_for(entry.promise.final_length) for entry in entries if entry.promise)


def _may_evict(entry: Entry[Job], victim: Entry[Job], ready: list[Entry[Job]]) -> bool:
    """Evicting a job from a paused step throws that step away, which only a promise is worth."""
    return bool(entry.promise) or not (victim is entry or victim.plan or victim in ready)
