"""How slow work, such as a compile, tells whoever is waiting how far it has come."""

from collections.abc import Callable

# Called with what is being done, and the fraction of it that is done, from 0 to 1.
Progress = Callable[[str, float], None]


def silent(activity: str, fraction: float) -> None:
    """For when nobody is watching."""
