"""substrate serve, and what it prints as it starts: its addresses, its key, and a request to try."""

import json
import os
import shlex
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Annotated
from urllib.parse import quote

import uvloop
from cyclopts import Parameter

from substrate.cli.flags import File, Names, Whole
from substrate.cli.progress import ProgressDisplay, configure_logging
from substrate.compiler.formats import WeightFormat
from substrate.core.requests import ROUTES, Kind
from substrate.server import serve as server
from substrate.server.config import Options
from substrate.server.settings import settle


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Flags:
    """One for each key of the configuration file.

    Parameters
    ----------
    host
        The address to listen on; 0.0.0.0 for all. By default, 127.0.0.1.
    port
        The port to listen on; 0 for any free one. By default, 8000.
    grpc_port
        The port for gRPC. By default 8001; or any free one, if that is taken or --port is 0.
    data_dir
        Where the server keeps what it stores. By default, ~/.local/share/substrate.
    threads
        Threads that run the models, in all. By default, one for each core that this process may use.
    weights
        The number format of the weights. By default int8, or one bit more than a quantised source has. fp8
        is for GPUs of compute capability 8.9 or more.
    device
        What runs the models; give it again for each further engine. `cpu` and `auto` are the processor, with an engine
        for each NUMA node; `cpu:0-7` is a group of cores; `cuda` is an NVIDIA GPU.
        With `none`, a node of a Grid holds no model, and only passes requests on.
    speculation
        Whether steps may check guesses at a stream's next tokens, which changes no answer. By default they may.
    memory
        The most memory to use, like 8GiB; with `cuda`, of the GPU's. By default, nine tenths of what is available.
    cache_size
        Past this size, the cache loses what no listed model needs, least recently used first. By default, 20GiB.
    node
        This server's name in responses. By default, the host's name.
    trace_age
        Traces older than this are deleted. By default, 30d.
    trace_size
        The oldest traces are deleted when they take more than this. By default, 1GiB.
    trace_store
        ClickHouse's URL, like http://USER:PASSWORD@HOST:8123/DATABASE, to keep traces and usage there. By default,
        SUBSTRATE_TRACE_STORE.
    image_hosts
        Each HOST or HOST:PORT that images may be fetched from when a request gives their URL, with commas.
    cors_origins
        The origins whose web pages may call the inference routes, with commas. By default, any; with "", none.
    tls_cert
        A PEM file with the server's certificate and its chain. With it, HTTP, WebSocket and gRPC take TLS only.
    tls_key
        A PEM file with its private key, if that is not in the same file.
    tls_client_ca
        A PEM file with the authorities that callers' certificates may come from.
    trusted_proxies
        The addresses or networks whose X-Forwarded-For is believed, with commas.
    grid
        The addresses of NATS, with commas, which make this server a node of a Grid. By default, SUBSTRATE_GRID.
    region
        The node's region. By default, all share one.
    advertise
        The URL at which other nodes reach this one. By default, the address that it listens on.
    dedicated_to
        The only tenant whose requests this node computes.
    grid_ca
        A PEM file with the authorities of other nodes' and NATS's certificates. By default, the system's.
    """

    host: str | None = None
    port: Whole | None = None
    grpc_port: Whole | None = None
    data_dir: str | None = None
    threads: Whole | None = None
    weights: WeightFormat | None = None
    device: Annotated[list[str] | None, Parameter(negative=())] = None
    speculation: Annotated[bool | None, Parameter(negative="--no-speculation")] = None
    memory: str | None = None
    cache_size: str | None = None
    node: str | None = None
    trace_age: str | None = None
    trace_size: str | None = None
    trace_store: str | None = None
    image_hosts: Names | None = None
    cors_origins: Names | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_client_ca: str | None = None
    trusted_proxies: Names | None = None
    grid: Names | None = None
    region: str | None = None
    advertise: str | None = None
    dedicated_to: str | None = None
    grid_ca: str | None = None


_QUESTION = "What is a forklift for?"
_EXAMPLES: dict[Kind, dict[str, object]] = {
    "generate": {"messages": [{"role": "user", "content": _QUESTION}], "temperature": 0, "max_tokens": 60},
    "embed": {"input": _QUESTION},
    "rerank": {"query": _QUESTION, "documents": ["It is nine o'clock.", "It lifts pallets."]},
    "classify": {"input": "The belt in hall 2 is stuck again."},
    "speak": {"input": "The belt in hall 2 is running again."},
}


class Greeting:
    progress = ProgressDisplay

    def __init__(self, show_key: bool) -> None:
        self._show_key = show_key
        self._url, self._key = "", "$SUBSTRATE_ADMIN_KEY"

    def listening(self, url: str, grpc_address: str, admin_key: str, key_is_new: bool) -> None:
        self._url = url
        print(f"Listening on {url}\ngRPC on {grpc_address}", flush=True)
        if key_is_new or self._show_key:
            self._key = admin_key
            print(f"Admin key: {admin_key}", flush=True)
        elif not os.environ.get("SUBSTRATE_ADMIN_KEY"):
            self._key = "KEY"
            print("The admin KEY is as before; --show-key prints it.", flush=True)

    def ready(self, kinds: Mapping[str, Kind], device: str) -> None:
        print(f"Ready at {self._url}/v1 with {', '.join(kinds) or 'no models'}, on {device}")
        if kinds:
            name, kind = next(iter(kinds.items()))
            path = f"/v2/models/{quote(name)}" if kind == "infer" else ROUTES[kind]
            path = f"/v1/models/{quote(name)}" if kind == "act" else path
            print(f'Try:\n  curl {self._url}{path} -H "Authorization: Bearer {self._key}" {_example(name, kind)}')
            if kind == "classify":
                print('A model that labels images takes "image", a file in base64, in the place of "input".')
        sys.stdout.flush()


def _example(name: str, kind: Kind) -> str:
    """The rest of a line for curl."""
    if kind in ("detect", "segment", "depth"):
        start = json.dumps({"model": name} | ({"points": [[100, 100]]} if kind == "segment" else {}))[:-1]
        return f"""-d @<(printf '%s, "image": "%s"}}' {shlex.quote(start)} "$(base64 -w0 photo.jpg)")"""
    if kind == "transcribe":
        return shlex.join(["--form-string", f"model={name}", "-F", "file=@speech.wav"])
    output = ["-o", "speech.mp3"] if kind == "speak" else []
    return shlex.join(["-d", json.dumps({"model": name} | _EXAMPLES[kind]), *output]) if kind in _EXAMPLES else ""


def serve(*models: str, config: File | None = None, flags: Flags = Flags(), show_key: bool = False) -> None:
    """Serve models.

    Parameters
    ----------
    models
        Each is NAME=SOURCE or SOURCE, where SOURCE is a Hugging Face id, a folder, a bundle, an .onnx file or the URL
        of an upstream.
    config
        A TOML file with any of these options, and models. A flag wins over it.
    show_key
        Print the admin key, which is otherwise printed only when it is made.
    """
    settings = settle(models, Options(**asdict(flags)), config)
    configure_logging()
    uvloop.run(server.serve(settings, Greeting(show_key)))
