"""Serves the console's files from memory, so that no path from a request ever reaches the disk."""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

_FOLDER = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' blob:",  # blob: is a file that the user has chosen in the playground
    "media-src blob:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # so the browser itself refuses to read any string as HTML
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Permissions-Policy": "microphone=(self), camera=()",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@dataclass(frozen=True, slots=True)
class _File:
    body: bytes
    content_type: str
    tag: str


def routes() -> list[web.RouteDef]:
    return [web.get("/console", _serve), web.get("/console/{file:.*}", _serve)]


async def _serve(http: web.Request) -> web.Response:
    if not (file := _files().get(http.match_info.get("file") or "index.html")):
        raise web.HTTPNotFound
    headers = _HEADERS | {"ETag": f'"{file.tag}"'}
    if any(each.value == file.tag for each in http.if_none_match or ()):
        return web.Response(status=304, headers=headers)
    return web.Response(body=file.body, content_type=file.content_type, charset="utf-8", headers=headers)


@functools.cache
def _files() -> dict[str, _File]:
    bodies = {path: path.read_bytes() for path in _FOLDER.rglob("*") if path.suffix in _TYPES}
    return {
        path.relative_to(_FOLDER).as_posix(): _File(body, _TYPES[path.suffix], hashlib.sha256(body).hexdigest()[:32])
        for path, body in bodies.items()
    }
