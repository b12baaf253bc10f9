"""The probe, its records, and what /status makes of them."""

import asyncio
import contextlib
import time

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from substrate.evaluation.objective import standing
from substrate.evaluation.uptime import Uptime
from substrate.frontend import prober
from substrate.registry.listing import Listing
from tests.support.admin import new_key, ok, rows
from tests.support.servers import eventually, named, serving, serving_here, until

NOW = 20_000 * 1440 + 700  # a minute since 1970


def days_of(first, down):
    """Up from `first` to the last minute, but for those."""
    bits = (1 << NOW - first) - 1 - sum(1 << minute - first for minute in down) << first % 1440
    days = {day: bits >> (day - first // 1440) * 1440 & (1 << 1440) - 1 for day in range(first // 1440, 20_001)}
    return {day: minutes for day, minutes in days.items() if minutes}


@given(st.integers(1, 100 * 1440), st.sets(st.integers(1, 100 * 1440), max_size=30), st.integers(0, 3000))
def test_every_minute_without_a_record_since_the_first_is_down(age, gaps, silence):
    first, end = NOW - age, NOW + silence
    down = {NOW - gap for gap in gaps if gap < age}
    found = standing(days_of(first, down), end * 60 + 30)
    down |= set(range(NOW, end))
    assert (found.since, found.minutes) == (first * 60, min(end - first, 43_200))
    assert found.down_minutes == sum(minute >= end - 43_200 for minute in down)
    assert found.error_budget_left_minutes == pytest.approx(4.32 - found.down_minutes)
    assert 0 <= 100 * (1 - found.down_minutes / found.minutes) - found.uptime_percent + 1e-9 < 0.00011
    shown = range(end // 1440 - 89, end // 1440 + 1)
    assert [day.down_minutes for day in found.days] == [sum(x // 1440 == day for x in down) for day in shown]


def test_an_outage_of_three_minutes_is_on_the_page_and_in_the_json_and_no_tenant_is(tiny, tmp_path):
    now = int(time.time() // 60)
    with contextlib.closing(Uptime(tmp_path)) as uptime:
        for minute in {*range(now - 3000, now + 30)} - {now - 9, now - 8, now - 7}:
            uptime.note_up("default", minute)
    with serving(f"hidden={tiny}", "--data-dir", tmp_path, "--node", "hidden") as server, server.http() as http:
        ok(new_key(http, "hidden"))
        (region,) = ok(reply := httpx.get(f"{server.url}/status"))["regions"]
        assert (region["up"], region["down_minutes"], region["error_budget_left_minutes"]) == (True, 3, 1.32)
        page = httpx.get(f"{server.url}/status", headers={"Accept": "text/html"}).text
        assert "Serving in every region" in page and ">3 min<" in page and ">1.32 min<" in page
        assert "hidden" not in page + reply.text
        assert 'substrate_error_budget_left_seconds{region="default"} 79.2' in http.get("/metrics").text


def test_a_new_server_is_probed_at_once_and_that_is_no_use_of_it(every_kind):
    with serving(*named({"arm": every_kind["arm"]})) as server, server.http() as http:
        assert until(lambda: ok(http.get("/status"))["regions"][0]["uptime_percent"]) == 100
        assert not ok(http.get("/v1/traces"))["data"] + ok(http.get("/v1/usage"))["data"]


async def test_the_probe_runs_a_step_of_any_kind(every_kind):
    for name, source in every_kind.items():
        async with serving_here(**{name: source}) as inside:
            engine, before = inside.model(name).runners[0], inside.device.steps
            engine._probed_ms = -1e9  # an ONNX model was measured just now, and so would not be again
            assert await inside.node.probe()
            assert inside.device.steps > before, name


async def test_only_minutes_in_which_the_device_answers_are_up(tiny, monkeypatch):
    monkeypatch.setattr(prober, "MINUTE_S", 0.2)
    async with serving_here(m=tiny) as inside:
        probe, days = inside.site.prober, inside.site.uptime.days["default"]
        running = asyncio.create_task(probe.run())
        await eventually(lambda: days)
        inside.device.gate.clear()
        await eventually(lambda: inside.device.waiting and not probe.was_answered)
        before, probe.was_answered = dict(days), True
        await eventually(lambda: not probe.was_answered)
        assert days == before and inside.job_count <= 1
        inside.device.gate.set()
        await eventually(lambda: days != before)
        running.cancel()


async def test_the_probe_neither_keeps_a_model_resident_nor_loads_one(tiny, monkeypatch):
    monkeypatch.setattr(prober, "MINUTE_S", 0.1)
    async with serving_here(m=Listing(str(tiny), idle=1)) as inside:
        running = asyncio.create_task(inside.site.prober.run())
        await eventually(lambda: not inside.node.catalog.served["m"].loaded)
        before = dict(days := inside.site.uptime.days["default"])
        await eventually(lambda: days != before)
        assert not rows(await inside.http.get("/v1/admin/models"))["m"]["resident"]
        running.cancel()


@pytest.mark.full
def test_a_server_that_is_really_stopped_for_three_minutes_shows_that(tiny, tmp_path):
    with serving(f"m={tiny}", "--data-dir", tmp_path) as server, server.http() as http:
        until(lambda: ok(http.get("/status"))["regions"][0]["since"])
        server.stop()
    time.sleep(180)
    with serving(f"m={tiny}", "--data-dir", tmp_path) as server, server.http() as http:
        time.sleep(65 - time.time() % 60)
        (region,) = ok(http.get("/status"))["regions"]
    assert region["down_minutes"] in (3, 4) and region["minutes"] == region["down_minutes"] + 2
