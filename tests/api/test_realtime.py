"""/v1/realtime, with the stock client and a tiny Whisper."""

import asyncio
import contextlib
import json
import secrets

import openai
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from substrate.api.openai.realtime import socket, speaker, transcriber
from substrate.api.openai.realtime.partials import LocalAgreement
from substrate.tasks.transcribe import turns
from tests.support.admin import new_key, ok, put
from tests.support.destinations import SECRET, Hook
from tests.support.media import CARDS, READINGS, noise, recorded, samples_of
from tests.support.servers import KEY, eventually, serving_here
from tests.support.speakers import (
    TRANSCRIPTION,
    all_turns,
    encoded,
    of_type,
    pieces,
    say,
    settings,
    with_pause,
)

CARD = samples_of(CARDS[0])
TURN = encoded(with_pause(CARD))


@contextlib.contextmanager
def listening(server, key=KEY, **query):
    with (
        openai.OpenAI(base_url=f"{server.url}/v1", api_key=key) as stock,
        stock.realtime.connect(model="speech", extra_query=query) as connection,
    ):
        assert connection.recv().type == "session.created"
        yield connection


def update(connection, **fields):
    connection.session.update(session=settings(**fields))
    return connection.recv()


def refusal_of(opening):
    with pytest.raises(InvalidStatus) as raised, opening():
        pass
    response = raised.value.response
    return response.status_code, json.loads(response.body)["error"]["code"]


def test_each_turn_gets_its_events_in_order_and_one_trace(floor, floor_http):
    key = ok(new_key(floor_http, tenant := secrets.token_hex(4)))["key"]
    with listening(floor, key, budget_ms="20000") as connection:
        say(connection, encoded(with_pause(CARD[:0], 2)) + TURN * 2)
        events = all_turns(connection)
    first, second = of_type(events, "committed")
    assert (first.previous_item_id, second.previous_item_id) == (None, first.item_id)
    own = [x for x in events if first.item_id == (x.item.id if hasattr(x, "item") else getattr(x, "item_id", None))]
    assert [x.type for x in own if not x.type.endswith("delta")] == [
        *(f"input_audio_buffer.{name}" for name in ("speech_started", "speech_stopped", "committed")),
        *("conversation.item.added", f"{TRANSCRIPTION}.completed", "conversation.item.done"),
    ]
    assert 1600 < own[0].audio_start_ms < 2200
    assert 3000 < of_type(own, "stopped")[0].audio_end_ms < 2000 + len(CARD) / 16 + 700
    for event in events:
        type(event).model_validate(event.to_dict())
    traces = {x["id"]: x for x in floor.traces(2, tenant=tenant)}
    for done in of_type(events, "completed"):
        trace = traces.pop(done.item_id)
        assert (trace["outcome"], trace["budget_ms"], trace["on_time"]) == ("answered", 20000, True)
        assert trace["input_tokens"] == done.usage.input_tokens > 0
    assert not traces


def test_a_committed_turn_has_the_words_of_the_same_file(floor):
    with floor.openai() as stock, stock.realtime.connect(extra_query={"intent": "transcription"}) as connection:
        connection.recv()
        connection.input_audio_buffer.append(audio="AAAA")
        assert connection.recv().error.param == "model"
        texts = set()
        for options in {"language": "en", "prompt": ""}, {"language": "de", "prompt": "Clubs"}:
            wanted = {"format": {"type": "audio/pcm", "rate": 16000}, "turn_detection": None}
            told = update(connection, transcription={"model": "speech"} | options, **wanted).session.audio.input
            assert (told.turn_detection, told.transcription.language) == (None, options["language"])
            say(connection, noise(0.5).tobytes())
            all_turns(connection)  # which clears it
            connection.input_audio_buffer.append(audio=pieces(CARD.tobytes(), 2**20)[0])
            connection.input_audio_buffer.commit()
            (done,) = of_type(all_turns(connection), "completed")
            file = stock.audio.transcriptions.create(model="speech", file=recorded(CARD), **options)
            assert done.transcript == file.text != ""
            texts.add(done.transcript)
        assert len(texts) == 2


@pytest.mark.parametrize(("format", "codec"), [("audio/pcmu", "pcm_mulaw"), ("audio/pcma", "pcm_alaw")])
def test_speech_is_found_in_g711_and_not_in_noise(floor, format, codec):
    with listening(floor) as connection:
        update(connection, format={"type": format}, turn_detection={"type": "server_vad", "prefix_padding_ms": 0})
        say(connection, encoded(noise(3, 0.02), codec, 8000) + encoded(with_pause(CARD), codec, 8000))
        events = all_turns(connection)
    assert [2950 < x.audio_start_ms < 3500 for x in of_type(events, "started")] == [True]
    assert len(of_type(events, "completed")) == 1


def test_a_longer_pause_joins_turns(floor):
    with listening(floor) as connection:
        update(connection, turn_detection={"type": "server_vad", "silence_duration_ms": 2500})
        say(connection, TURN * 2 + bytes(96000))
        assert len(of_type(all_turns(connection), "completed")) == 1


def test_a_wrong_event_gets_an_error_and_changes_nothing(floor):
    def changing(**fields):
        return {"type": "session.update", "session": settings(**fields)}

    path = "session.audio.input"
    wrong = [
        ({"type": "response.create"}, "invalid_event", "type"),
        ({"type": "input_audio_buffer.commit"}, "input_audio_buffer_commit_empty", None),
        ({"type": "input_audio_buffer.append", "audio": "?"}, "invalid_request", "audio"),
        ({"type": "session.update", "session": {"instructions": "x"}}, "unsupported_parameter", "session.instructions"),
        ({"type": "session.update", "session": {"budget_ms": -1}}, "invalid_request", "budget_ms"),
        ({"type": "session.update", "session": {"budget_ms": 0.01}}, "budget_unmeetable", None),
        (changing(noise_reduction={"type": "far_field"}), "unsupported_parameter", f"{path}.noise_reduction"),
        (changing(turn_detection={"type": "semantic_vad"}), "unsupported_parameter", f"{path}.turn_detection.type"),
        (changing(turn_detection={"threshold": 2}), "invalid_value", f"{path}.turn_detection.threshold"),
        (changing(format={"rate": 1}), "invalid_value", f"{path}.format.rate"),
        (changing(transcription={"language": "xx"}, turn_detection=None), "invalid_request", "language"),
        (changing(transcription={"model": "chat"}), "wrong_kind_of_model", "model"),
    ]
    with listening(floor) as connection:
        for event, code, param in wrong:
            connection.send_raw(json.dumps(event | {"event_id": "mine"}))
            error = connection.recv().error
            assert (error.code, error.param, error.event_id) == (code, param, "mine")
        large = dict.fromkeys([" " * 5_000_000, json.dumps("\\" * 100_000)], "request_too_large")
        for text, code in ({"{": "invalid_request", "[]": "invalid_request"} | large).items():
            connection.send_raw(text)
            assert connection.recv().error.code == code
        say(connection, TURN)
        assert len(of_type(all_turns(connection), "completed")) == 1


def test_what_cannot_be_served_is_refused_before_the_upgrade(floor):
    assert refusal_of(lambda: listening(floor, budget_ms="0.01")) == (503, "budget_unmeetable")
    assert refusal_of(lambda: listening(floor, budget_ms="soon")) == (400, "invalid_request")
    assert refusal_of(lambda: listening(floor, model="chat")) == (400, "wrong_kind_of_model")
    assert refusal_of(lambda: listening(floor, "sk-wrong")) == (401, "invalid_api_key")


def test_a_browser_sends_its_key_as_a_subprotocol(floor):
    url, keyed = f"ws{floor.url[4:]}/v1/realtime?model=speech", f"openai-insecure-api-key.{KEY}"
    with connect(url, subprotocols=["realtime", keyed]) as browser:
        assert (browser.subprotocol, json.loads(browser.recv())["type"]) == ("realtime", "session.created")
    assert refusal_of(lambda: connect(f"{url}&api_key={KEY}")) == (401, "invalid_api_key")
    assert refusal_of(lambda: connect(url, subprotocols=[keyed])) == (400, "invalid_request")
    assert keyed not in floor.log.read_text()


def test_a_turn_past_a_limit_fails_and_a_revoked_key_ends_the_connection(floor, floor_http):
    made = ok(new_key(floor_http, "limited speakers", requests_per_minute=1))
    with listening(floor, made["key"]) as connection:
        say(connection, TURN * 2)
        events = all_turns(connection)
        assert len(of_type(events, "completed")) == 1
        assert [x.error.code for x in of_type(events, "failed")] == ["rate_limit_exceeded"]
        floor_http.delete(f"/v1/admin/keys/{made['id']}")
        assert connection.recv().error.code == "invalid_api_key"
        with pytest.raises(ConnectionClosed, match="1008"):
            connection.recv()


@pytest.mark.full
def test_only_finals_reach_the_bridge_and_with_their_metadata(floor, floor_http):
    key = ok(new_key(floor_http, "bridged speakers"))["key"]
    with contextlib.closing(Hook().start()) as hook:
        ok(
            floor_http.put(
                "/v1/admin/routes/turns", json={"url": hook.url, "tenant": "bridged speakers", "secret": SECRET}
            )
        )
        with listening(floor, key, metadata='{"station": 7}') as connection:
            say(connection, encoded(with_pause(samples_of(READINGS[1]))))
            (done,) = of_type(all_turns(connection), "completed")
        result = hook.result_of(done.item_id)
        floor_http.delete("/v1/admin/routes/turns")
    assert result["data"]["metadata"] == {"station": 7}
    assert hook.taken == [result]


def test_silence_is_not_kept_and_a_turn_is_cut_at_its_limit(monkeypatch):
    monkeypatch.setattr(turns, "MAX_TURN_S", 2)
    buffer = turns.TurnBuffer()
    assert buffer.add(bytes(32000 * 5)) == []
    assert buffer.length_ms < 350
    ended = [x for x in buffer.add(samples_of(READINGS[0]).tobytes()) if isinstance(x, turns.Ended)]
    assert [round(len(x.audio) / 32000, 1) for x in ended] == [2, 2, 2]


def test_words_are_sent_once_two_hearings_agree_and_never_again():
    deltas = LocalAgreement()
    hearings = ["He was.", "He was not an", "He was not in ill", "He is, not an ill disposed", "He was not an ill-"]
    assert [deltas.add(text) for text in hearings] == ["", "He", " was not", "", " an"]
    assert deltas.finish("Well, he was not an ill-disposed man.") == " ill-disposed man."
    assert [(deltas := LocalAgreement()).add("今天天气"), deltas.add("今天天气很好")] == ["", "今天天"]


@contextlib.asynccontextmanager
async def listening_here(inside, key=KEY, **query):
    async with (
        openai.AsyncOpenAI(base_url=str(inside.http.base_url.join("v1")), api_key=key) as stock,
        stock.realtime.connect(model="speech", extra_query=query) as connection,
    ):
        await connection.recv()
        yield connection


async def next_of(connection, end):
    async with asyncio.timeout(60):
        while not (event := await connection.recv()).type.endswith(end):
            assert event.type != "error", event
    return event


async def append(connection, audio):
    await connection.input_audio_buffer.append(audio=pieces(audio, len(audio))[0])


async def test_a_connection_holds_its_share_until_it_ends(whisper, monkeypatch):
    monkeypatch.setattr(transcriber, "TYPICAL_TURN_S", 1e-6)  # turns so frequent that one speaker fills the device
    monkeypatch.setattr(socket, "CHECK_EVERY_S", 0.01)
    async with serving_here(speech=whisper) as inside:
        async with listening_here(inside) as connection:
            for change in {"audio": {"input": {"transcription": {"prompt": "belt"}}}}, {"budget_ms": 600_000}:
                await connection.session.update(session={"type": "transcription", **change})
                await next_of(connection, "session.updated")
                with pytest.raises(InvalidStatus, match="503"):
                    await listening_here(inside).__aenter__()
        await eventually(lambda: not inside.node.request_count)
        async with listening_here(inside) as connection:
            monkeypatch.setattr(socket, "IDLE_S", 0)
            assert (await next_of(connection, "error")).error.code == "session_expired"
            await eventually(lambda: not inside.node.request_count)


async def test_a_fast_sender_waits_and_a_draining_server_answers_what_is_committed(whisper, monkeypatch):
    monkeypatch.setattr(socket, "CHECK_EVERY_S", 0.01)
    async with serving_here(speech=whisper) as inside, listening_here(inside) as connection:
        inside.device.shut_after(0)
        await append(connection, TURN * 10)
        for _ in range(speaker.MAX_WAITING_TURNS):
            await next_of(connection, "added")
        await eventually(lambda: inside.job_count)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(connection.recv(), 0.2)
        draining = asyncio.create_task(inside.node.drain())
        await asyncio.sleep(0.1)
        inside.device.gate.set()
        await next_of(connection, "completed")
        assert (await next_of(connection, "error")).error.code == "shutting_down"
        with pytest.raises(ConnectionClosed, match="1001"):
            await connection.recv()
        await draining


async def test_a_final_ends_a_partial_hearing_and_a_missed_turn_leaves_the_connection_open(whisper):
    async with serving_here(speech=whisper) as inside, listening_here(inside) as talking:
        async with listening_here(inside, budget_ms="700") as connection:
            inside.device.shut_after(0)
            await append(talking, encoded(samples_of(READINGS[0])[:32000]))
            await eventually(lambda: inside.job_count == 1)
            await append(connection, TURN)
            assert (await next_of(connection, "failed")).error.code in ("budget_exceeded", "budget_unmeetable")
            await eventually(lambda: not inside.job_count)
            inside.device.gate.set()
            await connection.session.update(session={"type": "transcription", "budget_ms": None})
            await append(connection, TURN)
            await inside.trace((await next_of(connection, "completed")).item_id)
        assert len((await inside.http.get("/v1/traces")).json()["data"]) == 2


@pytest.mark.full
async def test_a_caller_that_does_not_read_is_dropped(whisper, monkeypatch):
    monkeypatch.setattr(socket, "PATIENCE_S", 0.1)
    event = {"type": "transcription", "metadata": {"filler": "x" * 60_000}}  # which each answer repeats
    async with serving_here(speech=whisper) as inside, listening_here(inside) as connection:
        with pytest.raises(ConnectionClosed):
            for _ in range(5000):
                await connection.session.update(session=event)
        await eventually(lambda: not inside.node.request_count)


@pytest.mark.full
async def test_a_reservation_moves_to_the_new_version_of_a_swapped_model(whisper, monkeypatch):
    monkeypatch.setattr(socket, "CHECK_EVERY_S", 0.01)
    async with serving_here(speech=whisper) as inside, listening_here(inside) as connection:
        old = inside.node.catalog.served["speech"]
        ok(await put(inside.http, "speech", whisper, weights="bf16"))
        new = inside.node.catalog.served["speech"]
        await eventually(lambda: (old.holders, new.holders) == (0, 1))
        await append(connection, TURN)
        await next_of(connection, "completed")
