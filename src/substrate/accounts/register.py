"""The tenants, keys and prices. Requests read them from memory, and a change is on the disk before it holds."""

import hashlib
import secrets
import time
import unicodedata
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from substrate.accounts.record_store import Records, RecordStore
from substrate.accounts.records import MAX_RESERVED, Key, KeyTerms, Price, StoredPrice, Tenant, check_tenant_name
from substrate.core.errors import RequestError, UnavailableError
from substrate.core.networks import Address, Network, parse_network
from substrate.core.shares import Allotments

ADMIN = Key(id="admin", tenant="admin", role="admin")  # the one that the server is started with

_KINDS = {"tenant": Tenant, "key": Key, "price": StoredPrice}


@dataclass(frozen=True, slots=True)
class Peer:
    """Where a request comes from."""

    address: Address | None = None
    names: frozenset[str] = frozenset()  # on its certificate, in lower case


class Register:
    def __init__(self, record_store: RecordStore, admin_key: str) -> None:
        self.tenants = {ADMIN.tenant: Tenant(name=ADMIN.tenant)}
        self.keys: dict[str, Key] = {}
        self.prices: dict[str, Price] = {}
        self.allotments = Allotments()
        self._by_digest = {_digest(admin_key): ADMIN}
        self._networks: dict[str, list[Network]] = {}
        self._certified: dict[str, str] = {}  # the tenant of each name on a certificate
        self._deleted: set[str] = set()  # tenants
        self._unreadable: set[tuple[str, str]] = set()  # by kind and name
        self.record_store = record_store
        record_store.follow(self._take)

    def find(self, secret: str) -> Key | None:
        """By its digest, so the time taken says nothing of any key."""
        return self._by_digest.get(_digest(secret))

    def check(self, key: Key, peer: Peer) -> None:
        if key.revoked or (key.expires is not None and key.expires <= time.time()):
            state = "been revoked" if key.revoked else "expired"
            raise RequestError(f"the key has {state}", status=401, code="invalid_api_key")
        if self._unreadable and key is not ADMIN and self._unreadable & {("key", key.id), ("tenant", key.tenant)}:
            raise UnavailableError("a newer Substrate has set terms for this key that this node cannot apply")
        if key.networks is not None and not any(peer.address and peer.address in x for x in self._networks[key.id]):
            message = f"this key may not be used from {peer.address or 'an unknown address'}"
            raise RequestError(message, status=403, code="address_not_allowed")
        bound = {self._certified[name] for name in peer.names if name in self._certified}
        if key is not ADMIN and key.tenant not in bound and (bound or self.tenants[key.tenant].certificates):
            message = "this key needs a client certificate of its own tenant"
            raise RequestError(message, status=403, code="certificate_not_allowed")

    def keep_content_s(self, tenant: str) -> float | None:
        return found.keep_content_s if (found := self.tenants.get(tenant)) else None

    async def add_key(self, tenant: str, terms: KeyTerms) -> tuple[Key, str]:
        """Returns the key itself too, which nothing keeps."""
        secret, id = f"sk-{secrets.token_hex(24)}", f"key_{secrets.token_hex(8)}"
        key = Key(id=id, tenant=tenant, digest=_digest(secret), created=time.time(), **asdict(terms))

        def decide() -> Records:
            new = {} if tenant in self.tenants else {("tenant", tenant): self._new_tenant(tenant)}
            return {**new, ("key", id): key}

        await self.record_store.change(decide)
        return key, secret

    async def change_key(self, id: str, **changes: Any) -> Key:
        def decide() -> Records:
            if not (key := self.keys.get(id)):
                raise RequestError("there is no key with this id", status=404, code="key_not_found", param="id")
            if key.revoked and "revoked" not in changes:
                raise RequestError("the key has been revoked, for good; make another", status=409, code="conflict")
            return {} if key.revoked else {("key", id): replace(key, **changes)}

        await self.record_store.change(decide)
        return self.keys[id]

    async def change_tenant(self, name: str, **changes: Any) -> Tenant:
        """Makes it, if it is new."""

        def decide() -> Records:
            tenant = replace(self.tenants.get(name) or self._new_tenant(name), **changes)
            others = {other: part for other, part in self.allotments.reserved.items() if other != name}
            if round((taken := sum(others.values())) + tenant.reserved, 9) > MAX_RESERVED:
                who = ", ".join(sorted(others)[:20])
                message = f"other tenants have reserved {taken:g} ({who}), and all together may reserve {MAX_RESERVED}"
                raise RequestError(message, status=409, code="conflict", param="reserved")
            for each in tenant.certificates:
                if (owner := self._certified.get(each.lower(), name)) != name:
                    message = f"the certificate name {each!r} is bound to the tenant {owner}"
                    raise RequestError(message, status=409, code="conflict", param="certificates")
            return {("tenant", name): tenant}

        await self.record_store.change(decide)
        return self.tenants[name]

    async def delete_tenant(self, name: str) -> None:
        """Its keys are revoked with it."""

        def decide() -> Records:
            self.check_tenant(name)
            if name == ADMIN.tenant:
                raise RequestError("the admin key belongs to this tenant, so it stays", status=409, code="conflict")
            keys = {("key", key.id): replace(key, revoked=time.time()) for key in self._keys_of(name)}
            return {**keys, ("tenant", name): None}

        await self.record_store.change(decide)

    async def set_price(self, model: str, price: Price | None) -> None:
        await self.record_store.change(lambda: {("price", model): price})

    def check_tenant(self, name: str) -> None:
        if name not in self.tenants:
            message = f"there is no tenant {name[:200]!r}; there are: {', '.join(sorted(self.tenants)[:20])}"
            raise RequestError(message, status=404, code="tenant_not_found", param="tenant")

    def check_spelling(self, name: str) -> None:
        folded = _as_read(name)
        if name not in self.tenants and (alike := next((x for x in self.tenants if _as_read(x) == folded), None)):
            ways = "case, spaces or how a letter is encoded"
            message = f"there is a tenant {alike!r}; spell it so, or choose a name that differs by more than {ways}"
            raise RequestError(message, status=409, code="conflict", param="tenant")

    def _keys_of(self, tenant: str) -> list[Key]:
        return [key for key in self.keys.values() if key.tenant == tenant and not key.revoked]

    def _new_tenant(self, name: str) -> Tenant:
        check_tenant_name(name)
        self.check_spelling(name)
        if name in self._deleted:
            message = (
                f"a deleted tenant was named {name!r}, and a new one would see its usage and traces; choose another"
            )
            raise RequestError(message, status=409, code="conflict", param="tenant")
        return Tenant(name=name)

    def _take(self, kind: str, name: str, body: str | None) -> None:
        if kind not in _KINDS:
            return
        self._unreadable.add((kind, name))  # until it is read; it may hold a revocation, or a tighter limit
        record = msgspec.json.decode(body, type=_KINDS[kind]) if body else None
        self._unreadable.remove((kind, name))
        match record:
            case Key() as key if not (name in self.keys and self.keys[name].revoked):
                self.keys[name] = self._by_digest[key.digest] = key
                self._networks[name] = list(map(parse_network, key.networks or ()))
                if not key.revoked:
                    self.tenants.setdefault(key.tenant, Tenant(name=key.tenant))  # its record may come later
                self._forget_if_deleted(key.tenant)
            case Tenant() as tenant:
                self._deleted.discard(name)
                self._take_tenant(tenant)
            case None if kind == "tenant":
                self._deleted.add(name)
                self._take_tenant(Tenant(name=name))  # which frees its reservation and its certificates
                self._forget_if_deleted(name)
            case Price() as price:
                self.prices[name] = price
            case None if kind == "price":
                self.prices.pop(name, None)

    def _forget_if_deleted(self, name: str) -> None:
        """A node that catches up hears of the deletion before it hears that the keys were revoked."""
        if name in self._deleted and not self._keys_of(name):
            self.tenants.pop(name, None)

    def _take_tenant(self, tenant: Tenant) -> None:
        name = tenant.name
        for each in self.tenants[name].certificates if name in self.tenants else ():
            self._certified.pop(each.lower(), None)
        self._certified |= {each.lower(): name for each in tenant.certificates}
        self.tenants[name], self.allotments.weights[name] = tenant, tenant.weight
        self.allotments.reserved.pop(name, None)
        self.allotments.revision += 1
        if tenant.reserved:
            self.allotments.reserved[name] = tenant.reserved


def _as_read(name: str) -> str:
    """The same for names that a person would take for one."""
    return "".join(unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", name).casefold()).split())


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="surrogateescape")).hexdigest()
