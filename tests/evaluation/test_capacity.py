"""Forecasts against simulated nodes whose costs follow another law than the replay's."""

import asyncio
import dataclasses
import time

import pytest

from substrate.core.shares import Allotments
from substrate.core.traces import Trace
from substrate.evaluation import capacity as module
from substrate.evaluation.capacity import capacity
from substrate.evaluation.evaluation import Evaluation
from substrate.evaluation.traces import Retention
from tests.support.simulator import Simulator, poisson

START = time.time() - 3600
CHAT = {"prompt": 24, "outputs": 8, "budget_ms": 500}
EMBEDDING = {"prompt": 0, "outputs": 0, "queue": 2, "encoder_tasks": 1, "encoder_rows": 30, "budget_ms": 200}


def served(requests, nodes=1, model="m", node="n"):
    """Their traces, from so many nodes."""
    engines, weighed = [Simulator(seed, encoders=True) for seed in range(nodes)], {}
    for request in requests:
        for engine in engines:
            engine.run_until(request.at_ms)
        for engine in sorted(engines, key=lambda each: len(each.jobs)):
            queue, asked = engine.queues[request.queue], {request: (request.demand(), request.promise())}
            weighed[request] = engine.scheduler.estimate(engine.now_ms, queue, asked), engines.index(engine)
            if not engine.submit(request, queue).refusal:
                break
    for engine in engines:
        engine.run_out()

    def trace(n, request):
        (estimate, index), outcome = weighed[request], (*request.ends, "refused")[0]
        cause = "too_slow" if estimate.is_too_slow(request.budget_ms, None) else "busy"
        names = {"id": f"{model}{n}", "tenant": "t", "model": model, "node": f"{node}{index}"}
        names |= {
            "outcome": outcome,
            "on_time": outcome == "answered",
            "cause": None if outcome == "answered" else cause,
        }
        counts = {"output_tokens": len(request.output_times), "busy_ms": estimate.input_ms * (outcome != "refused")}
        times = {"time": START + request.at_ms / 1000, "budget_ms": request.budget_ms}
        return Trace(**names, **times, **counts, **dataclasses.asdict(estimate))

    return [trace(n, request) for n, request in enumerate(requests)]


def on_time(traces):
    return sum(trace.on_time for trace in traces) / len(traces)


@pytest.fixture
def report(tmp_path, monkeypatch):
    async def here(function, arguments, _):
        return function(*arguments)

    async def report(traces, since=None, until=None):
        for trace in traces:
            evaluation.record(trace, None)
        await evaluation.store.apply(lambda _: None)
        return await capacity(evaluation, since, until, {}, Allotments())

    monkeypatch.setattr(module.workers, "run", here)
    evaluation = Evaluation(tmp_path, Retention(86400, 2**30), "n")
    yield lambda *arguments: asyncio.run(report(*arguments))
    asyncio.run(evaluation.close())


@pytest.mark.parametrize(("rate", "kind", "work"), [(90, CHAT, 3000), (220, EMBEDDING, 1200)])
def test_it_foresees_what_a_second_node_and_longer_budgets_give(report, monkeypatch, rate, kind, work):
    """With little work allowed, it replays windows and not the whole."""
    monkeypatch.setattr(module, "_WORK", work)
    monkeypatch.setattr(module, "_IN_A_GRID", 1)  # these nodes pass requests on for nothing
    (row,) = report(one := served(poisson(rate, 6, **kind))).data
    assert row.on_time == pytest.approx(on_time(one), abs=1e-3)
    assert row.with_nodes[1].on_time == pytest.approx(on_time(served(poisson(rate, 6, **kind), 2)), abs=0.1)
    longer = served(poisson(rate, 6, **kind | {"budget_ms": 2 * kind["budget_ms"]}))
    assert row.with_budgets[1].on_time == pytest.approx(on_time(longer), abs=0.1)
    assert row.with_nodes[1].on_time > row.on_time + 0.15
    enough = next(each for each in row.with_nodes if each.on_time >= 0.99)
    assert row.advice.startswith(f"{module._NUMBERS[enough.nodes - 1]} more node")


def test_it_says_when_no_node_would_help(report):
    hopeless = served(poisson(5, 4, **CHAT | {"budget_ms": 100}), model="slow")
    limited = [dataclasses.replace(x, id=f"~{x.id}", model="capped", cause="limit") for x in hopeless[:5]]
    found = report(hopeless + limited + served(poisson(2, 4, **CHAT), model="well", node="other"))
    assert {row.model: row.advice for row in found.data} == {
        "capped": "no number of nodes helps: a key's limit refuses these requests",
        "slow": "no number of nodes helps: this budget is under the model's time alone; "
        "budgets 1.5 times as long would keep 100%",
        "well": "100% were on time, so no more nodes are needed",
    }
    assert found.advice.startswith("for slow, no number")


def test_a_few_engines_stand_for_a_large_grid(report, monkeypatch):
    monkeypatch.setattr(module, "_WORK", 800)
    (row,) = report(served(poisson(700, 2.5, **EMBEDDING), 12)).data
    assert row.with_nodes[0].nodes == 12
    assert row.with_nodes[0].on_time == pytest.approx(row.on_time, abs=0.1)
    assert row.with_nodes[-1].on_time > 0.97 > row.on_time


def test_windows_are_spread_over_a_short_burst_and_a_report_comes_out_the_same_twice(report, monkeypatch):
    windows, replay = [], module.replay
    monkeypatch.setattr(module, "_WORK", 1600)
    monkeypatch.setattr(module, "replay", lambda window, *more: windows.append(window) or replay(window, *more))
    first = report(served(poisson(450, 10, **EMBEDDING), 8), *(day := (START - 80_000, START + 3000))).data
    ends = [window.traces[-1].time - START for window in windows]
    assert max(ends) - min(ends) > 3
    assert report([], *day).data == first


def test_only_the_period_is_replayed(report):
    hopeless = served(poisson(5, 4, **CHAT | {"budget_ms": 100}))
    earlier = [dataclasses.replace(x, id=f"~{x.id}", time=x.time - 100) for x in served(poisson(90, 1.5, **CHAT))]
    (row,) = report(earlier + hopeless, START - 1).data
    assert [each.on_time for each in row.with_nodes] == [0, 0]
    assert not report([], None, 0).data


def lost(count, **facts):
    facts = {"tenant": "t", "model": "m", "node": "n", "outcome": "refused", "on_time": False, "budget_ms": 99} | facts
    return [Trace(id=f"{facts['outcome']}{facts.get('cause')}{n}", time=START + n, **facts) for n in range(count)]


def test_it_blames_no_cause_that_explains_little_and_foresees_nothing_without_estimates(report):
    unbudgeted = lost(30, cause="limit", on_time=None, budget_ms=None)
    (row,) = report(lost(9, cause="busy") + lost(1, cause="too_slow") + unbudgeted).data
    assert (row.with_nodes, row.advice) == ([], "0% were on time; these traces have no estimates to replay")


def test_many_tenants_of_many_models_do_not_pass_the_reports_limit(report, monkeypatch):
    monkeypatch.setattr("substrate.evaluation.report.MAX_ROWS", 3)
    traces = [x for m in "ab" for t in "cd" for x in lost(1, model=m, tenant=t, outcome="answered", on_time=True)]
    assert [each.requests for each in report(traces).tenants] == [2, 2]


def test_an_output_that_costs_next_to_nothing_does_not_stretch_a_prompt(report):
    estimate = {"step_ms": 2, "input_ms": 900, "output_ms": 1e-4, "booked_outputs": 4, "cache_part": 0}
    (row,) = report(lost(4, cause="too_slow", budget_ms=800, **estimate)).data
    assert [row.with_nodes[0].on_time, row.with_budgets[-1].on_time] == [0, 1]
