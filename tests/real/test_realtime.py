"""/v1/realtime with whisper-base, on recorded speech."""

import re

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed

from tests.api.test_realtime import listening, update
from tests.support.admin import new_key, ok
from tests.support.grids import grid_of
from tests.support.media import CARDS, READINGS, SPEECH, bursts, noise, samples_of
from tests.support.servers import serving, until
from tests.support.speakers import (
    all_turns,
    encoded,
    events_until,
    of_type,
    pieces,
    say,
    with_pause,
    word_errors,
    words,
)

pytestmark = pytest.mark.full
SOURCE = "openai/whisper-base"


@pytest.fixture(scope="module")
def base():
    with serving(f"speech={SOURCE}") as server:
        yield server


def spoken(path):
    (listing,) = [
        x for x in (SPEECH / "librivox/transcription", SPEECH / "cards/cards.transcription") if x.parent == path.parent
    ]
    return words(re.search(rf"<s>(.*)</s> \({path.stem}\)", listing.read_text())[1])


def heard(connection, audio):
    say(connection, audio)
    events = all_turns(connection)
    assert not of_type(events, "failed")
    return words(" ".join(x.transcript for x in of_type(events, "completed")))


def test_the_word_error_rate_is_that_of_a_file(base):
    live = filed = count = 0
    with listening(base) as connection, base.openai() as stock:
        for path in (*READINGS, *CARDS):
            truth, file = spoken(path), stock.audio.transcriptions.create(model="speech", file=path).text
            live += word_errors(truth, heard(connection, encoded(with_pause(samples_of(path)))))
            filed, count = filed + word_errors(truth, words(file)), count + len(truth)
    print(f"of {count} words, {live} are wrong live and {filed} in files")
    assert filed / count < 0.3
    assert (live - filed) / count <= 0.01
    assert "young man" not in base.log.read_text()


@pytest.mark.parametrize(("format", "codec"), [("audio/pcmu", "pcm_mulaw"), ("audio/pcma", "pcm_alaw")])
def test_a_telephone_is_understood(base, format, codec):
    with listening(base) as connection:
        update(connection, format={"type": format})
        assert heard(connection, encoded(with_pause(samples_of(READINGS[1])), codec, 8000))[-2:] == ["young", "man"]


def test_noise_gives_no_words(base):
    hum = (3000 * np.sin(np.arange(64000) * 2 * np.pi * 100 / 16000)).astype(np.int16)
    with listening(base) as connection:
        for sound in noise(4), noise(4, 0.003), bursts(4), hum:
            update(connection, turn_detection={"type": "server_vad"})
            assert heard(connection, encoded(with_pause(sound))) == []
            update(connection, turn_detection=None)
            say(connection, encoded(sound))
            connection.input_audio_buffer.commit()
            assert heard(connection, b"") == []


def talk_until_words_come(connection):
    """Returns the first delta, and the audio that is left. After each second it waits for a hearing to end."""
    left = pieces(encoded(samples_of(READINGS[0])), 48000)
    while True:
        connection.input_audio_buffer.append(audio=left.pop(0))
        try:
            while not (event := connection.parse_event(connection._connection.recv(4))).type.endswith("delta"):
                assert event.type.endswith("started")
        except TimeoutError:
            continue
        return event, left


def test_words_come_while_the_speaker_talks_and_the_audio_is_billed_once(base):
    with base.http() as http:
        key = ok(new_key(http, "talker"))["key"]
    with listening(base, key) as connection:
        first, left = talk_until_words_come(connection)
        for piece in (*left, *pieces(bytes(48000))):
            connection.input_audio_buffer.append(audio=piece)
        events = events_until(connection, "item.done")
        (done,) = of_type(events, "completed")
        deltas = "".join(x.delta for x in (first, *of_type(events, "delta")))
        assert word_errors(words(done.transcript), words(deltas)) <= 2
        abandoned, _ = talk_until_words_come(connection)
    traces = {x["id"]: x for x in base.traces(2, tenant="talker")}
    assert {id: x["outcome"] for id, x in traces.items()} == {done.item_id: "answered", abandoned.item_id: "cancelled"}
    with base.http() as http:
        (row,) = ok(http.get("/v1/usage", params={"tenant": "talker", "by": "tenant"}))["data"]
    assert row["input_tokens"] == sum(x["input_tokens"] for x in traces.values()) > done.usage.input_tokens


def test_a_grid_reserves_and_hears_on_the_node_that_has_the_model():
    with grid_of(holder=[f"speech={SOURCE}"], entry=[]) as grid:

        def held():
            return grid.nodes("holder")["holder"]["requests"]

        entry, audio = grid.servers["entry"], encoded(with_pause(samples_of(READINGS[1])))
        with listening(entry, budget_ms="20000") as connection:
            until(lambda: held() == 1)
            assert heard(connection, audio)[-2:] == ["young", "man"]
            assert [(x["node"], x["on_time"]) for x in entry.traces(1)] == [("holder", True)]
        until(lambda: not held())
        with listening(grid.servers["holder"], budget_ms="20000") as connection:
            until(lambda: held() == 1)
            assert heard(connection, audio)[-2:] == ["young", "man"]
        until(lambda: not held())
        with listening(entry) as connection:
            grid.stop("holder")
            assert connection.recv().error.code in ("model_unavailable", "shutting_down")
            with pytest.raises(ConnectionClosed):
                connection.recv()
