"""The secret that nodes share, and the keys that come from it. It never travels, so reaching NATS or a node's port is
not enough."""

import contextlib
import functools
import hmac
import os
from collections.abc import Iterable, Iterator

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, AESGCMSIV
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from substrate.core.errors import UnavailableError
from substrate.core.faults import log

_NONCE_BYTES = 12
_SHORT = 24  # characters


class DamagedFileError(UnavailableError):
    code = "model_unavailable"


class Key:
    """All that one secret yields. Each use has a key of its own."""

    def __init__(self, secret: str) -> None:
        self._root = _stretched(secret)
        self.id = self.derive("id")[:6].hex()
        self._names = self.derive("names")
        self._messages = AESGCMSIV(self.derive("messages"))  # heartbeats would soon use up plain GCM's random nonces

    def derive(self, use: str, salt: bytes | None = None) -> bytes:
        return HKDF(SHA256(), 32, salt, use.encode()).derive(self._root)

    def conceal(self, name: str) -> str:
        return hmac.digest(self._names, name.encode(errors="replace"), "sha256")[:16].hex()

    def encrypt(self, place: str, data: bytes) -> bytes:
        """It can be read only as from that place."""
        return (nonce := os.urandom(_NONCE_BYTES)) + self._messages.encrypt(nonce, data, place.encode())

    def decrypt(self, place: str, data: bytes) -> bytes | None:
        with contextlib.suppress(InvalidTag, ValueError):
            return self._messages.decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], place.encode())
        return None


class FileCipher:
    """The STREAM construction of Hoang, Reyhanitabar, Rogaway and Vizár, so no chunk can be moved, or the last lost."""

    def __init__(self, key: Key, digest: str, salt: bytes) -> None:
        self._cipher = AESGCM(key.derive(f"file {digest}", salt))

    def encrypt(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for nonce, chunk in _with_nonces(chunks):
            yield self._cipher.encrypt(nonce, chunk, None)

    def decrypt(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        try:
            for nonce, chunk in _with_nonces(chunks):
                yield self._cipher.decrypt(nonce, chunk, None)
        except InvalidTag:
            raise DamagedFileError("a file in NATS does not match its checksum") from None


class Keyring:
    """One key, or two while the secret is being changed. The old one is used until the Grid turns to the new."""

    def __init__(self, secret: str, old_secret: str = "") -> None:
        self.keys = [Key(each) for each in dict.fromkeys([secret, old_secret or secret])]
        self.newest, self.current = self.keys[0], self.keys[-1]

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(key.id for key in self.keys)

    def find(self, id: str) -> Key | None:
        return next((key for key in self.keys if key.id == id), None)

    def forget_the_old(self) -> None:
        self.keys, self.current = [self.newest], self.newest


def secrets_given(admin_key: str) -> tuple[str, str]:
    """The Grid's secret, and the one that it replaces, if any."""
    secret, old = os.environ.get("SUBSTRATE_GRID_SECRET", ""), os.environ.get("SUBSTRATE_GRID_OLD_SECRET", "")
    if len(secret := secret.strip() or admin_key) < _SHORT:
        log.warning("the Grid's secret is short enough to be guessed; `openssl rand -hex 24` makes a good one")
    return secret, old.strip()


@functools.cache
def _stretched(secret: str) -> bytes:
    """Whoever has NATS's files can test guesses, so each takes 32 MiB and some time. The salt is fixed, since a node
    must make links before it has ever reached NATS, and after NATS has lost its files."""
    return Scrypt(b"substrate grid 2", 32, n=2**15, r=8, p=2).derive(os.fsencode(secret))


def _with_nonces(chunks: Iterable[bytes]) -> Iterator[tuple[bytes, bytes]]:
    rest = iter(chunks)
    number, chunk = 0, next(rest, b"")
    for following in rest:
        yield number.to_bytes(_NONCE_BYTES - 1) + b"\0", chunk
        number, chunk = number + 1, following
    yield number.to_bytes(_NONCE_BYTES - 1) + b"\1", chunk
