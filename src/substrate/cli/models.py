"""substrate models"""

import contextlib
import os
import re
import tomllib
from collections.abc import Sequence
from concurrent.futures import wait
from json import loads
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter

from substrate.cli.connection import Connection, path_of
from substrate.cli.flags import Json, Whole
from substrate.cli.output import Row, print_page, print_result, remark
from substrate.cli.progress import ProgressDisplay
from substrate.compiler.formats import WeightFormat
from substrate.core.errors import RequestError
from substrate.core.references import is_address
from substrate.core.threads import start_in_thread
from substrate.server.arguments import split_model

_ROUTE = "/v1/admin/models"
_COLUMNS = "name", "kind", "version", "resident", "pinned", "tenant", "base", "source", "nodes", "note"
_LOOK_EVERY_S = 0.25

app = App(name="models", help="List, add, swap and remove the models of a running server.")


@app.default
@app.command(name="list")
def list_models(*, json: Json = False, connection: Connection = Connection()) -> None:
    """List the models."""
    page = connection.get(_ROUTE)
    print_page(page, json, _COLUMNS, "No models; `substrate models add NAME SOURCE` adds one.", _note)
    for each in () if json else page.get("failures", ()):
        remark(f"{each['name']} could not be loaded from {each['source']}: {each['error']}")


@app.command
def add(
    name: str,
    source: str | None = None,
    /,
    *,
    weights: WeightFormat | None = None,
    base: str | None = None,
    draft: str | None = None,
    batch: Annotated[bool | None, Parameter(negative="--no-batch")] = None,
    image_size: Whole | None = None,
    device: str | None = None,
    defaults: str | None = None,
    tenant: str | None = None,
    pinned: Annotated[bool | None, Parameter(negative="--no-pinned")] = None,
    idle: str | None = None,
    replicas: Whole | None = None,
    upstream_model: str | None = None,
    upstream_key: str | None = None,
    upstream_timeout: str | None = None,
    json: Json = False,
    connection: Connection = Connection(),
) -> None:
    """Add a model, or swap the one of that name. It returns once the model serves.

    Parameters
    ----------
    name
        What callers will ask for. NAME=SOURCE, or a SOURCE alone, will do too.
    source
        A Hugging Face id, as ID[@REVISION][:PICK] or its page's address; an upstream's URL; or a folder, bundle, .gguf
        or .onnx file on the server's machine.
    weights
        The number format of the weights. By default the server's; or else int8, or one bit more than a quantised
        source has.
    base
        The model that this is an adapter for.
    draft
        The source of a smaller model with the same vocabulary, whose guesses make this one faster.
    batch
        Lets different requests share a step of an .onnx file, whose rows must not affect each other.
    image_size
        The size at which a detector sees an image, in pixels. A smaller one is quicker, and finds less.
    device
        The one of the server's devices that runs it, like cuda or cpu:0-7. By default a GPU, or else every processor.
    defaults
        Fields for requests that leave them out, like 'temperature=0.3,top_p=0.9' or a JSON object. A swap keeps what
        was set; "" clears it.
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
    """
    if source is None:
        name, source = split_model(name)
    if not name:
        raise RequestError("the model's name is empty")
    if "://" in source and not is_address(source):
        upstream_key = upstream_key or os.environ.get("SUBSTRATE_UPSTREAM_KEY")
    body: dict[str, object] = {"source": _whole_path(source), "draft": draft and _whole_path(draft), "weights": weights}
    body |= {"base": base, "batch": batch, "device": device, "tenant": tenant, "pinned": pinned, "idle": idle}
    body |= {"upstream_model": upstream_model, "upstream_key": upstream_key, "upstream_timeout": upstream_timeout}
    body |= {
        "replicas": replicas,
        "image_size": image_size,
        "defaults": None if defaults is None else _fields(defaults),
    }
    row = _put(connection, name, body)
    private = f", to {row['tenant']} alone" if row["tenant"] else ""
    print_result(row, json, f"{name} serves version {row['version']}{private}")
    if row["error"]:
        remark(row["error"])
    if tenant and all(each["name"] != tenant for each in connection.rows("/v1/admin/tenants")):
        remark(f"there is no tenant {tenant!r} yet; the model waits for one")


@app.command
def cancel(name: str, /, *, json: Json = False, connection: Connection = Connection()) -> None:
    """Cancel an add or a swap that is under way. The version that serves goes on.

    Parameters
    ----------
    name
        The model's name.
    """
    reply = connection.send("DELETE", path_of("/v1/admin/loads", name))
    print_result(reply, json, f"the load of {name} is cancelled")


@app.command
def dismiss(name: str, /, *, json: Json = False, connection: Connection = Connection()) -> None:
    """Take a failed add or swap off the list.

    Parameters
    ----------
    name
        The model's name.
    """
    reply = connection.send("DELETE", path_of("/v1/admin/failures", name))
    print_result(reply, json, f"the failure of {name} is dismissed")


@app.command
def remove(name: str, /, *, json: Json = False, connection: Connection = Connection()) -> None:
    """Remove a model, with any load or swap of it that is under way. Running requests finish.

    Parameters
    ----------
    name
        The model's name.
    """
    is_declared = any(row["name"] == name and row.get("declared") for row in connection.rows(_ROUTE))
    reply = connection.send("DELETE", path_of(_ROUTE, name))
    print_result(reply, json, f"{name} is removed")
    if is_declared:
        remark("it returns at the next start, unless it is taken out of the server's command line or file")


def remark_if_absent(connection: Connection, models: Sequence[str], what: str) -> None:
    """A key, a price or a route may come before its model, but the name may also be misspelt."""
    for model in sorted({*models} - {row["name"] for row in connection.rows(_ROUTE)}) if models else ():
        remark(f"there is no model {model!r} yet; {what} waits for one")


def _put(connection: Connection, name: str, body: object) -> Any:
    """The request waits in a thread, while this one asks how far the load has come."""
    reply = start_in_thread(lambda: connection.send("PUT", path_of(_ROUTE, name), body))
    display = ProgressDisplay(name)
    try:
        while not wait([reply], _LOOK_EVERY_S).done:
            for row in connection.rows(_ROUTE):
                if row["name"] == name and row["progress"]:
                    display(row["progress"]["activity"], row["progress"]["fraction"])
    finally:
        display.close()
    return reply.result()


def _note(row: Row) -> Row:
    progress, error = row["progress"], row["error"] or row.get("upstream_error")
    return {"note": f"{progress['activity']} {progress['fraction']:.0%}" if progress else error or ""}


def _fields(text: str) -> object:
    """Pairs are read as the configuration file's inline table, so a text goes in quotes unless it is one word."""
    with contextlib.suppress(ValueError):
        return loads(text)
    pairs = re.sub(
        r"=\s*(?!true\b|false\b)([A-Za-z][\w-]*)\s*(?=,|$)", r'="\1"', text.strip().removeprefix("{").removesuffix("}")
    )
    try:
        return tomllib.loads(f"fields = {{{pairs}}}")["fields"]
    except tomllib.TOMLDecodeError:
        raise RequestError("--defaults takes pairs like temperature=0.3,top_p=0.9, or a JSON object") from None


def _whole_path(source: str) -> str:
    """The server's working folder may be another."""
    return str(Path(source).absolute()) if os.path.exists(source) else source  # noqa: PTH110  (Path's may raise)
