"""Substrate's SDK. The names listed here are the whole of the package's public interface."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from substrate.client.asynchronous import AsyncClient
    from substrate.client.calls import Ranked
    from substrate.client.control import ControlLoop
    from substrate.client.synchronous import Client
    from substrate.client.vision import Mask, draw
    from substrate.core.errors import BudgetError, RequestError, SubstrateError, UnavailableError
    from substrate.core.vision import Detection

__all__ = [
    "AsyncClient",
    "BudgetError",
    "Client",
    "ControlLoop",
    "Detection",
    "Mask",
    "Ranked",
    "RequestError",
    "SubstrateError",
    "UnavailableError",
    "draw",
]
_HOMES = {
    "AsyncClient": "client.asynchronous",
    "Client": "client.synchronous",
    "ControlLoop": "client.control",
    "Detection": "core.vision",
    "Mask": "client.vision",
    "Ranked": "client.calls",
    "draw": "client.vision",
}


def __getattr__(name: str) -> object:
    """Each is imported at its first use, so that the server's processes need not load an HTTP client."""
    if name not in __all__:
        raise AttributeError(f"module 'substrate' has no attribute {name!r}")
    return getattr(importlib.import_module(f"substrate.{_HOMES.get(name, 'core.errors')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
