"""Judges a ledger. Each check yields what is wrong, and a soak passes if none yields anything."""

import bisect
import operator
import re
from collections import Counter, defaultdict

KILL_LOSES_S = 0.1
MIB = 2**20
# What a process may gain at rest: from the middle third of its rests to the last, and from its first rest to its last.
# Pools of threads and allocators fill as they are first needed, which is what the second leaves room for.
ALLOWED_GROWTH = {"memory": (8 * MIB, 128 * MIB), "descriptors": (2, 8), "threads": (2, 12), "children": (0, 0)}

_BUDGET_ERRORS = ("budget_unmeetable", "budget_exceeded")


def judge(ledger):
    return {name: list(check(ledger)) for name, check in CHECKS.items()}


def crashes(ledger):
    yield from (f"{node} died" for node in ledger.deaths)
    yield from (f"{node} stopped with status {status}" for node, status in ledger.exits.items() if status)
    filled = {each.node for each in ledger.full_disks}
    for node, log in ledger.logs.items():
        for line in re.sub(r"(?<=Traceback) \(.*\n(?: .*\n)+", " of ", log).splitlines():  # with its exception
            is_of_the_disk = node in filled and "cannot be stored in" in line
            if "Traceback" in line or (" ERROR " in line and not is_of_the_disk):
                yield f"{node} logged: {line}"
    for call in ledger.calls:
        if call.ending == "broken" and not _was_cut_off(ledger, call):
            yield f"{_named(call)} lost its connection"
        elif call.ending == "error" and not _may_fail(ledger, call):
            yield f"{_named(call)} failed with {call.error}"
    for swap in ledger.swaps:
        if swap.error and not any(_overlap(swap, fault) for fault in ledger.kills + ledger.full_disks):
            yield f"a swap of {swap.model} failed with no fault under way: {swap.error}"


def hangs(ledger):
    yield from (f"{_named(call)} never ended" for call in ledger.calls if call.ending == "hung")
    yield from (f"a swap of {swap.model} never ended" for swap in ledger.swaps if swap.error == "hung")
    yield from (f"{node} did not stop" for node, status in ledger.exits.items() if status is None)


def leaks(ledger):
    yield from (f"{kill.orphans} processes outlived {kill.node}" for kill in ledger.kills if kill.orphans)
    lives = defaultdict(list)
    for rest in ledger.rests:
        lives[rest.node, rest.pid].append(rest)
        if rest.jobs or rest.pages:
            yield f"{rest.node} had {rest.jobs} jobs and held {rest.pages} cache pages at rest"
    for (node, _), rests in lives.items():
        for what, (by_trend, in_all) in ALLOWED_GROWTH.items():
            values, third = [getattr(rest, what) for rest in rests], len(rests) // 3
            if third > 1 and (growth := min(values[-third:]) - min(values[-2 * third : -third])) > by_trend:
                yield f"{node}'s {what} kept growing: by {growth:,} in the last third"
            if (growth := values[-1] - values[0]) > in_all:
                yield f"{node}'s {what} grew by {growth:,} from its first rest to its last"


def wrong_answers(ledger):
    """Each answer must be the reference of the version that its trace names, to the last bit."""
    traces = _traces_by_call(ledger, next(iter(ledger.books.values())))
    references = _references(ledger, traces)
    for call in ledger.calls:
        if call.due_error:
            if call.ending == "answered":
                yield f"{_named(call)} was answered, and is bad input"
        elif call.ending == "answered" or call.answer:
            matches = operator.eq if call.ending == "answered" else str.startswith
            if not any(matches(answer, call.answer) for answer, _ in _expected(references, call, traces[call.id])):
                yield f"{_named(call)} got {call.answer[:80]!r}"


def exposed_prompts(ledger):
    yield from (f"{path} holds a prompt" for path in sorted(ledger.exposed))


def trace_faults(ledger):
    ids = {call.id for call in ledger.calls}
    for node, books in ledger.books.items():
        traces = _traces_by_call(ledger, books)
        yield from (f"{node} has a trace of no request: {id}" for id in traces.keys() - ids)
        may_drop = Counter({disk: disk.dropped_traces for disk in ledger.full_disks})
        for call in ledger.calls:
            if len(found := traces[call.id]) > 1:
                yield f"{node} has {len(found)} traces of {_named(call)}"
            elif _was_cut_off(ledger, call, KILL_LOSES_S):
                continue
            elif found:
                if not _agree(call, found[0]):
                    yield f"{node} has {_named(call)}, which ended as {call.error or call.ending}, as {found[0]}"
            elif disk := next((x for x in +may_drop if x.node == call.node and _overlap(call, x)), None):
                may_drop[disk] -= 1
            else:
                yield f"{node} has no trace of {_named(call)}"


def meter_faults(ledger):
    """The meter must be what the clients counted. One that left cannot know what it was sent, so its trace tells."""
    for node, books in ledger.books.items():
        traces = _traces_by_call(ledger, books)
        references = _references(ledger, traces)
        least, most = defaultdict(lambda: (0, 0, 0)), defaultdict(lambda: (0, 0, 0))
        for call in ledger.calls:
            if call.due_error or call.ending == "error":
                continue
            found, row = traces[call.id], (call.key, call.model)
            counts = [tokens for _, tokens in _expected(references, call, found)]
            whole = call.tokens or tuple(map(max, zip((0, 0), *counts, strict=True)))
            if _was_cut_off(ledger, call, KILL_LOSES_S) or not (found or call.ending == "answered"):
                most[row] = _with(most[row], whole)
            elif billed := whole if call.ending == "answered" else found[0].billed:
                if billed[0] != whole[0] or billed[1] > whole[1]:
                    yield f"{_named(call)} was billed {billed}, and its whole answer is {whole}"
                least[row], most[row] = _with(least[row], billed), _with(most[row], billed)
            elif call.answer:
                yield f"{_named(call)} was sent a part of its answer, and was not billed"
        for row in books.meter.keys() | most.keys():
            metered = books.meter.get(row, (0, 0, 0))
            if not all(low <= x <= high for low, x, high in zip(least[row], metered, most[row], strict=True)):
                yield f"{node} meters {metered} for {row}, and the clients counted from {least[row]} to {most[row]}"


def gaps(ledger):
    """A soak in which little happened proves nothing."""
    loaded = [call for call in ledger.calls if not call.is_reference]
    untried = {call.case for call in ledger.calls} - {call.case for call in loaded}
    yield from (f"{case} was never sent under load" for case in sorted(untried))
    plain = [call.ending == "answered" for call in loaded if not (call.budget_ms or call.due_error)]
    happened = {
        "most requests without a budget were answered": 2 * sum(plain) > len(plain),
        "a request with a budget was answered": any(x.budget_ms and x.ending == "answered" for x in loaded),
        "a client hung up": any(call.ending == "left" for call in loaded),
        "a model was swapped": any(not swap.error for swap in ledger.swaps),
        "a node was killed": ledger.kills,
        "a write failed on a full disk": any(disk.failed_writes for disk in ledger.full_disks),
    }
    yield from (f"it is not so that {what}" for what, is_so in happened.items() if not is_so)


CHECKS = {
    "no crash": crashes,
    "no hang": hangs,
    "no leak": leaks,
    "no wrong answer": wrong_answers,
    "no prompt kept": exposed_prompts,
    "one trace for each request": trace_faults,
    "the meter matches": meter_faults,
    "all was tried": gaps,
}


def _was_cut_off(ledger, call, within_s=0.0):
    """Its entry node was killed while it ran, or so long after it had ended."""
    return any(x.node == call.node and call.began <= x.began <= call.ended + within_s for x in ledger.kills)


def _may_fail(ledger, call):
    if call.due_error:
        return call.error == call.due_error
    if call.error == "stream_lost":  # its node was killed, and the others have another version by now
        swaps = [swap for swap in ledger.swaps if swap.model == call.model]
        return all(any(_overlap(call, each) for each in events) for events in (ledger.kills, swaps))
    return bool(call.budget_ms) and call.error in _BUDGET_ERRORS


def _agree(call, trace):
    if call.ending == "answered":
        return trace.outcome == "answered" and call.tokens in (None, trace.billed)
    if call.ending == "error":
        outcomes = ("invalid",) if call.due_error else ("refused", "missed", "failed")
        return trace.outcome in outcomes and not trace.billed
    return trace.outcome not in ("invalid", "failed")


def _traces_by_call(ledger, books):
    """openpi's protocol has no ids. So a robot's key makes one call at a time, and its traces go by their times."""
    robots, traces = defaultdict(list), defaultdict(list)
    for call in sorted((x for x in ledger.calls if x.case.startswith("openpi")), key=lambda x: x.began):
        robots[call.key].append(call)
    for trace in books.traces:
        place = bisect.bisect(robots[trace.key], trace.time, key=lambda x: x.began)
        traces[robots[trace.key][place - 1].id if place else trace.id.partition("~")[0]].append(trace)
    return traces


def _references(ledger, traces):
    """By case and version: the first answer, and its tokens."""
    references = defaultdict(dict)
    for call in ledger.calls:
        for trace in traces[call.id] if call.is_reference and call.ending == "answered" else ():
            references[call.case].setdefault(trace.version, (call.answer, call.tokens or trace.billed))
    return references


def _expected(references, call, traces):
    """Any version's will do for a call whose trace was lost."""
    versions, named = references[call.case], traces[0].version if traces else None
    return [reference for version, reference in versions.items() if named in (None, version)]


def _with(sums, tokens):
    return tuple(map(operator.add, sums, (1, *tokens)))


def _overlap(one, other):
    return one.began <= other.ended and other.began <= one.ended


def _named(call):
    return f"{call.id} ({call.case}, at {call.node})"
