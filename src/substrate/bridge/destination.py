"""What a webhook and a broker have in common."""

import os
import socket
import ssl
from typing import Literal, Protocol

from substrate.bridge.outbox import Delivery

CONNECT_S = 5.0
REPLY_S = 30.0


# Whose fault a failure is: the destination was not reached; it failed, maybe on this result; it refused this result.
Blame = Literal["connection", "unclear", "result"]


class DeliveryError(Exception):
    """Its text is logged, so it holds nothing of a result, a reply's body or a URL's secrets."""

    def __init__(self, reason: str, blame: Blame, retry_after_s: float = 0.0) -> None:
        super().__init__(reason)
        self.blame, self.retry_after_s = blame, retry_after_s


def why_unreached(host: str | None, port: int | None, error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        reason = f"its certificate is not trusted ({error.verify_message})"
    elif isinstance(error, ssl.SSLError):
        reason = "no TLS could be agreed with it; check the URL's scheme and port"
    elif isinstance(error, socket.gaierror):
        reason = "no host of that name is known"
    elif isinstance(error, ConnectionRefusedError):
        reason = "nothing listens there"
    else:
        reason = os.strerror(error.errno).lower() if error.errno else "it does not answer"
    return f"cannot connect to {host}:{port}: {reason}"


class Destination(Protocol):
    async def send(self, delivery: Delivery) -> None:
        """Returns once the destination has said that it has it. Several may run at once."""

    async def close(self) -> None: ...
