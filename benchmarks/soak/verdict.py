"""Judges a ledger. Each check yields what is wrong, and a soak passes if none yields anything."""

import bisect
import math
import operator
import re
from collections import Counter, defaultdict
from dataclasses import replace

from benchmarks.soak.ledger import ROBOTS

KILL_LOSES_S = 5  # of records: a tenth of a second as a rule, but their writer may have been waiting for a core
MIB = 2**20
# What a process may gain at rest: in each of the last two quarters of its rests, and from its first rest to its last.
# Threads and buffers' pages are added in steps, at each new peak of the load, which is what the second leaves room for.
ALLOWED_GROWTH = {"memory": (4 * MIB, 128 * MIB), "shared": (0, MIB), "descriptors": (1, 8), "threads": (1, 12)}
ALLOWED_GROWTH["buffers"] = ALLOWED_GROWTH["memory"]
ALLOWED_GROWTH["heap"] = 2 * MIB, 32 * MIB  # which only a front end reports
POOLS = {"worker": 8, "schema checker": 4}  # the most processes of the roles that are started as they are needed

_BUDGET_ERRORS = ("budget_unmeetable", "budget_exceeded")
# A node that is starved of the processor seems lost for a moment. Budgets and reservations do not wait for it.
_IMPATIENT_ERRORS = ("budget_unmeetable", "model_unavailable", "node_lost")
_KILLED = r"ended by signal 9 "


def judge(ledger):
    return {name: list(check(ledger)) for name, check in CHECKS.items()}


def crashes(ledger):
    yield from (f"{node} died" for node in ledger.deaths)
    yield from (f"{node} stopped with status {status}" for node, status in ledger.exits.items() if status)
    for node, log in ledger.logs.items():
        yield from (f"{node} logged: {line}" for line in _unexplained(ledger, node, log))
    for call in ledger.calls:
        if call.ending == "broken" and not _was_cut_off(ledger, call):
            yield f"{_named(call)} lost its connection"
        elif call.ending == "error" and not _may_fail(ledger, call):
            yield f"{_named(call)} failed with {call.error}"
    yield from (
        f"{x.node} did not serve again after its {x.role} was killed" for x in ledger.child_kills if not x.serves
    )
    yield from (f"a report of capacity failed with {x.error}" for x in ledger.reports if x.error)


def hangs(ledger):
    yield from (f"{_named(call)} never ended" for call in ledger.calls if call.ending == "hung")
    yield from (f"{rest.node} never got {', '.join(rest.lacking)} back" for rest in ledger.rests if rest.lacking)
    yield from (f"{node} did not stop" for node, status in ledger.exits.items() if status is None)


def leaks(ledger):
    yield from (
        f"{x.orphans} processes outlived a kill at {x.node}" for x in ledger.kills + ledger.child_kills if x.orphans
    )
    at_first, lives, rounds = {}, defaultdict(list), Counter()
    for rest in ledger.rests:
        if rest.jobs or rest.pages:
            yield f"{rest.node} had {rest.jobs} jobs and held {rest.pages} cache pages at rest"
        roles = Counter(process.role for process in rest.processes)
        for process in rest.processes if rest.node in at_first else ():
            lives[f"{rest.node}'s {process.role}", process.pid, process.started].append(process)
        rounds[rest.node] += rest.node in at_first
        for role, count in (roles - at_first.setdefault(rest.node, roles) - Counter(POOLS)).items():
            yield f"{rest.node} had {count} processes too many: {role}"
    for (name, *_), life in lives.items():
        quarter = len(life) // 4 if 2 * len(life) > max(rounds.values()) else 0  # a short life is all warming up
        for what, (by_trend, in_all) in ALLOWED_GROWTH.items():
            values = [getattr(process, what) for process in life]
            if quarter > 1:
                second, third, fourth = (min(values[-n * quarter :][:quarter]) for n in (3, 2, 1))
                if (growth := min(third - second, fourth - third)) > by_trend:
                    yield f"{name} kept growing in {what}: by {growth:,} or more in each quarter"
            if (growth := values[-1] - values[0]) > in_all:
                yield f"{name} grew in {what} by {growth:,} from its first rest to its last"


def swap_faults(ledger):
    """A swap that is done holds until the next begins. Any other names its cause, which only a fault may be."""
    traces = sorted(next(iter(ledger.books.values())).traces, key=lambda trace: trace.time)
    calls, faults = {call.id: call for call in ledger.calls}, ledger.kills + ledger.child_kills + ledger.full_disks
    versions = defaultdict(dict)  # by model and source
    for number, swap in enumerate(ledger.swaps):
        name = f"swap {number} ({swap.model}, at {swap.node})"
        if swap.error == "broken" and _was_cut_off(ledger, swap):
            continue
        if swap.error and (not swap.reason or swap.error == "internal_error"):
            yield f"{name} did not say why it ended as {swap.error}"
        elif swap.reason and not any(_overlap(swap, fault) for fault in faults):
            yield f"{name} failed with no fault under way: {swap.reason}"
        if swap.error:
            continue
        known = versions[swap.model]
        if known.setdefault(swap.source, swap.version) != swap.version or len({*known.values()}) < len(known):
            yield f"{name} gave the wrong version"
        until = next((x.began for x in ledger.swaps[number + 1 :] if x.model == swap.model), math.inf)
        first, last = (bisect.bisect(traces, at, key=lambda trace: trace.time) for at in (swap.ended, until))
        for trace in traces[first:last]:
            call, has_it = (
                calls.get(trace.id),
                trace.node in swap.nodes and f"{trace.node}: " not in (swap.reason or ""),
            )
            is_later = call and call.model == swap.model and swap.ended < call.began and call.ended < until
            if is_later and has_it and call.ending == "answered" and trace.version != swap.version:
                yield f"after {name}, {trace.node} answered {_named(call)} with the old version"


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
    for report in (x for x in ledger.reports if not x.error):
        least = sum(call.is_reference for call in ledger.calls)  # later traces may have been on their way
        if not least <= report.requests <= sum(call.began < report.ended for call in ledger.calls):
            yield f"a report of capacity counted {report.requests:,} requests"


def exposed_prompts(ledger):
    yield from (f"{place} held a prompt" for place in sorted(ledger.exposed))


def trace_faults(ledger):
    ids = {call.id for call in ledger.calls}
    # A live speaker that was cut off may have missed the id of its turn.
    unaware = {call.key for call in ledger.calls if not call.is_request and _was_cut_off(ledger, call)}
    for node, books in ledger.books.items():
        traces = _traces_by_call(ledger, books)
        strays = (id for id in traces.keys() - ids if traces[id][0].key not in unaware)
        yield from (f"{node} has a trace of no request: {id}" for id in strays)
        may_drop = Counter({disk: disk.dropped_traces for disk in ledger.full_disks})
        for call in ledger.calls:
            if len(found := traces[call.id]) > 1:
                yield f"{node} has {len(found)} traces of {_named(call)}"
            elif _was_cut_off(ledger, call, KILL_LOSES_S) or not call.is_request:
                continue
            elif found:
                if not _agree(ledger, call, found[0]):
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
            if call.due_error or call.ending == "error" or not (call.is_request or _was_cut_off(ledger, call)):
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
        "a frame replaced another": any(call.error == "superseded" for call in loaded),
        "capacity was reported": ledger.reports,
        "a model was swapped": any(not swap.error for swap in ledger.swaps),
        "a node was killed": ledger.kills,
        "a write failed on a full disk": any(disk.failed_writes for disk in ledger.full_disks),
    }
    for role in ("engine", "worker", "ONNX child"):
        kills = [x for x in ledger.child_kills if x.role == role]
        happened[f"a killed {role} failed a request"] = any(
            call.error and _met_kill(kills, call) == call.error for call in loaded
        )
    yield from (f"it is not so that {what}" for what, is_so in happened.items() if not is_so)


CHECKS = {
    "no crash": crashes,
    "no hang": hangs,
    "no leak": leaks,
    "no wrong answer": wrong_answers,
    "every swap completes or says why not": swap_faults,
    "no prompt kept": exposed_prompts,
    "one trace for each request": trace_faults,
    "the meter matches": meter_faults,
    "all was tried": gaps,
}


def _was_cut_off(ledger, call, within_s=0.0):
    """Its entry node was killed while it ran, or so long after it had ended."""
    return any(x.node == call.node and call.began <= x.began <= call.ended + within_s for x in ledger.kills)


def _unexplained(ledger, node, log):
    """The log's errors, and its news of children that died, but for those that a fault accounts for."""
    kills = Counter(kill.role for kill in ledger.child_kills if kill.node == node)
    allowed = {
        "cannot be stored in": math.inf if any(x.node == node for x in ledger.full_disks) else 0,
        f"the engine for .*{_KILLED}": kills["engine"],
        f"a worker process .*{_KILLED}": math.inf if kills["worker"] else 0,
        f"the process for .*{_KILLED}": math.inf,  # an engine itself ends one that is slow to give a step up
    }
    for line in re.sub(r"(?<=Traceback) \(.*\n(?: .*\n)+", " of ", log).splitlines():  # with its exception
        if cause := next((x for x, left in allowed.items() if left and re.search(x, line)), None):
            allowed[cause] -= 1
        elif re.search("Traceback| ERROR |starting another|espeak-ng failed", line):
            yield line


def _met_kill(kills, call):
    """The error that it may have got from a child that was killed while it ran."""
    roles = {kill.role for kill in kills if _overlap(call, kill)}
    if "worker" in roles and "large" in call.case and call.error != "model_crashed":
        return "internal_error"
    return "model_crashed" if "engine" in roles or ("ONNX child" in roles and call.model == "counter") else None


def _may_fail(ledger, call):
    if call.error in (call.due_error, _met_kill(ledger.child_kills, call)):
        return True
    if call.error == "stream_lost":  # its node was lost, and the others have another version by now
        return any(swap.model == call.model and _overlap(call, swap) for swap in ledger.swaps)
    if call.error == "superseded":
        rivals = (x for x in ledger.calls if x.model == call.model and x is not call and "camera" in x.case)
        return "camera" in call.case and any(_overlap(call, rival) for rival in rivals)
    if call.budget_ms:
        return call.error in _BUDGET_ERRORS + _IMPATIENT_ERRORS
    return not call.is_request and call.error in _IMPATIENT_ERRORS


def _agree(ledger, call, trace):
    if call.ending == "answered":
        return trace.outcome == "answered" and call.tokens in (None, trace.billed)
    if call.ending == "error":
        outcomes = {call.due_error: ("invalid",), "superseded": ("cancelled",)}
        return trace.outcome in outcomes.get(call.error, ("refused", "missed", "failed")) and not trace.billed
    if trace.outcome == "failed":  # and its client had left, or fell back
        return _may_fail(ledger, replace(call, error=trace.error))
    return trace.outcome != "invalid"


def _traces_by_call(ledger, books):
    """Robots' protocols have no ids. So a robot's key makes one call at a time, and its traces go by their times."""
    robots, traces = defaultdict(list), defaultdict(list)
    for call in sorted((x for x in ledger.calls if x.case.startswith(ROBOTS)), key=lambda x: x.began):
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
