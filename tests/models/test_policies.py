"""SmolVLA, π0.5 and ACT against what LeRobot 0.7 answered, on small checkpoints that it saved."""

import functools
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.peers.seeded_policies import DELAY, seeded_request
from substrate import AsyncClient
from substrate.backends.arrays import as_tensor
from substrate.compiler.build import usable_instruction_sets
from substrate.core.acting import ActRequest
from substrate.core.errors import RequestError, SetupError
from substrate.core.progress import silent
from substrate.models.checkpoint import Checkpoint
from substrate.models.policies import ACTION, STATE, Feature, FlowConfig, RtcConfig
from substrate.registry.bundles.writing import write_bundle
from substrate.registry.places import keep
from substrate.tasks.act.chunking import Guidance
from substrate.tasks.act.flows import flow_reader
from substrate.tasks.act.one_pass import ActReader
from tests.support.hub import running_hub
from tests.support.policies import edit_step, make_recorded
from tests.support.programs import load_model, relative_error
from tests.support.servers import KEY, serving_here

LIMITS = {"bf16": 0.005, "int8": 0.03, None: 1e-4}  # ACT is in float32


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda case: make_recorded(tmp_path_factory.mktemp(case), case))


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def edited(folder, copy, **changes):
    shutil.copytree(folder, copy)
    (copy / "config.json").write_text(json.dumps(config_of(folder) | changes))
    return copy


async def check_answers(source, folder, weights):
    config, expected = config_of(folder), np.load(folder / "answers.npz")
    async with (
        serving_here(weights=weights, arm=source) as inside,
        AsyncClient(api_key=KEY, base_url=str(inside.http.base_url)) as client,
    ):
        assert relative_error(await client.act("arm", **seeded_request(config)), expected["actions"]) < LIMITS[weights]
        if "guided" in expected:
            later, previous = seeded_request(config, 1), expected["actions"][config["chunk_size"] // 2 :]
            guided = np.array(await client.act("arm", **later, previous=previous, delay=DELAY))
            assert relative_error(guided, expected["guided"]) < LIMITS[weights]
            jumps = [np.linalg.norm(x[DELAY] - previous[DELAY]) for x in (guided, await client.act("arm", **later))]
            assert config["rtc_config"] or jumps[0] < 0.3 * jumps[1]


@pytest.mark.parametrize(
    ("case", "weights"),
    [
        ("smolvla", "int8"),
        *[(case, "bf16") for case in ("pi05", "pi05-relative", "pi05-trained")],  # which share their programs
        *[pytest.param(*each, marks=pytest.mark.full) for each in (("smolvla", "bf16"), ("pi05", "int8"))],
        *[(case, None) for case in ("act", "act-blind")],
    ],
)
async def test_actions_are_those_of_lerobot(saved, case, weights):
    await check_answers(saved(case), saved(case), weights)


@pytest.mark.parametrize(("case", "weights"), [("pi05", "bf16"), ("act-blind", None)])
async def test_a_bundle_needs_nothing_of_its_checkpoint(saved, tmp_path, case, weights):
    folder = shutil.copytree(saved(case), tmp_path / "policy")
    write_bundle(str(folder), weights, usable_instruction_sets()[0], bundle := tmp_path / "policy.bundle", silent)
    shutil.rmtree(folder)
    await check_answers(bundle, saved(case), weights)


def test_a_copy_keeps_its_tokenizer_and_a_backbone_that_lay_elsewhere(saved, tmp_path):
    folder = edited(saved("smolvla"), tmp_path / "policy", vlm_model_name=str(tmp_path / "backbone"))
    (folder / "backbone").rename(tmp_path / "backbone")
    expected = reader_of(folder).read(request := request_to(folder)).tokens
    copy = keep(str(folder), tmp_path / "copies", silent)
    shutil.rmtree(tmp_path / "backbone")
    shutil.rmtree(folder)
    for place in (copy, keep(copy, tmp_path / "again", silent)):
        assert flow_reader(Checkpoint.open(place)).read(request).tokens == expected


FILES_FOR_A_GRID = """
import shutil, sys
from pathlib import Path
from substrate.grid.models.artifacts import files_for
from substrate.registry.listing import Listing
from substrate.registry.places import Places
for name, path in files_for(listing := Listing("org/policy"), Places.of(listing))[0].items():
    (copy := Path(sys.argv[1], name)).parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(path, copy)
"""


def test_other_nodes_get_all_that_a_policy_on_the_hub_reads(saved, tmp_path):
    folder = edited(saved("smolvla"), tmp_path / "policy", vlm_model_name="org/backbone")
    with running_hub(tmp_path / "hf") as hub:  # which the library must be told of before it is imported
        hub.push("org/backbone", (folder / "backbone").rename(tmp_path / "backbone"))
        hub.push("org/policy", folder)
        command = [sys.executable, "-c", FILES_FOR_A_GRID, tmp_path / "sent"]
        subprocess.run(command, env=os.environ | hub.variables, check=True)
    assert (tmp_path / "sent" / "named-org%2Fbackbone" / "config.json").exists()
    request = request_to(folder)
    assert reader_of(tmp_path / "sent").read(request).tokens == reader_of(saved("smolvla")).read(request).tokens


def request_to(folder, **changes):
    given = seeded_request(config_of(folder))
    cameras = {name: as_tensor(name, image) for name, image in given.pop("images").items()}
    return ActRequest("arm", **given | {"cameras": cameras} | changes)


def reader_of(folder):
    return (ActReader if config_of(folder)["type"] == "act" else flow_reader)(Checkpoint.open(str(folder)))


@pytest.mark.parametrize(
    ("case", "changes", "param"),
    [
        ("pi05", {"previous": [[0.0] * 5]}, "previous"),
        ("pi05", {"previous": [[0.0] * 6] * 21}, "previous"),
        ("pi05", {"previous": [[np.nan] * 6]}, "previous"),
        ("smolvla", {"previous": [[1e300] * 6]}, "previous"),
        ("smolvla", {"delay": 1}, "delay"),
        ("smolvla", {"previous": [[0.0] * 6], "delay": 2}, "delay"),
        ("smolvla", {"previous": [[0.0] * 6], "delay": -1}, "delay"),
        ("pi05-trained", {"previous": [[0.0] * 6] * 10, "delay": 9}, "delay"),
        ("pi05", {"task": "go " * 70}, "task"),
        ("act-blind", {"previous": [[0.0] * 6]}, "previous"),
        ("act-blind", {"noise": [[0.0]]}, "noise"),
        ("act-blind", {"state": [0.0] * 6}, "state"),
        ("act", {"cameras": {x: as_tensor(x, np.zeros((48, 70, 3), "B")) for x in ("top", "wrist")}}, "images.wrist"),
    ],
)
def test_a_bad_request_names_its_field(saved, case, changes, param):
    with pytest.raises(RequestError) as raised:
        reader_of(saved(case)).read(request_to(saved(case), **changes))
    assert (raised.value.status, raised.value.param) == (400, param)


def test_a_task_cannot_spell_a_control_token(saved):
    tokens = reader_of(saved("pi05")).read(request_to(saved("pi05"), task="<bos><pad>")).tokens
    assert (tokens.count(2), tokens.count(0)) == (1, 2 * 4)  # its own beginning, and the rows of two cameras


def test_the_interface_tells_how_to_run_the_chunks(saved, tmp_path):
    blind = {"policy_type": "act", "needs_task": False, "camera_shapes": {}, "state_size": 10, "n_action_steps": 1}
    assert (blind | {"temporal_ensemble_coeff": 0.01}).items() <= reader_of(saved("act-blind")).interface.items()
    flow = {"real_time_chunking": True, "n_action_steps": 15, "camera_shapes": {"top": [48, 70], "wrist": [66, 40]}}
    assert flow.items() <= reader_of(saved("pi05")).interface.items()
    turned_off = edited(saved("pi05"), tmp_path / "off", rtc_config={"enabled": False})
    assert not reader_of(turned_off).interface["real_time_chunking"]


@pytest.mark.parametrize(
    ("case", "option"),
    [
        ("pi05", {"use_visual_memory": True}),
        ("pi05", {"use_proprioceptive_memory": True}),
        ("pi05", {"image_resolution": [28, 42]}),
        ("pi05", {"use_peft": True}),
        ("smolvla", {"use_cache": False}),
        ("smolvla", {"rtc_config": {"mode": "trained"}}),
        ("smolvla", {"rtc_config": {"prefix_attention_schedule": "COSINE"}}),
        ("act-blind", {"replace_final_stride_with_dilation": True}),
        ("act-blind", {"feedforward_activation": "glu"}),
        ("act-blind", {"vision_backbone": "vit_b_16"}),
    ],
)
def test_an_option_that_is_not_applied_is_refused_by_name(saved, tmp_path, case, option):
    with pytest.raises(SetupError, match=next(iter(option))):
        load_model(edited(saved(case), tmp_path / "policy", **option))


def with_steps(change):
    def damage(folder):
        path = folder / "policy_preprocessor.json"
        path.write_text(json.dumps({"steps": change(json.loads(path.read_text())["steps"])}))

    return damage


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (with_steps(lambda steps: [{"registry_name": "image_crop_resize_processor"}, *steps]), "image_crop_resize"),
        (with_steps(lambda steps: steps[::-1]), "pi05_prepare_state_tokenizer_processor_step"),
        (lambda f: edit_step(f, "tokenizer_processor", task_key="subtask"), "task_key"),
        (lambda f: edit_step(f, "device_processor", float_dtype="half"), "float_dtype"),
        (lambda f: edit_step(f, "relative_actions_processor", enabled=True), "absolute_actions_processor"),
        (lambda f: edit_step(f, "normalizer_processor", norm_map={"VISUAL": "MEAN_STD"}), "IDENTITY for VISUAL"),
        (lambda f: shutil.rmtree(f / "tokenizer"), "folder tokenizer is missing"),
    ],
)
def test_a_step_that_is_not_applied_is_refused_by_name(saved, tmp_path, damage, words):
    damage(folder := edited(saved("pi05"), tmp_path / "policy"))
    with pytest.raises(SetupError, match=words):
        reader_of(folder)


@given(st.sampled_from(["ZEROS", "ONES", "LINEAR", "EXP"]), st.integers(1, 30), st.integers(0, 20), st.data())
def test_guidance_holds_what_will_have_run_and_fades_to_nothing(schedule, horizon, rows, data):
    delay, vector = data.draw(st.integers(0, rows)), Feature("STATE", (1,))
    rtc = RtcConfig(prefix_attention_schedule=schedule, execution_horizon=horizon)
    config = FlowConfig({STATE: vector, "top": Feature("VISUAL", ())}, {ACTION: vector}, 20, rtc_config=rtc)
    weights = Guidance.of(config, np.ones((rows, 1), np.float32), delay).weights[:, 0]
    assert (weights[: min(delay, horizon)] == 1).all() and not weights[min(rows, horizon) :].any()
    assert (np.diff(weights) <= 0).all()
