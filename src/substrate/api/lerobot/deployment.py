"""A `[lerobot.NAME]` table of the configuration file: where robots connect, whose key they use, and what they are."""

import importlib.util
import ipaddress
import os
import re
from typing import Annotated

from msgspec import Meta, Struct

from substrate.core.budget import MAX_BUDGET_MS
from substrate.core.networks import Address

SEGMENT = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}"  # one part of a key expression, without a wildcard

Text = Annotated[str, Meta(min_length=1, max_length=200)]
Texts = Annotated[tuple[Text, ...], Meta(max_length=1000)]
Count = Annotated[int, Meta(ge=1, le=16384)]


class Deployment(Struct, frozen=True, kw_only=True):
    model: Text
    api_key_env: Text
    semantics: Text
    action_names: Texts
    state_names: Texts | None = None  # by default, those of the actions
    listen: Text = "tcp/127.0.0.1:7447"
    certificates: Texts = ()  # the common names of its robots
    fps: Annotated[float, Meta(gt=0, le=10_000)] = 30
    budget_ms: Annotated[float, Meta(gt=0, le=MAX_BUDGET_MS)] | None = None
    n_action_steps: Count | None = None
    camera_shapes: dict[Text, tuple[Count, Count]] = {}  # height and width, where they are not the checkpoint's
    feature_semantics: dict[Text, Text] = {}  # of the features that a simulator describes in words of its own

    @property
    def is_tls(self) -> bool:
        return self.listen.startswith("tls/")

    @property
    def loopback(self) -> Address | None:
        """Its address, if only this machine can reach that."""
        found = re.fullmatch(r"(?:tcp|tls)/(?:\[([\da-fA-F:]+)\]|([\d.]+)):(\d{1,5})", self.listen, re.ASCII)
        if not (found and 0 < int(found[3]) < 2**16):
            raise ValueError("listen takes an address and a port, like tcp/127.0.0.1:7447 or tls/0.0.0.0:7447")
        address = ipaddress.ip_address(found[1] or found[2])
        return address if address.is_loopback else None

    def check(self, name: str, has_client_ca: bool) -> None:
        """Raises ValueError with the remedy. It never quotes `api_key_env`, which may be the key by mistake."""
        if not re.fullmatch(SEGMENT, name):
            raise ValueError("a deployment's name is up to 128 letters, digits, '.', '-' and '_'")
        if not (self.loopback or self.is_tls):
            raise ValueError("LeRobot's client sends no key, so beyond loopback it needs mutual TLS: tls/ADDRESS:PORT")
        if self.is_tls and not has_client_ca:
            raise ValueError("mutual TLS needs --tls-cert and --tls-client-ca")
        if self.is_tls != bool(self.certificates):
            raise ValueError('certificates, the common names of its robots, and listen = "tls/..." need each other')
        if not os.environ.get(self.api_key_env, "").strip():
            raise ValueError("api_key_env must name an environment variable that holds the robots' key")
        for names in (self.action_names, self.state_names or ()):
            if len(set(names)) < len(names):
                raise ValueError("action_names or state_names has a name twice")
        if not importlib.util.find_spec("zenoh"):
            raise ValueError('it needs the extra `lerobot`: pip install ".[server,lerobot]"')
