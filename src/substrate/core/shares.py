"""How tenants divide what they share."""

from contextvars import ContextVar
from dataclasses import dataclass, field

SERVER_SHARE = ""  # the share of the server's own work, such as warming a model up
SHARE = ContextVar("share", default=SERVER_SHARE)  # whose request the running task serves


@dataclass
class Allotments:
    """What the admin has given each tenant. The accounts keep it current, and the schedulers read it."""

    weights: dict[str, float] = field(default_factory=dict)
    reserved: dict[str, float] = field(default_factory=dict)  # fractions, and only those above 0
    revision: int = 0  # counts the changes, so that each engine is told of them

    def weight(self, share: str) -> float:
        return self.weights.get(share, 1.0)


def has_room(own: float, everyone: float, more: float, limit: float) -> bool:
    """For a queue, or any pool of twice `limit`: nobody may hold more than is left free. So one tenant alone gets
    `limit`, several get less each, and a newcomer always finds a place."""
    return own + more <= 2 * limit - everyone - more
