"""Substrate's SDK. The names listed here are the whole of the package's public interface."""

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
