"""What an operator says of one model: on the command line, in a configuration file, or to the admin route."""

import os
import re
from pathlib import Path
from typing import Annotated

import msgspec
from yarl import URL

from substrate.accounts.records import check_tenant_name
from substrate.compiler.formats import WeightFormat
from substrate.core.clock import parse_seconds
from substrate.core.errors import RequestError, SetupError
from substrate.core.hosts import check_host
from substrate.core.references import is_address, without_address
from substrate.registry.defaults import Defaults

_UPSTREAM_TIMEOUT_S = 120.0


class Listing(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    source: str
    weights: WeightFormat | None = None
    base: str | None = None  # which makes it an adapter
    draft: str | None = None  # the source of a smaller model that guesses its tokens
    tenant: str | None = None  # which alone can see it. None keeps what it had, and "" makes it everybody's
    pinned: bool | None = None
    idle: str | float | None = None  # a length of time, or seconds
    upstream_model: str | None = None
    upstream_key: str | None = None
    upstream_timeout: str | float | None = None
    batch: bool | None = None  # whether different requests may share a step of an ONNX file
    defaults: Defaults | None = None  # None keeps what it had
    device: str | None = None  # one of the server's, or `cpu` for all of its groups of cores
    image_size: Annotated[int, msgspec.Meta(ge=32, le=4096)] | None = None  # at which a detector sees an image

    @property
    def is_upstream(self) -> bool:
        return self.source.lower().startswith(("http://", "https://"))

    @property
    def idle_s(self) -> float | None:
        return _seconds(self.idle, "idle")

    @property
    def upstream_timeout_s(self) -> float:
        return _seconds(self.upstream_timeout, "upstream_timeout") or _UPSTREAM_TIMEOUT_S

    def inheriting(self, pinned: bool | None, idle: str | float | None, defaults: Defaults | None) -> "Listing":
        """A swap that says nothing of staying in memory, or of defaults, keeps the old version's terms."""
        is_silent = self.pinned is None and self.idle is None and not self.is_upstream
        kept = msgspec.structs.replace(self, pinned=pinned, idle=idle) if is_silent else self
        return msgspec.structs.replace(kept, defaults=defaults) if self.defaults is None else kept

    def checked(self, folder: Path) -> "Listing":
        """With a source that lies in `folder` as a whole path. An error's `param` is the key that is at fault."""
        if is_address(self.source) or is_address(self.draft or ""):
            source, draft = without_address(self.source), self.draft and without_address(self.draft)
            return msgspec.structs.replace(self, source=source, draft=draft).checked(folder)
        if not _may_be_a_place(self.source):
            raise SetupError("source must be a Hugging Face id, a folder, a file or an upstream's URL", param="source")
        if self.draft is not None and (not _may_be_a_place(self.draft) or "://" in self.draft):
            raise SetupError("draft must be a Hugging Face id, a folder, a GGUF file or a bundle", param="draft")
        self._check_keys()
        try:
            if self.tenant:
                check_tenant_name(self.tenant)
        except RequestError as error:
            raise SetupError(error.message, param="tenant") from None
        if self.idle_s and self.pinned:
            raise SetupError("a pinned model never leaves, so it takes no idle time", param="idle")
        if self.is_upstream:
            self._check_upstream()
            return self
        source, draft = _located(self.source, folder), self.draft and _located(self.draft, folder)
        return msgspec.structs.replace(self, source=source, draft=draft)

    def _check_keys(self) -> None:
        if self.is_upstream:
            what, senseless = "an upstream", ["weights", "base", "idle", "draft", "batch", "device", "image_size"]
        else:
            what = "an adapter" if self.base is not None else "a source that is no URL"
            senseless = ["upstream_model", "upstream_key", "upstream_timeout"]
            senseless += [] if self.base is None else ["weights", "draft", "batch", "device", "image_size"]
        for key in senseless:
            if getattr(self, key) is not None:
                raise SetupError(f"{what} takes no {key}", param=key)
        if self.base == "":
            raise SetupError("base must be the name of a model on this server", param="base")

    def _check_upstream(self) -> None:
        try:
            check_host(url := URL(self.source))
            plain = not (url.user or url.password or url.query or re.search(r"\s", self.source))
        except (ValueError, IndexError):  # yarl raises the second for brackets before a missing host
            plain = False
        if not plain:
            message = "an upstream's source is a URL like http://10.0.0.7:8000/v1, and its key goes in upstream_key"
            raise SetupError(message, param="source")
        if self.upstream_key and not re.fullmatch(r"\s*[!-~]+\s*", self.upstream_key):
            raise SetupError("upstream_key must be printable ASCII, without spaces", param="upstream_key")
        _seconds(self.upstream_timeout, "upstream_timeout")


def _may_be_a_place(source: str) -> bool:
    return bool(source.strip()) and len(source) <= 4000 and "\0" not in source


def _located(source: str, folder: Path) -> str:
    path = folder.resolve() / os.path.expanduser(source)  # noqa: PTH111  (Path's raises for an unknown user)
    return str(path) if source.startswith(("/", ".", "~")) or os.path.exists(path) else source  # noqa: PTH110


def _seconds(given: str | float | None, key: str) -> float | None:
    try:
        return None if given is None else parse_seconds(given)
    except ValueError as error:
        raise SetupError(f"{key}: {error}", param=key) from None
