"""Every kind of model, started and served where there is only loopback. Run as a program, this is the inside."""

import re
import subprocess
import sys

import pytest

from tests.real.conftest import MODELS
from tests.support import graphs, kinds
from tests.support.rpc import connected
from tests.support.servers import named, serving
from tests.support.voices import REAL_VOICE

SEEING = {"detect": "facebook/detr-resnet-50", "segment": "facebook/sam2.1-hiera-tiny"}


def serve_everything(arguments):
    with serving(*arguments) as server, server.http() as http, connected(server) as channel:
        for path, options in kinds.over_http("Hello").values():
            http.post(path, **options).raise_for_status()
        for name, (service, fields) in kinds.over_grpc("Hello").items():
            channel.call(service, name, **fields)
        server.stop()


@pytest.mark.full
@pytest.mark.timeout(1800)  # by itself it downloads, compiles and converts them all
def test_with_its_models_cached_the_server_attempts_no_outside_connection(policy, classifier, depth_model, tmp_path):
    tiny = {"arm": policy, "classify": classifier, "depth": depth_model, "words": graphs.saved(tmp_path, kinds.WORDS)}
    arguments = named(MODELS | SEEING | {"voice": REAL_VOICE} | tiny)
    serve_everything(arguments)
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    watched = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-e",
        "connect,sendto,sendmsg,sendmmsg",
        "-s0",
        "-o",
        tmp_path / "calls",
    ]
    subprocess.run([*isolated, *watched, sys.executable, "-m", __name__, *arguments], check=True)
    calls = (tmp_path / "calls").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls))
    assert addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in calls  # a name lookup, though its server be on loopback


if __name__ == "__main__":
    serve_everything(sys.argv[1:])
