"""SmolVLA, on SmolVLM's real weights and a seeded expert, against what LeRobot answers."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from substrate import Client
from tests.support.policies import CASE, OBSERVATION, make_smolvla
from tests.support.programs import relative_error
from tests.support.servers import KEY, serving
from tests.support.torch_policy import TorchPolicy


@pytest.fixture(scope="module")
def smolvla(tmp_path_factory):
    return make_smolvla(tmp_path_factory.mktemp("smolvla"))


def error_of(actions, folder):
    statistics = load_file(next(folder.glob("policy_postprocessor_*.safetensors")))
    error = relative_error((actions - statistics["action.mean"]) / statistics["action.std"], CASE["actions_normalised"])
    print(f"{error:.3%} of the reference's RMS")
    return error


@pytest.mark.full
@pytest.mark.parametrize(("weights", "limit"), [("bf16", 0.01), ("int8", 0.05)])
def test_actions_are_those_of_lerobot(smolvla, weights, limit):
    with serving(f"arm={smolvla}", "--weights", weights) as server, Client(api_key=KEY, base_url=server.url) as client:
        assert error_of(np.array(client.act("arm", **OBSERVATION, noise=CASE["noise"][0])), smolvla) < limit


@pytest.mark.full
def test_the_pytorch_reference_is_that_of_lerobot(smolvla):
    assert error_of(TorchPolicy(smolvla)(**OBSERVATION, noise=CASE["noise"][0]), smolvla) < 0.001
