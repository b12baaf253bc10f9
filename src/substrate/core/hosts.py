"""Checks the host in a URL that an admin gave, so that a slip is refused at once and not at each connection."""

import re

from yarl import URL


def check_host(url: URL) -> None:
    """Raises ValueError unless it is an address, or a name that could be looked up."""
    name = (url.host and url.raw_host) or ""  # the first raises for what IDNA cannot read
    if not (":" in name or re.fullmatch(rb"[\w.-]+", name.encode("idna"))):
        raise ValueError("no host has such a name")
