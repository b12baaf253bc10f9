"""How a command finds its server and its key."""

import functools
import json
import os
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import quote

import httpx
from cyclopts import Parameter

from substrate.client import wire
from substrate.client.tls import context_from_environment
from substrate.core.admin_key import find_local_key
from substrate.core.errors import RequestError


@functools.cache  # making one takes far longer than a request does
def _client() -> httpx.Client:
    return httpx.Client(verify=context_from_environment())


def path_of(route: str, name: str) -> str:
    """Dots are escaped too, since a name like .. would otherwise lead to another route."""
    return f"{route}/{quote(name, safe='').replace('.', '%2E')}"


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Connection:
    base_url: Annotated[str | None, Parameter(help="By default, SUBSTRATE_BASE_URL, or else this machine.")] = None
    api_key: Annotated[str | None, Parameter(help="By default, SUBSTRATE_API_KEY, or the local server's.")] = None

    @property
    def url(self) -> str:
        return wire.addresses(self.base_url)[0]

    @property
    def key(self) -> str | None:
        if key := self.api_key or os.environ.get("SUBSTRATE_API_KEY"):
            return key
        url = httpx.URL(self.url)
        return find_local_key(url.port or 80) if url.host in ("127.0.0.1", "localhost", "::1", "0.0.0.0") else None

    @property
    def headers(self) -> dict[str, str]:
        """Another make of server may need no key."""
        return wire.key_headers(key) if (key := self.key) else {}

    def get(self, path: str, **query: str | int | float | None) -> Any:
        with wire.expecting_substrate():
            return json.loads(self.get_bytes(path, **query))

    def rows(self, path: str) -> list[Any]:
        with wire.expecting_substrate():
            return list(self.get(path)["data"])

    def get_bytes(self, path: str, **query: str | int | float | None) -> bytes:
        given = {name: value for name, value in query.items() if value is not None}
        return self._request("GET", path, params=given, timeout=wire.TIMEOUT)

    def send(self, method: str, path: str, body: object = None) -> Any:
        """It waits as long as a download or a compile may take."""
        content = None if body is None else json.dumps(body)
        reply = self._request(method, path, content=content, timeout=httpx.Timeout(None, connect=wire.TIMEOUT.connect))
        with wire.expecting_substrate():
            return json.loads(reply)

    def _request(self, method: str, path: str, **options: Any) -> bytes:
        with wire.reaching(self.url):
            response = _client().request(method, self.url + path, headers=self.headers, **options)
        if not response.is_success:
            raise wire.error_of(response)
        return response.content

    def first_model(self) -> str:
        with wire.expecting_substrate():
            names = [str(row["id"]) for row in self.rows("/v1/models") if row.get("kind", "generate") == "generate"]
        if not names:
            raise RequestError(f"{self.url} has no language model ready")
        return names[0]
