"""What `substrate serve` is told, checked once."""

import os
import re
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from yarl import URL

from substrate.backends.cpu.abi import MAX_THREADS
from substrate.compiler.formats import WeightFormat
from substrate.core.clock import parse_duration
from substrate.core.errors import SetupError
from substrate.core.folders import data_folder
from substrate.core.networks import Network, parse_network
from substrate.core.sizes import parse_size
from substrate.evaluation.traces import Retention
from substrate.grid.settings import DEFAULT_REGION, GridSettings
from substrate.node.listing import Listing
from substrate.node.machine import usable_threads
from substrate.server import joining
from substrate.server.config import Options, key_of_model, read_config
from substrate.server.tls import Tls, load_tls

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    models: dict[str, Listing]
    origins: dict[str, str]  # of the models that the file declares
    host: str
    port: int
    grpc_port: int | None
    data_dir: Path
    threads: int
    weights: WeightFormat
    on_a_card: bool
    speculates: bool
    memory: int | None
    node: str
    retention: Retention
    image_hosts: tuple[str, ...]
    tls: Tls | None
    proxies: tuple[Network, ...]
    grid: GridSettings | None


def settle(arguments: Sequence[str], flags: Options, config: Path | None) -> Settings:
    """What the command line says wins over what the file says."""
    written, models = read_config(config) if config else (Options(), {})

    def option(key: str, check: Callable[[Any], T], default: Callable[[], Any]) -> T:
        origin, value = f"--{key.replace('_', '-')}", getattr(flags, key)
        if value is None and getattr(written, key) is not None:
            origin, value = f"{config}: {key}", getattr(written, key)
        try:
            return check(default() if value is None else value)
        except ValueError as error:
            raise SetupError(f"{origin}: {error}") from None

    def grid() -> GridSettings | None:
        from_environment = os.environ.get("SUBSTRATE_GRID") or None
        if urls := option("grid", lambda x: None if x is None else joining.nats_urls(x), lambda: from_environment):
            return GridSettings(
                urls,
                option("region", joining.region_name, lambda: DEFAULT_REGION),
                option("advertise", joining.advertised_url, lambda: None),
                option("dedicated_to", joining.tenant_name, str),
                option("grid_ca", lambda path: joining.authorities(_file(path)), lambda: None),
            )
        for key in ("region", "advertise", "dedicated_to", "grid_ca"):
            option(key, _nothing_without_a_grid, lambda: None)
        return None

    given = parse_models(arguments)
    for name in given.keys() & models.keys():  # another source must not make a private model public
        given[name] = msgspec.structs.replace(given[name], tenant=models[name].tenant)
    return Settings(
        models=models | given,
        origins={name: f"{config}: {key_of_model(name)}" for name in models if name not in given},
        host=option("host", str, lambda: "127.0.0.1"),
        port=option("port", _port, lambda: 8000),
        grpc_port=option("grpc_port", lambda port: port and _port(port), lambda: None),
        data_dir=option("data_dir", _folder, data_folder),
        threads=option("threads", _threads, usable_threads),
        weights=flags.weights or written.weights or "int8",
        on_a_card=(flags.device or written.device) == "cuda",
        speculates=(flags.speculation or written.speculation) != "off",
        memory=option("memory", _memory, lambda: None),
        node=option("node", _node, socket.gethostname),
        retention=Retention(
            option("trace_age", parse_duration, lambda: "30d"), option("trace_size", parse_size, lambda: "1GiB")
        ),
        image_hosts=option("image_host", _hosts, tuple),
        tls=load_tls(*(option(key, _file, lambda: None) for key in ("tls_cert", "tls_key", "tls_client_ca"))),
        proxies=option("trusted_proxy", _networks, tuple),
        grid=grid(),
    )


def _nothing_without_a_grid(value: object) -> None:
    if value is not None:
        raise ValueError("it is for a node of a Grid, and needs --grid")


def _file(path: str | None) -> Path | None:
    return None if path is None else _folder(path, "file")


def _folder(path: str | Path, what: str = "folder") -> Path:
    if not str(path).strip() or "\0" in str(path):
        raise ValueError(f"it takes the path of a {what}")
    return Path(os.path.expanduser(path))  # noqa: PTH111  (Path's raises for an unknown user)


def _port(port: int) -> int:
    if not 0 <= port <= 65535:
        raise ValueError(f"it takes 1 to 65535, or 0 for any free one, and not {port}")
    return port


def _threads(count: int) -> int:
    if not 1 <= count <= MAX_THREADS:
        raise ValueError(f"it takes 1 to {MAX_THREADS}, and not {count}")
    return count


def _memory(given: str | int | None) -> int | None:
    if given is None:
        return None
    if (size := parse_size(given)) < 2**20:
        raise ValueError(f"this is {size} bytes; give it a unit, like 8GiB")
    return size


def _node(name: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,253}", name, re.ASCII):
        raise ValueError(f"it takes letters, digits, '.', '-' and '_', and not {name!r}")
    return name


def _hosts(given: str | Sequence[str]) -> tuple[str, ...]:
    for host in (hosts := (given,) if isinstance(given, str) else tuple(given)):
        if not _is_host(host):
            raise ValueError(f"it takes a host like cameras.example.com or 10.0.0.7:8080, and not {host!r}")
    return hosts


def _networks(given: str | Sequence[str]) -> tuple[Network, ...]:
    return tuple(map(parse_network, (given,) if isinstance(given, str) else given))


def _is_host(text: str) -> bool:
    try:
        return bool(re.fullmatch(r"[\w.:\[\]-]+", text, re.ASCII) and URL(f"//{text}").host)
    except ValueError:
        return False


def parse_models(arguments: Sequence[str]) -> dict[str, Listing]:
    """Each argument is `[NAME=]SOURCE`, and is pinned."""
    models: dict[str, Listing] = {}
    for argument in arguments:
        name, equals, source = argument.partition("=")
        if not equals or Path(argument).exists():
            name = source = argument
        if not name or not source:
            raise SetupError(f"{argument!r} is not of the form NAME=SOURCE or SOURCE")
        if name in models:
            raise SetupError(f"two models are named {name!r}; give each its own, as NAME=SOURCE")
        models[name] = Listing(source, pinned=True).checked(Path())
    return models
