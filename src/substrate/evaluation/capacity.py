"""Would more nodes help? Where the devices' time went, and what other hardware or budgets would have kept.

A period may have millions of requests, and more nodes matter only where some were lost. So a few windows are replayed,
each around a lost request that is drawn at random. What a change does to their losses is applied to all losses.
"""

import dataclasses
import functools
import itertools
import math
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from substrate.core.shares import Allotments
from substrate.core.traces import Trace
from substrate.evaluation.replay import Window, replay
from substrate.evaluation.report import Row
from substrate.evaluation.traces import Sample, Selection
from substrate.ipc import workers
from substrate.ipc.parcels import remote
from substrate.store.shipping import Missing

GOAL = 0.99
_BUDGET_FACTORS = 1.5, 2, 4
_MOST_SLOWDOWN = 1.6
# A lone node's traces show nothing of what passing requests on costs. On one core, steps then took this much longer.
_IN_A_GRID = 1.13
_MOST_DOUBLINGS = 7  # of the nodes that are added
_WORTHWHILE = 0.005  # of the requests: a smaller gain is no reason for a node
_ENGINES = 4  # are simulated at most for today's; with more, only their part of the traffic is
_SLICES, _LEAST_SLICE_S = 2000, 0.1  # of the period, among which lost requests are looked for
# Replaying takes about a millisecond for each request and for each few of its tokens, so this bounds a report's time.
_WORK, _TOKENS_AS_ONE, _LEAST_WINDOW = 3000, 24, 200
_NUMBERS = "no", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"
_NO_HELP = {
    "too_slow": "this budget is under the model's time alone",
    "limit": "a key's limit refuses these requests",
    "not_ready": "the model was not loaded when they came",
}
_OTHERWISE = "the rest failed, never arrived, or were lost outside the device"


@dataclass(frozen=True)
class WithNodes:
    nodes: int
    on_time: float


@dataclass(frozen=True)
class WithBudgets:
    factor: float
    on_time: float


@dataclass(frozen=True)
class ModelCapacity:
    model: str
    requests: int
    budgeted: int
    on_time: float | None
    busy_s: float
    with_nodes: list[WithNodes]
    with_budgets: list[WithBudgets]
    advice: str


@dataclass(frozen=True)
class TenantUse:
    tenant: str
    requests: int
    busy_s: float


@dataclass(frozen=True)
class NodeUse:
    node: str
    requests: int
    busy_s: float
    busy: float  # the part of the period, over all its engines


@dataclass(frozen=True)
class Capacity:
    since: float
    until: float
    data: list[ModelCapacity]
    tenants: list[TenantUse]
    nodes: list[NodeUse]
    advice: str
    missing: list[Missing] = dataclasses.field(default_factory=list)


class Traces(Protocol):
    async def traces(self, selection: Selection, after: str | None, limit: int) -> list[Trace]: ...

    async def sample(self, selection: Selection, sample: Sample) -> list[Trace]: ...

    async def report(self, selection: Selection, by: Sequence[str], period_s: float | None) -> list[Row]: ...


@dataclass(frozen=True)
class _Pool:
    """Nodes that share models, and those models. Each is taken to serve them all."""

    nodes: int
    engines: int
    one_in: int  # of its traces, that a window has
    budgeted: dict[str, int]  # by model
    lost: dict[str, int]
    windows: list[Window]


Forecasts = dict[str, tuple[list[WithNodes], list[WithBudgets]]]  # by model


async def capacity(
    store: Traces, since: float | None, until: float | None, engines: Mapping[str, int], allotments: Allotments
) -> Capacity:
    """By default, of the last day. `engines` has each node's number of them."""
    until = min(time.time(), math.inf if until is None else until)
    period = Selection(since=(since := until - 86400 if since is None else min(since, until)), until=until)
    rows = await store.report(period, ["model", "node"], None)  # with tenants too, a large Grid's would be too many
    models, nodes = _sums(rows, "model"), _sums(rows, "node")
    tenants = _sums(await store.report(period, ["tenant"], None), "tenant")
    for row in await store.report(dataclasses.replace(period, on_time=False), ["model"], None):
        models.get(row["model"], Counter()).update(row["causes"])  # only of requests that had a budget
    losing = [pool for pool in _pools(rows) if any(models[x]["budgeted"] > models[x]["on_time"] for x in pool[0])]
    forecasts: Forecasts = {}
    for names, holders in losing:
        count = sum(engines.get(node, 1) for node in holders)
        lost = {name: round(models[name]["budgeted"] - models[name]["on_time"]) for name in names}
        pool = _Pool(
            len(holders), count, -(-count // _ENGINES), {x: round(models[x]["budgeted"]) for x in names}, lost, []
        )
        requests = sum(models[name]["offered"] for name in names)
        pool.windows.extend(await _windows(store, period, pool, requests, _WORK / len(losing)))
        forecasts |= await workers.run(forecast, (pool, allotments), lambda _: None)
    data = [_model(name, sums, *forecasts.get(name, ([], []))) for name, sums in models.items()]
    worst = max(data, key=lambda each: each.budgeted * (1 - (each.on_time or 0)) * _is_short(each), default=None)
    advice = _advice(Counter(sum(models.values(), Counter())), [], [])
    if worst and _is_short(worst):
        advice = f"for {worst.model}, {worst.advice}" if len(data) > 1 else worst.advice
    seconds = max(until - since, 1e-3)
    return Capacity(
        since,
        until,
        data,
        [TenantUse(name, round(x["offered"]), round(x["busy_s"], 3)) for name, x in tenants.items()],
        [
            NodeUse(
                name, round(x["offered"]), round(x["busy_s"], 3), round(x["busy_s"] / seconds / engines.get(name, 1), 4)
            )
            for name, x in nodes.items()
        ],
        advice,
    )


def _sums(rows: Sequence[Row], by: str) -> dict[str, Counter[str]]:
    sums: dict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        if row[by] is not None:
            sums[row[by]].update({name: row[name] for name in ("offered", "budgeted", "on_time", "busy_s")})
    return dict(sorted(sums.items()))


def _pools(rows: Sequence[Row]) -> list[tuple[set[str], set[str]]]:
    """Models and nodes. A model that has run nowhere is taken to be where it was refused."""
    has_run = {row["model"] for row in rows if row["busy_s"]}
    pools: list[tuple[set[str], set[str]]] = []
    for model, node in {(x["model"], x["node"]) for x in rows if x["busy_s"] or x["model"] not in has_run}:
        if model and node:
            joined = [pool for pool in pools if model in pool[0] or node in pool[1]]
            pools = [pool for pool in pools if pool not in joined]
            pools.append(({model}.union(*(x for x, _ in joined)), {node}.union(*(x for _, x in joined))))
    return pools


async def _windows(store: Traces, period: Selection, pool: _Pool, requests: float, work: float) -> list[Window]:
    async def read(at: float, is_back: bool, limit: float) -> list[Trace]:
        return await store.sample(period, Sample(tuple(pool.lost), at, is_back, pool.one_in, int(limit)))

    windows: list[Window] = []
    for at in await _lost_times(store, period, pool, math.ceil(work / _LEAST_WINDOW)):
        near = await read(at, True, _LEAST_WINDOW // 2) + await read(at, False, _LEAST_WINDOW // 2)
        each = 1 + sum(trace.output_tokens for trace in near) / max(len(near), 1) / _TOKENS_AS_ONE
        if not windows and requests / pool.one_in * each <= work:
            return [Window(await read(0, False, 2 * work), 0)]
        # Queues take a few budgets to fill, and a window that was shorter would make long budgets look too good.
        budget_s = max((trace.budget_ms or 0 for trace in near), default=0) / 1000
        rate = len(near) / max(near[-1].time - near[0].time, 1e-3) if near else 0
        lead = min(max(rate * budget_s * max(_BUDGET_FACTORS), _LEAST_WINDOW / 4), work / each / 2)
        counted = max(lead, _LEAST_WINDOW)
        if windows and work < (lead + counted) * each:
            break
        before = await read(at, True, lead + counted / 2)
        windows.append(Window(before + await read(at, False, counted / 2), max(len(before) - int(counted / 2), 0)))
        work -= len(windows[-1].traces) * each
    return windows


async def _lost_times(store: Traces, period: Selection, pool: _Pool, count: int) -> list[float]:
    """Of lost requests that are drawn at random, from each model in turn, the one that lost most first."""
    names, draw, times = [x for x, lost in Counter(pool.lost).most_common(count) if lost], random.Random(0), []
    slices: dict[Selection, list[Row]] = {}

    async def a_slice_of(lost: Selection) -> Selection:
        """Each is as likely as it has losses."""
        assert lost.since is not None and lost.until is not None
        slice_s = max((lost.until - lost.since) / _SLICES, _LEAST_SLICE_S)
        if lost not in slices:
            slices[lost] = await store.report(lost, [], slice_s)
        if not (rows := slices[lost]):
            return lost
        start = draw.choices(rows, [row["offered"] for row in rows])[0]["period"]
        return dataclasses.replace(lost, since=max(start, lost.since), until=min(start + slice_s, lost.until))

    for name in itertools.islice(itertools.cycle(names), count):
        # Twice, since a whole burst fits into one of a day's slices.
        span = await a_slice_of(await a_slice_of(dataclasses.replace(period, on_time=False, model=name)))
        times += [trace.time for trace in await store.traces(span, None, 1)]
    return times


@remote
def forecast(pool: _Pool, allotments: Allotments) -> Forecasts:
    @functools.cache
    def run(nodes: int, budget_factor: float, slowdown: float) -> dict[str, float]:
        engines = round(pool.engines * nodes / pool.nodes)
        simulated = max(min(engines // pool.one_in, 2 * _ENGINES), 1)
        part, ratios = simulated * pool.one_in / engines, defaultdict[str, list[float]](list)
        for window in pool.windows:
            was_lost, would_be = replay(window, simulated, part, budget_factor, slowdown, allotments)
            for name in +was_lost:
                ratios[name].append(would_be[name] / was_lost[name])
        left = {name: sum(each) / len(each) if (each := ratios[name]) else 1 for name in pool.lost}
        return {x: max(1 - pool.lost[x] * left[x] / count, 0) for x, count in pool.budgeted.items() if count}

    def lost_at(slowdown: float) -> float:
        return sum(pool.budgeted[name] * (1 - share) for name, share in run(pool.nodes, 1, slowdown).items())

    def on_time(nodes: int, budget_factor: float = 1) -> dict[str, float]:
        return run(nodes, budget_factor, fitted * (_IN_A_GRID if nodes > pool.nodes == 1 else 1))

    if not (weighed := {x.model for window in pool.windows for x in window.traces if x.step_ms is not None}):
        return {}
    fitted = _fit_slowdown(lost_at, sum(pool.lost.values()))
    # Nodes are added in doubling steps while that helps, and then once half a step is taken back.
    by_nodes, step = {pool.nodes: on_time(pool.nodes)}, -(-pool.nodes // 8)
    for more in (step << n for n in range(_MOST_DOUBLINGS)):
        before, by_nodes[pool.nodes + more] = by_nodes[max(by_nodes)], (shares := on_time(pool.nodes + more))
        if min(shares.values()) >= GOAL:
            by_nodes |= {pool.nodes + more * 3 // 4: on_time(pool.nodes + more * 3 // 4)} if more >= 4 else {}
            break
        if more >= pool.nodes and all(shares[name] - before[name] < _WORTHWHILE for name in shares):
            break
    by_factor = {factor: on_time(pool.nodes, factor) for factor in _BUDGET_FACTORS}
    return {
        name: (
            [WithNodes(nodes, round(shares[name], 4)) for nodes, shares in sorted(by_nodes.items())],
            [WithBudgets(factor, round(shares[name], 4)) for factor, shares in by_factor.items()],
        )
        for name in by_nodes[pool.nodes]
        if name in weighed
    }


def _fit_slowdown(lost_at: Callable[[float], float], lost: int) -> float:
    """A real engine also loses time to its front end, and keeps wider margins after each stall. So the simulated ones
    are slowed until they lose what the real ones did. Losses that no such slowdown explains had another cause."""
    low, high = 1.0, _MOST_SLOWDOWN
    if lost_at(low) >= 0.97 * lost or lost_at(high) < lost:
        return low
    for _ in range(2):
        low, high = (middle, high) if lost_at(middle := (low + high) / 2) < lost else (low, middle)
    return low + (high - low) * (lost - lost_at(low)) / (lost_at(high) - lost_at(low))


def _model(name: str, sums: Counter[str], nodes: list[WithNodes], budgets: list[WithBudgets]) -> ModelCapacity:
    on_time = round(sums["on_time"] / sums["budgeted"], 4) if sums["budgeted"] else None
    counts = round(sums["offered"]), round(sums["budgeted"])
    return ModelCapacity(
        name, *counts, on_time, round(sums["busy_s"], 3), nodes, budgets, _advice(sums, nodes, budgets)
    )


def _is_short(model: ModelCapacity) -> bool:
    return model.on_time is not None and model.on_time < GOAL


def _advice(sums: Counter[str], nodes: Sequence[WithNodes], budgets: Sequence[WithBudgets]) -> str:
    if not sums["budgeted"]:
        return "no request had a budget, so none was late"
    if (share := sums["on_time"] / sums["budgeted"]) >= GOAL:
        return f"{_percent(share)} were on time, so no more nodes are needed"
    if not nodes:
        unknown = f"{_percent(share)} were on time; these traces have no estimates to replay"
        return f"no number of nodes helps: {why}" if (why := _why_lost(sums, share)) else unknown
    longer = next((each for each in budgets if each.on_time >= GOAL), None)
    instead = f"budgets {longer.factor:g} times as long would keep {_percent(longer.on_time)}" if longer else ""
    most = max(each.on_time for each in nodes[1:])
    enough = next(each for each in nodes[1:] if each.on_time >= (GOAL if most >= GOAL else most - _WORTHWHILE))
    why = _why_lost(sums, max(most, share))
    if nodes[0].on_time >= GOAL:
        return "these nodes should have kept 99%: look for stalls, a slow network or other programs on their machines"
    if most - max(share, nodes[0].on_time) < _WORTHWHILE:
        return f"no number of nodes helps: {why or _OTHERWISE}" + f"; {instead}" * bool(instead)
    more = enough.nodes - nodes[0].nodes
    added = f"{_NUMBERS[more] if more < len(_NUMBERS) else more} more node{'s' * (more > 1)}"
    if most >= GOAL:
        return f"{added} would keep {_percent(enough.on_time)}" + f", or {instead}" * bool(instead)
    return f"{added} would keep {_percent(enough.on_time)}" + f"; for the rest, {why}" * bool(why)


def _why_lost(sums: Counter[str], kept: float) -> str | None:
    """If causes that no node removes explain most of what is still lost."""
    is_explained = 2 * sum(sums[cause] for cause in _NO_HELP) >= max((1 - kept) * sums["budgeted"], 1)
    return _NO_HELP[max(_NO_HELP, key=sums.__getitem__)] if is_explained else None


def _percent(share: float) -> str:
    """Rounded down, so that 100% is all."""
    return f"{math.floor(share * 100 + 1e-9)}%"
