import asyncio

import pytest

from substrate.core.errors import UnavailableError
from substrate.grid.shared.bus import Bus
from tests.support.grids import grid_of
from tests.support.servers import eventually


def test_a_reset_socket_is_an_outage_and_a_full_disk_is_not():
    """Once its writing task has met a reset, the NATS client writes in its caller's and raises the socket's error."""
    bus = Bus(["nats://user:secret@here:4222"], None, None)
    with pytest.raises(UnavailableError, match="NATS at here:4222 cannot be used: lost"), bus.reaching():
        raise ConnectionResetError("lost")
    with pytest.raises(OSError, match="full"), bus.reaching():
        raise OSError("full")


async def test_a_user_and_a_password_are_percent_decoded():
    with grid_of(nats_flags=["--user", "m@e", "--pass", "p@ss/w:rd%"]) as grid:
        bus = Bus([grid.nats.url.replace("//", "//m%40e:p%40ss%2Fw%3Ard%25@")], None, None)
        running = asyncio.create_task(bus.run())
        await eventually(lambda: bus.is_up)
        running.cancel()
        await asyncio.wait([running])
