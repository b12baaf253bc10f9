import pytest

from substrate.backends.cpu.device import CpuDevice
from tests.support.checkpoints import make_checkpoint, make_reciter
from tests.support.servers import serving


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def reciter(tmp_path_factory):
    return make_reciter(tmp_path_factory.mktemp("reciter"))


@pytest.fixture
def device():
    device = CpuDevice(2)
    yield device
    device.close()


@pytest.fixture(scope="session")
def server(tiny, reciter):
    with serving(f"reciter={reciter}", f"tiny={tiny}", "--node", "test-node") as server:
        yield server


@pytest.fixture
def stock(server):
    with server.openai() as client:
        yield client


@pytest.fixture
def http(server):
    with server.http() as client:
        yield client
