"""substrate keys"""

import contextlib
import time
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Annotated, Any, Literal

from cyclopts import App, Parameter

from substrate.accounts.records import Period, Role
from substrate.cli.connection import Connection, path_of
from substrate.cli.flags import WITH_COMMAS, Json, Names, Whole
from substrate.cli.models import remark_if_absent
from substrate.cli.output import print_page, print_result, remark
from substrate.core.errors import RequestError

_ROUTE = "/v1/admin/keys"
_COLUMNS = "id", "tenant", "name", "role", "created", "expires", "revoked", "models", "spent", "spend_cap"

Limit = Literal["expires", "models", "networks", "budget-ms", "requests-per-minute", "tokens-per-minute", "spend-cap"]

app = App(name="keys", help="List, make, change and revoke the keys of a running server.")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Terms:
    """
    Parameters
    ----------
    name
        What the key is for.
    role
        A new key is a caller by default. An owner also decides what its tenant retains; a monitor reads every
        tenant's traces, usage and metrics.
    expires
        Its last day, like 2027-01-31; a time; how long from now, like 90d; or never.
    models
        The only models that it may use, with commas.
    networks
        The only addresses or networks that it may be used from, with commas.
    budget_ms
        The budget of a request that gives none.
    requests_per_minute
        The most requests.
    tokens_per_minute
        The most tokens, in and out.
    spend_cap
        The most that it may cost, in the prices' unit.
    spend_period
        How often the cap starts anew. By default, total: never.
    """

    name: str | None = None
    role: Role | None = None
    expires: str | None = None
    models: Names | None = None
    networks: Names | None = None
    budget_ms: float | None = None
    requests_per_minute: Whole | None = None
    tokens_per_minute: Whole | None = None
    spend_cap: Whole | None = None
    spend_period: Period | None = None

    def given(self) -> dict[str, Any]:
        given = {name: value for name, value in asdict(self).items() if value is not None}
        with contextlib.suppress(ValueError):  # a day ends by the clock of whoever names it
            last = datetime.strptime(f"{(self.expires or '').strip()} 23:59:59", "%Y-%m-%d %H:%M:%S").astimezone()
            given["expires"] = last.isoformat()
        return given


@app.default
@app.command(name="list")
def list_keys(*, tenant: str | None = None, json: Json = False, connection: Connection = Connection()) -> None:
    """List the keys.

    Parameters
    ----------
    tenant
        Only this tenant's.
    """
    print_page(connection.get(_ROUTE, tenant=tenant), json, _COLUMNS, "No keys; `substrate keys add TENANT` makes one.")


@app.command
def add(tenant: str, /, *, terms: Terms = Terms(), json: Json = False, connection: Connection = Connection()) -> None:
    """Make a key, and print it. It cannot be shown again.

    Parameters
    ----------
    tenant
        Whose it is. A new name makes a tenant.
    """
    row = connection.send("POST", _ROUTE, {"tenant": tenant} | terms.given())
    if not json:
        remark(f"{row['id']} is made for {tenant}. Its key is shown only now:")
    print_result(row, json, row["key"])
    remark_if_absent(connection, terms.models or (), "the key")


@app.command(name="set")
def change(
    id: str,
    /,
    *,
    terms: Terms = Terms(),
    lift: Annotated[list[Limit] | None, WITH_COMMAS] = None,
    json: Json = False,
    connection: Connection = Connection(),
) -> None:
    """Change a key's terms. What is not given stays.

    Parameters
    ----------
    id
        The key's id.
    lift
        The limits to take away, with commas.
    """
    if not (changes := dict.fromkeys(name.replace("-", "_") for name in lift or ()) | terms.given()):
        raise RequestError("say what to change; --help lists the terms")
    row = connection.send("PATCH", _path(id), changes)
    print_result(row, json, f"{id} is changed")
    remark_if_absent(connection, terms.models or (), "the key")
    if row["expires"] is not None and row["expires"] <= time.time():
        remark("its time has passed, so it does not work; --expires renews it")


@app.command
def revoke(id: str, /, *, json: Json = False, connection: Connection = Connection()) -> None:
    """Revoke a key, for good. Its usage stays.

    Parameters
    ----------
    id
        The key's id.
    """
    row = connection.send("DELETE", _path(id))
    print_result(row, json, f"{id} is revoked")


def _path(id: str) -> str:
    if not id.startswith("key_"):  # the key itself must not go into a URL
        raise RequestError("give the key's id, which starts with key_; `substrate keys` lists them")
    return path_of(_ROUTE, id)
