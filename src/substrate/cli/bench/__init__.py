"""substrate bench"""

import json as json_module

import uvloop
from cyclopts.types import PositiveInt

from substrate.cli.bench.load import Workload, closed_loop
from substrate.cli.bench.summary import summarise
from substrate.cli.connection import Connection


def bench(
    *,
    model: str | None = None,
    streams: PositiveInt = 1,
    requests: PositiveInt | None = None,
    prompt_tokens: PositiveInt = 32,
    max_tokens: PositiveInt = 128,
    json: bool = False,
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
    json
        Print the figures as JSON.
    """
    workload = Workload(
        connection.url, connection.headers, model or connection.first_model(), prompt_tokens, max_tokens
    )
    figures = summarise(*uvloop.run(closed_loop(workload, streams, requests or 4 * streams)))
    if json:
        print(json_module.dumps(figures))
        return
    for name, value in figures.items():
        print(f"{name:<22}{'-' if value is None else round(value, 1):>10}")
