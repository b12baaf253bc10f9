"""substrate usage"""

import sys
from dataclasses import asdict

from substrate.accounts.meter import FIGURES, GROUPS, Span
from substrate.cli.connection import Connection
from substrate.cli.flags import Json, Names, Selection
from substrate.cli.output import print_page
from substrate.core.errors import RequestError


def usage(
    *,
    by: Names | None = None,
    period: Span | None = None,
    key: str | None = None,
    selection: Selection = Selection(),
    csv: bool = False,
    json: Json = False,
    connection: Connection = Connection(),
) -> None:
    """Show the tokens that were served, and their cost. They are counted in whole hours.

    Parameters
    ----------
    by
        Any of tenant, model, key and node. By default, tenant and model.
    period
        A row for each of these, in UTC.
    key
        Only that of the key with this id.
    csv
        Print CSV.
    """
    if csv and json:
        raise RequestError("give --csv or --json, not both")
    query = {"by": None if by is None else ",".join(by), "period": period, "key": key} | asdict(selection)
    if csv:
        sys.stdout.buffer.write(connection.get_bytes("/v1/usage", format="csv", **query))
    else:
        print_page(connection.get("/v1/usage", **query), json, ["period", *GROUPS, *FIGURES], "No usage matches.")
