"""Lets a web page on another origin call some routes. A page needs a key, and no browser sends one unasked."""

from collections.abc import Collection
from dataclasses import dataclass

from aiohttp import web

from substrate.core.errors import RequestError

ANY_ORIGIN = "*"
_METHODS = "GET", "POST"
_EXPOSED = (
    "x-request-id, request-id, Server-Timing, Retry-After, x-should-retry, Substrate-Node, Substrate-Usage, "
    "Substrate-Outcome, Substrate-Code, Inference-Header-Content-Length"
)
_REMEMBER_S = 7200  # the most that Chromium does


@dataclass(frozen=True, slots=True)
class Cors:
    origins: Collection[str]
    handlers: Collection[object]  # of the routes that pages may call

    async def preflight(self, http: web.Request) -> web.Response | None:
        """The answer to an OPTIONS, which bears no key. None if its path is not for pages."""
        found = {method: await http.app.router.resolve(http.clone(method=method)) for method in _METHODS}
        if not (methods := ", ".join(method for method in _METHODS if found[method].handler in self.handlers)):
            return None
        if "Origin" in http.headers and not self._allows(http):
            message = "this page's origin is not among the server's --cors-origins"
            raise RequestError(message, status=403, code="origin_not_allowed", param="Origin")
        headers = {"Access-Control-Allow-Methods": methods, "Access-Control-Max-Age": str(_REMEMBER_S)}
        if (wanted := http.headers.get("Access-Control-Request-Headers", "")).isascii() and wanted:
            headers["Access-Control-Allow-Headers"] = wanted  # a * would not cover Authorization
        return web.Response(status=204, headers=headers | self._granted(http) | {"Allow": f"{methods}, OPTIONS"})

    def headers(self, http: web.Request) -> dict[str, str]:
        """Of any other reply."""
        if "Origin" not in http.headers or http.match_info.handler not in self.handlers:
            return {}
        if not self._allows(http):
            return {"Vary": "Origin"}
        granted = self._granted(http)
        timed = granted["Access-Control-Allow-Origin"]
        return granted | {"Access-Control-Expose-Headers": _EXPOSED, "Timing-Allow-Origin": timed}

    def _allows(self, http: web.Request) -> bool:
        return ANY_ORIGIN in self.origins or http.headers["Origin"] in self.origins

    def _granted(self, http: web.Request) -> dict[str, str]:
        origin = ANY_ORIGIN if ANY_ORIGIN in self.origins else http.headers.get("Origin")
        return {"Vary": "Origin"} | ({"Access-Control-Allow-Origin": origin} if origin else {})


CORS: web.AppKey[Cors] = web.AppKey("cors")
