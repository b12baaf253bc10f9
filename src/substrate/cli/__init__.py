"""The commands. Each is a few lines over the client or the server."""

import sys
from importlib.metadata import version

from cyclopts import App, Parameter

from substrate.cli import keys, models, nodes, prices, routes, tenants
from substrate.cli.chat import chat
from substrate.cli.records import audit, capacity, report, traces, usage
from substrate.core.errors import SubstrateError

# These are imported when they are run, or every command would take a second longer to start.
_HEAVY = {
    "serve": ("serve:serve", "Serve models."),
    "compile": ("compile:compile_model", "Compile or convert a model into the cache, or into a bundle."),
    "backup": ("storage:backup", "Copy a server's data folder into one file, while it runs."),
    "restore": ("storage:restore", "Unpack a backup into an empty data folder."),
    "cache": ("storage:cache_app", "See and free the cache of programs and packed weights on this machine."),
    "bench": ("bench:bench", "Put load on any OpenAI-compatible server, and measure it."),
}


def make_app() -> App:
    app = App(
        name="substrate",
        help="An inference service that compiles its models ahead of time.",
        version=version("substrate-inference"),
        default_parameter=Parameter(negative=()),
    )
    for name, (place, summary) in _HEAVY.items():
        app.command(f"substrate.cli.{place}", name=name, help=summary)
    app.command(chat)
    groups = models.app, nodes.app, keys.app, tenants.app, prices.app, routes.app
    for command in (*groups, usage, audit, traces, report, capacity):
        app.command(command)
    return app


def run() -> None:
    try:
        make_app()()
    except ImportError as error:
        raise error.__cause__ or error from None  # which names the package that is missing
    except SubstrateError as error:
        sys.exit(f"error: {' '.join(error.message.split())}")
