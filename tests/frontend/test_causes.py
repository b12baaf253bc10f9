"""Every refusal and miss has a cause, and no invalid request's trace has the caller's words."""

import asyncio

import pytest

from substrate.api.decoding import decode_json
from substrate.api.rest.retention import RetentionTerms
from substrate.core.budget import Budget
from substrate.core.errors import BudgetError, Failure, RequestError, SubstrateError, superseded
from substrate.core.requests import Usage
from substrate.core.traces import Estimate
from substrate.engine.scheduler.jobs import Verdict
from substrate.frontend import promises
from substrate.frontend.call import Call
from substrate.frontend.tracing import trace_of
from tests.support.servers import eventually, serving_here

QUICK, SLOW = Estimate(5, 10, 1, 4, 0), Estimate(5, 10, 1, 40, 0)


def traced(error, **facts):
    """As at the node that the request entered."""
    vars(call := Call()).update(budget=Budget(100), **facts)
    return trace_of(call, "n", Failure.of(error(call)).as_error())[0]


@pytest.mark.parametrize(
    ("verdict", "cause"),
    [
        (Verdict("time", 200, True, estimate=QUICK), "busy"),
        (Verdict("time", 200, False, estimate=QUICK), "too_slow"),
        (Verdict("time", 900, True, estimate=SLOW), "too_slow"),
        (Verdict("share", 900, estimate=SLOW), "too_slow"),
        (Verdict("share", 50, estimate=QUICK), "share"),
        (Verdict("pages", 50, True, estimate=QUICK), "cache"),
        (Verdict("queue"), "busy"),
        (Verdict("unmeasured"), "not_ready"),
    ],
)
def test_a_refusal_has_its_true_cause(verdict, cause):
    trace = traced(lambda call: promises.refusal(verdict, call))
    assert (trace.outcome, trace.cause) == ("refused", cause)


def test_a_miss_is_too_slow_only_if_it_had_the_device_to_itself():
    arrived = {"arrived_ms": Call().arrived_ms - 10_000}
    causes = [traced(lambda _: BudgetError("late"), busy_ms=ms, **arrived).cause for ms in (9900, 2000)]
    assert causes == ["too_slow", "busy"]


def test_a_budget_spent_before_admission_is_too_slow_only_if_no_other_call_was_in_flight():
    arrived_ms = Call().arrived_ms - 10_000
    causes = [
        traced(lambda call: promises.spent("reading", call.budget, promises.cause_of_spending(call)), **facts).cause
        for facts in ({"arrived_ms": arrived_ms, "alone_since_ms": x} for x in (arrived_ms, arrived_ms + 8000, None))
    ]
    assert causes == ["too_slow", "busy", "busy"]


def test_a_frame_that_was_both_replaced_and_refused_is_traced_as_its_caller_was_told():
    (call := Call()).end(superseded())
    assert trace_of(call, "n", promises.refusal(Verdict("queue"), call))[0].outcome == "refused"


def test_partial_words_are_billed_unless_the_server_fails():
    errors = BudgetError("late"), BudgetError("no", code="budget_unmeetable"), SubstrateError("a fault")
    vars(call := Call()).update(budget=Budget(100), partial_usage=(words := Usage(50, 3)))
    assert [trace_of(call, "n", error)[1] for error in errors] == [words, words, None]


@pytest.mark.parametrize("body", [b'{"SECRET": 1}', b'{"SECRET": NaN}', b'{"keep_content": ["SECRET"]}', b"SECRET"])
def test_an_invalid_request_leaves_none_of_its_words(body):
    with pytest.raises(RequestError) as raised:
        decode_json(body, RetentionTerms)
    trace = traced(lambda _: raised.value)
    assert trace.fault and "SECRET" not in repr(trace)


@pytest.mark.parametrize(("given", "kept"), [("tools['SECRET'].a", "tools"), ("a SECRET", None), ("a" * 99, None)])
def test_an_upstreams_param_is_kept_only_as_far_as_it_is_a_name(given, kept):
    assert traced(lambda _: RequestError("no", param=given)).param == kept


async def test_a_server_tells_a_busy_device_from_a_limit_and_a_hopeless_budget(tiny):
    async with serving_here(tiny=tiny) as inside:

        async def ask(id, headers=(), **fields):
            body = {"model": "tiny", "prompt": "x", "max_tokens": 3, "ignore_eos": True} | fields
            await inside.http.post("/v1/completions", json=body, headers={"x-request-id": id, **dict(headers)})
            trace = await inside.trace(id)
            return trace["outcome"], trace["cause"]

        made = await inside.http.post("/v1/admin/keys", json={"tenant": "t", "tokens_per_minute": 2})
        assert await ask("limited", {"Authorization": f"Bearer {made.json()['key']}"}) == ("refused", "limit")
        paced = {"stream": True, "token_budget_ms": 1e-4}
        assert await ask("hopeless", **paced) == ("refused", "too_slow")
        inside.device.endless = True
        assert await ask("alone", budget_ms=600) == ("missed", "too_slow")
        inside.device.gate.clear()
        first = asyncio.create_task(ask("first"))
        await eventually(lambda: inside.device.waiting)
        assert (await ask("behind", budget_ms=1000))[1] == "busy"
        inside.device.gate.set()
        assert await first == ("answered", None)
        (row,) = (await inside.http.get("/v1/report")).json()["data"]
        assert {x: n for x, n in row["causes"].items() if n} == {"limit": 1, "too_slow": 2, "busy": 1}
        assert row["unbudgeted"] == 1
