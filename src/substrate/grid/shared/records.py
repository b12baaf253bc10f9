"""What the Grid keeps in the register beside tenants and keys: its nodes, its models, and deletions that are owed."""

from collections.abc import Callable, Collection

import msgspec
from msgspec import Struct

from substrate.accounts.register import Register
from substrate.compiler.formats import WeightFormat
from substrate.registry.listing import Listing


class NodeRecord(Struct, frozen=True, kw_only=True):
    name: str
    url: str
    region: str
    run: str  # of the process that wrote it last
    declared: dict[str, str] = {}  # the models that its start names, each with the tenant that it is private to
    tenant: str = ""  # that it is dedicated to
    drained: bool = False
    has_fp8: bool = False  # a GPU that serves such weights
    engines: int = 1
    has_trace_store: bool = False
    keys: tuple[str, ...] = ()  # the ids of those that its secrets yield


class KeyInUse(Struct, frozen=True):
    id: str


class ModelRecord(Struct, frozen=True, kw_only=True):
    name: str
    revision: str
    listing: Listing  # as the admin gave it
    region: str  # that it was added in
    replicas: int | None = None
    files: dict[str, str] = {}  # the SHA-256 of each, which is its name in the object store
    main: str = ""  # the one of them that is the source, if that is no folder
    drafts_main: str = ""  # likewise, among its draft's
    commit: str | None = None  # on Hugging Face
    weights: WeightFormat | None = None
    bytes: int = 0  # of memory

    @property
    def needs_fp8(self) -> bool:
        return (self.weights or self.listing.weights) == "fp8"

    def runs_on(self, node: NodeRecord) -> bool:
        return node.has_fp8 or not self.needs_fp8


def decode_model(body: str | bytes) -> ModelRecord:
    """An admin's listing may have no unknown key, but one that a later release has stored may."""
    fields = msgspec.json.decode(body)
    fields["listing"] = {key: value for key, value in fields["listing"].items() if key in Listing.__struct_fields__}
    return msgspec.convert(fields, ModelRecord)


class Erasure(Struct, frozen=True, kw_only=True):
    """What of a tenant's retained content was deleted while a node was away."""

    node: str
    tenant: str
    before: dict[str, float]  # by request id, or "" for all: when it was deleted


class Records:
    def __init__(self, register: Register) -> None:
        self.nodes: dict[str, NodeRecord] = {}
        self.models: dict[str, ModelRecord] = {}
        self.removed: set[str] = set()  # names of models
        self.unreadable_models: set[str] = set()  # as a later release has listed them
        self.erasures: dict[str, Erasure] = {}
        self.on_change: Callable[[str, str], None] = lambda kind, name: None
        self._register = register
        register.record_store.follow(self._take)

    def regions_for(self, tenant: str, otherwise: str) -> Collection[str]:
        return (found.regions if (found := self._register.tenants.get(tenant)) else ()) or (otherwise,)

    def may_hold(self, node: NodeRecord, model: ModelRecord) -> bool:
        if model.listing.is_upstream and node.region != model.region:  # or it would carry requests out of a region
            return False
        if not node.engines or not model.runs_on(node):
            return False
        if not (tenant := model.listing.tenant):
            return True
        return node.tenant in ("", tenant) and node.region in self.regions_for(tenant, model.region)

    def _take(self, kind: str, name: str, body: str | None) -> None:
        match kind, body:
            case "node", str(body):
                self.nodes[name] = msgspec.json.decode(body, type=NodeRecord)
            case "node", None:
                self.nodes.pop(name, None)
            case "model", str(body):
                self.unreadable_models.add(name)
                self.models[name] = decode_model(body)
                self.unreadable_models.remove(name)
            case "model", None:
                self.models.pop(name, None)
                self.unreadable_models.discard(name)
                self.removed.add(name)
            case "erasure", str(body):
                self.erasures[name] = msgspec.json.decode(body, type=Erasure)
            case "erasure", None:
                self.erasures.pop(name, None)
        self.on_change(kind, name)
