import pytest

from tests.support.servers import serving

MODELS = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "speech": "openai/whisper-tiny",
    "see": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


@pytest.fixture(scope="package")
def site():
    """One real model of each kind, in one server."""
    with serving(*(f"{name}={source}" for name, source in MODELS.items())) as server:
        yield server


@pytest.fixture
def stock(site):
    with site.openai() as client:
        yield client
