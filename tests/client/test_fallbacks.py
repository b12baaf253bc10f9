import signal
import subprocess
import sys
import time

import httpx
import pytest

from substrate import AsyncClient, BudgetError, Client, RequestError
from tests.support.checkpoints import RECITAL
from tests.support.servers import KEY, serving, until


def local():
    return "local"


def fallen_back(server, count):
    """Every trace, once `count` of them have had their report."""
    until(lambda: sum(trace["fell_back"] for trace in server.traces(1)) >= count)
    time.sleep(0.3)  # for any trace that should not be there
    return [(trace["outcome"], trace["fell_back"], trace["fallback_reason"]) for trace in server.traces(1)]


def test_an_answer_in_time_needs_no_fallback_and_a_mistake_is_never_hidden_by_one(server):
    with Client(api_key=KEY, base_url=server.url) as client:
        terms = {"temperature": 0, "budget_ms": 600_000, "fallback": local}
        assert client.generate("reciter", "a", **terms) == RECITAL
        assert "".join(client.stream("reciter", "a", token_budget_ms=9000, **terms)) == RECITAL
        with pytest.raises(RequestError, match="no model"):
            client.generate("other", "a", **terms)
        with pytest.raises(RequestError, match="key"):
            Client(api_key="wrong", base_url=server.url).generate("reciter", "a", **terms)
        for budget_ms in (0, -1, float("nan"), "300"):
            with pytest.raises(RequestError, match="budget_ms"):
                client.generate("reciter", "a", budget_ms=budget_ms, fallback=local)
        with pytest.raises(BudgetError, match="ms for a token") as caught:
            next(client.stream("reciter", "a", budget_ms=600_000, token_budget_ms=1e-4))
        assert caught.value.predicted_ms > 0


async def test_a_refusal_gives_the_fallback_and_one_trace(tiny):
    async def later():
        return "local"

    async def pieces():
        yield "lo"
        yield "cal"

    with serving(f"tiny={tiny}") as server:
        hopeless = {"model": "tiny", "input": "a", "token_budget_ms": 1e-4}
        with Client(api_key=KEY, base_url=server.url) as client:
            assert list(client.stream(**hopeless, fallback=local)) == ["local"]
            assert list(client.stream(**hopeless, fallback=lambda: iter("ab"))) == ["a", "b"]
        async with AsyncClient(api_key=KEY, base_url=server.url) as client:
            assert [piece async for piece in client.stream(**hopeless, fallback=later)] == ["local"]
            assert [piece async for piece in client.stream(**hopeless, fallback=pieces)] == ["lo", "cal"]
        assert fallen_back(server, 4) == [("refused", True, "refused")] * 4


async def test_a_frozen_server_gives_the_fallback_and_later_one_trace_for_each_call(tiny):
    with serving(f"tiny={tiny}") as server:
        client, other = Client(api_key=KEY, base_url=server.url), AsyncClient(api_key=KEY, base_url=server.url)
        client.generate("tiny", "a", max_tokens=1)
        server.process.send_signal(signal.SIGSTOP)
        terms = {"model": "tiny", "input": "a", "budget_ms": 100, "fallback": local}
        assert client.generate(**terms) == await other.generate(**terms) == next(client.stream(**terms)) == "local"
        server.process.send_signal(signal.SIGCONT)
        *late, first = fallen_back(server, 3)
        assert (first[:2], [each[1:] for each in late]) == (("answered", False), [(True, "late")] * 3)
        server.process.send_signal(signal.SIGSTOP)
        with pytest.raises(BudgetError):
            client.generate("tiny", "a", budget_ms=50)
        await other.close()


def test_reports_wait_out_a_killed_server(tiny, tmp_path):
    with serving(f"tiny={tiny}", "--data-dir", tmp_path) as server:
        client = Client(api_key=KEY, base_url=server.url)
    assert [client.generate("tiny", "a", budget_ms=ms, fallback=local) for ms in (5000, None)] == ["local"] * 2
    with pytest.raises(BudgetError, match="cannot reach"):
        client.generate("tiny", "a", budget_ms=5000)
    with serving(f"tiny={tiny}", "--data-dir", tmp_path, "--port", httpx.URL(server.url).port) as server:
        assert fallen_back(server, 2) == [("unreachable", True, "unreachable")] * 2


def test_a_script_that_forks_or_ends_at_once_still_gets_answers_and_reports(tiny):
    script = """
import os, sys, substrate
client = substrate.Client(api_key=sys.argv[1], base_url=sys.argv[2])
client.generate("tiny", "a", max_tokens=1)
if not os.fork():
    os._exit(not isinstance(client.generate("tiny", "a", max_tokens=1, budget_ms=30_000), str))
assert os.wait()[1] == 0
list(client.stream("tiny", "a", token_budget_ms=1e-4, fallback=str))
"""
    with serving(f"tiny={tiny}") as server:
        subprocess.run([sys.executable, "-c", script, KEY, server.url], check=True)
        assert [outcome for outcome, *_ in fallen_back(server, 1)] == ["refused", "answered", "answered"]


def test_a_report_goes_to_the_server_that_had_the_request(tiny, server):
    with serving(f"tiny={tiny}") as frozen, server.http() as other:
        client = Client(api_key=KEY, base_url=[frozen.url, server.url])
        frozen.process.send_signal(signal.SIGSTOP)
        assert client.generate("tiny", "a", budget_ms=100, fallback=local) == "local"
        assert client.generate("reciter", "a", temperature=0) == RECITAL
        time.sleep(0.5)
        frozen.process.send_signal(signal.SIGCONT)
        assert len(fallen_back(frozen, 1)) == 1
        assert other.get(f"/v1/traces/{frozen.traces(1)[0]['id']}").status_code == 404
