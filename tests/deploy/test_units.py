"""The systemd units. No systemd runs here, so what the server does is watched, and compared with what it may do."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import graphs, kinds, servers

DEPLOY = Path(__file__).parents[2] / "deploy"
SERVER = DEPLOY / "systemd/substrate.service"

pytestmark = pytest.mark.full


def analyze(*arguments):
    result = subprocess.run(["systemd-analyze", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def setting(name):
    return re.search(f"^{name}=(.*)", SERVER.read_text(), re.MULTILINE)[1].split()


def system_calls(names):
    calls = set()
    for name in names:
        if name.startswith("@"):
            calls |= system_calls(re.findall(r"^ +(@?[\w-]+)$", analyze("syscall-filter", name).stdout, re.MULTILINE))
        else:
            calls.add(name)
    return calls


@pytest.mark.parametrize("unit", [SERVER, DEPLOY / "anycast/substrate-anycast.service"], ids=lambda unit: unit.stem)
def test_systemd_finds_no_fault(unit, tmp_path):
    (copy := tmp_path / unit.name).write_text(unit.read_text().replace("/opt/substrate/bin", sys.prefix + "/bin"))
    assert unit.name not in analyze("verify", copy).stderr  # a line that it ignores is only a warning


def test_a_first_start_does_nothing_that_the_unit_forbids(tiny, tmp_path, monkeypatch):
    watched = ["strace", "--daemonize", "--follow-forks", "--decode-fds=path", "-s0", "-o", tmp_path / "calls"]
    monkeypatch.setattr(servers, "COMMAND", [*watched, *servers.COMMAND])
    (own := tmp_path / "own").mkdir()
    places = dict.fromkeys(["XDG_CACHE_HOME", "XDG_STATE_HOME", "TMPDIR"], str(own))
    models = servers.named({"chat": tiny, "words": graphs.saved(tmp_path, kinds.WORDS)})
    with servers.serving(*models, "--data-dir", own, PYTHONDONTWRITEBYTECODE="1", **places) as server:
        with server.http() as http:
            http.post("/v1/completions", json={"model": "chat", "prompt": "a", "max_tokens": 2}).raise_for_status()
        server.stop()
    calls = (tmp_path / "calls").read_text()

    assert re.search(r"mmap\(.*PROT_EXEC.*</memfd:", calls)
    assert set(re.findall(r"^\d+ +(\w+)\(", calls, re.MULTILINE)) - system_calls(setting("SystemCallFilter")) == set()
    assert set(re.findall(r"socket\((AF_\w+)", calls)) <= set(setting("RestrictAddressFamilies"))
    assert not re.findall(r"mmap\(.*PROT_WRITE\|PROT_EXEC.*|mprotect\(.*PROT_EXEC.*", calls)  # MemoryDenyWriteExecute
    written = set(re.findall(r"open\w*\(.*O_(?:WRONLY|RDWR).* = \d+<([^>]+)>", calls))
    assert any(path.startswith(str(own)) for path in written)
    assert not [path for path in written if not re.match(rf"{own}|/dev/null|/dev/shm/|/proc/\d+/", path)]
