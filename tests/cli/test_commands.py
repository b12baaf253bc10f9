import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
from cyclopts import CycloptsError

from substrate import BudgetError, SubstrateError
from substrate.cli import make_app
from tests.support.admin import complete, ok
from tests.support.checkpoints import RECITAL
from tests.support.servers import COMMAND, KEY, run_command, serving, until


def test_chat_finds_the_local_servers_key_by_itself(reciter):
    with serving(f"chat={reciter}", SUBSTRATE_ADMIN_KEY="") as server:
        assert run_command("chat", "Say", "it", SUBSTRATE_BASE_URL=server.url).stdout == RECITAL + "\n"
        piped = run_command("chat", "--json", stdin="Say it", SUBSTRATE_BASE_URL=server.url)
    assert json.loads(piped.stdout) == {"model": "chat", "text": RECITAL}
    gone = run_command("chat", "Hello", SUBSTRATE_BASE_URL=server.url)
    assert (gone.returncode, gone.stderr.count("\n")) == (1, 1)
    assert "cannot reach" in gone.stderr


def test_chat_on_a_terminal_is_a_conversation(server):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"one\n\ntwo\n\x04")
    command = [*COMMAND, "chat", "--base-url", server.url, "--api-key", KEY]
    result = subprocess.run(command, stdin=terminal, capture_output=True, text=True, check=True)
    os.close(keyboard)
    os.close(terminal)
    assert result.stdout.count(RECITAL) == 2


def in_this_process(*words):
    make_app()(list(map(str, words)), result_action="return_value", exit_on_error=False)


def test_chat_with_a_budget_answers_whole_or_is_refused(server, capsys):
    ask = "chat", "Say it", "--base-url", server.url, "--api-key", KEY, "--budget-ms"
    in_this_process(*ask, 60_000, "--max-tokens", 100)
    assert capsys.readouterr().out == RECITAL + "\n"
    with pytest.raises(BudgetError):
        in_this_process(*ask, 1, "--max-tokens", 1500)
    assert capsys.readouterr().out == ""


def test_traces_report_and_usage_select_alike(server, http, capsys):
    ok(complete(http, "tiny"))
    for command in ("traces", "report", "usage"):

        def rows(*selection, command=command):
            in_this_process(command, "--json", "--base-url", server.url, "--api-key", KEY, *selection)
            return json.loads(capsys.readouterr().out)["data"]

        until(lambda: rows("--model", "tiny", "--node", "test-node", "--since", "2h"))
        assert rows("--node", "another") == rows("--until", "2020-01-01") == rows("--tenant", "nobody") == []


def test_a_list_is_given_with_commas_or_by_repeating_its_flag():
    def flags(line):
        return make_app().parse_args(line, exit_on_error=False)[1].arguments

    given = flags("serve --image-hosts 'a, b' --image-hosts c --no-speculation")["flags"]
    assert (given.image_hosts, given.speculation) == (["a", "b", "c"], False)
    assert flags("tenants set acme --regions ''")["regions"] == []
    with pytest.raises(CycloptsError, match="spend-cap"):  # among the choices
        flags("keys set key_1 --lift models,role")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["serve", "--config", "~no-such-user/site.toml"], "cannot read ~no-such-user/site.toml"),
        (["serve", "--data-dir", ""], "--data-dir: it takes a path"),
        (["serve", "a" * 300 + "=b"], "a model's name is up to"),
        (["models", "remove", ".."], "'..'"),
        (["models", "add", "a=/" + "b" * 300], "bbb"),
    ],
)
def test_an_odd_path_or_name_is_an_error_about_itself(server, monkeypatch, words, said):
    monkeypatch.setenv("SUBSTRATE_BASE_URL", server.url)
    monkeypatch.setenv("SUBSTRATE_API_KEY", KEY)
    with pytest.raises(SubstrateError, match=re.escape(said)):
        in_this_process(*words)


def test_compile_builds_or_shows_the_c(tiny):
    (facts,) = json.loads(run_command("compile", tiny, "--json").stdout)["programs"]
    assert Path(facts["program"]).read_bytes().startswith(b"\x7fELF")
    assert Path(facts["weights"]).stat().st_size == facts["weights_bytes"]
    source = run_command("compile", tiny, "--show-c").stdout
    assert "matmul_silu_multiply_quantize" in source
    assert "proj" not in source


def test_a_profile_holds_each_phase_against_a_ceiling(tiny):
    (profile,) = json.loads(run_command("compile", tiny, "--profile", "--json").stdout)["programs"]
    assert [step["step"] for step in profile["steps"]][:2] == ["1 stream at 128 tokens", "1 stream at 2047 tokens"]
    for step in profile["steps"]:
        phases = {phase["name"]: phase for phase in step["phases"]}
        assert step["ms"] == pytest.approx(sum(phase["ms"] for phase in phases.values()))
        assert (phases["attention"]["phases"], phases["gate_proj, up_proj"]["phases"]) == (4, 2)
        assert phases["attention"]["share_of_ceiling"] > 0
        assert phases["sample"]["bound"] is None
        assert [each["threads"] for each in step["predicted"] if 0 < each["speed_up"] < each["threads"]] == [8, 16, 64]
    assert "only one of --out" in run_command("compile", tiny, "--profile", "--show-c").stderr


def test_bench_counts_what_the_server_served(server):
    options = "--model", "tiny", "--streams", 3, "--requests", 7, "--max-tokens", 9, "--base-url", server.url
    figures = json.loads(run_command("bench", *options, "--json", SUBSTRATE_API_KEY=KEY).stdout)
    assert (figures["requests"], figures["output_tokens"]) == (7, 63)
    assert 0 < figures["first_token_ms_p50"] <= figures["latency_ms_p99"]
    assert "401" in run_command("bench", *options, SUBSTRATE_API_KEY="wrong").stderr


def test_awkward_input_and_output_give_no_traceback(server):
    command = [*COMMAND, "chat", "--base-url", server.url, "--api-key", KEY]
    for question, options, message in [
        (b"caf\xe9", [], b"not UTF-8"),
        (b"", [], b"no question"),
        (b"a", ["--temperature", "nan"], b"cannot be sent"),
    ]:
        (line,) = subprocess.run([*command, *options], input=question, capture_output=True).stderr.splitlines()
        assert message in line
    with subprocess.Popen([*command, "a"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_bench_scores_open_loop_load_and_traces_and_report_show_it(tiny):
    with serving(f"tiny={tiny}") as server:

        def run(*arguments):
            return run_command(*arguments, SUBSTRATE_BASE_URL=server.url, SUBSTRATE_API_KEY=KEY).stdout

        load = "bench", "--rate", "30,60", "--duration", 1, "--max-tokens"
        points = json.loads(run(*load, 4, "--budget-ms", 60_000, "--json"))["data"]
        assert [(point["rate"], point["on_time_percent"]) for point in points] == [(30, 100), (60, 100)]
        offered = sum(point["offered"] for point in points)
        newest = server.traces(offered + 1)[0]
        (row,) = json.loads(run("report", "--json"))["data"]
        assert (row["model"], row["budgeted"], row["on_time"]) == ("tiny", offered, offered)
        assert run("report", "--by", "node", "--by", "model", "--period", "1h").split()[:4] == [
            "period",
            "model",
            "node",
            "offered",
        ]
        assert newest["id"] in run("traces", "--limit", 1, "--since", "5m")
        assert json.loads(run("traces", newest["id"])) == newest
        curve = run(*load, 1500, "--budget-ms", 15)
    assert curve.count(" 0.0/s on time") == 2


def test_a_command_loads_only_what_it_needs_and_names_what_is_missing():
    def run(*words):
        script = "import sys; sys.modules['numpy'] = None; from substrate.__main__ import main; main()"
        return subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)

    assert run("keys", "--help").returncode == 0
    assert run("serve").stderr.startswith("error: the substrate command needs numpy")
