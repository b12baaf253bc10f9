import json
import os
import pty
import subprocess
from pathlib import Path

from tests.support.checkpoints import RECITAL
from tests.support.servers import COMMAND, KEY, run_command, serving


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


def test_compile_builds_or_shows_the_c(tiny):
    facts = json.loads(run_command("compile", tiny, "--json").stdout)
    assert Path(facts["program"]).read_bytes().startswith(b"\x7fELF")
    assert Path(facts["weights"]).stat().st_size == facts["weights_bytes"]
    source = run_command("compile", tiny, "--show-c").stdout
    assert "matmul_silu_multiply_quantize" in source
    assert "proj" not in source


def test_bench_counts_what_the_server_served(server):
    options = "--model", "tiny", "--streams", 3, "--requests", 7, "--max-tokens", 9, "--base-url", server.url
    figures = json.loads(run_command("bench", *options, "--json", SUBSTRATE_API_KEY=KEY).stdout)
    assert (figures["requests"], figures["output_tokens"]) == (7, 63)
    assert 0 < figures["first_token_ms_p50"] <= figures["latency_ms_p99"]
    assert "401" in run_command("bench", *options, SUBSTRATE_API_KEY="wrong").stderr
