"""substrate serve"""

import json
import os
import shlex
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import quote

import uvloop
from cyclopts import Parameter

from substrate.cli.progress import ProgressDisplay, configure_logging
from substrate.compiler.formats import WeightFormat
from substrate.core.folders import data_folder
from substrate.core.requests import ROUTES, Kind
from substrate.node.machine import usable_memory, usable_threads
from substrate.server import serve as server
from substrate.server.settings import Settings, parse_models, parse_retention, parse_size

_QUESTION = "What is a forklift for?"
_EXAMPLES: dict[Kind, dict[str, object]] = {
    "generate": {"messages": [{"role": "user", "content": _QUESTION}], "temperature": 0, "max_tokens": 60},
    "embed": {"input": _QUESTION},
    "rerank": {"query": _QUESTION, "documents": ["It is nine o'clock.", "It lifts pallets."]},
}


def serve(
    *models: str,
    host: str = "127.0.0.1",
    port: int = 8000,
    grpc_port: int | None = None,
    data_dir: Path | None = None,
    threads: int | None = None,
    weights: WeightFormat = "int8",
    device: Literal["auto", "cpu"] = "auto",
    memory: str | None = None,
    node: str | None = None,
    trace_age: str = "30d",
    trace_size: str = "1GiB",
    image_host: Annotated[list[str] | None, Parameter(negative=())] = None,
    show_key: bool = False,
) -> None:
    """Serve models.

    Parameters
    ----------
    models
        Each is NAME=SOURCE or SOURCE, where SOURCE is a Hugging Face id, a folder or an .onnx file.
    host
        The address to listen on; 0.0.0.0 for all.
    port
        The port to listen on; 0 for any free one.
    grpc_port
        The port for gRPC. By default 8001; or any free one, if that is taken or --port is 0.
    data_dir
        Where the server keeps what it stores. By default, ~/.local/share/substrate.
    threads
        Threads that run the models. By default, one for each core that this process may use.
    weights
        The number format of the weights.
    device
        What runs the models.
    memory
        The most memory to use, like 8GiB. By default, nine tenths of what is available.
    node
        This server's name in responses. By default, the host's name.
    trace_age
        Traces older than this are deleted.
    trace_size
        The oldest traces are deleted when they take more than this.
    image_host
        A HOST or HOST:PORT that images may be fetched from, when a request gives their URL. Repeat it for several.
    show_key
        Print the admin key, which is otherwise printed only when it is made.
    """
    settings = Settings(
        models=parse_models(models),
        host=host,
        port=port,
        grpc_port=grpc_port,
        data_dir=(data_dir or data_folder()).expanduser(),
        threads=usable_threads() if threads is None else threads,
        weights=weights,
        memory=usable_memory() * 9 // 10 if memory is None else parse_size(memory),
        node=node or socket.gethostname(),
        retention=parse_retention(trace_age, trace_size),
        image_hosts=tuple(image_host or ()),
    )
    configure_logging()
    uvloop.run(server.serve(settings, _Terminal(settings, show_key)))


class _Terminal:
    progress = ProgressDisplay

    def __init__(self, settings: Settings, show_key: bool) -> None:
        self._settings, self._show_key = settings, show_key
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

    def ready(self, kinds: Mapping[str, Kind]) -> None:
        print(f"Ready at {self._url}/v1 with {', '.join(kinds) or 'no models'}, on {self._settings.threads} threads")
        if kinds:
            name, kind = next(iter(kinds.items()))
            path = f"/v2/models/{quote(name)}" if kind == "infer" else ROUTES[kind]
            path = f"/v1/models/{quote(name)}" if kind == "act" else path
            print(f'Try:\n  curl {self._url}{path} -H "Authorization: Bearer {self._key}" {_example(name, kind)}')
        sys.stdout.flush()


def _example(name: str, kind: Kind) -> str:
    """The rest of a line for curl."""
    if kind in ("detect", "segment"):
        start = json.dumps({"model": name} | ({"points": [[100, 100]]} if kind == "segment" else {}))[:-1]
        return f"""-d @<(printf '%s, "image": "%s"}}' {shlex.quote(start)} "$(base64 -w0 photo.jpg)")"""
    if kind == "transcribe":
        return shlex.join(["--form-string", f"model={name}", "-F", "file=@speech.wav"])
    return shlex.join(["-d", json.dumps({"model": name} | _EXAMPLES[kind])]) if kind in _EXAMPLES else ""
