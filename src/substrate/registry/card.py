"""What callers may know of a model. A node of a Grid has the cards of models that it does not hold, too."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from substrate.backends.onnx.messages import Signature
from substrate.core.errors import RequestError
from substrate.core.requests import Kind


@dataclass(frozen=True, slots=True)
class Card:
    name: str
    kind: Kind
    version: str
    context: int
    since: float
    base: str | None = None
    interface: Mapping[str, Any] | None = None  # of a policy
    renames: Mapping[str, str] | None = None  # of its cameras
    signature: Signature | None = None  # of a model that takes plain tensors
    is_down: bool = False  # its process is being started again
    defaults: Mapping[str, Any] | None = None  # the operator's, over the checkpoint's


class Cards(Protocol):
    @property
    def names(self) -> Collection[str]:
        """Also of those that are loading, or have failed to."""

    def owner_of(self, name: str) -> str | None:
        """The tenant that it is private to, or "" if it is everybody's. None if there is no such model."""

    def card(self, name: str) -> Card:
        """Raises why it does not serve."""


def no_such_model(name: str, known: Collection[str]) -> RequestError:
    listed = (", ".join(sorted(known)[:20]) or "none") + f", and {len(known) - 20} more" * (len(known) > 20)
    message = f"there is no model {name!r}; this server has: {listed}"
    return RequestError(message, status=404, code="model_not_found", param="model")
