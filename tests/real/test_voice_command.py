"""The example that takes a spoken instruction to a spoken reply, with the models that it names."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from substrate import Client
from tests.support.servers import KEY, serving
from tests.support.speakers import words
from tests.support.voices import REAL_VOICE

EXAMPLE = Path(__file__).parents[2] / "examples/voice_command.py"


def run_example(folder, url):
    command = [sys.executable, EXAMPLE, "instruction.wav", "reply.wav"]
    environment = os.environ | {"SUBSTRATE_BASE_URL": url, "SUBSTRATE_API_KEY": KEY}
    result = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.full
def test_an_instruction_is_answered_aloud_and_without_a_server_by_a_beep(tmp_path):
    models = "speech=openai/whisper-base", "chat=HuggingFaceTB/SmolLM2-360M-Instruct", f"voice={REAL_VOICE}"
    with serving(*models) as server, Client(api_key=KEY, base_url=server.url) as client:
        (tmp_path / "instruction.wav").write_bytes(client.speak("voice", "Please stop the conveyor belt."))
        for _ in range(12):  # its budgets are rightly refused while other tests starve the server
            printed = run_example(tmp_path, server.url)
            reply = words(client.transcribe("speech", tmp_path / "reply.wav", language="en"))
            if "stopping" in reply:
                break
            time.sleep(5)
    assert 'Intent: {"action": "stop"}' in printed
    assert "stopping" in reply
    assert "Heard: cannot reach" in run_example(tmp_path, server.url)
    assert (tmp_path / "reply.wav").stat().st_size == 44 + 12_000
