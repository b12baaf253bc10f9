"""SmolVLA's variants against PyTorch, and what its checkpoint's own processing does and refuses."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from substrate import AsyncClient
from substrate.api.openpi.keys import Keys
from substrate.core.errors import SetupError, SubstrateError
from substrate.models.checkpoint import Checkpoint
from substrate.tasks.act.flows import flow_reader
from tests.support.policies import CASE, OBSERVATION, edit_step, make_tiny_policy
from tests.support.programs import load_model, relative_error
from tests.support.servers import KEY, serving_here
from tests.support.torch_policy import TorchPolicy


@pytest.fixture
def folder(policy, tmp_path):
    return shutil.copytree(policy, tmp_path / "policy")


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


async def actions_of(folder, weights="bf16", **changes):
    async with (
        serving_here(weights=weights, arm=folder) as inside,
        AsyncClient(api_key=KEY, base_url=str(inside.http.base_url)) as client,
    ):
        return np.array(await client.act("arm", **OBSERVATION | changes, noise=CASE["noise"][0]))


@pytest.mark.parametrize(
    "variant",
    [
        {},
        pytest.param({"attention_mode": "self_attn", "num_vlm_layers": 3, "num_steps": 3}, marks=pytest.mark.full),
        pytest.param({"num_expert_layers": 2, "self_attn_every_n_layers": -1}, marks=pytest.mark.full),
    ],
)
async def test_each_variant_gives_the_actions_of_pytorch(tmp_path, variant):
    folder, random = make_tiny_policy(tmp_path, **variant), np.random.default_rng(0)
    images = {
        "top": random.integers(256, size=(17, 11, 3), dtype="B"),
        "wrist": random.integers(256, size=(70, 97, 3), dtype="B"),
    }
    expected = TorchPolicy(folder)(**OBSERVATION | {"images": images}, noise=CASE["noise"][0])
    assert relative_error(await actions_of(folder, images=images), expected) < 0.01


@pytest.mark.full
async def test_renamed_and_empty_cameras_change_nothing(policy, folder):
    edit_step(
        folder, "rename_observations_processor", rename_map={"observation.images.front": "observation.images.top"}
    )
    cameras = json.loads((folder / "config.json").read_text())["input_features"]
    edit_config(
        folder, input_features=cameras | {"observation.images.empty_camera_0": cameras["observation.images.top"]}
    )
    images = dict(zip(["front", "wrist"], OBSERVATION["images"].values(), strict=True))
    np.testing.assert_array_equal(await actions_of(folder, "int8", images=images), await actions_of(policy, "int8"))


@pytest.mark.parametrize(
    ("mode", "low", "high"), [("MIN_MAX", "min", "max"), ("QUANTILES", "q01", "q99"), ("QUANTILE10", "q10", "q90")]
)
def test_other_normalisations_bring_their_bounds_to_one(folder, mode, low, high):
    edit_step(folder, "unnormalizer_processor", norm_map={"ACTION": mode})
    bounds = {f"action.{low}": np.arange(6.0), f"action.{high}": np.arange(6.0) * 3 + 1}
    save_file(bounds, next(folder.glob("policy_postprocessor_*.safetensors")))
    actions = flow_reader(Checkpoint.open(str(folder))).actions(np.float32([[-1] * 32, [1] * 32]), [0] * 6)
    np.testing.assert_allclose(actions, list(bounds.values()))


def with_statistics(folder, change):
    path = next(folder.glob("policy_postprocessor_*.safetensors"))
    save_file(change(load_file(path)), path)


def with_step(folder, step):
    (path := folder / "policy_preprocessor.json").write_text(
        json.dumps({"steps": [*json.loads(path.read_text())["steps"], step]})
    )


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda f: (f / "policy_preprocessor.json").unlink(), "normalisation statistics"),
        (
            lambda f: with_statistics(f, lambda s: {f"so100.buffer.{k}": v for k, v in s.items()}),
            "no normalisation statistics for action",
        ),
        (lambda f: with_statistics(f, lambda s: s | {"action.std": np.full(6, np.inf)}), "6 finite numbers"),
        (lambda f: edit_step(f, "normalizer_processor", features={}), "no normalisation statistics"),
        (lambda f: with_step(f, {"class": "mine.Step"}), "'mine.Step' is not supported"),
        (lambda f: edit_config(f, n_obs_steps=2), "n_obs_steps"),
        (lambda f: edit_config(f, adapt_to_pi_aloha=True), "adapt_to_pi_aloha"),
        (lambda f: edit_config(f, num_vlm_layers=2), "fewer layers"),
        (lambda f: edit_config(f, type="pi0"), "'pi0' is not supported"),
    ],
)
def test_a_checkpoint_that_would_be_served_wrongly_is_refused(folder, damage, words):
    damage(folder)
    with pytest.raises(SetupError, match=words):
        load_model(folder)


async def test_no_action_is_ever_infinite(folder):
    with_statistics(folder, lambda stored: stored | {"action.std": np.full(6, 1e300)})
    with pytest.raises(SubstrateError, match="not finite"):
        await actions_of(folder, "int8")


def test_other_statistics_are_another_version(policy, folder):
    with_statistics(folder, lambda stored: stored | {"action.mean": np.ones(6)})
    assert len({load_model(each).version for each in (policy, folder)}) == 2


async def test_a_fine_tuned_checkpoint_takes_the_inputs_of_its_data_and_not_of_its_base(policy, folder):
    features = json.loads((folder / "config.json").read_text())["input_features"]
    base = {"observation.images.third": features["observation.images.top"]}
    edit_config(folder, input_features=features | base | {"observation.state": {"type": "STATE", "shape": [4]}})
    np.testing.assert_array_equal(await actions_of(folder, "int8"), await actions_of(policy, "int8"))


def test_an_openpi_robots_cameras_are_renamed_once(folder):
    swap = {"observation.images.top": "observation.images.wrist", "observation.images.wrist": "observation.images.top"}
    edit_step(folder, "rename_observations_processor", rename_map=swap)
    reader = flow_reader(Checkpoint.open(str(folder)))
    given = {"prompt": "go", "state": [0] * 6, "top": [[[0.0] * 3]], "wrist": [[[0.0] * 3] * 2]}
    request = Keys.of({}, list(reader.cameras), reader.renames).request("arm", given, "a")
    assert [frame.bytes for frame in reader.read(request).frames] == [48, 24]
