"""TLS 1.3 between two nodes, each with a certificate under an authority whose key comes from the Grid's secret.

It runs inside a WebSocket. So it needs no port of its own, and is the same whatever TLS or proxy callers have there.
"""

import contextlib
import functools
import os
import ssl
from datetime import UTC, datetime

import aiohttp
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from substrate.core.memory_files import new_memory_file
from substrate.grid.secret import Key

HANDSHAKE_S = 3
MAX_MESSAGE_BYTES = 2**18  # of the WebSocket, which a stranger can open
_SEND_BYTES, _RECORD_BYTES, _LENGTH_BYTES = 2**17, 2**14, 4

Socket = aiohttp.ClientWebSocketResponse | web.WebSocketResponse


class Tunnel:
    """Each message has its length before it, since the WebSocket's own bounds are not authenticated."""

    def __init__(self, socket: Socket, key: Key, own_name: str, callee: str | None = None) -> None:
        self.socket, self._in, self._out, self._read = socket, ssl.MemoryBIO(), ssl.MemoryBIO(), bytearray()
        context = _context(key, own_name, is_server=callee is None)
        self._tls = context.wrap_bio(self._in, self._out, callee is None, callee and _host(key, callee))

    async def shake_hands(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
                return await self._flush()
            except ssl.SSLWantReadError:
                await self._flush()
                if not await self._fill():
                    raise ConnectionResetError("it has hung up") from None

    async def send(self, data: bytes) -> None:
        self._tls.write(len(data).to_bytes(_LENGTH_BYTES) + data)
        await self._flush()

    async def receive(self) -> bytes | None:
        """None once it is closed, or has been tampered with."""
        while len(self._read) < (end := _LENGTH_BYTES + int.from_bytes(self._read[:_LENGTH_BYTES])):
            if not (self._in.pending or await self._fill()):
                return None
            try:
                if not (record := self._tls.read(_RECORD_BYTES)):
                    return None
                self._read += record
            except ssl.SSLWantReadError:
                continue
            except ssl.SSLError:
                return None
        data = bytes(self._read[_LENGTH_BYTES:end])
        del self._read[:end]
        return data

    async def _fill(self) -> bool:
        message = await self.socket.receive()
        return message.type == aiohttp.WSMsgType.BINARY and self._in.write(message.data) >= 0

    async def _flush(self) -> None:
        while data := self._out.read(_SEND_BYTES):
            await self.socket.send_bytes(data)


def _host(key: Key, name: str) -> str:
    return f"{key.conceal(name)}.invalid"


@functools.cache
def _context(key: Key, name: str, is_server: bool) -> ssl.SSLContext:
    signer, own = Ed25519PrivateKey.from_private_bytes(key.derive("authority")), Ed25519PrivateKey.generate()
    issuer = x509.Name.from_rfc4514_string("CN=Substrate Grid")

    def certify(subject: x509.Name, holder: Ed25519PrivateKey, extension: x509.ExtensionType) -> bytes:
        always = datetime(1950, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)  # whatever a node's clock says
        draft = x509.CertificateBuilder(issuer, subject, holder.public_key(), x509.random_serial_number())
        draft = draft.not_valid_before(always[0]).not_valid_after(always[1]).add_extension(extension, critical=True)
        return draft.sign(signer, None).public_bytes(Encoding.PEM)

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version, context.verify_mode = ssl.TLSVersion.TLSv1_3, ssl.CERT_REQUIRED
    if is_server:
        context.num_tickets = 0
    context.load_verify_locations(cadata=certify(issuer, signer, x509.BasicConstraints(True, 0)).decode())
    names = x509.SubjectAlternativeName([x509.DNSName(_host(key, name))])
    with contextlib.closing(os.fdopen(new_memory_file("certificate"), "wb", 0)) as file:  # `ssl` takes only a path
        file.write(certify(x509.Name.from_rfc4514_string("CN=node"), own, names))
        file.write(own.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context
