import pytest

from substrate.models.checkpoint import Checkpoint
from substrate.tasks.generate.prompts import PromptReader
from tests.support.scripted import FAMILIES, make_scripted
from tests.support.servers import named, serving


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    return {name: make_scripted(tmp_path_factory.mktemp(name), name) for name in FAMILIES}


@pytest.fixture(scope="module")
def readers(families):
    return {name: PromptReader(Checkpoint.open(str(folder))) for name, folder in families.items()}


@pytest.fixture(scope="module")
def site(families, idefics):
    with serving(*named(families), f"see={idefics}") as server:
        yield server
        assert "Traceback" not in server.log.read_text()


@pytest.fixture
def stock(site):
    with site.openai() as client:
        yield client.with_options(_extra_kwargs={"_strict_response_validation": True})


@pytest.fixture
def http(site):
    with site.http() as client:
        yield client
