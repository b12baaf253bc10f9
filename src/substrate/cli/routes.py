"""substrate routes"""

from typing import Literal
from urllib.parse import quote

from cyclopts import App

from substrate.cli.connection import Connection, path_of
from substrate.cli.flags import Json, Names
from substrate.cli.models import remark_if_absent
from substrate.cli.output import print_page, print_result, remark
from substrate.core.errors import RequestError
from substrate.core.sizes import parse_size

_ROUTE = "/v1/admin/routes"
_COLUMNS = "name", "tenant", "model", "outcomes", "url", "topic", "backlog", "delivered", "dropped", "error"

app = App(name="routes", help="List, add and remove the routes that take results to webhooks and MQTT brokers.")


@app.default
@app.command(name="list")
def list_routes(*, json: Json = False, connection: Connection = Connection()) -> None:
    """List the routes, and how each is doing."""
    print_page(page := connection.get(_ROUTE), json, _COLUMNS, "There are no routes, so no result is passed on.")
    if page["unreached"]:
        remark(f"the figures leave out {', '.join(page['unreached'])}, which did not answer")


@app.command
def add(
    name: str,
    url: str,
    /,
    *,
    tenant: str | None = None,
    all_tenants: bool = False,
    model: str | None = None,
    outcomes: Names | None = None,
    topic: str | None = None,
    mqtt_version: Literal["5", "3.1.1"] | None = None,
    secret: str | None = None,
    outbox_size: str | None = None,
    json: Json = False,
    connection: Connection = Connection(),
) -> None:
    """Declare a route, or declare one again. It keeps its backlog.

    Parameters
    ----------
    name
        The route's name.
    url
        A webhook's http:// or https:// address, or a broker's mqtt:// or mqtts:// address.
    tenant
        Whose results it takes.
    all_tenants
        It takes every tenant's.
    model
        The only model whose results it takes.
    outcomes
        Of answered (the default), refused, missed, cancelled, invalid and failed, with commas.
    topic
        For a broker, like 'line/{metadata.station}/{outcome}'.
    mqtt_version
        By default 5, in which a broker can say that it refuses a result.
    secret
        That a webhook's results are signed with. By default, one is made.
    outbox_size
        The most that may wait on each node. By default 256MiB.
    """
    if all_tenants == (tenant is not None):
        raise RequestError("say whose results it takes, with either --tenant or --all-tenants")
    try:
        size = outbox_size and parse_size(outbox_size)
    except ValueError as error:
        raise RequestError(f"--outbox-size: {error}") from None
    given = {"model": model, "outcomes": outcomes, "outbox_bytes": size}
    given |= {"topic": topic, "mqtt_version": mqtt_version, "secret": secret}
    body = {"tenant": tenant, "url": url} | {field: value for field, value in given.items() if value is not None}
    row = connection.send("PUT", path_of(_ROUTE, name), body)
    if "secret" in row and not (secret or json):
        remark(f"{name} delivers to {row['url']}. Its secret is shown only now:")
        print(row["secret"])
    else:
        print_result(row, json, f"{name} delivers to {row['url']}")
    if model:
        remark_if_absent(connection, [model], "the route")


@app.command
def remove(name: str, /, *, json: Json = False, connection: Connection = Connection()) -> None:
    """Remove a route, and erase the results that wait for it.

    Parameters
    ----------
    name
        The route's name.
    """
    reply = connection.send("DELETE", path_of(_ROUTE, name))
    print_result(reply, json, f"{name} is removed, with its backlog")


@app.command
def renew(name: str, /, *, json: Json = False, connection: Connection = Connection()) -> None:
    """Give a webhook a new secret, and print it. Results are signed with it from now on.

    Parameters
    ----------
    name
        The route's name.
    """
    row = connection.send("POST", f"{path_of(_ROUTE, name)}/secret")
    print_result(row, json, row["secret"])


@app.command
def refused(name: str, /, *, json: Json = False, connection: Connection = Connection()) -> None:
    """List the oldest results on this node that the destination did not take.

    Parameters
    ----------
    name
        The route's name.
    """
    columns = "id", "time", "request_id", "tenant", "model", "bytes", "tries"
    print_page(connection.get(f"{path_of(_ROUTE, name)}/refused"), json, columns, "No refused result waits here.")


@app.command
def discard(
    name: str, id: str | None = None, /, *, all: bool = False, json: Json = False, connection: Connection = Connection()
) -> None:
    """Erase a result that the destination did not take.

    Parameters
    ----------
    name
        The route's name.
    id
        The result's id.
    all
        Every such result, on every node.
    """
    if all == bool(id):
        raise RequestError("give either a result's id or --all; `substrate routes refused` lists them")
    reply = connection.send("DELETE", f"{path_of(_ROUTE, name)}/refused" + (f"?id={quote(id)}" if id else ""))
    print_result(reply, json, f"{id or 'what was refused'} no longer waits for {name}")
