"""Where the server listens, and the address by which others reach it."""

import os
import socket
from urllib.parse import urlsplit

from substrate.core.errors import SetupError


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        reason = os.strerror(error.errno) if type(error) is OSError and error.errno else error
        raise SetupError(f"cannot listen on {host} port {port}: {reason}; see --host and {flag}") from error


def own_host(bound: str, nats_url: str) -> str:
    """A node that listens on all of its addresses gives out the one by which it reaches NATS. No packet is sent."""
    if bound not in ("0.0.0.0", "::"):
        return bound
    try:
        with socket.socket(socket.AF_INET6 if bound == "::" else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((urlsplit(nats_url).hostname, 1))
            return str(probe.getsockname()[0])
    except OSError:
        return socket.gethostname()
