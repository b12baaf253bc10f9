"""Engines as real processes: several on one machine, and one that dies or freezes."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.adapters import make_adapter
from tests.support.admin import ok, refusal
from tests.support.servers import engines_of, serving, until

CORES = sorted(os.sched_getaffinity(0))[:2]
FIRST, SECOND = (f"cpu:{core}" for core in CORES)
ASKED = {"prompt": "a", "max_tokens": 5, "temperature": 0, "logprobs": 0}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    (config := folder / "site.toml").write_text(f"""
        device = ["{FIRST}", "{SECOND}"]
        models.first = {{source = "{tiny}", device = "{FIRST}"}}
        models.second = {{source = "{tiny}", device = "{SECOND}"}}
        models.both = "{tiny}"
        models.tuned = {{source = "{make_adapter(folder / "lora", tiny, strength=5)}", base = "first"}}
    """)
    with serving("--config", config) as server:
        yield server


@pytest.fixture
def http(server):
    with server.http() as http:
        yield http


def ask(http, model, **fields):
    return http.post("/v1/completions", json=ASKED | {"model": model} | fields)


def answers(http, *models):
    return [ok(ask(http, model))["choices"] for model in models]


def jobs(http):
    return float(http.get("/metrics").text.split("\nsubstrate_jobs ")[1].split()[0])


def test_each_group_of_cores_has_an_engine_that_stays_there_and_gives_the_same_bits(server, http, tiny):
    assert [engine.cpu_affinity() for engine in engines_of(server)] == [[core] for core in CORES]
    first, second, both, tuned = answers(http, "first", "second", "both", "tuned")
    assert first == second == both != tuned
    error = http.put("/v1/admin/models/m", json={"source": str(tiny), "device": "cuda"}).json()["error"]
    assert (error["param"], f"it has: {FIRST}, {SECOND}" in error["message"]) == ("device", True)


def test_a_deleted_model_leaves_no_file_open_in_its_engine(server, http, tiny):
    before = (engine := engines_of(server)[0]).num_fds()
    for _ in range(3):
        assert http.put("/v1/admin/models/brief", json={"source": str(tiny), "device": FIRST}).is_success
        until(lambda: ask(http, "brief").is_success)
        assert http.delete("/v1/admin/models/brief").is_success
    until(lambda: engine.num_fds() <= before)


def test_an_engine_that_dies_fails_only_its_own_requests_and_gets_its_models_back(server, http):
    before, (doomed, other) = answers(http, "first", "second", "both", "tuned"), engines_of(server)
    long = {"max_tokens": 2000, "ignore_eos": True, "n": 4}
    with ThreadPoolExecutor() as threads:
        lost, spared = (threads.submit(ask, http, model, **long) for model in ("first", "second"))
        until(lambda: jobs(http) == 8)
        doomed.kill()
        assert refusal(lost.result())[:2] == (503, "model_crashed")
        assert http.get("/readyz").is_success and answers(http, "both") == [before[2]]
        assert ok(spared.result())["usage"]["completion_tokens"] == 8000
    assert server.trace(lost.result())["outcome"] == "failed"
    until(lambda: all(row["resident"] for row in ok(http.get("/v1/admin/models"))["data"]))  # with no request for them
    assert answers(http, "first", "second", "both", "tuned") == before
    assert other in engines_of(server) and "\nsubstrate_engine_restarts 1.0" in http.get("/metrics").text


def test_a_frozen_engine_keeps_no_caller_past_its_deadline_and_no_page_afterwards(server, http):
    (frozen := engines_of(server)[0]).send_signal(signal.SIGSTOP)
    try:
        assert refusal(ask(http, "first", budget_ms=200))[:2] == (504, "budget_exceeded")
        assert refusal(ask(http, "first", budget_ms=0.01))[:2] == (503, "budget_unmeetable")  # nothing could accept it
        assert ask(http, "second").is_success
    finally:
        frozen.send_signal(signal.SIGCONT)
    assert ask(http, "first").is_success
    until(lambda: "\nsubstrate_cache_pages_held 0.0" in http.get("/metrics").text)


def test_engines_outlast_a_signal_to_all_and_end_with_the_front_end(server, http):
    for engine in (engines := engines_of(server)):
        engine.terminate()  # as systemd does, while running requests must still finish
    assert ask(http, "first").is_success and engines_of(server) == engines
    server.process.kill()
    until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in engines))
    with pytest.raises(httpx.TransportError):
        ask(http, "first")


def test_an_engine_loads_no_tokenizer_codec_or_protocol():
    jobs = "generate", "vision_language", "embed", "transcribe", "act", "segment", "tensors"
    modules = ", ".join(["substrate.server.engine", *(f"substrate.tasks.{kind}.job" for kind in jobs)])
    loaded = subprocess.check_output([sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"], text=True)
    assert not {"tokenizers", "minijinja", "PIL", "av", "aiohttp", "httpx", "grpc", "sqlite3"} & {*loaded.split()}


def test_no_process_starts_with_a_library_that_is_slow_to_import():
    code = "import sys, substrate.server.serve, substrate.server.engine; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert not {"ml_dtypes", "torch", "transformers", "triton"} & {*loaded.split()}
