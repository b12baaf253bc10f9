"""How a command finds its server and its key, and waits for a server that is still starting."""

import contextlib
import functools
import json
import os
import time
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import quote

import httpx
from cyclopts import Parameter

from substrate.cli.output import remark
from substrate.client import wire
from substrate.client.tls import context_from_environment
from substrate.core.admin_key import find_local_key
from substrate.core.errors import RequestError, SubstrateError
from substrate.core.locks import is_a_server_starting

_LOOK_EVERY_S = 0.25
_remark_once = functools.cache(remark)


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
        return find_local_key(httpx.URL(self.url).port or 80) if self.is_local else None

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

    def ready_model(self, name: str | None) -> str:
        """The model of that name, or else the first language model, once it has loaded."""
        if name:
            self._wait_for(path_of("/v1/models", name))
            return name
        if not (names := self._language_models()):
            self.wait_until_loaded()
            names = self._language_models()
        if not names:
            raise RequestError(f"{self.url} has no language model ready; `substrate models` lists what it has")
        return names[0]

    def wait_until_loaded(self) -> None:
        """Until the server has all the models that it was started with."""
        self._wait_for("/readyz")

    @property
    def is_local(self) -> bool:
        return httpx.URL(self.url).host in ("127.0.0.1", "localhost", "::1", "0.0.0.0")

    @property
    def is_default(self) -> bool:
        return not (self.base_url or os.environ.get("SUBSTRATE_BASE_URL"))

    def _language_models(self) -> list[str]:
        with wire.expecting_substrate():
            return [str(row["id"]) for row in self.rows("/v1/models") if row.get("kind", "generate") == "generate"]

    def _wait_for(self, path: str) -> None:
        """Another make of server may lack the route. Any real fault is met again by the request that follows."""
        try:
            self.get_bytes(path)
        except SubstrateError as error:
            if error.code == "unreachable" and len(wire.addresses(self.base_url)) == 1:
                raise

    def _request(self, method: str, path: str, **options: Any) -> bytes:
        while not (response := self._send(method, path, options)).is_success:
            if (error := wire.error_of(response)).code != "model_loading":
                raise error
            _remark_once(f"waiting: {error.message}; the first time, that takes a download and a compile")
            time.sleep(_LOOK_EVERY_S)
        return response.content

    def _send(self, method: str, path: str, options: dict[str, Any]) -> httpx.Response:
        while self.is_local and is_a_server_starting() and not self._answers():
            _remark_once("waiting: the server is starting")
            time.sleep(_LOOK_EVERY_S)
        try:
            with wire.reaching(self.url):
                return _client().request(method, self.url + path, headers=self.headers, **options)
        except SubstrateError as error:
            if self.is_local and "Connection refused" in error.message:
                error.message += "; no server runs there yet, and `make run` or `substrate serve` starts one"
            raise

    def _answers(self) -> bool:
        with contextlib.suppress(httpx.RequestError):
            _client().get(f"{self.url}/healthz", timeout=1)
            return True
        return False
