"""The overview, traces, usage and capacity."""

import re
import time
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from tests.console.user import (
    control,
    fact,
    figure,
    key_of,
    options,
    press,
    row,
    sign_in,
    visit,
    wait,
)
from tests.support.admin import bearer, complete, new_key, ok
from tests.support.servers import until


def test_a_missed_budget_is_found_among_the_traces(page, server):
    sign_in(page, at="playground", model="counter")
    control(page, "Budget (ms)").fill("2000")
    control(page, "turns").fill(str(2**62 + 1))
    with page.expect_response("**/infer") as missed:
        press(page, "Run")
    expect(page.get_by_role("alert")).to_contain_text("Missed its budget")
    assert missed.value.request.post_data_json["inputs"][0]["data"] == [2**62 + 1]

    server.trace(missed.value)
    visit(page, "Traces")
    control(page, "Outcome").select_option("missed")
    control(page, "Model").select_option("counter")
    page.reload()
    expect(control(page, "Model")).to_have_value("counter")
    expect(page.locator("tbody a")).to_have_text([id := missed.value.headers["x-request-id"]])
    page.get_by_role("link", name=id).click()
    expect(page.get_by_role("region", name="Timeline")).to_contain_text("accepted, and not finished in time")
    budget = page.get_by_role("group", name="Budget")
    bar, deadline = (budget.locator(name).bounding_box() for name in (".span", ".deadline"))
    assert bar["x"] + bar["width"] == pytest.approx(deadline["x"], abs=1)


def test_traces_come_a_page_at_a_time(page, server, http):
    key = key_of(http, "many")
    reports = [{"id": f"r{n}", "time": time.time() - 7200 + n} for n in range(30)]
    ok(http.post("/v1/traces/fallbacks", json={"data": reports}, headers=bearer(key)))
    sign_in(page, key, at="traces")
    expect(page.locator("tbody a")).to_have_text([f"r{n}" for n in range(29, 4, -1)])
    page.get_by_role("link", name="Older").click()
    expect(page.locator("tbody a")).to_have_text([f"r{n}" for n in range(4, -1, -1)])
    control(page, "Time").select_option("1h")
    expect(page.get_by_role("heading", name="No trace matches")).to_be_visible()
    page.goto("/console#/traces?since=soon")
    expect(page.get_by_role("alert")).to_contain_text("'soon' is not a time")
    page.goto("/console#/trace?id=nothing")
    expect(page.get_by_role("heading", name="No trace has this id")).to_be_visible()


def test_the_overview_counts_what_became_of_the_budgets(page, server, http):
    headers = bearer(key_of(http, "counted"))
    for n, budget_ms in enumerate([600_000, 600_000, 600_000, 0.01, None]):
        complete(http, "chat", headers | {"x-request-id": str(n)}, budget_ms=budget_ms)
    ok(http.post("/v1/traces/fallbacks", json={"data": [{"id": "3"}]}, headers=headers))
    until(lambda: all(trace["outcome"] != "unreachable" for trace in server.traces(5, tenant="counted")))
    sign_in(page, tenant="counted")
    figures = {"Requests": "5", "On time": "75%", "Refused": "1", "Missed or late": "0", "Fell back": "1"}
    for name, expected in figures.items():
        expect(figure(page, name)).to_have_text(expected)
    read = "bars => bars.map(bar => [bar.classList[1], bar.height.baseVal.value])"
    bars = until(lambda: page.locator("rect.bar").evaluate_all(read))
    good, warn, quiet = (sum(height for tone, height in bars if tone == each) for each in ("good", "warn", "quiet"))
    assert [good / warn, quiet / warn] == pytest.approx([3, 1], rel=0.01)
    page.get_by_role("group", name="Outcomes").press("End")
    expect(page.locator(".tip")).to_contain_text("On time")

    for by, name in (("Node", "dock-1"), ("Tenant", "counted"), ("Model", "chat")):
        press(page, by)
        expect(page.locator(".dense td:first-child")).to_have_text([name])
        expect(page.get_by_role("button", name=by, exact=True)).to_be_focused()
    for name, expected in {"No budget": "1", "Other errors": "0"}.items():
        expect(page.locator(f"td[data-name='{name}']")).to_have_text(expected)
    for leading in (page.locator("td[data-name='Fell back'] a"), page.get_by_role("link", name="Too slow")):
        leading.click()
        expect(row(page, "counted")).to_have_text([re.compile("Refused.*Fell back.*Too slow")])
        page.go_back()


def test_a_trace_is_found_whatever_the_filters_which_are_kept_and_learn_of_new_names(page, server, http):
    sign_in(page, at="traces", tenant="nobody", outcome="failed")
    expect(options(page, "Node")).to_contain_text(["All nodes"])
    response = complete(http, "chat", bearer(key_of(http, "newcomer")), temperature=-1)
    fault = server.trace(response)["fault"]
    wait(page, options(page, "Tenant").filter(has_text="newcomer"))
    control(page, "Request id").fill(response.headers["x-request-id"])
    press(page, "Find")
    for name, value in {"Tenant": "newcomer", "Parameter": "temperature", "Caller's address": "127.0.0.1"}.items():
        expect(fact(page, name)).to_have_text(value)
    expect(page.get_by_role("region", name="Timeline")).to_contain_text(fault, ignore_case=True)
    page.get_by_role("link", name="All traces").click()
    expect(control(page, "Tenant")).to_have_value("nobody")
    expect(control(page, "Outcome")).to_have_value("failed")


def test_the_last_24_hours_are_all_there_and_a_tap_reads_a_chart(page, http):
    reports = [{"id": str(late), "time": time.time() - 86_400 + late} for late in (-60, 60)]
    ok(http.post("/v1/traces/fallbacks", json={"data": reports}, headers=bearer(key_of(http, "yesterday"))))
    sign_in(page, tenant="yesterday", since="24h")
    expect(figure(page, "Requests")).to_have_text("1")
    expect(page.locator("rect.bar")).to_have_count(1)
    page.get_by_role("group", name="Outcomes").tap()
    expect(page.locator(".tip")).to_contain_text("Refused")


def test_nothing_is_drawn_on_another_figures_line_or_rounded_to_another_time(page):
    sign_in(page, at="nothing")
    lengths = page.evaluate("""async () => {
        const [{ chart }, { duration }] = await Promise.all(
            ["parts/chart", "format"].map((name) => import(`/console/${name}.js`)));
        const series = [0, 1, 5].map((value) => ({ tone: "ink", shape: "line", values: [value, null] }));
        document.querySelector("main").append(...chart({ times: [0, 60], series, write: String, log: true }));
        return [0, 59.6, 5400, 129600].map(duration);
    }""")
    assert lengths == ["0 seconds", "1 minute", "1 hour 30 minutes", "1 day 12 hours"]
    expect(page.locator(".plot circle")).to_have_count(3)
    zero, whole, more = page.locator(".plot circle").evaluate_all("dots => dots.map(dot => dot.cy.baseVal.value)")
    assert zero > whole > more
    expect(page.locator(".plot text").first).to_have_text("0")


def test_usage_names_its_keys_and_knows_today_and_the_parts_of_a_day(page, http):
    key = ok(new_key(http, "billed", name="line 3"))
    ok(complete(http, "chat", bearer(key["key"])))
    hour = until(lambda: ok(http.get("/v1/usage?tenant=billed&period=hour"))["data"])[0]["period"]
    sign_in(page, at="usage", tenant="billed", by="key", period="day")
    expect(row(page, key["id"])).to_contain_text("line 3")
    expect(options(page, "Key").filter(has_text=key["id"])).to_contain_text("line 3")
    for words, start in (("Today (UTC)", {"hour": 0}), ("This month (UTC)", {"day": 1, "hour": 0})):
        with page.expect_request(re.compile("/v1/usage.*since=")) as asked:
            control(page, "Time").select_option(label=words)
        since = float(re.search(r"since=(\d+)", asked.value.url)[1])
        assert since in [datetime.fromtimestamp(x, UTC).replace(**start).timestamp() for x in (hour, hour + 3600)]

    figures = dict.fromkeys(("requests", "input_tokens", "output_tokens", "cached_tokens", "cost"), 1)
    days = [figures | {"key": "k", "period": (time.time() // 86_400 - ago) * 86_400} for ago in (0, 1, 7)]
    days[2]["period"] -= 86_400 * (time.time() % 86_400 < 3600)  # in a day's first hour, the week began with a day
    page.route("**/v1/usage?*", lambda route: route.fulfill(json={"data": days}))  # the meter has only today
    control(page, "Time").select_option("7d")
    notes = [re.compile(rf"^[\d-]+{note}$") for note in ("So far", "", "Only from .*")]
    expect(page.locator("tbody td:first-child")).to_have_text(notes)


def test_capacity_is_asked_for_once_and_ends_in_the_servers_advice(page, server, http):
    server.trace(complete(http, "chat", bearer(key_of(http, "planner")), budget_ms=600_000))
    with page.expect_response("**/v1/capacity?since=24h") as replayed:
        sign_in(page, at="capacity")
    reply = replayed.value.json()
    expect(page.locator("main p").last).to_contain_text(reply["advice"], ignore_case=True)
    (chat,) = (each for each in reply["data"] if each["model"] == "chat")
    expect(page.get_by_role("table", name="chat: Nodes").locator("tbody tr")).to_have_count(len(chat["with_nodes"]))
    expect(page.get_by_role("table", name="By tenant")).to_contain_text("planner")
    expect(page.get_by_role("table", name="By node")).to_contain_text("dock-1")
    with page.expect_request("**/v1/capacity?*") as next_one:
        page.clock.fast_forward(120_000)
        control(page, "Time").select_option("15m")
    assert next_one.value.url.endswith("since=15m")


def test_a_report_that_lacks_a_nodes_records_says_so(page):
    missing = [{"node": "b", "reason": "unsent", "since": 1, "message": "b has unsent records"}]
    page.route("**/v1/traces?*", lambda route: route.fulfill(json={"data": [], "has_more": False, "missing": missing}))
    sign_in(page, at="traces")
    expect(page.locator(".gaps")).to_contain_text("b has unsent records.")
    page.get_by_role("link", name="Keys").click()
    expect(page.locator(".gaps")).to_be_empty()
