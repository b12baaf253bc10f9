"""substrate tenants"""

from cyclopts import App

from substrate.accounts.records import check_tenant_name
from substrate.cli.connection import Connection, path_of
from substrate.cli.flags import Json, Names
from substrate.cli.output import print_page, print_result

_ROUTE = "/v1/admin/tenants"
_COLUMNS = "name", "weight", "reserved", "certificates", "regions", "keep_for"

app = App(name="tenants", help="List the tenants of a running server, set their shares, and remove them.")


@app.default
@app.command(name="list")
def list_tenants(*, json: Json = False, connection: Connection = Connection()) -> None:
    """List the tenants."""
    page = connection.get(_ROUTE)
    print_page(page, json, _COLUMNS, cells=lambda row: {name: f"{row[name]:g}" for name in ("weight", "reserved")})


@app.command(name="set")
def change(
    name: str,
    /,
    *,
    weight: float | None = None,
    reserved: float | None = None,
    certificates: Names | None = None,
    regions: Names | None = None,
    json: Json = False,
    connection: Connection = Connection(),
) -> None:
    """Change a tenant, or make it. What is not given stays.

    Parameters
    ----------
    name
        The tenant's name.
    weight
        Its share of a busy server, against the others' weights. At first, 1.
    reserved
        The part of the server that others cannot take, like 0.25. At first, 0.
    certificates
        The names on its client certificates, with commas. Its keys then work only with one of those; "" ends that.
    regions
        The regions that its requests and weights may go to, with commas. With "", each stays where it came in.
    """
    check_tenant_name(name)
    terms = {"weight": weight, "reserved": reserved, "certificates": certificates, "regions": regions}
    changes = {field: value for field, value in terms.items() if value is not None}
    is_new = all(each["name"] != name for each in connection.rows(_ROUTE))
    row = connection.send("PATCH", path_of(_ROUTE, name), changes)
    shares = f"weight {row['weight']:g} and {row['reserved']:g} reserved"
    print_result(row, json, f"{name} {'is a new tenant, with' if is_new else 'has'} {shares}")


@app.command
def remove(name: str, /, *, json: Json = False, connection: Connection = Connection()) -> None:
    """Delete a tenant: its keys are revoked, and the content that it retains is erased. Its usage and traces stay.

    Parameters
    ----------
    name
        The tenant's name.
    """
    reply = connection.send("DELETE", path_of(_ROUTE, name))
    print_result(reply, json, f"{name} is deleted, and its keys are revoked")
