"""Traces, fallback reports, the report and the metrics, over HTTP."""

import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.servers import serving

ASK = {"model": "tiny", "prompt": "SECRET", "max_tokens": 3, "ignore_eos": True}
REQUESTS = {
    "plain": (ASK, "answered", None),
    "kept": (ASK | {"budget_ms": 600_000}, "answered", True),
    "streamed": (ASK | {"budget_ms": 600_000, "stream": True}, "answered", True),
    "hopeless": (ASK | {"budget_ms": 0.01}, "refused", False),
    "typo": (ASK | {"model": "tinny"}, "invalid", None),
    "malformed": ({"prompt": ["SECRET", {}]}, "invalid", None),
}


@pytest.fixture(scope="module")
def traced(tiny):
    with serving(f"tiny={tiny}", "--node", "n1") as server, server.http() as http:
        for id, (body, *_) in REQUESTS.items():
            http.post("/v1/completions", json=body, headers={"x-request-id": id})
        for path in ("/healthz", "/v1/models", "/v1/traces", "/metrics", "/nowhere"):
            http.get(path)
        http.post("/v1/completions", json=ASK, headers={"Authorization": "Bearer wrong"})
        server.traces(len(REQUESTS))
        yield http


def ids(http, **query):
    return [trace["id"] for trace in http.get("/v1/traces", params=query).json()["data"]]


def test_each_inference_request_has_one_trace_and_nothing_else_has_any(traced):
    response = traced.get("/v1/traces")
    seen = [(t["id"], t["outcome"], t["on_time"], t["fell_back"], t["node"]) for t in response.json()["data"]]
    assert seen[::-1] == [(id, outcome, on_time, False, "n1") for id, (_, outcome, on_time) in REQUESTS.items()]
    assert "SECRET" not in response.text


def test_a_trace_has_the_requests_figures(traced):
    trace = traced.get("/v1/traces/kept").json()
    assert (trace["model"], trace["kind"], trace["tenant"], len(trace["version"])) == ("tiny", "generate", "admin", 12)
    assert (trace["budget_ms"], trace["input_tokens"], trace["output_tokens"]) == (600_000, 7, 3)
    assert 0 <= trace["queue_ms"] <= trace["first_token_ms"] <= trace["latency_ms"]
    assert trace["predicted_ms"] > 0
    assert time.time() - 600 < trace["time"] < time.time()
    assert traced.get("/v1/traces/other").status_code == 404


def test_a_trace_says_why_in_our_own_words(traced):
    def why(id):
        return [traced.get(f"/v1/traces/{id}").json()[name] for name in ("cause", "param", "fault", "address")]

    assert why("kept") == [None] * 4
    assert why("typo") == [None, "model", "there is no such model", "127.0.0.1"]
    assert why("malformed") == [None, "prompt", "it has the wrong type", "127.0.0.1"]
    assert ids(traced, cause=why("hopeless")[0]) == ids(traced, on_time="false") == ["hopeless"]
    assert ids(traced, fell_back="true") == []


def test_capacity_has_the_time_that_the_traces_took(traced):
    found, traces = traced.get("/v1/capacity").json(), traced.get("/v1/traces").json()["data"]
    busy_s = pytest.approx(sum(trace["busy_ms"] for trace in traces) / 1000, abs=0.002)
    assert [row["busy_s"] for name in ("data", "tenants", "nodes") for row in found[name]] == [busy_s] * 3
    assert (found["data"][0]["on_time"], found["advice"].partition(":")[0]) == (0.6667, "no number of nodes helps")
    assert traced.get("/v1/capacity?since=2999-01-01").json()["data"] == []


def test_traces_are_paged_and_filtered(traced):
    assert ids(traced, limit=2) == ["malformed", "typo"]
    assert ids(traced, limit=2, after="typo") == ["hopeless", "streamed"]
    assert ids(traced, model="tiny", outcome="refused") == ["hopeless"]
    assert ids(traced, model="' OR 1 = 1 --") == ids(traced, since="2999-01-01") == []
    assert ids(traced, since="1h") == ids(traced, since="2020-01-01T00:00:00 01:00") == ids(traced)
    assert ids(traced, since=traced.get("/v1/traces/typo").json()["time"]) == ["malformed", "typo"]


@pytest.mark.parametrize(
    "query",
    [
        "limit=0",
        "limit=1001",
        "limit=x",
        "limit=0000000015000",
        "outcome=lost",
        "cause=fate",
        "on_time=perhaps",
        "since=soon",
        "since=nan",
        "since=1767225600000",
        "after=x",
        "key=key_0123",
        "model=a&model=b",
    ],
)
def test_a_wrong_filter_is_named(traced, query):
    response = traced.get(f"/v1/traces?{query}")
    assert (response.status_code, response.json()["error"]["param"]) == (400, query.partition("=")[0])


@pytest.mark.parametrize(
    "route", ["traces/typo", "report", "capacity", "usage", "contents", "admin/keys", "admin/audit"]
)
def test_no_route_passes_over_a_filter_that_it_does_not_know(traced, route):
    response = traced.get(f"/v1/{route}?tennant=other")
    assert (response.status_code, response.json()["error"]["param"]) == (400, "tennant")


def test_the_report_and_the_metrics_count_them(traced):
    rows = {row["model"]: row for row in traced.get("/v1/report").json()["data"]}
    assert [rows["tiny"][name] for name in ("offered", "budgeted", "on_time", "refused", "missed")] == [4, 3, 2, 1, 0]
    (row,) = traced.get("/v1/report?by=tenant,node").json()["data"]
    assert (row["tenant"], row["node"], row["offered"], row["invalid"]) == ("admin", "n1", 6, 2)
    assert [traced.get(f"/v1/report?{query}").status_code for query in ("by=prompt", "period=0s")] == [400, 400]

    families = text_string_to_metric_families(traced.get("/metrics").text)
    samples = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    assert (
        samples["substrate_requests_total", "tiny", "answered"]
        == samples["substrate_latency_seconds_count", "tiny"]
        == 3
    )
    assert samples["substrate_requests_total", "", "invalid"] == samples["substrate_budgets_total", "tiny", "true"] == 2
    assert samples["substrate_cache_pages_held",] == 0


def test_a_fallback_report_is_stored_before_it_is_acknowledged_and_safe_to_repeat(http):
    report = {"id": "never/came", "time": "2026-12-01T08:00:00Z", "model": "tiny", "budget_ms": 50, "reason": "late"}
    for _ in range(2):
        assert http.post("/v1/traces/fallbacks", json={"data": [report | {"time": time.time() - 9}]}).is_success
    trace = http.get("/v1/traces/never%2Fcame").json()
    assert (trace["outcome"], trace["fell_back"], trace["on_time"]) == ("unreachable", True, False)
    assert ids(http, outcome="unreachable").count("never/came") == 1
    for wrong in ({"id": ""}, {"time": "yesterday"}, {"budget_ms": -1}, {"reason": "x" * 201}):
        assert http.post("/v1/traces/fallbacks", json={"data": [report | wrong]}).status_code == 400
