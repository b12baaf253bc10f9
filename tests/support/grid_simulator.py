"""Real routers and real schedulers, one of each for every node, on a virtual clock. A seed replays a run exactly.

Every request is one embedding with a budget. A node has a device, and a core for all its Python, each of which does one
thing at a time. It follows the nodes that a real one would. The simulator plays the parts of
`grid/routing/forwarding.py` and `engine/loop.py`.
"""

import heapq
import itertools
import math
import random
from collections import Counter, defaultdict
from dataclasses import dataclass

from substrate.core.shares import Allotments
from substrate.engine.scheduler.jobs import Demand, EncoderTask, Promise, Queue
from substrate.engine.scheduler.scheduler import Scheduler
from substrate.grid.peers.following import Known, Widths, choose
from substrate.grid.peers.member import BEAT_MS, LOST_TICKS, TICK_MS
from substrate.grid.routing.router import Gist, Router

GIST = Gist("embed")
LOCAL_MS, NEIGHBOUR_MS = 0.3, 15  # round trips: in a region, and for each place round a ring of regions
LEAD_MS = 3  # as frontend/promises.py keeps for the way back
MOVE_MS = 1000  # until the callers of a lost region reach another


@dataclass(frozen=True)
class Costs:
    rows: int  # of a request
    step_ms: float  # the device's, for each step
    row_ms: float
    noise: float  # the standard deviation of the logarithm of a step's time
    whole_ms: float  # the Python core's, for a request that it takes in and computes
    entry_ms: float  # for one that it passes on
    visit_ms: float  # for one that it computes for another node
    idle_ms: float = 0  # for each second, whatever the load
    follow_ms: float = 0  # and for each node that it follows


@dataclass(eq=False, slots=True)
class Request:
    at_ms: float
    entry: "Node"
    route: object = None
    passed_to: "Node | None" = None
    outcome: str | None = None


@dataclass(eq=False, slots=True)
class Job:
    request: Request
    view: "View"
    compute_ms: float = 0.0


class View:
    """A node as another sees it: by its last heartbeat, or by a later reply and what has been sent since."""

    __slots__ = "_requests", "_since_ms", "name", "node", "round_trip_ms"

    def __init__(self, node, round_trip_ms):
        self.node, self.name, self.round_trip_ms, self._requests, self._since_ms = node, node.name, round_trip_ms, 0, -1

    @property
    def requests(self):
        return self._requests if self._since_ms >= self.node.beat_at_ms else self.node.beat_requests

    @requests.setter
    def requests(self, count):
        self._requests, self._since_ms = count, self.node.grid.now_ms

    def step_ms(self, model):
        return self.node.beat_step_ms

    def load_ms(self, model):
        return 0


class Node:
    def __init__(self, grid, region, name):
        self.grid, self.region, self.name, self.is_dead = grid, region, name, False
        self.queue, self.scheduler = Queue(512, 512), Scheduler(Allotments())
        self.jobs, self.loop_free_ms, self.loop_ms, self.device_ms = set(), 0.0, 0.0, 0.0
        self._running, self._left_ms, self._run_number, self._started_ms = None, {}, 0, 0.0
        now_ms = -10_000.0
        for rows in (4, 64, 384) * 3:
            self.scheduler.admit(
                now_ms, self.queue, {"probe": (Demand(encoder_task=EncoderTask(self.queue, rows, rows)), None)}
            )
            now_ms += self._cost_ms(self.scheduler.next_step(now_ms))
            self.scheduler.finished(now_ms, {"probe": None})
        self.scheduler.calibrate(self.queue)
        self.scheduler.take_freed()
        self.widths, self.views, self._views = Widths(), [], {}
        self.known = Known(name, [(self.pool, False)])
        self.beat()

    @property
    def pool(self):
        return GIST.model, str(self.region), ""

    def follow(self):
        """Keeps the nodes in its views by region, the nearest first."""
        grid, count = self.grid, len(self.grid.regions)
        others = [each.known for each in grid.nodes.values() if each is not self]
        names, _ = choose(self.name, str(self.region), others, self.widths.by_pool)
        apart = [min((x - self.region) % count, (self.region - x) % count) for x in range(count)]
        by_region = {region: [] for region in sorted(range(count), key=apart.__getitem__)}
        for node in map(grid.nodes.get, sorted({self.name, *(x for x in names if grid.nodes[x].known.is_up)})):
            round_trip_ms = (node is not self) * (LOCAL_MS + NEIGHBOUR_MS * apart[node.region])
            by_region[node.region].append(self._views.setdefault(node, View(node, round_trip_ms)))
        self.views, self.me = list(filter(None, by_region.values())), self._views[self]

    def tick(self):
        before = dict(self.widths.by_pool)
        self.widths.tick()
        if self.widths.by_pool != before:
            self.follow()
        self.grid.after(TICK_MS, self.tick)

    def beat(self):
        now_ms = self.grid.now_ms
        if not self.is_dead:
            self.beat_at_ms, self.beat_requests = now_ms, len(self.jobs)
            self.beat_step_ms = self.scheduler.step_ms(now_ms, self.queue)
            costs, followed = self.grid.costs, sum(map(len, self.views))
            for _ in range(followed):  # their heartbeats come at any time
                piece_ms = (costs.idle_ms / followed + costs.follow_ms) * BEAT_MS / 1000
                self.grid.after(BEAT_MS * self.grid.draw.random(), self.loop, piece_ms, int)
            self.grid.at(now_ms + BEAT_MS * (1 if now_ms else self.grid.draw.random()), self.beat)

    def loop(self, cost_ms, action, *arguments):
        if not self.is_dead:
            self.loop_ms += cost_ms
            self.loop_free_ms = max(self.loop_free_ms, self.grid.now_ms) + cost_ms
            self.grid.at(self.loop_free_ms, action, *arguments)

    def admit(self, job):
        grid, request, rows = self.grid, job.request, self.grid.costs.rows
        due_ms = request.at_ms + grid.budget_ms - LEAD_MS - job.view.round_trip_ms / 2
        asked = {job: (Demand(encoder_task=EncoderTask(self.queue, rows, rows)), Promise(request.at_ms, due_ms, 1, 0))}
        if self.is_dead:
            return
        if self.scheduler.admit(grid.now_ms, self.queue, asked).refusal:
            self._reply(job, grid.try_next)
            if self.scheduler.needs_probe(grid.now_ms):
                self.scheduler.admit(
                    grid.now_ms, self.queue, {"probe": (Demand(encoder_task=EncoderTask(self.queue, 8, 8)), None)}
                )
        else:
            self.jobs.add(job)
            if request.entry is not self:
                request.entry.widths.note(self.pool, 1)
                request.passed_to = self
            grid.at(due_ms, self._expire, job)
        self._stir()

    def _stir(self):
        grid = self.grid
        if not self._running:
            self._running, self._started_ms = self.scheduler.next_step(grid.now_ms), grid.now_ms
        for plan in self.scheduler.take_freed()[1]:
            del self._left_ms[plan]
        if plan := self._running:
            if plan not in self._left_ms:
                self._left_ms[plan] = self._cost_ms(plan)
            self._run_number += 1
            pause_ms = max(self.scheduler.pause_at_ms, grid.now_ms) + 0.3
            grid.at(min(self._started_ms + self._left_ms[plan], pause_ms), self._stop, self._run_number)

    def _stop(self, number):
        if number != self._run_number or self.is_dead:
            return
        plan, self._running, now_ms = self._running, None, self.grid.now_ms
        self._left_ms[plan] -= (ran_ms := now_ms - self._started_ms)
        self.device_ms += ran_ms
        if self._left_ms[plan] > 1e-6:
            self.scheduler.paused(now_ms)
        else:
            del self._left_ms[plan]
            self.scheduler.finished(now_ms, dict.fromkeys(plan.turns))
            for job in (job for job in plan.turns if job in self.jobs):
                self.jobs.remove(job)
                job.compute_ms = plan.spent_ms
                self._reply(job, self.grid.deliver)
        self._stir()

    def _expire(self, job):
        if job in self.jobs and not self.is_dead:
            self.jobs.remove(job)
            self.scheduler.cancel(job)
            self._stir()

    def _reply(self, job, action):
        def arrive(load):
            job.view.requests = load
            job.request.entry.loop(0, action, job)

        self.loop(0, self.grid.after, job.view.round_trip_ms / 2, arrive, len(self.jobs))

    def _cost_ms(self, plan):
        costs = self.grid.costs
        return (costs.step_ms + costs.row_ms * plan.work[1]) * self.grid.draw.lognormvariate(0, costs.noise)


class GridSimulator:
    def __init__(self, costs, regions, nodes, budget_ms, seed=0):
        """`nodes` is how many each region has."""
        self.costs, self.budget_ms, self.draw, self.now_ms = costs, budget_ms, random.Random(seed), 0.0
        self.outcomes = defaultdict(Counter)  # by the half second that they arrived in
        self._events, self._order, self._moved = [], itertools.count(), {}
        self.regions = [[Node(self, region, f"{region}.{n}") for n in range(nodes)] for region in range(regions)]
        self.nodes = {node.name: node for node in itertools.chain(*self.regions)}
        for entry in self.nodes.values():
            entry.follow()
            self.after(TICK_MS * self.draw.random(), entry.tick)
            entry.router = Router(entry.me, self.draw)

    def at(self, time_ms, action, *arguments):
        heapq.heappush(self._events, (time_ms, next(self._order), action, arguments))

    def after(self, wait_ms, action, *arguments):
        self.at(self.now_ms + wait_ms, action, *arguments)

    def fail(self, region):
        """It falls silent. The others notice as real nodes do, and its callers move to the two beside it."""

        def notice():
            for node in self.regions[region]:
                node.known = Known(node.name, is_up=False, is_given_up=True)
            for entry in self.nodes.values():
                entry.follow()

        for node in self.regions[region]:
            node.is_dead = True
        self.after((LOST_TICKS + 1) * TICK_MS, notice)
        self.after(MOVE_MS, self._moved.update, {region: [(region + x) % len(self.regions) for x in (1, -1)]})

    def run(self, rate, seconds):
        """`rate` is each region's. Returns the outcomes of all requests."""
        for region in range(len(self.regions)):
            self.at(0, self._arrive, region, rate, seconds * 1000)
        while self._events and self._events[0][0] <= seconds * 1000 + self.budget_ms:
            self.now_ms, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        return sum(self.outcomes.values(), Counter())

    def try_next(self, job):
        request = job.request
        view, spent_ms = next(request.route, None), self.now_ms - request.at_ms
        if not view or spent_ms + view.round_trip_ms >= self.budget_ms - LEAD_MS:
            self._end(request, "refused")
            return
        view.requests += 1
        costs, job = self.costs, Job(request, view)
        if view.node is request.entry:
            view.node.loop(costs.whole_ms - self._taking_in_ms, view.node.admit, job)
        else:
            way = view.round_trip_ms / 2, view.node.loop, costs.visit_ms, view.node.admit, job
            request.entry.loop(costs.entry_ms - self._taking_in_ms, self.after, *way)

    def deliver(self, job):
        job.request.entry.router.learn(GIST.model, job.compute_ms, job.view.step_ms(GIST.model))
        self._end(job.request, "on time" if job.view.node.region == job.request.entry.region else "on time elsewhere")

    @property
    def _taking_in_ms(self):
        """What is done once, however many nodes are tried. A hop is taken to cost both of its ends alike."""
        costs = self.costs
        return min(max((costs.whole_ms + costs.entry_ms - costs.visit_ms) / 2, 0), costs.whole_ms, costs.entry_ms)

    def _arrive(self, region, rate, until_ms):
        entered = self.draw.choice(self._moved[region]) if region in self._moved else region
        request = Request(self.now_ms, self.draw.choice(self.regions[entered]))
        request.entry.loop(self._taking_in_ms, self._set_out, request)
        self.after(self.budget_ms, self._end, request, "unreachable" if request.entry.is_dead else "missed")
        if (next_ms := self.now_ms + self.draw.expovariate(rate / 1000)) < until_ms:
            self.at(next_ms, self._arrive, region, rate, until_ms)

    def _set_out(self, request):
        entry = request.entry
        entry.me.requests = len(entry.jobs)
        request.route = entry.router.route(GIST, entry.views)
        self.try_next(Job(request, entry.me))

    def _end(self, request, outcome):
        if not request.outcome:
            request.outcome = outcome
            if request.passed_to:
                request.entry.widths.note(request.passed_to.pool, -1)
            self.outcomes[math.floor(request.at_ms / 500) / 2][outcome] += 1


def on_time(outcomes):
    return (outcomes["on time"] + outcomes["on time elsewhere"]) / outcomes.total()
