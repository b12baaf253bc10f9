import pytest

from substrate.backends.cpu.device import CpuDevice
from tests.support import graphs
from tests.support.checkpoints import make_checkpoint, make_reciter
from tests.support.encoders import make_bert, make_idefics, make_whisper
from tests.support.kinds import WORDS
from tests.support.policies import make_tiny_policy
from tests.support.servers import serving
from tests.support.vision_models import make_depth, make_vit
from tests.support.voices import make_voice


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def reciter(tmp_path_factory):
    return make_reciter(tmp_path_factory.mktemp("reciter"))


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return make_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    return make_bert(tmp_path_factory.mktemp("reranker"), "BertForSequenceClassification")


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    return make_bert(tmp_path_factory.mktemp("classifier"), "BertForSequenceClassification", num_labels=3)


@pytest.fixture(scope="session")
def tagger(tmp_path_factory):
    return make_bert(tmp_path_factory.mktemp("tagger"), "BertForTokenClassification", num_labels=3)


@pytest.fixture(scope="session")
def vit(tmp_path_factory):
    return make_vit(tmp_path_factory.mktemp("vit"))


@pytest.fixture(scope="session")
def depth_model(tmp_path_factory):
    return make_depth(tmp_path_factory.mktemp("depth"))


@pytest.fixture(scope="session")
def whisper(tmp_path_factory):
    return make_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="session")
def voice(tmp_path_factory):
    return make_voice(tmp_path_factory.mktemp("voice"))


@pytest.fixture(scope="session")
def idefics(tmp_path_factory):
    return make_idefics(tmp_path_factory.mktemp("idefics"))


@pytest.fixture(scope="session")
def policy(tmp_path_factory):
    return make_tiny_policy(tmp_path_factory.mktemp("policy"))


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


@pytest.fixture(scope="session")
def floor(tiny, bert, reranker, classifier, whisper, idefics):
    """A server with a tiny model of each kind."""
    with serving(
        f"chat={tiny}",
        f"embed={bert}",
        f"rerank={reranker}",
        f"classify={classifier}",
        f"speech={whisper}",
        f"see={idefics}",
    ) as server:
        yield server


@pytest.fixture(scope="session")
def every_kind(tmp_path_factory, tiny, bert, reranker, classifier, whisper, voice, idefics, policy, depth_model):
    """The tiny models that `kinds` asks for, by name."""
    words = graphs.saved(tmp_path_factory.mktemp("words"), WORDS)
    texts = {"chat": tiny, "embed": bert, "rerank": reranker, "classify": classifier}
    speech = {"speech": whisper, "voice": voice}
    return texts | speech | {"see": idefics, "arm": policy, "depth": depth_model, "words": words}


@pytest.fixture
def floor_http(floor):
    with floor.http() as client:
        yield client


@pytest.fixture(scope="session")
def own(tmp_path_factory):
    """A server with some ONNX files, as a customer might bring them."""
    folder = tmp_path_factory.mktemp("own")
    files = {"acme/affine": graphs.AFFINE, "echo": graphs.ECHO, "lookup": graphs.LOOKUP}
    with serving(*(f"{name}={graphs.saved(folder, text)}" for name, text in files.items())) as server:
        yield server
