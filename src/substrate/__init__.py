"""Substrate's SDK. The names listed here are the whole of the package's public interface."""

from substrate.client.asynchronous import AsyncClient
from substrate.client.synchronous import Client
from substrate.core.errors import BudgetError, RequestError, SubstrateError, UnavailableError

__all__ = ["AsyncClient", "BudgetError", "Client", "RequestError", "SubstrateError", "UnavailableError"]
