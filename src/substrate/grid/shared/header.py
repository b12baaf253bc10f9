"""The one thing in NATS that is not encrypted: which format the Grid has, and which key.

It is the description of an empty stream. That has the name under which every release looks first, so an earlier one
finds a later format there, and says so.
"""

from nats.js.api import StreamConfig
from nats.js.errors import NotFoundError

from substrate.core.errors import SetupError
from substrate.grid.secret import Key
from substrate.grid.shared.bus import Bus

FORMAT = 2
HEADER = "substrate_register"
ANOTHER_SECRET = (
    "this Grid was begun with another secret; give all nodes the same SUBSTRATE_ADMIN_KEY, or the same"
    " SUBSTRATE_GRID_SECRET, and while that is being changed SUBSTRATE_GRID_OLD_SECRET too"
)


async def check_header(bus: Bus) -> None:
    """Raises unless this node has the keys that the Grid uses. It forgets an old one that the Grid is done with."""
    keyring = bus.keyring
    try:
        info = await bus.jetstream.stream_info(HEADER)
    except NotFoundError:
        info = await bus.replicated(lambda copies: bus.jetstream.add_stream(_config(copies, keyring.current)))
    match (info.config.description or "").split():
        case ["format", "1", *_]:
            raise SetupError("this Grid is of Substrate 0.1.0; stop all its nodes, and run `substrate nodes upgrade`")
        case ["format", found, *_] if found != str(FORMAT):
            raise SetupError(f"this Grid has format {found}, from a newer Substrate; this one reads {FORMAT}")
        case ["format", _, "keys", id] if id == keyring.newest.id:
            keyring.forget_the_old()
        case ["format", _, "keys", *ids] if all(map(keyring.find, ids)):
            pass
        case _:
            raise SetupError(ANOTHER_SECRET)


async def write_header(bus: Bus, *keys: Key) -> None:
    copies = (await bus.jetstream.stream_info(HEADER)).config.num_replicas
    await bus.jetstream.update_stream(_config(copies, *keys))


def _config(copies: int | None, *keys: Key) -> StreamConfig:
    description = f"format {FORMAT} keys {' '.join(key.id for key in keys)}"
    return StreamConfig(HEADER, description, ["substrate.header"], num_replicas=copies)
