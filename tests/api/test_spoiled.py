"""Whatever a body, an event or a robot's message holds, it makes a request or else is refused in our own words."""

import asyncio
import base64
import bisect
import contextlib
import json
import math
import random
from unittest import mock

import msgspec
import numpy as np
import pytest

from substrate.api.anthropic.parameters import CountParameters, MessageParameters
from substrate.api.decoding import decode_json
from substrate.api.lerobot import messages
from substrate.api.lerobot.contract import Contract
from substrate.api.lerobot.deployment import Deployment
from substrate.api.openai.realtime.partials import Hearings
from substrate.api.openai.realtime.session import CODECS, Session
from substrate.api.openai.realtime.speaker import Speaker
from substrate.api.openai.speech import SpeechParameters
from substrate.api.rest.classify import ClassifyParameters
from substrate.api.rest.rerank import CohereParameters
from substrate.api.rest.tokenize import DetokenizeParameters, TokenizeParameters
from substrate.api.rest.vision import DepthParameters
from substrate.core.errors import RequestError
from substrate.core.requests import Usage
from substrate.models.checkpoint import Checkpoint
from substrate.registry.blueprints.sources import Source
from substrate.registry.card import Card
from substrate.tasks.act.cameras import CameraImage
from substrate.tasks.act.processing import Units
from substrate.tasks.embed.texts import TextReader
from substrate.tasks.generate.prompts import PromptReader
from substrate.tasks.media.pictures import Picture, file_of_pixels
from tests.support.media import READINGS, samples_of, saved, speckles
from tests.support.scripted import make_scripted
from tests.support.speakers import encoded
from tests.support.spoiling import as_msgpack, or_refused, quick_and_long, spoiled, spoiled_bytes


def text(words="a"):
    return {"type": "text", "text": words}


def in_base64(data):
    return base64.b64encode(data).decode()


def request_of(body, shape):
    return decode_json(json.dumps(body).encode(), shape).to_request()


def spoil_body(read, shape, good, share, words=()):
    read(request_of(good, shape))
    for body in spoiled(good, share, words, items=None):
        with or_refused(body, RequestError):
            read(request_of(body, shape))


# Bodies

SCHEMA, EXAMPLE = {"type": "object", "properties": {"a": {"type": "string"}}}, {"a": "c"}
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": "b"}}
HEARD = [
    {"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": [text()]},
    {"type": "document", "title": "t", "source": {"type": "content", "content": [text()]}, "citations": {}},
    {"type": "search_result", "source": "s", "content": "a"},
]
MESSAGE = {
    "model": "m",
    "max_tokens": 9,
    "system": [text()],
    "messages": [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, USE]},
        {"role": "user", "content": HEARD},
    ],
    "tools": [{"name": "f", "description": "d", "input_schema": SCHEMA, "input_examples": [EXAMPLE]}],
    "tool_choice": {"type": "auto", "name": "f"},
    "thinking": {"type": "enabled", "budget_tokens": 5},
    "stop_sequences": ["z"],
    "output_config": {"effort": "low"},
    "context_management": {"edits": [{"type": "clear_thinking"}]},
}
KINDS = ["assistant", "user", "system", "image", "text", "document", "tool_use", "tool_result", "tool", "any", [USE]]


@pytest.fixture(scope="module")
def readers(tmp_path_factory):
    folders = (make_scripted(tmp_path_factory.mktemp(family), family) for family in ("qwen", "harmony", "plain"))
    return [PromptReader(Checkpoint.open(str(folder))) for folder in folders]


@quick_and_long
def test_a_request_for_a_message(share, readers):
    def read(request):
        reader = chance.choice(readers)
        (tokens,) = reader.read(request, 264, 4096)
        reader.form_for(request, tokens, 264)

    chance = random.Random(0)
    spoil_body(read, MessageParameters, MESSAGE, 2 * share, KINDS)
    spoil_body(readers[0].tokenize, CountParameters, MESSAGE, share, KINDS)


@pytest.mark.parametrize("place", [USE["input"], EXAMPLE, SCHEMA], ids=["input", "example", "schema"])
def test_a_message_that_is_only_just_shallow_enough_to_read_is_no_fault(readers, place):
    """What has been read is written again, from elsewhere in the stack."""

    def refusal(depth):
        body = json.dumps(MESSAGE).replace(json.dumps(place), '{"a":' * depth + "0" + "}" * depth).encode()
        try:
            readers[0].tokenize(decode_json(body, CountParameters).to_request())
        except RequestError as error:
            return error.message
        return ""

    unreadable = bisect.bisect(range(2000), False, key=lambda depth: "body's JSON is nested" in refusal(depth))
    assert 800 < unreadable < 2000
    assert all("nested" in (refusal(depth) or "nested") for depth in range(unreadable - 12, unreadable))


@quick_and_long
def test_a_question_to_a_tokenizer(share, readers):
    chat = {"messages": [{"role": "assistant", "content": [text()]}], "continue_final_message": True}
    spoil_body(readers[0].tokenize, TokenizeParameters, chat | {"return_token_strs": True}, 2 * share, KINDS)
    spoil_body(readers[0].tokenize, TokenizeParameters, {"prompt": "a", "add_special_tokens": False}, 5 * share)
    spoil_body(readers[0].tokenize, DetokenizeParameters, {"tokens": [104, 230]}, 5 * share)


@quick_and_long
def test_documents_to_rank(share, reranker):
    def read(request):
        assert [0 < len(span.tokens) <= 100 for span in reader.read(request)] == [True] * len(request.documents)

    blueprint = Source(str(reranker)).read()
    reader = TextReader(blueprint.checkpoint, blueprint.plans[0].limits)
    limits = {"max_tokens_per_query": 5, "max_tokens_per_doc": 50, "truncate_prompt_tokens": 90, "top_n": 1}
    good = {"model": "m", "query": "a", "documents": ["b", {"text": "c"}], "truncation_side": "left"} | limits
    spoil_body(read, CohereParameters, good, 5 * share)


@quick_and_long
def test_a_text_to_speak(share):
    def read(request):
        assert isinstance(request.voice, str | None) and 0 < request.speed < math.inf

    good = {"model": "m", "input": "a", "voice": {"id": "1"}, "speed": 2, "response_format": "wav"}
    spoil_body(read, SpeechParameters, good, 5 * share)


@quick_and_long
@pytest.mark.parametrize("shape", [DepthParameters, ClassifyParameters])
def test_a_cameras_frame(share, shape):
    def read(request):
        picture = Picture(request.image.source, "it", "image")
        assert picture.decode().size == picture.size

    good = {"model": "m", "image": {"shape": [2, 4, 3], "data": in_base64(bytes(24))}, "camera": "top"}
    spoil_body(read, shape, good, 5 * share, [[3, 8, 1], [-2, -4, 3], [3, 0, 3], in_base64(saved(speckles(2, 2)))])


@pytest.mark.parametrize("shape", [(1, 1, 3), (3, 1, 1), (3, 3, 3), (3, 2, 5), (1, 70_000, 3), (3, 70_000, 1)])
def test_pixels_of_any_shape_come_back_as_they_were(shape):
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    found = Picture(file_of_pixels(shape, pixels.tobytes()), "it", "image").decode()
    np.testing.assert_array_equal(found, pixels if shape[2] == 3 else pixels.transpose(1, 2, 0))


# Realtime

DETECTION = {"type": "server_vad", "threshold": 0.5, "prefix_padding_ms": 30, "silence_duration_ms": 50}
INPUT = {"format": {"type": "audio/pcm", "rate": 8000}, "transcription": {"model": "m", "language": "en", "prompt": ""}}
SESSION = {"type": "transcription", "budget_ms": 9.0, "metadata": {"a": 1}, "include": []}
UPDATE = {"type": "session.update", "session": SESSION | {"audio": {"input": INPUT | {"turn_detection": DETECTION}}}}


@contextlib.asynccontextmanager
async def speaking():
    """A speaker whose turns no model hears, and the events that it has sent."""

    async def send(type, /, **fields):
        sent.append(msgspec.json.decode(msgspec.json.encode({"type": type, **fields})))

    transcriber, sent = mock.Mock(reserve=mock.AsyncMock(), final=mock.AsyncMock(return_value="a")), []
    transcriber.partial = mock.AsyncMock(return_value=("a", Usage()))
    transcriber.attending = lambda *_: contextlib.nullcontext(mock.Mock(usage=Usage()))
    speaker = Speaker(Session("id", "m"), transcriber, Hearings(), send)
    answering = asyncio.create_task(speaker.answer_turns())
    yield speaker, sent
    await speaker.catch_up()
    speaker.close()
    answering.cancel()


@quick_and_long
async def test_a_wrong_event_gets_an_error_and_leaves_the_session_as_it_was(share):
    append = {"type": "input_audio_buffer.append", "event_id": "e", "audio": in_base64(bytes(9))}
    events = [json.dumps(each).encode() for good in (UPDATE, append) for each in spoiled(good, 2 * share, CODECS)]
    async with speaking() as (speaker, sent):
        for event in [*events, *spoiled_bytes(json.dumps(UPDATE).encode(), 1000 * share)]:
            with or_refused(event, ()):
                before, sent[:] = speaker.session, []
                await speaker.take(event, 0)
                assert speaker.session == before or sent[-1]["type"] == "session.updated"
                assert not sent or sent[-1]["type"] != "error" or sent[-1]["error"]["type"] == "invalid_request_error"


@quick_and_long
async def test_audio_and_events_in_any_order_give_whole_turns_in_order(share):
    def event():
        if chance.random() < 0.7:
            start, size = chance.randrange(len(voice)), chance.choice([0, 1, 3, 999, 9000])
            audio = chance.choice([voice[start & ~1 :], bytes(size), chance.randbytes(size)])[:size]
            return {"type": "input_audio_buffer.append", "audio": in_base64(audio)}
        formats = [{"type": name} for name in CODECS] + [{"rate": 8000}] * 5 + [{"rate": 44100}]
        detections = [None, *(DETECTION | {"threshold": each} for each in (0, 0.5, 1))]
        changes = {"format": chance.choice(formats), "turn_detection": chance.choice(detections)}
        others = [{"type": f"input_audio_buffer.{verb}"} for verb in ("commit", "clear")]
        return chance.choice([UPDATE | {"session": {"audio": {"input": changes}}}, *others])

    chance, voice = random.Random(0), encoded(samples_of(READINGS[0]), rate=8000)
    async with speaking() as (speaker, sent):
        for _ in range(int(8000 * share)):
            await speaker.take(json.dumps(event()).encode(), 0)
    assert {each["error"]["code"] for each in sent if "error" in each} <= {"input_audio_buffer_commit_empty"}
    committed = [each["item_id"] for each in sent if each["type"].endswith("committed")]
    assert [each["item"]["id"] for each in sent if each["type"].endswith("item.done")] == committed != []
    times_ms = [each[name] for each in sent for name in ("audio_start_ms", "audio_end_ms") if name in each]
    assert times_ms == sorted(times_ms) != []


# LeRobot

POLICY = {"cameras": ["raw", "jpeg"], "state_size": 2, "action_size": 2, "chunk_size": 4, "real_time_chunking": True}
CONTRACT = Contract.of(
    Deployment(
        model="arm",
        api_key_env="KEY",
        semantics="degrees",
        action_names=("a", "b"),
        camera_shapes=dict.fromkeys(POLICY["cameras"], (2, 4)),
    ),
    Card("arm", "act", "v", 0, 0, interface=POLICY),
)


def envelope(kind, body):
    ids = {"instance_id": "i", "session_id": "s", "request_id": "r", "generation": 0}
    return {"version": 1, "message_type": kind, "body": msgspec.msgpack.decode(msgspec.msgpack.encode(body))} | ids


def spoil_message(read, good, share, words):
    def answer(data):
        sent = messages.decode(data)
        try:
            read(sent.body)
        except RequestError as error:
            assert messages.decode(messages.encode(sent.refusal(error))).body["code"] != "execution"

    read(messages.decode(whole := as_msgpack(good)).body)
    for data in [*map(as_msgpack, spoiled(good, share, words, None)), *spoiled_bytes(whole, 2000 * share)]:
        with or_refused(data, RequestError):
            answer(data)


@quick_and_long
def test_a_robots_opening(share):
    body = messages.Opening(CONTRACT.features, CONTRACT.action, "degrees", CONTRACT.interval_s, "chunk", "raw")
    spoil_message(lambda x: CONTRACT.check(messages.read(x, messages.Opening)), envelope("open", body), share, [b"a"])


@quick_and_long
def test_a_robots_observation(share):
    def read(body):
        request = CONTRACT.request(messages.read(body, messages.Observation), "rtc_guided", "robot")
        assert len(request.state) == 2 and all(len(action) == 2 for action in request.previous or ())
        assert all(CameraImage(*each).planes(Units()).shape == (3, 2, 4) for each in request.cameras.items())

    files = {"raw": bytes(24), "jpeg": saved(speckles(4, 2), "JPEG")}
    features = {f"observation.images.{x}": messages.Rgb("uint8", (2, 4, 3), "RGB", x, y) for x, y in files.items()}
    body = {"artifact_identity": "v", "observation_id": "o", "capture_time": 1.5, "task": "go", "task_version": 0}
    body |= {"sequence": 1, "delay": 1, "canonical_continuation": messages.Floats.of([[1, 2]])}
    body["features"] = features | {"observation.state": messages.Floats.of([1, 2])}
    words = [b"", bytes(8), *files.values(), *files, "rgb", "tensor", "big"]
    spoil_message(read, envelope("observation", body), 2 * share, words)
