"""What `substrate serve` is told, checked once."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from yarl import URL

from substrate.compiler.formats import WeightFormat
from substrate.core.clock import parse_duration
from substrate.core.errors import SetupError
from substrate.evaluation.traces import Retention

_UNITS = {
    "": 1,
    "k": 1000,
    "m": 1000**2,
    "g": 1000**3,
    "t": 1000**4,
    "ki": 2**10,
    "mi": 2**20,
    "gi": 2**30,
    "ti": 2**40,
}


@dataclass(frozen=True)
class Settings:
    models: dict[str, str]  # each name's source
    host: str
    port: int
    data_dir: Path
    threads: int
    weights: WeightFormat
    memory: int
    node: str
    retention: Retention
    image_hosts: tuple[str, ...] = ()
    grpc_port: int | None = None

    def __post_init__(self) -> None:
        for flag, port in {"--port": self.port, "--grpc-port": self.grpc_port or 0}.items():
            if not 0 <= port <= 65535:
                raise SetupError(f"{flag} is {port}; it takes 1 to 65535, or 0 for any free one")
        if self.memory < 2**20:
            raise SetupError(f"--memory is {self.memory} bytes; give it a unit, like 8GiB")
        if not re.fullmatch(r"[\w.-]{1,253}", self.node, re.ASCII):
            raise SetupError(f"--node is {self.node!r}; it takes letters, digits, '.', '-' and '_'")
        for host in self.image_hosts:
            if not _is_host(host):
                raise SetupError(f"--image-host is {host!r}; it takes a host like cameras.example.com or 10.0.0.7:8080")


def _is_host(text: str) -> bool:
    try:
        return bool(re.fullmatch(r"[\w.:\[\]-]+", text, re.ASCII) and URL(f"//{text}").host)
    except ValueError:
        return False


def parse_models(arguments: Sequence[str]) -> dict[str, str]:
    """Each argument is `[NAME=]SOURCE`."""
    models: dict[str, str] = {}
    for argument in arguments:
        name, equals, source = argument.partition("=")
        if not equals or Path(argument).exists():
            name = source = argument
        if not name or not source:
            raise SetupError(f"{argument!r} is not of the form NAME=SOURCE or SOURCE")
        if name in models:
            raise SetupError(f"two models are named {name!r}; give each its own, as NAME=SOURCE")
        models[name] = source
    return models


def parse_size(text: str) -> int:
    if not (size := re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *((?:[kmgt]i?)?)b?", text.strip().lower())):
        raise SetupError(f"{text!r} is not a size; write it like 8GiB or 500MB")
    return int(float(size[1]) * _UNITS[size[2]])


def parse_retention(age: str, size: str) -> Retention:
    try:
        return Retention(parse_duration(age), parse_size(size))
    except ValueError as error:
        raise SetupError(f"--trace-age: {error}") from error
