"""Fetches the images that a request names by URL: from the hosts that the operator has listed, and from no other."""

import asyncio
import dataclasses
import re
from collections.abc import Collection
from typing import Any

import aiohttp
from yarl import URL

from substrate.core.errors import RequestError
from substrate.core.requests import MAX_BODY_BYTES, Event, Image, Request
from substrate.frontend.call import Call
from substrate.frontend.promises import in_time

_PATIENCE_S = 30
_SCHEME = re.compile(r"\s{0,10}(?!data:)[a-z][a-z\d+.-]{0,30}:", re.IGNORECASE)  # base64 has no colon


class Fetcher:
    def __init__(self, hosts: Collection[str]) -> None:
        """A host without a port stands for ports 80 and 443."""
        listed = [URL(f"//{host}") for host in hosts]
        self._allowed = {(url.host, port) for url in listed for port in ([url.port] if url.port else [80, 443])}
        self._session: aiohttp.ClientSession | None = None

    async def with_files(self, request: Request[Event], call: Call[Any]) -> Request[Event]:
        try:
            return await self._with_files(request, call)
        except RequestError as error:
            error.param = request.images_param
            raise

    async def _with_files(self, request: Request[Event], call: Call[Any]) -> Request[Event]:
        urls = {
            image: self._checked(image.source, number)
            for number, image in enumerate(request.images, 1)
            if isinstance(image.source, str) and _SCHEME.match(image.source)
        }
        files: dict[Image, Image] = {}
        room = MAX_BODY_BYTES
        async with in_time(call, "fetching the images", "too_slow"):
            for image, url in urls.items():
                files[image] = dataclasses.replace(image, source=(file := await self._fetch(url, room, call)))
                room -= len(file)
        return request.with_images(lambda image: files.get(image, image)) if files else request

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _checked(self, address: str, number: int) -> URL:
        try:
            url = URL(address.strip())
            if url.scheme in ("http", "https") and (url.host, url.port) in self._allowed:
                return url
        except (ValueError, IndexError):  # yarl raises the second for brackets before a missing host
            pass
        raise _refusal(
            f"image {number} is a URL that this server does not fetch; send the image itself, as a data: URL, "
            "or have the operator list its host with --image-hosts"
        )

    async def _fetch(self, url: URL, room: int, call: Call[Any]) -> bytes:
        # Without cookies, since one caller's fetch must leave nothing for another's.
        self._session = self._session or aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar())
        file = bytearray()
        try:
            # A redirect could lead anywhere.
            async with asyncio.timeout(_PATIENCE_S), self._session.get(url, allow_redirects=False) as response:
                if response.status != 200:
                    raise _refusal(f"{url.host} answered {response.status} for an image; redirects are not followed")
                async for data in response.content.iter_any():
                    call.hold_bytes(len(data))
                    file += data
                    if len(file) > room:
                        raise _refusal(f"the images at these URLs are larger than {MAX_BODY_BYTES // 2**20} MiB")
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise _refusal(f"an image could not be fetched from {url.host}: {type(error).__name__}") from None
        return bytes(file)


def _refusal(message: str) -> RequestError:
    return RequestError(message, code="invalid_image_url")
