"""Makes a private certificate authority count beside the public ones, and not in their place."""

import os
import ssl
import sys
from pathlib import Path

import certifi

from substrate.core.memory_files import new_memory_file

_DEBIANS = "/etc/ssl/certs/ca-certificates.crt"


def keep_public_authorities() -> None:
    """Points SSL_CERT_FILE at a file in memory that has both kinds, for this process and its children.

    OpenSSL, httpx and the hub's downloader each read that variable for themselves, and aiohttp does as it is imported.
    """
    if file := os.environ.get("SSL_CERT_FILE"):
        own = [Path(file)]
    else:  # OpenSSL reads only the files that are named by a hash
        folders = filter(None, os.environ.get("SSL_CERT_DIR", "").split(":"))
        own = [path for folder in folders for path in Path(folder).glob("????????.[0-9]")]
    usual = map(Path, (ssl.get_default_verify_paths().openssl_cafile, _DEBIANS, certifi.where()))
    public = next(path for path in usual if path.is_file()).resolve()
    if all(path.resolve() == public for path in own):
        return
    both = new_memory_file("authorities")
    os.write(both, public.read_bytes())
    for path in own:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
            os.write(both, b"\n" + path.read_text("utf-8-sig", "ignore").encode())
        except OSError:
            print(f"warning: {path} is no readable file of certificates in PEM form, and is ignored", file=sys.stderr)
    os.environ["SSL_CERT_FILE"] = f"/proc/{os.getpid()}/fd/{both}"
