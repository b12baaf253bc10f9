"""The client for ordinary code. One can be shared by many threads."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, Self, Unpack

import httpx

from substrate.client import wire
from substrate.core.errors import UnavailableError


class Client:
    """`base_url` is one address or several, tried in turn while they are unavailable."""

    def __init__(self, *, api_key: str | None = None, base_url: str | Sequence[str] | None = None) -> None:
        self._urls = wire.addresses(base_url)
        self._http = httpx.Client(headers=wire.key_headers(api_key), timeout=wire.TIMEOUT, limits=wire.LIMITS)

    def generate(self, model: str, input: wire.Input, **options: Unpack[wire.Options]) -> str:
        """The whole answer to `input`, which is a user's text or a list of chat messages."""
        return wire.text_of(self._post(wire.chat_body(model, input, options, stream=False)))

    def stream(self, model: str, input: wire.Input, **options: Unpack[wire.Options]) -> Iterator[str]:
        """The answer, piece by piece. Closing the iterator stops the work."""
        response = self._post(wire.chat_body(model, input, options, stream=True))
        reader = wire.StreamReader()
        with closing(response), wire.reaching(str(response.url)):
            for data in response.iter_bytes():
                yield from reader.feed(data)
        reader.finish()

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _post(self, body: dict[str, Any]) -> httpx.Response:
        *others, last = self._urls
        for url in others:
            try:
                return self._post_to(url, body)
            except UnavailableError:
                self._urls = sorted(self._urls, key=url.__eq__)  # the next call tries it last
        return self._post_to(last, body)

    def _post_to(self, url: str, body: dict[str, Any]) -> httpx.Response:
        with wire.reaching(url):
            request = self._http.build_request("POST", url + wire.CHAT_PATH, json=body)
            response = self._http.send(request, stream=body["stream"])
            if not response.is_success:
                response.read()
                raise wire.error_of(response)
        return response
