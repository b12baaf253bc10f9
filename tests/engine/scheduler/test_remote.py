"""The scheduler of an upstream, against a simulated server whose steps slow down as its batch grows."""

import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from substrate.core.shares import Allotments
from substrate.engine.scheduler.jobs import Promise
from substrate.engine.scheduler.latency import Latency
from substrate.engine.scheduler.remote import Flight, Remote

OUTPUTS = 20


class Simulation:
    def __init__(self, per_sequence_ms, **allotments):
        self.remote, self.now, self.running, self.slowdown = Remote(Allotments(**allotments)), 0.0, [], 1
        self._per_sequence_ms, self._random = per_sequence_ms, random.Random(0)
        self.budget_ms = 4 * OUTPUTS * self.step_ms(1)
        self.offer_best_effort()
        self.run(0, 2)

    def step_ms(self, load):
        return (10 + self._per_sequence_ms * load) * self.slowdown

    def offer_best_effort(self):
        assert not self.remote.admit(self.now, Flight(1, 10)).refusal

    def run(self, per_second, seconds):
        counts, end_ms, owed = Counter(), self.now + 1000 * seconds, 0.0
        while self.now < end_ms:
            self.running += self.remote.take_sendable(self.now)
            self.now += (ms := self.step_ms(len(self.running)) * self._random.uniform(0.9, 1.1))
            for flight in list(self.running):
                self._advance(flight, counts)
            owed += per_second * ms / 1000
            while owed > 0:
                owed -= self._random.expovariate(1)
                flight = Flight(1, 10, Promise(self.now, self.now + self.budget_ms, OUTPUTS, 0, None))
                if self.remote.admit(self.now, flight).refusal:
                    counts["refused"] += 1
                else:
                    self.running.append(flight)
        return counts

    def _advance(self, flight, counts):
        if not (late := flight.promise and self.now > flight.promise.due_ms):
            self.remote.note_outputs(self.now, flight, flight.outputs + 1)
        if late or flight.outputs == OUTPUTS:
            counts["missed" if late else "kept" if flight.promise else "best effort"] += 1
            self.running.remove(flight)
            self.remote.end(self.now, flight)

    @property
    def capacity(self):
        """Requests a second, at the greatest load that is on time."""
        load = max(n for n in range(1, 999) if OUTPUTS * self.step_ms(n) <= self.budget_ms)
        return 1000 * load / (OUTPUTS * self.step_ms(load))


@pytest.mark.parametrize("per_sequence_ms", [0.5, 3, 20])
@pytest.mark.parametrize("load", [2, 5])
def test_overload_is_refused_and_what_is_accepted_is_on_time(per_sequence_ms, load):
    simulation = Simulation(per_sequence_ms)
    counts = simulation.run(load * simulation.capacity, 60)
    assert counts["missed"] <= 0.01 * counts["kept"]
    assert counts["kept"] >= 0.75 * 60 * simulation.capacity


def test_a_light_load_is_served_whole():
    simulation = Simulation(0.5)
    counts = simulation.run(0.4 * simulation.capacity, 60)
    assert counts["refused"] + counts["missed"] <= 0.01 * counts["kept"]


def test_it_follows_an_upstream_that_slows_down_and_recovers():
    simulation = Simulation(1)
    simulation.run(rate := 2 * simulation.capacity, 30)
    for simulation.slowdown, settling_s in [(2, 15), (1, 90)]:
        simulation.run(rate, settling_s)
        counts = simulation.run(rate, 30)
        assert counts["missed"] <= 0.02 * counts["kept"]
        assert counts["kept"] >= 0.6 * 30 * simulation.capacity


def test_best_effort_work_waits_for_promises_and_is_not_starved_by_them():
    simulation = Simulation(3)
    simulation.run(rate := 3 * simulation.capacity, 20)
    for _ in range(20):
        simulation.offer_best_effort()
    counts = simulation.run(rate, 60)
    assert counts["best effort"] == 20
    assert counts["missed"] <= 0.01 * counts["kept"]


def test_nothing_is_promised_of_an_upstream_that_has_never_answered():
    assert Remote(Allotments()).admit(0, Flight(1, 10, Promise(0, 10**6, 1, 0, None))).refusal == "unmeasured"


def test_a_flood_leaves_the_load_at_which_a_reserving_tenant_is_on_time():
    simulation = Simulation(3, reserved={"robots": 0.3})
    simulation.run(rate := 3 * simulation.capacity, 20)
    refusals = []
    for _ in range(30):
        due_ms = simulation.now + 0.7 * simulation.budget_ms
        flight = Flight(1, 10, Promise(simulation.now, due_ms, OUTPUTS, 0, None), "robots")
        refusals.append(simulation.remote.admit(simulation.now, flight).refusal)
        simulation.running += [flight] * (not refusals[-1])
        assert simulation.run(rate, 2)["kept"] > 1
    assert not any(refusals[1:])  # its first tells what it needs


def test_waiting_work_is_sent_in_turn_by_tenant():
    remote = Remote(Allotments())
    for share in "aaab":
        remote.admit(0, Flight(1, 10, share=share))
    assert [flight.share for flight in remote.take_sendable(0)] == list("abaa")


@given(st.lists(st.floats(1, 500), min_size=1, max_size=60), st.floats(0, 50), st.floats(0, 5), st.floats(1, 1000))
def test_a_pace_that_grows_in_a_line_is_never_underestimated(loads, fixed_ms, each_ms, asked):
    latency = Latency()
    for load in loads:
        latency.learn_pace(0, load, fixed_ms + each_ms * load)
    assert latency.speed(0, asked).pace_ms >= 0.9 * (fixed_ms + each_ms * asked)
