"""A model as the command line names it."""

import os


def split_model(argument: str) -> tuple[str, str]:
    """The name and the source of `[NAME=]SOURCE`. A path that exists may have a = of its own."""
    name, equals, source = argument.partition("=")
    return (name, source) if equals and not os.path.exists(argument) else (argument, argument)  # noqa: PTH110
