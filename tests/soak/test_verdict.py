"""The verdict passes a sound ledger, and fails each that is doctored, for the right reason and no other."""

from dataclasses import replace

import pytest

from benchmarks.soak.ledger import Books, Call, ChildKill, FullDisk, Kill, Ledger, Process, Report, Rest, Swap, Trace
from benchmarks.soak.verdict import MIB, judge

CRASH, HANG, LEAK, WRONG = "no crash", "no hang", "no leak", "no wrong answer"
PROMPT, TRACES, METER, TRIED = "no prompt kept", "one trace for each request", "the meter matches", "all was tried"
SWAPS = "every swap completes or says why not"
KILLED_AT, WHOLE = 100.0, (5, 3)
CHILDREN_AT = {"worker": 300, "ONNX child": 310, "engine": 320}
FRONT_END, ENGINE = Process(1, "front end", 100 * MIB, 0, 50, 30), Process(2, "engine", 50 * MIB, MIB, 20, 3)
ENGINE_KILLED = "12:00 ERROR the engine for cpu was ended by signal 9 (Killed); starting another\n"
ANSWERS = {"v1": "one", "v2": "two"}


class Soak:
    """Node b is killed at 100 s. At a, the disk is full from 200 s to 210 s, and children are killed from 300 s on.

    Each call has a key of its own.
    """

    def __init__(self):
        self.ledger = Ledger(
            kills=[Kill("b", KILLED_AT, 110)],
            full_disks=[FullDisk("a", 200, 210, failed_writes=3)],
            child_kills=[ChildKill("a", role, at, at + 5) for role, at in CHILDREN_AT.items()],
            reports=[Report(15.5, 16.5, requests=8)],
            rests=[Rest("a", [FRONT_END, ENGINE])] * 10,
            books={"a": Books([], {}), "b": Books([], {})},
            logs={"a": "12:00 ERROR traces cannot be stored in /x: database or disk is full", "b": "12:00 INFO fine"},
            exits={"a": 0, "b": 0},
        )
        self.add(1, is_reference=True)
        self.add(2, "v2", is_reference=True)
        for at in range(10, 20):
            self.add(at, budget_ms=50 if at % 2 else None)
        for at in range(25, 29):
            self.add(at)
        self.add(20, ending="left", answer="o", tokens=None, outcome="cancelled", billed=(5, 2))
        self.add(3, case="camera", is_reference=True).add(21, case="camera")
        self.fail(21, "superseded", case="camera", outcome="cancelled")
        for role, at in CHILDREN_AT.items():
            error = "internal_error" if role == "worker" else "model_crashed"
            self.fail(at, error, case="large", model="counter", outcome="failed")
        self.swap(50, version="v1")

    def swap(self, at, **fields):
        plain = {"model": "m", "source": 0, "node": "a", "nodes": ["a", "b"]}
        return self.with_(swaps=[*self.ledger.swaps, Swap(began=at, ended=at + 1, **plain | fields)])

    def add(
        self, at, version="v1", outcome="answered", billed=WHOLE, traces=1, metered=None, took=0.5, met=None, **fields
    ):
        """By default a call that was answered rightly, traced once and metered as it was billed."""
        id = f"call-{len(self.ledger.calls)}"
        plain = {"case": "chat", "model": "m", "node": "a", "answer": ANSWERS[version], "tokens": WHOLE}
        self.ledger.calls.append(Call(id=id, key=id, began=at, ended=at + took, **plain | fields))
        for books in self.ledger.books.values():
            books.traces.extend(Trace(id + "~x" * n, id, at, "a", version, outcome, billed, met) for n in range(traces))
            if metered := metered or (billed and traces and (1, *billed)):
                books.meter[id, "m"] = metered
        return self

    def fail(self, at, error, **fields):
        return self.add(at, **{"ending": "error", "error": error, "outcome": "refused"} | NOTHING | fields)

    def with_(self, **fields):
        self.ledger = replace(self.ledger, **fields)
        return self

    def resting(self, what, values, process=ENGINE):
        """Its sizes, after a first rest that does not count."""
        other = FRONT_END if process is ENGINE else ENGINE
        return self.with_(rests=[Rest("a", [other, replace(process, **{what: x})]) for x in (0, *values)])

    def adding(self, role, count):
        children = [replace(ENGINE, pid=10 + n, role=role) for n in range(count)]
        return self.with_(rests=[*self.ledger.rests, Rest("a", [FRONT_END, ENGINE, *children])])

    def killing(self, **changes):
        return self.with_(child_kills=[replace(kill, **changes) for kill in self.ledger.child_kills])

    def dropping(self, count):
        return self.with_(full_disks=[replace(self.ledger.full_disks[0], dropped_traces=count)])

    @property
    def failed(self):
        return {check for check, findings in judge(self.ledger).items() if findings}


NOTHING = {"answer": "", "tokens": None, "billed": None}
BROKEN = NOTHING | {"ending": "broken", "traces": 0}
UNTRACED = {"traces": 0, "metered": (1, *WHOLE)}

SOUND = {
    "as it is": lambda x: x,
    "the other version's answer, under that version": lambda x: x.add(30, "v2"),
    "a refused budget": lambda x: x.fail(30, "budget_unmeetable", budget_ms=3),
    "bad input that is refused": lambda x: x.fail(30, "bad", due_error="bad", outcome="invalid"),
    "in flight at the killed node": lambda x: x.add(KILLED_AT - 0.2, node="b", **BROKEN),
    "lost in its last moments": lambda x: x.add(KILLED_AT - 0.59, node="b", traces=0),
    "kept from its last moments": lambda x: x.add(KILLED_AT - 0.59, node="b"),
    "a trace that the full disk is said to have dropped": lambda x: x.dropping(1).add(205, **UNTRACED),
    "memory that has settled": lambda x: x.resting("memory", [n * MIB for n in (100, 130, 140, 150, 150, 170, 151)]),
    "a larger process that got another's id": lambda x: x.with_(
        rests=[Rest("a", [replace(ENGINE, memory=200 * n * MIB, started=n)]) for n in range(3)]
    ),
    "memory that takes one late step": lambda x: x.resting("memory", [100 * MIB] * 7 + [120 * MIB] * 5),
    "a swap that fails on a full disk": lambda x: x.swap(205, error="storage_failed", reason="full"),
    "a swap whose node is killed": lambda x: x.swap(KILLED_AT - 0.5, node="b", error="broken"),
    "the new version after a swap": lambda x: x.swap(60, source=1, version="v2").add(70, "v2"),
    "the old version at a node that said why": lambda x: x.swap(205, source=1, version="v2", reason="a: full").add(220),
    "a request in a killed engine": lambda x: x.fail(321, "model_crashed", outcome="failed"),
    "one whose client had left": lambda x: x.add(321, ending="left", outcome="failed", met="model_crashed", **NOTHING),
    "the log of a killed engine": lambda x: x.with_(logs={"a": ENGINE_KILLED}),
    "a speaker with no room": lambda x: x.fail(30, "budget_unmeetable", is_request=False, traces=0),
    "all the workers that there may be": lambda x: x.adding("worker", 8),
    "a robot's trace under another id": lambda x: robot(x, 1),
}
DOCTORED = {
    "a death": (lambda x: x.with_(deaths=["a"]), {CRASH}),
    "a bad exit": (lambda x: x.with_(exits={"a": -11}), {CRASH}),
    "a traceback": (lambda x: x.with_(logs={"a": "Traceback (most recent call last):"}), {CRASH}),
    "a disk's error where none was full": (lambda x: x.with_(logs={"b": x.ledger.logs["a"]}), {CRASH}),
    "a server's error": (lambda x: x.fail(30, "internal_error", outcome="failed"), {CRASH}),
    "a budget's error without one": (lambda x: x.fail(30, "budget_unmeetable"), {CRASH}),
    "a stream lost with no swap": (lambda x: x.fail(KILLED_AT, "stream_lost", outcome="failed"), {CRASH}),
    "bad input with another error": (lambda x: x.fail(30, "other", due_error="bad"), {CRASH}),
    "a crashed model with no kill": (lambda x: x.fail(30, "model_crashed", outcome="failed"), {CRASH}),
    "another model than the killed child's": (lambda x: x.fail(311, "model_crashed", outcome="failed"), {CRASH}),
    "a small request failed by a worker": (lambda x: x.fail(301, "internal_error", outcome="failed"), {CRASH}),
    "a frame replaced by none": (lambda x: x.fail(30, "superseded", case="camera", outcome="cancelled"), {CRASH}),
    "an engine's death too many": (lambda x: x.with_(logs={"a": ENGINE_KILLED * 2}), {CRASH}),
    "an ONNX child that crashes": (
        lambda x: x.with_(logs={"a": "the process for m exited; starting another"}),
        {CRASH},
    ),
    "no service after a kill": (lambda x: x.killing(serves=False), {CRASH}),
    "a report that fails": (lambda x: x.with_(reports=[Report(15, 16, 0, "internal_error")]), {CRASH}),
    "a swap that fails in calm": (lambda x: x.swap(60, error="load_failed", reason="no"), {SWAPS}),
    "a swap that misses a node in calm": (lambda x: x.swap(60, version="v1", reason="b: no"), {SWAPS}),
    "a swap that hangs on a full disk": (lambda x: x.swap(205, error="hung"), {SWAPS}),
    "a swap with no cause": (lambda x: x.swap(205, error="internal_error", reason="the server failed"), {SWAPS}),
    "a swap broken at another node": (lambda x: x.swap(KILLED_AT - 0.5, error="broken"), {SWAPS}),
    "a swap that changes nothing": (lambda x: x.swap(60, source=1, version="v1"), {SWAPS}),
    "the old version after a swap": (lambda x: x.swap(60, source=1, version="v2").add(70), {SWAPS}),
    "broken at another node than the killed": (lambda x: x.add(KILLED_AT - 0.2, **BROKEN), {CRASH, TRACES}),
    "broken after the kill": (lambda x: x.add(KILLED_AT + 20, node="b", **BROKEN), {CRASH, TRACES}),
    "a call that hangs": (lambda x: x.add(30, ending="hung", outcome="cancelled", **NOTHING), {HANG}),
    "a model that stays away": (lambda x: x.with_(rests=[Rest("a", [], lacking=["m"])]), {HANG}),
    "a node that does not stop": (lambda x: x.with_(exits={"a": None}), {HANG}),
    "memory that creeps": (lambda x: x.resting("memory", [(100 + 3 * n) * MIB for n in range(9)]), {LEAK}),
    "a buffer a round": (lambda x: x.resting("buffers", [(500 + 4 * n) * MIB for n in range(9)]), {LEAK}),
    "a heap that creeps": (lambda x: x.resting("heap", [(50 + 1.5 * n) * MIB for n in range(9)], FRONT_END), {LEAK}),
    "a front end's memory that creeps": (
        lambda x: x.resting("memory", [(100 + 3 * n) * MIB for n in range(9)], FRONT_END),
        {LEAK},
    ),
    "a front end's memory that jumps": (lambda x: x.resting("memory", [100 * MIB, 300 * MIB], FRONT_END), {LEAK}),
    "memory that jumps": (lambda x: x.resting("memory", [100 * MIB, 300 * MIB]), {LEAK}),
    "a descriptor a round": (lambda x: x.resting("descriptors", range(50, 59)), {LEAK}),
    "a thread a round": (lambda x: x.resting("threads", range(30, 39)), {LEAK}),
    "a parcel a round": (lambda x: x.resting("shared", range(0, 9 * 2**15, 2**15)), {LEAK}),
    "one more child": (lambda x: x.adding("ONNX child", 1), {LEAK}),
    "a worker too many": (lambda x: x.adding("worker", 9), {LEAK}),
    "a page held once": (lambda x: x.with_(rests=[Rest("a", [], pages=n) for n in (0, 1, 0)]), {LEAK}),
    "a job left": (lambda x: x.with_(rests=[Rest("a", [], jobs=1)]), {LEAK}),
    "an engine's orphan": (lambda x: x.killing(orphans=1), {LEAK}),
    "an orphan": (lambda x: x.with_(kills=[replace(x.ledger.kills[0], orphans=1)]), {LEAK}),
    "another answer": (lambda x: x.add(30, answer="onf"), {WRONG}),
    "an answer cut short": (lambda x: x.add(30, answer="on"), {WRONG}),
    "the other version's answer": (lambda x: x.add(30, answer="two"), {WRONG}),
    "a wrong beginning": (lambda x: x.add(30, ending="left", answer="x", tokens=None, outcome="cancelled"), {WRONG}),
    "a wrong answer just before a kill": (lambda x: x.add(KILLED_AT - 0.55, node="b", answer="x", traces=0), {WRONG}),
    "bad input that is answered": (lambda x: x.add(30, due_error="bad"), {WRONG, METER}),
    "a report of too many": (lambda x: x.with_(reports=[Report(15.5, 16.5, requests=11)]), {WRONG}),
    "a prompt in a file": (lambda x: x.with_(exposed={"a/traces.sqlite"}), {PROMPT}),
    "no trace": (lambda x: x.add(30, **UNTRACED), {TRACES}),
    "two traces": (lambda x: x.add(30, traces=2), {TRACES}),
    "two traces just before a kill": (lambda x: x.add(KILLED_AT - 0.55, node="b", traces=2), {TRACES}),
    "a trace of nothing": (lambda x: x.with_(calls=x.fail(30, "bad").ledger.calls[:-1]), {TRACES}),
    "a trace that one node lacks": (lambda x: x.ledger.books["b"].traces.pop(5) and x, {TRACES}),
    "a trace with another outcome": (lambda x: x.add(30, outcome="cancelled"), {TRACES}),
    "a failure behind a hang-up": (lambda x: x.add(30, ending="left", outcome="failed", met="x", **NOTHING), {TRACES}),
    "lost long before the kill": (lambda x: x.add(KILLED_AT - 6, node="b", traces=0), {TRACES, METER}),
    "lost at another node than the killed": (lambda x: x.add(KILLED_AT - 0.55, traces=0), {TRACES, METER}),
    "dropped, and not reported": (lambda x: x.add(205, **UNTRACED), {TRACES}),
    "more dropped than reported": (lambda x: x.dropping(1).add(205, **UNTRACED).add(206, **UNTRACED), {TRACES}),
    "dropped while the disk had room": (lambda x: x.dropping(1).add(30, **UNTRACED), {TRACES}),
    "dropped at another node": (lambda x: x.dropping(1).add(205, node="b", **UNTRACED), {TRACES}),
    "two traces for a robot's call": (lambda x: robot(x, 2), {TRACES}),
    "usage lost on a full disk": (lambda x: x.dropping(1).add(205, traces=0), {METER}),
    "a token too many": (lambda x: x.add(30, metered=(1, 5, 4)), {METER}),
    "a token too few": (lambda x: x.add(30, metered=(1, 4, 3)), {METER}),
    "metered twice just before a kill": (lambda x: x.add(KILLED_AT - 0.55, node="b", metered=(2, 10, 6)), {METER}),
    "a metered refusal": (lambda x: x.fail(30, "budget_unmeetable", budget_ms=3, metered=(1, 5, 0)), {METER}),
    "billed for more than there is": (lambda x: x.add(30, ending="left", tokens=None, billed=(5, 4)), {METER}),
    "a part for nothing": (lambda x: x.add(30, ending="left", tokens=None, billed=None), {METER}),
    "no kill": (lambda x: x.with_(kills=[]), {TRIED}),
    "a kill that met no request": (
        lambda x: x.with_(
            calls=[*x.ledger.calls[:-1], replace(x.ledger.calls[-1], error="budget_exceeded", budget_ms=3)]
        ),
        {TRIED},
    ),
    "a disk that never failed": (lambda x: x.with_(full_disks=[FullDisk("a", 200, 210, 0)]), {TRIED}),
    "a case that was only a reference": (lambda x: x.add(3, case="embed", is_reference=True), {TRIED}),
}


def robot(soak, traces):
    soak.add(3, case="openpi", is_reference=True).add(30, case="openpi", traces=traces)
    for books in soak.ledger.books.values():
        books.traces[-traces:] = [replace(x, id=f"req_{n}", time=30.1) for n, x in enumerate(books.traces[-traces:])]
    return soak


@pytest.mark.parametrize("name", SOUND)
def test_it_passes(name):
    assert SOUND[name](Soak()).failed == set()


@pytest.mark.parametrize("name", DOCTORED)
def test_it_fails(name):
    doctor, checks = DOCTORED[name]
    assert doctor(Soak()).failed == checks
