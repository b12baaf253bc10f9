"""Stock clients and frameworks against a real model, given only the base URL, the key and the model's name."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.servers import KEY, serving

pytestmark = pytest.mark.full

HERE = Path(__file__).parent
VENV = HERE.parents[1] / ".venv"
NO_OTHER_HOST = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "HF_HUB_OFFLINE": "1",
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    models = "chat=HuggingFaceTB/SmolLM2-135M-Instruct", "embed=sentence-transformers/all-MiniLM-L6-v2"
    with serving(*models, "rerank=cross-encoder/ms-marco-MiniLM-L6-v2") as server:
        place = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": KEY, "SERVER_URL": server.url}
        place["HF_HOME"] = str(tmp_path_factory.mktemp("datasets"))

        def run(*command, **variables):
            environment = {"PATH": os.environ["PATH"]} | NO_OTHER_HOST | place | variables
            result = subprocess.run(command, env=environment, capture_output=True, text=True)
            assert result.returncode == 0, result.stdout + result.stderr

        yield run


@pytest.mark.parametrize("framework", ["langchain", "litellm", "agents", "messages", "cohere", "lm_eval"])
def test_a_python_framework_works_and_contacts_no_other_host(run, framework):
    run(VENV / "frameworks/bin/python", HERE / "on_loopback.py", HERE / f"{framework}_user.py")


def test_the_node_client_works(run):
    run(VENV / "node/bin/node", HERE / "node_user.cjs", NODE_PATH=str(VENV / "node/client/node_modules"))
