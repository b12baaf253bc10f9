import pytest

from substrate.core.errors import UnavailableError
from substrate.grid.shared.bus import Bus


def test_a_reset_socket_is_an_outage_and_a_full_disk_is_not():
    """Once its writing task has met a reset, the NATS client writes in its caller's and raises the socket's error."""
    bus = Bus(["nats://user:secret@here:4222"], None, None)
    with pytest.raises(UnavailableError, match="NATS at here:4222 cannot be used: lost"), bus.reaching():
        raise ConnectionResetError("lost")
    with pytest.raises(OSError, match="full"), bus.reaching():
        raise OSError("full")
