"""A model as the command line names it."""

import os

from substrate.core.references import is_address, without_address


def split_model(argument: str) -> tuple[str, str]:
    """The name and the source of `[NAME=]SOURCE`. A path that exists, or an address, may have a = of its own."""
    if is_address(argument):
        return (reference := without_address(argument)), reference
    name, equals, source = argument.partition("=")
    return (name, source) if equals and not os.path.exists(argument) else (argument, argument)  # noqa: PTH110
