"""With no setting but the admin key, nothing can be read between nodes, on the way to NATS, or in its files."""

import base64
import contextlib
import hashlib
import shutil
import socket
import socketserver
import threading

import numpy as np

from substrate.grid.shared.bus import topic_for
from tests.support.admin import bearer, complete, new_key, ok, put
from tests.support.grids import computed_by, free_ports, grid_of
from tests.support.servers import KEY

MARKER = "31415926535897932384626433832795"  # as weights, digits are small numbers
NODE = "a-node-of-ours"  # which its replies over HTTP name


@contextlib.contextmanager
def relay_to(port, captures):
    """Yields its own port. Each direction of each connection gets a capture."""

    def pass_on(source, sink):
        captures.append(capture := bytearray())
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                capture += data
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def handle(near, *_):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as far:
            threading.Thread(target=pass_on, args=(far, near), daemon=True).start()
            pass_on(near, far)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handle) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def is_in(text, data):
    """Also under a WebSocket's mask, which repeats every four bytes, if the text is long enough to tell."""
    ours, theirs = ((x[4:] ^ x[:-4]).tobytes() for x in (np.frombuffer(each, np.uint8) for each in (text, data)))
    return text in data or (len(text) > 12 and ours in theirs)


def test_a_marker_in_prompts_weights_secrets_and_names_is_in_no_capture_and_no_file_of_nats(tiny, server, tmp_path):
    weights = shutil.copytree(tiny, tmp_path / "own") / "model.safetensors"
    data = weights.read_bytes()
    weights.write_bytes(data := data[:-4096] + MARKER.encode() + data[len(MARKER) - 4096 :])
    signing, links, to_nats = base64.b64encode(MARKER.encode()).decode(), [], []
    with grid_of() as grid, contextlib.ExitStack() as relays:
        grid.nats.url = f"nats://127.0.0.1:{relays.enter_context(relay_to(grid.nats.ports[0], to_nats))}"
        nodes = {"front": ["--device", "none"], NODE: []}
        for name, port in zip(nodes, free_ports(2), strict=True):
            grid._ports[name] = port
            nodes[name] += [
                "--region",
                MARKER,
                "--advertise",
                f"http://127.0.0.1:{relays.enter_context(relay_to(port, links))}",
            ]
        grid.start_all(**nodes)
        key, front = bearer(new_key(grid["front"], MARKER)), grid["front"]
        ok(put(front, MARKER, weights.parent, tenant=MARKER))
        ok(put(front, "far", f"{server.url}/v1", upstream_model="tiny", upstream_key=KEY))
        route = {"tenant": "admin", "url": f"{server.url}/unused", "secret": f"whsec_{signing}"}
        ok(front.put("/v1/admin/routes/r", json=route))
        answer = complete(front, MARKER, key, prompt=MARKER)
        assert computed_by(answer) == NODE
        grid.servers[NODE].trace(answer)
        seen = {"links": b"".join(links), "to NATS": b"".join(to_nats), "in NATS": grid.nats.stored()}
    assert (len(seen["links"]) > 5000, len(seen["to NATS"]) > 2 * len(data), len(seen["in NATS"]) > len(data)) == (
        1,
        1,
        1,
    )
    digest = hashlib.sha256(data).hexdigest().encode()
    texts = [each.encode() for each in (MARKER, signing, topic_for(NODE), KEY)]
    texts += [digest, base64.urlsafe_b64encode(digest), base64.urlsafe_b64encode(hashlib.sha256(data).digest())]
    assert not [(place, text) for place in seen for text in texts if is_in(text, seen[place])]
    assert [place for place in seen if is_in(NODE.encode(), seen[place])] == ["links"]
