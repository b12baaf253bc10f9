"""Routers and schedulers together, in small simulated Grids. A node alone can answer about 180 requests a second."""

from tests.support.grid_simulator import Costs, GridSimulator, on_time

COSTS = Costs(rows=32, step_ms=1, row_ms=0.15, noise=0.1, whole_ms=1, entry_ms=0.7, visit_ms=0.9, follow_ms=1)


def test_a_region_keeps_budgets_at_a_load_at_which_a_node_alone_cannot():
    alone, region = (GridSimulator(COSTS, 1, nodes, 40).run(140 * nodes, 20 / nodes) for nodes in (1, 10))
    assert on_time(alone) < 0.97 < 0.99 < on_time(region)


def test_an_overloaded_region_refuses_and_does_not_miss():
    outcomes = GridSimulator(COSTS, 1, 8, 40).run(8 * 220, 1)
    assert (outcomes["refused"] > 100, outcomes["missed"] < 20, outcomes["on time"] > 8 * 110) == (True,) * 3, outcomes


def test_the_others_take_over_from_a_region_that_fails():
    grid = GridSimulator(COSTS, 4, 4, 80)
    grid.at(500, grid.fail, 1)
    grid.run(4 * 130, 2.5)
    before, during, after = (grid.outcomes[start] for start in (0, 0.5, 2))
    assert on_time(during) < 0.8 < 0.97 < min(on_time(before), on_time(after))
    assert after["on time elsewhere"] > 10 + before["on time elsewhere"]
