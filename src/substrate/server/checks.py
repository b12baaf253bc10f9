"""What each option may be. A check returns the value as the server uses it, or raises ValueError with the remedy."""

import os
import re
import ssl
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from yarl import URL

from substrate.accounts.records import check_tenant_name
from substrate.api.admin.models import check_model_name
from substrate.backends.cpu.abi import MAX_THREADS
from substrate.core.errors import RequestError
from substrate.core.hosts import check_host
from substrate.core.machine import parse_cores, spell_cores
from substrate.core.networks import Network, parse_network
from substrate.core.sizes import parse_size


def path(given: str) -> Path:
    """What another system or a shell would make sense of is refused, or a folder of that very name would be made."""
    if not given.strip():
        raise ValueError("it takes a path")
    if re.search(r"^[A-Za-z]:|\\|[\x00-\x1f]", given):
        raise ValueError(f"it takes a path on this machine, like /var/lib/substrate, and not {given!r}")
    if re.search(r"^~|(^|/)(\$[{\w]|%\w+%)", whole := os.path.expanduser(given)):  # noqa: PTH111  (Path's raises)
        raise ValueError(f"{given!r} has a variable, or no user's home; write the path out")
    return Path(whole)


def port(number: int) -> int:
    if not 0 <= number <= 65535:
        raise ValueError(f"it takes 1 to 65535, or 0 for any free one, and not {number}")
    return number


def threads(count: int) -> int:
    if not 1 <= count <= MAX_THREADS:
        raise ValueError(f"it takes 1 to {MAX_THREADS}, and not {count}")
    return count


def size(given: str | int) -> int:
    if (count := parse_size(given)) < 2**20:
        raise ValueError(f"this is {count} bytes; give it a unit and at least 1MiB, like 8GiB")
    return count


def node_name(name: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,253}", name, re.ASCII):
        raise ValueError(f"it takes letters, digits, '.', '-' and '_', and not {name!r}")
    return name


def region_name(name: str) -> str:
    if not re.fullmatch(r"[\w-]{1,63}", name, re.ASCII):
        raise ValueError(f"it takes letters, digits, '-' and '_', and not {name!r}")
    return name


def tenant_name(name: str) -> str:
    """It may be empty, for none."""
    return name and _as_the_admin_routes_do(check_tenant_name, name)


def model_name(name: str) -> str:
    return _as_the_admin_routes_do(check_model_name, name)


def hosts(given: str | Sequence[str]) -> tuple[str, ...]:
    for host in (listed := _items(given)):
        if not _is_host(host):
            raise ValueError(f"it takes a host like cameras.example.com or 10.0.0.7:8080, and not {host!r}")
    return listed


def origins(given: str | Sequence[str]) -> tuple[str, ...]:
    """As browsers send them."""
    for origin in (listed := _items(given)):
        scheme, _, host = origin.removesuffix("/").partition("://")
        if origin != "*" and not (scheme and _is_host(host)):
            raise ValueError(
                f"it takes an origin like https://app.example.com or http://localhost:3000, not {origin!r}"
            )
    return tuple(origin if origin == "*" else str(URL(origin).origin()) for origin in listed)


def devices(given: str | Sequence[str]) -> tuple[str, ...]:
    text = given if isinstance(given, str) else ",".join(given)
    names = tuple(filter(None, map(str.strip, re.split(r",(?!\s*\d)", text.lower()))))  # a core may follow a comma
    if names == ("none",):
        return names
    usable = os.sched_getaffinity(0)
    free = set(usable)
    for name in names:
        if name.startswith("cpu:"):
            if taken := (cores := parse_cores(name[4:])) - usable:
                raise ValueError(f"this process may use cores {spell_cores(usable)}, and not {min(taken)}")
        elif name in ("auto", "cpu"):
            cores = usable
        elif name == "cuda":
            continue
        else:
            raise ValueError(
                f"it takes auto, cpu, cuda or a group of cores like cpu:0-7, or none by itself, and not {name[:40]!r}"
            )
        if cores - free:
            raise ValueError(f"core {min(cores - free)} is in two devices")
        free -= cores
    return names or ("auto",)


def networks(given: str | Sequence[str]) -> tuple[Network, ...]:
    return tuple(map(parse_network, _items(given)))


def nats_urls(given: str | Sequence[str]) -> tuple[str, ...]:
    """An error never quotes one, since it may hold a password."""
    urls = [url if "://" in url else f"nats://{url}" for url in _items(given)]
    if not urls or not all(_is_address(url, ("nats", "tls")) for url in urls):
        raise ValueError("it takes the addresses of NATS, like nats://10.0.0.5:4222, with commas between them")
    return tuple(url.rstrip("/") + ("" if urlsplit(url).port else ":4222") for url in urls)


def advertised_url(url: str) -> str:
    if "@" in url or not _is_address(url.strip(), ("http", "https")):
        raise ValueError("it takes the URL at which other nodes reach this one, like http://10.0.0.7:8000")
    return url.strip().rstrip("/")


def authorities(file: Path) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=file)
    except OSError as error:
        raise ValueError(f"{file} is no readable file of certificates in PEM form") from error


def _as_the_admin_routes_do(check: Callable[[str], None], name: str) -> str:
    try:
        check(name)
    except RequestError as error:
        raise ValueError(error.message) from None
    return name


def _items(given: str | Sequence[str]) -> tuple[str, ...]:
    """From a list, or from text with commas."""
    text = given if isinstance(given, str) else ",".join(given)
    return tuple(item.strip() for item in text.split(",") if item.strip())


def _is_host(text: str) -> bool:
    try:
        check_host(URL(f"//{text}"))
    except (ValueError, IndexError):
        return False
    return bool(re.fullmatch(r"[\w.:\[\]-]+", text, re.ASCII))


def _is_address(url: str, schemes: Sequence[str]) -> bool:
    try:
        parts = urlsplit(url)
        check_host(URL.build(host=parts.hostname or ""))
        plain = parts.path in ("", "/") and not (parts.query or parts.fragment or re.search(r"\s", url))
        return bool(parts.scheme in schemes and parts.port != 0 and plain)
    except ValueError:
        return False
