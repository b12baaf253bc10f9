"""`substrate serve` as an operator meets it."""

import contextlib
import json
import os
import shutil
import signal
import socket
import stat
import subprocess
import time

import httpx
import psutil
import pytest

from substrate.core.errors import SetupError
from substrate.core.sizes import parse_size
from substrate.server.settings import parse_models
from tests.support.checkpoints import RECITAL, make_checkpoint
from tests.support.grids import free_ports
from tests.support.servers import COMMAND, engines_of, resident_bytes, run_command, serving

LONG = {"model": "tiny", "prompt": "a", "max_tokens": 2000, "n": 16, "ignore_eos": True, "stream": True}


def test_sigterm_lets_running_requests_finish_and_refuses_new_ones(tiny):
    with serving(f"tiny={tiny}") as server, server.http() as http:
        with http.stream("POST", "/v1/completions", json=LONG | {"logprobs": 20}) as running:  # too much to buffer
            server.process.send_signal(signal.SIGTERM)
            server.wait_for("stopping")
            assert (http.get("/readyz").status_code, http.get("/healthz").status_code) == (503, 200)
            assert http.post("/v1/completions", json=LONG).status_code == 503
            body = running.read()
        assert body.count(b'"finish_reason":"length"') == 16
        assert body.endswith(b"[DONE]\n\n")
        assert server.process.wait() == 0


def test_a_second_signal_ends_streams_with_an_error(tiny):
    with serving(f"tiny={tiny}") as server, server.http() as http:
        with http.stream("POST", "/v1/completions", json=LONG | {"logprobs": 20}) as running:
            server.process.send_signal(signal.SIGINT)
            server.wait_for("stopping")
            server.process.send_signal(signal.SIGINT)
            assert "error" in json.loads(running.read().rpartition(b"data: ")[2])
        assert server.process.wait() == 0


def test_while_it_compiles_it_is_alive_but_not_ready_and_a_signal_ends_it(tiny, tmp_path):
    stuck = tmp_path / "cc"
    stuck.write_text("#!/bin/sh\nwhile kill -0 $PPID; do sleep 0.1; done\n")
    stuck.chmod(0o755)
    with serving(f"tiny={tiny}", until="compiling", CC=str(stuck)) as server, server.http() as http:
        assert (http.get("/healthz").status_code, http.get("/readyz").status_code) == (200, 503)
        assert http.post("/v1/completions", json=LONG).json()["error"]["code"] == "model_loading"
        assert http.get("/v1/admin/models").json()["data"][0]["progress"]["activity"] == "compiling"
        server.process.terminate()
        assert server.process.wait() == 0
        assert "Traceback" not in server.log.read_text()


def test_a_second_server_on_a_data_folder_is_refused_until_the_first_is_killed_though_its_child_lives(tiny, tmp_path):
    def files():
        return {path.name: (path.stat().st_mtime_ns, path.read_bytes()) for path in data.iterdir()}

    (stuck := tmp_path / "cc").write_text("#!/bin/sh\nwhile kill -0 $PPID; do sleep 0.1; done\n")
    stuck.chmod(0o755)
    with serving(f"m={tiny}", "--data-dir", data := tmp_path / "data", until="compiling", CC=str(stuck)) as first:
        (builder,) = {*psutil.Process(first.process.pid).children()} - {*engines_of(first)}
        first.process.send_signal(signal.SIGSTOP)
        (tmp_path / "link").symlink_to(data)
        before, second = files(), run_command("serve", "--port", 0, "--data-dir", tmp_path / "link")
        assert (second.returncode, files()) == (1, before)
        assert second.stderr.startswith(f"error: another server is using {tmp_path / 'link'}; stop it")
    try:
        with serving("--data-dir", data):
            assert builder.is_running()
    finally:
        builder.kill()


def test_commands_that_come_before_the_server_answers_or_has_its_models_wait(reciter, tmp_path):
    def start(*words):
        process = subprocess.Popen([*COMMAND, *map(str, words)], env=environment, stdout=-1, stderr=-1, text=True)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    # The server cannot read its config, nor then compile, until this test writes into a pipe.
    os.mkfifo(config := tmp_path / "site.toml")
    os.mkfifo(go := tmp_path / "go")
    script = f'#!/bin/sh\n[ -p {go} ] && cat {go} && rm {go}\nexec gcc "$@" -O0 -DINLINE=static\n'
    (compiler := tmp_path / "cc").write_text(script)
    compiler.chmod(0o755)
    (port,), environment = free_ports(1), os.environ | {"CC": str(compiler), "XDG_STATE_HOME": str(tmp_path)}
    environment["SUBSTRATE_BASE_URL"] = f"http://127.0.0.1:{port}"
    assert "no server runs there yet" in run_command("chat", "--model", "m", "Hello", **environment).stderr
    with contextlib.ExitStack() as stack:
        start("serve", f"m={reciter}", "--config", config, "--port", port, "--grpc-port", 0, "--data-dir", tmp_path)
        with config.open("w"):
            keys, first = start("keys", "add", "t"), start("chat", "--max-tokens", 2, "Hello")
            assert {each.stderr.readline() for each in (keys, first)} == {"waiting: the server is starting\n"}
        assert keys.wait() == 0
        by_name = start("chat", "--model", "m", "--max-tokens", 2, "Hello")
        assert first.stderr.readline().startswith("waiting: the server is loading its models")
        assert by_name.stderr.readline().startswith("waiting: model 'm' is still loading")
        go.write_text("")
        assert (first.wait(), by_name.wait()) == (0, 0)


def test_a_first_start_shows_progress_and_its_key_and_a_restart_does_neither(tmp_path):
    arguments = f"m={make_checkpoint(tmp_path / 'm', seed=77, intermediate_size=64)}", "--data-dir", tmp_path / "data"
    with serving(*arguments, SUBSTRATE_ADMIN_KEY="") as server:
        key = server.wait_for(r"Admin key: (\S+)")[1]
        assert "m: compiling" in server.log.read_text()
        assert "m: packing weights 100%" in server.log.read_text()
    assert stat.S_IMODE((tmp_path / "data" / "admin-key.json").stat().st_mode) == 0o600
    with serving(*arguments, SUBSTRATE_ADMIN_KEY="") as server:
        assert httpx.get(f"{server.url}/v1/models", headers={"Authorization": f"Bearer {key}"}).is_success
        assert not any(word in server.log.read_text() for word in (key, "compiling", "packing"))


def test_an_idle_server_wakes_no_thread_of_its_own(server, http):
    grpcs = ("grpc_global_tim", "event_engine", "lifeguard")  # each wakes once a second, whatever we do

    def switches():
        threads = (psutil.Process(thread.id) for thread in process.threads())
        return sum(sum(thread.num_ctx_switches()) for thread in threads if thread.name() not in grpcs)

    def sleeps_for_a_second():
        before, used = switches(), sum(process.cpu_times()[:2])
        time.sleep(1)
        return switches() == before and sum(process.cpu_times()[:2]) - used < 0.015

    process = psutil.Process(server.process.pid)
    answer = http.post("/v1/completions", json={"model": "reciter", "prompt": ">", "max_tokens": 50, "temperature": 0})
    assert answer.json()["choices"][0]["text"] == RECITAL
    assert any(sleeps_for_a_second() for _ in range(20))  # earlier requests leave traces to write, and timers


def test_what_stops_a_start_is_said_in_one_line(tiny, tmp_path):
    unknown, damaged = shutil.copytree(tiny, tmp_path / "unknown"), shutil.copytree(tiny, tmp_path / "damaged")
    (unknown / "config.json").write_text('{"model_type": "mamba"}')
    (damaged / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    (damaged / "admin-key.json").write_text("{")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in [
            ([unknown], "architecture 'mamba' is not supported"),
            ([damaged], "model.safetensors is damaged"),
            ([tiny, "--memory", "100MiB"], "GiB of memory, and there is 0.10 GiB"),
            ([tiny, "--threads", 0], "--threads: it takes 1 to 256"),
            ([tiny, "--image-hosts", "camera:99999"], "it takes a host like"),
            ([tiny, "--data-dir", damaged], "admin-key.json is damaged"),
            ([tiny, "--port", taken.getsockname()[1]], "Address already in use"),
        ]:
            result = run_command("serve", *arguments, *([] if "--port" in arguments else ["--port", 0]))
            (line,) = [line for line in result.stderr.splitlines() if not line.endswith("%")]
            assert (result.returncode, line.startswith("error: "), message in line) == (1, True, True), line


def test_names_and_sizes_are_read_as_people_type_them():
    sources = {name: listing.source for name, listing in parse_models(["chat=org/model", "org/other"]).items()}
    assert sources == {"chat": "org/model", "org/other": "org/other"}
    assert [parse_size(text) for text in ("8GiB", " 1.5 gb", "512Mi", "100")] == [8 << 30, 15 * 10**8, 512 << 20, 100]
    for wrong in (["a=x", "a=y"], ["=x"], ["a="]):
        with pytest.raises(SetupError, match="NAME=SOURCE"):
            parse_models(wrong)
    with pytest.raises(ValueError, match="like 8GiB"):
        parse_size("1,5GB")


def test_refused_prompts_do_not_stay_in_memory(server, http):
    def resident_after(requests):
        for _ in range(requests):
            assert http.post("/v1/completions", json={"model": "tiny", "prompt": [1000] * 400_000}).status_code == 400
        return resident_bytes(server)

    assert -resident_after(2) + resident_after(8) < 40e6  # each would keep 20 MB
