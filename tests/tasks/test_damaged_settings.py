"""A checkpoint's own small files, with slips in them. It is refused when it is read, or it works."""

import json
import shutil
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from substrate.core.acting import ActRequest
from substrate.core.errors import RequestError, SetupError
from substrate.core.requests import Image
from substrate.core.transcription import TranscribeRequest
from substrate.models.checkpoint import Checkpoint
from substrate.tasks.act.flows import flow_reader
from substrate.tasks.transcribe.layout import Cut
from substrate.tasks.transcribe.settings import SpeechReader
from substrate.tasks.transcribe.window import Window
from tests.support.damage import ODD_VALUES, edited, overwritten
from tests.support.encoders import END, ENGLISH, TRANSLATE, WINDOW_FRAMES, ZERO
from tests.support.media import saved, speckles

SIZE = ZERO + WINDOW_FRAMES // 2 + 1


@pytest.fixture(scope="module")
def copy_of(tmp_path_factory):
    """A checkpoint whose small files are as they were made, each time."""
    folder = tmp_path_factory.mktemp("damaged")

    def copy(source):
        ignored = shutil.ignore_patterns("model.safetensors") if (folder / source.name).exists() else None
        return shutil.copytree(source, folder / source.name, ignore=ignored, dirs_exist_ok=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # an edit may name another tokenizer
        yield copy


def edit(path, data, values=ODD_VALUES):
    path.write_text(json.dumps(data.draw(edited(json.loads(path.read_text()), values))))


@settings(max_examples=50)
@given(st.sampled_from(["pre", "post"]), st.sampled_from(["steps", "steps", "bytes", "statistics"]), st.data())
def test_a_policy_is_refused_or_its_inputs_and_actions_are_finite(policy, copy_of, which, part, data):
    (statistics,) = (folder := copy_of(policy)).glob(f"policy_{which}processor_step_*")
    if part == "steps":
        edit(folder / f"policy_{which}processor.json", data, ODD_VALUES | st.sampled_from(["MIN_MAX", "MEAN_STD"]))
    elif part == "bytes":
        statistics.write_bytes(data.draw(overwritten(statistics.read_bytes())))
    else:
        name = data.draw(st.sampled_from(sorted(stored := load_file(statistics))))
        shape = data.draw(st.sampled_from([stored[name].shape, (0,), (), (40,), (2, 3)]))
        value = data.draw(st.sampled_from([0, -1, np.nan, np.inf, True, np.complex64(1)]))
        save_file(stored | {name: np.full(shape, value)}, statistics)
    try:
        reader = flow_reader(Checkpoint.open(str(folder)))
    except SetupError:
        return
    cameras = dict.fromkeys(reader.cameras, Image(saved(speckles())))
    try:
        observation = reader.read(ActRequest("m", "Go", [0.5] * reader.state_size, cameras, renamed=True))
    except RequestError as error:
        assert "absurdly far" in error.message or "the policy takes" in error.message
        return
    squares = [frame.square(30, units) for frame, units in zip(observation.frames, reader.camera_units, strict=True)]
    assert all(
        np.isfinite(each).all() for each in (observation.last_row, *squares, reader.actions(observation.noise, []))
    )


@pytest.mark.parametrize(("dtype", "size"), [("C64", 48), ("F32", 20)])
def test_statistics_that_are_no_plain_numbers_are_refused(policy, copy_of, dtype, size):
    (statistics,) = (folder := copy_of(policy)).glob("policy_postprocessor_step_*")
    places = {"action.mean": [0, size], "action.std": [size, 2 * size]}
    header = json.dumps({name: {"dtype": dtype, "shape": [6], "data_offsets": at} for name, at in places.items()})
    statistics.write_bytes(struct.pack("<Q", len(header)) + header.encode() + bytes(2 * size))
    with pytest.raises(SetupError, match=r"is damaged|cannot be read"):
        flow_reader(Checkpoint.open(str(folder)))


def grammar_with(folder, **changes):
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return SpeechReader(Checkpoint.open(str(folder)), SIZE).grammar


@pytest.mark.parametrize("changes", [{"prev_sot_token_id": SIZE}, {"suppress_tokens": [END]}])
def test_special_tokens_that_no_request_could_use_are_refused_at_once(whisper, copy_of, changes):
    with pytest.raises(SetupError, match=r"generation_config\.json"):
        grammar_with(copy_of(whisper), **changes)


def test_only_listed_languages_are_detected_and_a_first_timestamp_may_be_held_to_zero(whisper, copy_of):
    changes = {"lang_to_id": {"<|en|>": ENGLISH, "fr": TRANSLATE}, "max_initial_timestamp_index": 0}
    grammar = grammar_with(copy_of(whisper), **changes)
    assert set(range(SIZE)).difference(*grammar.not_languages) == {ENGLISH, TRANSLATE}
    assert grammar.opening("fr", False, True)[1] == TRANSLATE
    assert set(range(SIZE)).difference(*grammar.banned([], timestamps=True)) == {ZERO}


@settings(max_examples=50)
@given(st.booleans(), st.randoms(use_true_random=True), st.data())
def test_whispers_special_tokens_are_refused_or_every_window_can_end(whisper, copy_of, timestamps, random, data):
    folder = copy_of(whisper)
    edit(folder / "generation_config.json", data, ODD_VALUES | st.integers(ZERO - 10, SIZE + 1))
    try:
        grammar = (reader := SpeechReader(Checkpoint.open(str(folder)), SIZE)).grammar
    except SetupError:
        return
    detectable = sorted(set(range(SIZE)).difference(*grammar.not_languages))
    language = reader.language_of(TranscribeRequest("m", b"")) or grammar.languages[random.choice(detectable)]
    hint = reader.hint("x", 40) if grammar.end > ord("x") else []
    assert all(0 <= token < SIZE for token in [*hint, *grammar.opening(language, False, timestamps)])
    window = Window(grammar, Cut(range(WINDOW_FRAMES)), timestamps, 0)
    while not window.ended:
        banned = grammar.banned(window.said, timestamps)
        assert all(each.start >= 0 and each.stop <= SIZE for each in banned)
        window.add(random.choice(sorted(set(range(SIZE)).difference(*banned))), -1, len(window.said) == 12)
    assert window.heard_to > 0
