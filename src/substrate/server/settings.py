"""What `substrate serve` is told, checked once."""

import functools
import os
import socket
import ssl
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from substrate.api.lerobot.deployment import Deployment
from substrate.backends.cpu.abi import MAX_THREADS
from substrate.compiler.formats import WeightFormat
from substrate.core.clock import parse_duration
from substrate.core.errors import SetupError
from substrate.core.folders import data_folder
from substrate.core.machine import numa_nodes, parse_cores, physical_cores, spell_cores, usable_threads
from substrate.core.networks import Network
from substrate.engine.process import DeviceSpec
from substrate.evaluation.traces import Retention
from substrate.grid.grid import DEFAULT_REGION, GridSettings
from substrate.registry.listing import Listing
from substrate.server import checks
from substrate.server.arguments import split_model
from substrate.server.config import Options, key_of_model, read_config
from substrate.server.tls import Tls, load_tls
from substrate.store.clickhouse import Address, parse_address

T = TypeVar("T")
D = TypeVar("D")


@dataclass(frozen=True)
class Settings:
    models: dict[str, Listing]
    origins: dict[str, str]  # of the models that the file declares
    host: str
    port: int
    grpc_port: int | None
    data_dir: Path
    devices: tuple[DeviceSpec, ...]
    weights: WeightFormat | None
    speculates: bool
    memory: int | None
    cache_bytes: int
    node: str
    retention: Retention
    trace_store: Address | None
    image_hosts: tuple[str, ...]
    cors_origins: tuple[str, ...]
    tls: Tls | None
    proxies: tuple[Network, ...]
    grid: GridSettings | None
    lerobot: dict[str, Deployment]


@dataclass(frozen=True)
class _Given:
    """The command line wins over the file."""

    flags: Options
    written: Options
    config: Path | None

    def option(self, key: str, check: Callable[[Any], T], default: D) -> T | D:
        """An error names the flag, or the file and its key."""
        in_file = self._is_in_file(key)
        if (value := getattr(self.written if in_file else self.flags, key)) is None:
            return default
        return _checked(f"{self.config}: {key}" if in_file else f"--{key.replace('_', '-')}", check, value)

    def path(self, key: str, read: Callable[[Path], T]) -> T | None:
        """One in the file counts from the file's own folder."""
        folder = self.config.parent if self.config and self._is_in_file(key) else Path()
        return self.option(key, lambda given: read(folder / checks.path(given)), None)

    def _is_in_file(self, key: str) -> bool:
        return getattr(self.flags, key) is None


def settle(arguments: Sequence[str], flags: Options, config: Path | None) -> Settings:
    written, declared, deployments = read_config(config) if config else (Options(), {}, {})
    given, named = _Given(flags, written, config), parse_models(arguments)
    for name in named.keys() & declared.keys():  # another source must not make a private model public
        named[name] = msgspec.structs.replace(named[name], tenant=declared[name].tenant)
    tls = load_tls(given.path("tls_cert", Path), given.path("tls_key", Path), given.path("tls_client_ca", Path))
    for name, deployment in deployments.items():
        _checked(f"{config}: lerobot.{name}", functools.partial(deployment.check, name), bool(tls and tls.pems[2]))
    settings = Settings(
        models=declared | named,
        origins={name: f"{config}: {key_of_model(name)}" for name in declared if name not in named},
        host=given.option("host", str.strip, "127.0.0.1"),
        port=given.option("port", checks.port, 8000),
        grpc_port=given.option("grpc_port", checks.port, None),
        data_dir=given.path("data_dir", Path) or data_folder(),
        devices=_devices(
            given.option("device", checks.devices, ("auto",)), given.option("threads", checks.threads, None)
        ),
        weights=flags.weights or written.weights,
        speculates=given.option("speculation", bool, True),
        memory=given.option("memory", checks.size, None),
        cache_bytes=given.option("cache_size", checks.size, checks.size("20GiB")),
        node=given.option("node", checks.node_name, None) or _checked("--node", checks.node_name, socket.gethostname()),
        retention=Retention(
            age_s=given.option("trace_age", parse_duration, parse_duration("30d")),
            size_bytes=given.option("trace_size", checks.size, checks.size("1GiB")),
        ),
        trace_store=_trace_store(given),
        image_hosts=given.option("image_hosts", checks.hosts, ()),
        cors_origins=given.option("cors_origins", checks.origins, ("*",)),
        tls=tls,
        proxies=given.option("trusted_proxies", checks.networks, ()),
        grid=_grid(given),
        lerobot=deployments,
    )
    if not settings.devices and (settings.models or not settings.grid):
        raise SetupError("--device none makes a front end for a Grid, so it needs --grid, and takes no model")
    return settings


def parse_models(arguments: Sequence[str]) -> dict[str, Listing]:
    """Each argument is `[NAME=]SOURCE`, and is pinned."""
    models: dict[str, Listing] = {}
    for argument in arguments:
        name, source = split_model(argument)
        if not name or not source:
            raise SetupError(f"{argument!r} is not of the form NAME=SOURCE or SOURCE")
        if name in models:
            raise SetupError(f"two models are named {name!r}; give each its own, as NAME=SOURCE")
        if name != source:
            _checked(repr(name), checks.model_name, name)
        models[name] = Listing(source, pinned=True).checked(Path())
    return models


def _devices(names: Sequence[str], threads: int | None) -> tuple[DeviceSpec, ...]:
    """`auto` is a group of cores for each NUMA node, but only for as many as the threads need."""
    threads, groups = threads or usable_threads(), [parse_cores(name[4:]) for name in names if name.startswith("cpu:")]
    if {"auto", "cpu"} & {*names} and len(nodes := numa_nodes()) > 1:
        while nodes and sum(map(physical_cores, groups)) < threads:
            groups.append(nodes.pop(0))
    cores = sum(map(physical_cores, groups))
    devices = [
        DeviceSpec(
            f"cpu:{spell_cores(group)}", min(max(min(threads, cores) * physical_cores(group) // cores, 1), MAX_THREADS)
        )
        for group in groups
    ]
    if not groups and {"auto", "cpu"} & {*names}:
        devices.append(DeviceSpec("cpu", min(threads, MAX_THREADS)))
    return (*devices, *[DeviceSpec("cuda", min(threads, MAX_THREADS))] * ("cuda" in names))


def _trace_store(given: _Given) -> Address | None:
    address = given.option("trace_store", parse_address, None)
    if not address and (variable := os.environ.get("SUBSTRATE_TRACE_STORE")):
        return _checked("SUBSTRATE_TRACE_STORE", parse_address, variable)
    return address


def _grid(given: _Given) -> GridSettings | None:
    urls = given.option("grid", checks.nats_urls, None)
    if not urls and (variable := os.environ.get("SUBSTRATE_GRID")):
        urls = _checked("SUBSTRATE_GRID", checks.nats_urls, variable)
    if not urls:
        for key in ("region", "advertise", "dedicated_to", "grid_ca"):
            given.option(key, _needs_a_grid, None)
        return None
    return GridSettings(
        urls,
        given.option("region", checks.region_name, DEFAULT_REGION),
        given.option("advertise", checks.advertised_url, None),
        given.option("dedicated_to", checks.tenant_name, ""),
        given.path("grid_ca", checks.authorities) or ssl.create_default_context(),
    )


def _needs_a_grid(_: object) -> None:
    raise ValueError("it is for a node of a Grid, and needs --grid")


def _checked(origin: str, check: Callable[[Any], T], value: object) -> T:
    try:
        return check(value)
    except ValueError as error:
        raise SetupError(f"{origin}: {str(error)[:500]}") from None
