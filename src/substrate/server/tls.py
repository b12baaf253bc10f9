"""The server's certificate, and the authority of its callers', for HTTP and for gRPC."""

import codecs
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from substrate.core.errors import SetupError


@dataclass(frozen=True)
class Tls:
    for_http: ssl.SSLContext
    for_grpc: Any
    pems: tuple[bytes, bytes, bytes | None]  # the chain, its key, and the callers' authority


def load_tls(certificate: Path | None, key: Path | None, client_ca: Path | None) -> Tls | None:
    """With an authority, HTTP asks for a certificate and gRPC, which cannot merely ask, requires one."""
    if not certificate:
        if key or client_ca:
            raise SetupError(f"--tls-{'key' if key else 'client-ca'} needs --tls-cert")
        return None
    key = key or certificate
    chain, secret = _read(certificate, "--tls-cert", b"CERTIFICATE"), _read(key, "--tls-key", b"PRIVATE KEY")
    authority = _read(client_ca, "--tls-client-ca", b"CERTIFICATE") if client_ca else None
    if b"ENCRYPTED" in secret:
        raise SetupError(f"--tls-key: {key} has a password; `openssl pkey` writes a copy without one")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        files = f"--tls-cert and --tls-key: {certificate} and {key} are no pair, or are damaged"
        context.load_cert_chain(certificate, key)
        if client_ca:
            files = f"--tls-client-ca: {client_ca} is damaged"
            context.load_verify_locations(client_ca)
            context.verify_mode = ssl.CERT_OPTIONAL
    except ssl.SSLError as error:
        raise SetupError(f"{files} ({(error.reason or 'bad PEM').lower().replace('_', ' ')})") from None
    for_grpc = grpc.ssl_server_credentials([(secret, chain)], authority, require_client_auth=bool(authority))
    return Tls(context, for_grpc, (chain, secret, authority))


def _read(path: Path, flag: str, holds: bytes) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(4 * 2**20).replace(codecs.BOM_UTF8, b"")  # which OpenSSL skips, and gRPC does not
    except OSError as error:
        raise SetupError(f"{flag}: cannot read {path}: {error.strerror}") from None
    if holds + b"-----" not in data:
        raise SetupError(f"{flag}: {path} holds no {holds.decode().lower()} in PEM form")
    return data
