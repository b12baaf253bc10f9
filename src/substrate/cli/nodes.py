"""substrate nodes"""

import asyncio
import os
import ssl
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter

from substrate.cli.connection import Connection, path_of
from substrate.cli.flags import Json
from substrate.cli.output import Row, print_page, print_result, remark
from substrate.core.errors import SetupError, UnavailableError

_ROUTE = "/v1/admin/nodes"
_COLUMNS = "name", "region", "state", "drained", "tenant", "requests", "url", "models"
# A node's figures come with its heartbeats, so one look may be out of date.
_CALM_LOOKS, _PATIENT_LOOKS, _LOOK_EVERY_S = 3, 20, 0.3

app = App(name="nodes", help="List the nodes of a Grid, and drain, dedicate or remove one.")


@app.default
@app.command(name="list")
def list_nodes(*, json: Json = False, connection: Connection = Connection()) -> None:
    """List the nodes, as the one that is asked sees them."""
    page = connection.get(_ROUTE)
    print_page(page, json, _COLUMNS, cells=lambda row: {"models": row["error"] or row["models"]})
    if advice := page.get("advice"):
        remark(advice)


@app.command
def drain(name: str, /, *, json: Json = False, connection: Connection = Connection()) -> None:
    """Move a node's work to the others. It returns once the node can be stopped with no loss.

    Parameters
    ----------
    name
        The node's name.
    """
    row, calm = _change(connection, name, drained=True), 0
    unsent_looks = 0
    while calm < _CALM_LOOKS and row["healthy"]:
        time.sleep(_LOOK_EVERY_S)
        nodes = {each["name"]: each for each in connection.rows(_ROUTE)}
        before, row = row, nodes.pop(name)
        alone = _irreplaceable_models(row, nodes.values())
        moving_models = alone & {each["name"] for each in connection.rows("/v1/admin/models") if each["progress"]}
        sending = row["has_unsent"] or row["bridge_backlog"] < before["bridge_backlog"]
        if (unsent_looks := unsent_looks + 1 if row["has_unsent"] else 0) == _PATIENT_LOOKS:
            remark(f"waiting for {name} to send its records to NATS or the trace store; its log says why it has not")
        calm = 0 if moving_models or sending or (row["requests"] and not alone) else calm + 1
    left = f", but for {', '.join(sorted(alone))}, which no other node of its region serves" if calm and alone else ""
    print_result(row, json, f"{name} is drained{left}")
    if row["bridge_backlog"]:
        raise UnavailableError(f"{row['bridge_backlog']} results still wait on {name}; `substrate routes` says why")


@app.command
def resume(name: str, /, *, json: Json = False, connection: Connection = Connection()) -> None:
    """Give a drained node work again.

    Parameters
    ----------
    name
        The node's name.
    """
    row = _change(connection, name, drained=False)
    print_result(row, json, f"{name} takes work again")


@app.command
def dedicate(name: str, tenant: str, /, *, json: Json = False, connection: Connection = Connection()) -> None:
    """Keep a node for one tenant.

    Parameters
    ----------
    name
        The node's name.
    tenant
        The only tenant whose requests it computes; "" shares it again.
    """
    row = _change(connection, name, tenant=tenant)
    print_result(row, json, f"{name} computes for {tenant or 'every tenant'}")


@app.command
def remove(name: str, /, *, json: Json = False, connection: Connection = Connection()) -> None:
    """Forget a node that has stopped, and the models that only its start named.

    Parameters
    ----------
    name
        The node's name.
    """
    backlog = sum(each["bridge_backlog"] for each in connection.rows(_ROUTE) if each["name"] == name)
    reply = connection.send("DELETE", path_of(_ROUTE, name))
    print_result(reply, json, f"{name} is removed")
    if backlog:
        remark(f"{backlog} results waited on it, and are delivered only if it is started again")


def _irreplaceable_models(drained: Row, others: Iterable[Row]) -> set[str]:
    """Those that it goes on serving, since no other node that may take its requests has them."""
    return {*drained["models"]} - {model for node in others if _can_replace(node, drained) for model in node["models"]}


def _can_replace(node: Row, drained: Row) -> bool:
    takes_work = node["healthy"] and not node["drained"]
    return takes_work and node["region"] == drained["region"] and node["tenant"] in (None, drained["tenant"])


@app.command
def upgrade(*, grid: Annotated[str, Parameter(env_var="SUBSTRATE_GRID")], grid_ca: Path | None = None) -> None:
    """Encrypt what a stopped Grid of Substrate 0.1.0 has in NATS. It needs the secret that the nodes are given.

    Parameters
    ----------
    grid
        The addresses of NATS.
    grid_ca
        The authorities of its certificates.
    """
    from substrate.grid.secret import secrets_given
    from substrate.grid.upgrade import upgrade
    from substrate.server import checks

    if (
        not (admin_key := os.environ.get("SUBSTRATE_ADMIN_KEY", "").strip())
        and "SUBSTRATE_GRID_SECRET" not in os.environ
    ):
        raise SetupError("set SUBSTRATE_ADMIN_KEY, or SUBSTRATE_GRID_SECRET, as the nodes have it")
    try:
        urls, tls = checks.nats_urls(grid), checks.authorities(grid_ca) if grid_ca else ssl.create_default_context()
    except ValueError as error:
        raise SetupError(f"--grid or --grid-ca: {error}") from None
    has_changed = asyncio.run(upgrade(urls, tls, *secrets_given(admin_key)))
    print("the Grid is upgraded; start its nodes" if has_changed else "this NATS holds no Grid that needs an upgrade")


def _change(connection: Connection, name: str, **changes: object) -> Any:
    return connection.send("PATCH", path_of(_ROUTE, name), changes)
