"""substrate models"""

import json as json_module
import os
import threading
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

from cyclopts import App, Parameter

from substrate.cli.connection import Connection
from substrate.cli.flags import Whole
from substrate.cli.progress import ProgressDisplay
from substrate.cli.tables import print_table
from substrate.compiler.formats import WeightFormat
from substrate.core.errors import RequestError

_ROUTE = "/v1/admin/models"
_LOOK_EVERY_S = 0.25

app = App(name="models", help="List, add, swap and remove the models of a running server.")


@app.command(name="list")
def list_models(*, json: bool = False, connection: Connection = Connection()) -> None:
    """List the models.

    Parameters
    ----------
    json
        Print every field, as JSON.
    """
    page = connection.get(_ROUTE)
    if json:
        print(json_module.dumps(page))
    elif rows := page["data"]:
        columns = "name", "kind", "version", "resident", "pinned", "tenant", "base", "source"
        more = [{"nodes": ", ".join(row["nodes"]), "note": _note(row)} for row in rows]
        print_table([{name: row[name] for name in columns} | each for row, each in zip(rows, more, strict=True)])
    else:
        print("No models; `substrate models add NAME SOURCE` adds one.")


app.default(list_models)


@app.command
def add(
    name: str,
    source: str | None = None,
    /,
    *,
    weights: WeightFormat | None = None,
    base: str | None = None,
    draft: str | None = None,
    tenant: str | None = None,
    pinned: Annotated[bool | None, Parameter(negative="--unpinned")] = None,
    idle: str | None = None,
    replicas: Whole | None = None,
    upstream_model: str | None = None,
    upstream_key: str | None = None,
    upstream_timeout: str | None = None,
    json: bool = False,
    connection: Connection = Connection(),
) -> None:
    """Add a model, or swap the one of that name. It returns once the model serves.

    Parameters
    ----------
    name
        What callers will ask for. NAME=SOURCE, or a SOURCE alone, will do too.
    source
        A Hugging Face id, an upstream's URL, or a folder, bundle or .onnx file on the server's machine.
    weights
        The number format of the weights. By default, the server's.
    base
        The model that this is an adapter for.
    draft
        The source of a smaller model with the same vocabulary, whose guesses make this one faster.
    tenant
        The only tenant that may see and use it. A swap keeps what was set; "" makes it everybody's.
    pinned
        Whether it stays in memory whatever else is needed. A swap keeps what was set.
    idle
        It leaves memory after this long without a request, like 15m.
    replicas
        In a Grid, the fewest nodes of each region that hold it. By default, 2.
    upstream_model
        The upstream's name for the model. By default, NAME.
    upstream_key
        The upstream's key. By default, SUBSTRATE_UPSTREAM_KEY.
    upstream_timeout
        How long an upstream may be silent. By default, 120s.
    json
        Print the result as JSON.
    """
    if source is None:
        name, source = name.split("=", 1) if "=" in name and not Path(name).exists() else (name, name)
    if not name:
        raise RequestError("the model's name is empty")
    if "://" in source:
        upstream_key = upstream_key or os.environ.get("SUBSTRATE_UPSTREAM_KEY")
    body: dict[str, object] = {"source": _whole(source), "draft": draft and _whole(draft), "weights": weights}
    body |= {"base": base, "tenant": tenant, "pinned": pinned, "idle": idle}
    body |= {"upstream_model": upstream_model, "upstream_key": upstream_key, "upstream_timeout": upstream_timeout}
    row = _put(connection, name, body | {"replicas": replicas})
    private = f", to {row['tenant']} alone" if row["tenant"] else ""
    print(json_module.dumps(row) if json else f"{name} serves version {row['version']}{private}")


@app.command
def remove(name: str, /, *, json: bool = False, connection: Connection = Connection()) -> None:
    """Remove a model, with any load or swap of it that is under way. Running requests finish.

    Parameters
    ----------
    name
        The model's name.
    json
        Print the result as JSON.
    """
    reply = connection.send("DELETE", f"{_ROUTE}/{quote(name, safe='')}")
    print(json_module.dumps(reply) if json else f"{name} is removed")


def _put(connection: Connection, name: str, body: object) -> Any:
    """The request waits in a thread, while this one asks how far the load has come."""
    reply: Future[Any] = Future()

    def send() -> None:
        try:
            reply.set_result(connection.send("PUT", f"{_ROUTE}/{quote(name, safe='')}", body))
        except Exception as error:
            reply.set_exception(error)

    threading.Thread(target=send, daemon=True).start()
    display = ProgressDisplay(name)
    try:
        while not wait([reply], _LOOK_EVERY_S).done:
            for row in connection.get(_ROUTE)["data"]:
                if row["name"] == name and row["progress"]:
                    display(row["progress"]["activity"], row["progress"]["share"])
    finally:
        display.close()
    return reply.result()


def _note(row: Any) -> str:
    progress = row["progress"]
    return f"{progress['activity']} {progress['share']:.0%}" if progress else row["error"] or ""


def _whole(source: str) -> str:
    """The server's working folder may be another."""
    return str(Path(source).absolute()) if source and "://" not in source and Path(source).exists() else source
