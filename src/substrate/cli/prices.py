"""substrate prices"""

from cyclopts import App

from substrate.cli.connection import Connection, path_of
from substrate.cli.flags import Json, Whole
from substrate.cli.models import remark_if_absent
from substrate.cli.output import print_page, print_result

_ROUTE = "/v1/admin/prices"

app = App(name="prices", help="List and set what a token costs, in whole numbers of a unit of your choice.")


@app.default
@app.command(name="list")
def list_prices(*, json: Json = False, connection: Connection = Connection()) -> None:
    """List the prices."""
    print_page(connection.get(_ROUTE), json, ("model", "input", "output", "cached_input"), "Every model is free.")


@app.command(name="set")
def put(
    model: str,
    /,
    *,
    input: Whole,
    output: Whole = 0,
    cached_input: Whole | None = None,
    json: Json = False,
    connection: Connection = Connection(),
) -> None:
    """Set a model's whole price, for requests from now on.

    Parameters
    ----------
    model
        The model's name.
    input
        The price of a token in.
    output
        The price of a token out.
    cached_input
        The price of a token that the prefix cache had. By default, as other input.
    """
    price = {"input": input, "output": output, "cached_input": cached_input}
    row = connection.send("PUT", path_of(_ROUTE, model), price)
    print_result(row, json, f"{model} costs {input} a token in, and {output} out")
    remark_if_absent(connection, [model], "the price")


@app.command
def remove(model: str, /, *, json: Json = False, connection: Connection = Connection()) -> None:
    """Remove a model's price. An adapter then costs what its base does, and any other model nothing.

    Parameters
    ----------
    model
        The model's name.
    """
    reply = connection.send("DELETE", path_of(_ROUTE, model))
    print_result(reply, json, f"{model} has no price")
