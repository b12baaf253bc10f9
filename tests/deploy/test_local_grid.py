import os
import subprocess
import sys
from pathlib import Path

import httpx
import psutil

from tests.support.admin import complete, ok, rows
from tests.support.grids import free_ports
from tests.support.servers import AUTHORIZED, KEY, until

SCRIPT = Path(__file__).parents[2] / "deploy" / "local_grid.py"


def test_three_nodes_serve_as_one_grid_and_all_stop_with_the_script(tiny, tmp_path):
    ports = {"PORT": "23400", "NATS_PORT": str(*free_ports(1))}  # the nodes' lie below those that the system hands out
    variables = os.environ | ports | {"XDG_DATA_HOME": str(tmp_path), "SUBSTRATE_ADMIN_KEY": KEY}
    with subprocess.Popen([sys.executable, SCRIPT, f"m={tiny}"], env=variables, stdout=subprocess.PIPE) as script:
        try:
            assert any(line.startswith(b"Admin key") for line in script.stdout)
            started = psutil.Process(script.pid).children()
            with httpx.Client(base_url="http://127.0.0.1:23420", headers=AUTHORIZED) as http:
                until(lambda: rows(http.get("/v1/admin/models"))["m"]["nodes"] == ["a", "b", "c"])
                assert ok(complete(http, "m"))["usage"]["completion_tokens"] == 6
        finally:
            script.terminate()
    assert len(started) == 4 and not any(each.is_running() for each in started)


def test_help_starts_nothing(tmp_path):
    variables = os.environ | {"XDG_DATA_HOME": str(tmp_path)}
    result = subprocess.run([sys.executable, SCRIPT, "--help"], env=variables, capture_output=True, timeout=60)
    assert (result.returncode, b"usage:" in result.stdout, list(tmp_path.iterdir())) == (0, True, [])
