"""Addresses and networks, as people and proxies write them."""

import functools
import ipaddress
import re
from collections.abc import Iterable, Sequence

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Network = ipaddress.IPv4Network | ipaddress.IPv6Network


@functools.lru_cache(4096)
def parse_address(text: str) -> Address | None:
    """It may have a port. An IPv4 caller of an IPv6 socket is known by its IPv4 address."""
    with_port = re.fullmatch(r"\[(.*)\](?::\d+)?|([^:]*):\d+", text)
    try:
        address = ipaddress.ip_address((with_port[1] or with_port[2] or "" if with_port else text).partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def parse_network(text: str) -> Network:
    """10.0.0.7/8 is refused, since it could mean one address or all of them."""
    try:
        return ipaddress.ip_network(text.strip())
    except ValueError as error:
        reason = error if "host bits" in str(error) else f"{text[:60]!r} is no network"
        raise ValueError(f"{reason}; write it like 10.0.0.0/8, 10.0.0.7 or fd00::/8") from None


def origin(connected: Address | None, forwarded_for: Iterable[str], proxies: Sequence[Network]) -> Address | None:
    """The caller's address. Anyone can write X-Forwarded-For, so only listed proxies are believed. Each appends the
    address that it was called from, so the last address that is not a proxy's is the caller's."""
    address, hops = connected, [hop for header in forwarded_for for hop in header.split(",")] if proxies else []
    while hops and address and any(address in network for network in proxies):
        address = parse_address(hops.pop().strip())
    return address
