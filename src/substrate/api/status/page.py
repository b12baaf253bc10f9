"""/status, as a page or as JSON. It needs no key, so it is made at most once a second, and names only regions."""

import functools
import time
from dataclasses import dataclass, fields
from importlib.resources import files

import minijinja
import msgspec
from aiohttp import web

from substrate.api.http import queries
from substrate.api.http.context import SITE
from substrate.api.http.replies import json_response
from substrate.api.site import Site
from substrate.evaluation import objective

_TEMPLATES = minijinja.Environment(templates={"page.html": (files(__package__) / "page.html").read_text()})
_HEADERS = {
    "Cache-Control": "no-cache",
    "Vary": "Accept",
    "Access-Control-Allow-Origin": "*",  # so that a site's own page can show it
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; img-src 'self'",
}


@dataclass(frozen=True)
class Region(objective.Standing):
    name: str
    up: bool


class Status(msgspec.Struct):
    time: int
    objective_percent: float
    window_days: int
    error_budget_minutes: float
    regions: list[Region]


async def show(http: web.Request) -> web.Response:
    wanted, site, now_s = queries.choice(http, "format", ("json", "html")), http.app[SITE], int(time.time())
    if wanted == "html" or (not wanted and "text/html" in http.headers.get("Accept", "")):
        return web.Response(text=_page(site, now_s), content_type="text/html", headers=_HEADERS)
    return json_response(_report(site, now_s), headers=_HEADERS)


@functools.lru_cache(1)
def _page(site: Site, now_s: int) -> str:
    clock = time.strftime("%Y-%m-%d %H:%M", time.gmtime(now_s))
    return _TEMPLATES.render_template("page.html", clock=clock, **msgspec.to_builtins(_report(site, now_s)))


@functools.lru_cache(1)
def _report(site: Site, now_s: int) -> Status:
    regions = []
    for name, is_up in sorted(_regions(site).items()):
        standing = objective.standing(site.uptime.days[name], now_s)
        regions.append(Region(**{x.name: getattr(standing, x.name) for x in fields(standing)}, name=name, up=is_up))
    return Status(now_s, objective.OBJECTIVE_PERCENT, objective.WINDOW_DAYS, objective.BUDGET_MINUTES, regions)


def _regions(site: Site) -> dict[str, bool]:
    """Those that have nodes, and whether one of these is ready just now."""
    regions = {site.region: bool(site.node.engines) and site.prober.was_answered and not site.gate.dispatcher.unready}
    for peer in site.grid.members.peers.values() if site.grid else ():
        is_ready = peer.healthy and peer.beat.state == "ready" and not peer.record.drained and peer.record.engines > 0
        regions[peer.record.region] = regions.get(peer.record.region, False) or is_ready
    return regions
