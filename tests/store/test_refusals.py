"""Each file of a real data folder, when it is from a later release or damaged, through the real command."""

import shutil

import pytest

from tests.support.servers import run_command, serving

pytestmark = pytest.mark.full

NAMES = ["accounts", "contents", "models", "outbox", "traces", "uptime"]
HARMS = {
    "has format 99, from a newer Substrate": lambda data: data[:60] + (99).to_bytes(4) + data[64:],
    "is damaged": lambda data: data[:-4096] + b"\xff" * 4096,
}


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    with serving(f"chat={tiny}", "--data-dir", folder := tmp_path_factory.mktemp("data")) as server:
        server.stop()
    assert sorted(path.stem for path in folder.glob("*.sqlite")) == NAMES
    return folder


@pytest.mark.parametrize("words", HARMS)
@pytest.mark.parametrize("name", NAMES)
def test_it_stops_the_start_with_one_line_and_is_left_as_it_is(tiny, folder, tmp_path, name, words):
    path = shutil.copytree(folder, tmp_path / "data") / f"{name}.sqlite"
    path.write_bytes(data := HARMS[words](path.read_bytes()))
    done = run_command("serve", f"chat={tiny}", "--data-dir", path.parent, "--port", 0)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and line.startswith(f"error: {path} {words}")
    assert path.read_bytes() == data
