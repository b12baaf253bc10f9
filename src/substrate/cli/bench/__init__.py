"""substrate bench"""

from typing import Annotated

import uvloop
from cyclopts import Parameter, validators

from substrate.cli.bench.load import Workload, closed_loop
from substrate.cli.bench.poisson import open_loop
from substrate.cli.bench.summary import draw_curve, score, summarise
from substrate.cli.connection import Connection
from substrate.cli.flags import WITH_COMMAS, Json, Whole
from substrate.cli.output import format_table, print_result
from substrate.core.clock import parse_seconds
from substrate.core.errors import RequestError

_Count = Annotated[Whole, Parameter(validator=validators.Number(gt=0))]
_Positive = Annotated[float, Parameter(validator=validators.Number(gt=0, lte=1e8))]


def bench(
    *,
    model: str | None = None,
    streams: _Count = 1,
    requests: _Count | None = None,
    prompt_tokens: _Count = 32,
    max_tokens: _Count = 128,
    rate: Annotated[list[_Positive] | None, WITH_COMMAS] = None,
    budget_ms: _Positive | None = None,
    duration: str = "10s",
    json: Json = False,
    connection: Connection = Connection(),
) -> None:
    """Put load on any OpenAI-compatible server, and measure it.

    Parameters
    ----------
    model
        By default, the server's first.
    streams
        Requests in flight at once.
    requests
        Requests in all. By default, four for each stream.
    prompt_tokens
        The length of each prompt. Every prompt is different.
    max_tokens
        The length of each answer.
    rate
        Requests a second, sent at random times whatever the server does. Several, with commas, give a curve.
    budget_ms
        With --rate, each request's budget. Its caller hangs up at the deadline.
    duration
        How long each rate lasts.
    """
    if bool(rate) != bool(budget_ms):
        raise RequestError("--rate and --budget-ms go together")
    try:
        duration_s = parse_seconds(duration)
    except ValueError as error:
        raise RequestError(f"--duration: {error}") from None
    connection.wait_until_loaded()  # a compile beside the load would spoil its figures
    model = connection.ready_model(model)
    workload = Workload(connection.url, connection.headers, model, prompt_tokens, max_tokens)
    if rate and budget_ms:
        uvloop.run(closed_loop(workload, 1, 1))  # a server that is down or refuses the request is an error, not a score
        points = [score(uvloop.run(open_loop([(workload, budget_ms)], x, duration_s)), x, duration_s) for x in rate]
        print_result({"data": points}, json, f"{format_table(points)}\n\n{draw_curve(points)}")
    else:
        figures = summarise(*uvloop.run(closed_loop(workload, streams, requests or 4 * streams)))
        print_result(figures, json, format_table([{"figure": name, "value": value} for name, value in figures.items()]))
