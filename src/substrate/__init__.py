"""Substrate's SDK. The names listed here are the whole of the package's public interface."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from substrate.client.asynchronous import AsyncClient
    from substrate.client.calls import Ranked
    from substrate.client.control import ControlLoop
    from substrate.client.listening import Transcript
    from substrate.client.synchronous import Client
    from substrate.client.vision import DepthMap, Mask, draw
    from substrate.core.classification import Classification, Entity, ScoredLabel
    from substrate.core.errors import BudgetError, RequestError, SubstrateError, UnavailableError
    from substrate.core.transcription import Word
    from substrate.core.vision import Detection

__all__ = [
    "AsyncClient",
    "BudgetError",
    "Classification",
    "Client",
    "ControlLoop",
    "DepthMap",
    "Detection",
    "Entity",
    "Mask",
    "Ranked",
    "RequestError",
    "ScoredLabel",
    "SubstrateError",
    "Transcript",
    "UnavailableError",
    "Word",
    "draw",
]
_HOMES = {
    "AsyncClient": "client.asynchronous",
    "Classification": "core.classification",
    "Client": "client.synchronous",
    "ControlLoop": "client.control",
    "DepthMap": "client.vision",
    "Detection": "core.vision",
    "Entity": "core.classification",
    "Mask": "client.vision",
    "Ranked": "client.calls",
    "ScoredLabel": "core.classification",
    "Transcript": "client.listening",
    "Word": "core.transcription",
    "draw": "client.vision",
}


def __getattr__(name: str) -> object:
    """Each is imported at its first use, so that the server's processes need not load an HTTP client."""
    if name not in __all__:
        raise AttributeError(f"module 'substrate' has no attribute {name!r}")
    return getattr(importlib.import_module(f"substrate.{_HOMES.get(name, 'core.errors')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
