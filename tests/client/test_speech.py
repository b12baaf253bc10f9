"""speak, listen and word times through both clients and gRPC; and listen against servers that misbehave."""

import contextlib
import io
import itertools
import json
import logging
import signal
import socket
import ssl
import subprocess
import threading
import wave

import grpc
import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from substrate import AsyncClient, BudgetError, Client, RequestError, UnavailableError, Word
from substrate.client.media import pcm
from substrate.client.wire import SoundReader
from tests.support.admin import new_key, ok
from tests.support.media import CARDS, bursts, recorded, samples_of
from tests.support.rpc import OURS, connected
from tests.support.servers import KEY, serving, until
from tests.support.speakers import TRANSCRIPTION, with_pause
from tests.support.voices import RATE, said_in

CARD = samples_of(CARDS[0])
TWO_TURNS = np.concatenate([with_pause(CARD), CARD[:14000]])  # the second is still spoken when the audio ends
TEXT = "Stop. Go on."
LISTEN = {"sample_rate": 16000, "fallback": lambda: "fell back"}


@pytest.fixture(scope="module")
def server(whisper, voice):
    with serving(f"speech={whisper}", f"voice={voice}") as server:
        yield server


@pytest.fixture
def client(server):
    with Client(api_key=KEY, base_url=server.url) as client:
        yield client


@pytest.fixture
def dead_url():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}"


def chunks(samples):
    return (samples[at : at + 1600] for at in range(0, len(samples), 1600))


def finals(heard):
    return [(each.turn, each.text, each.error and each.error.code) for each in heard if each.is_final]


def fallen_back(server, tenant, count):
    def reported():
        found = [each for each in server.traces(count, tenant=tenant) if each["fell_back"]]
        return len(found) >= count and found

    return until(reported)


@contextlib.contextmanager
def scripted(*replies, **options):
    """A server that takes the settings, and answers the first audio with these events. None ends the connection."""

    def answer(connection):
        left = list(replies)
        with contextlib.suppress(ConnectionClosed):
            for event in map(json.loads, connection):
                if event["type"] == "session.update":
                    connection.send(json.dumps({"type": "session.updated"}))
                    continue
                while left:
                    if (reply := left.pop(0)) is None:
                        return
                    connection.send(json.dumps(reply))

    with serve(answer, "127.0.0.1", 0, **options) as fake:
        threading.Thread(target=fake.serve_forever, daemon=True).start()
        yield f"{'https' if 'ssl' in options else 'http'}://127.0.0.1:{fake.socket.getsockname()[1]}"


def said(id, *deltas, ends=True, transcript=None):
    events = [{"type": "input_audio_buffer.speech_started"}]
    events += [{"type": f"{TRANSCRIPTION}.delta", "delta": delta} for delta in deltas]
    events += [{"type": "input_audio_buffer.committed"}] * ends
    events += [{"type": f"{TRANSCRIPTION}.completed", "transcript": transcript}] * bool(transcript)
    return [event | {"item_id": id} for event in events]


async def test_speech_is_the_same_whole_and_streamed_from_both_clients_and_over_grpc(server, client, dead_url):
    with wave.open(io.BytesIO(client.speak("voice", TEXT))) as file:
        samples = file.readframes(file.getnframes())
        assert len(samples) == 2 * file.getnframes()
        assert len(phonemes := said_in(samples, file.getframerate())) == 2
    raw = b"".join(client.speak_stream("voice", TEXT, response_format="pcm", budget_ms=60_000))
    assert said_in(raw) == phonemes
    async with AsyncClient(api_key=KEY, base_url=[dead_url, server.url]) as other:
        assert await other.speak("voice", TEXT, response_format="pcm") == raw
        assert b"".join([each async for each in other.speak_stream("voice", TEXT, response_format="pcm")]) == raw
    with connected(server) as channel:
        *pieces, last = channel.start(OURS, "Speak", model="voice", input=TEXT)
        with pytest.raises(grpc.RpcError, match="speed"):
            channel.call(OURS, "Speak", model="voice", input=TEXT, speed=9)
    assert said_in(b"".join(each.samples for each in pieces), RATE) == phonemes
    assert ({each.sample_rate for each in pieces}, last.usage.input_tokens > 0) == ({RATE}, True)


async def test_speech_that_cannot_be_in_time_falls_back_and_a_mistake_raises(server, http):
    key, late = ok(new_key(http, "speakers"))["key"], {"budget_ms": 0.001, "fallback": lambda: b"beep"}
    with Client(api_key=key, base_url=server.url) as client:
        assert (client.speak("voice", TEXT, **late), *client.speak_stream("voice", TEXT, **late)) == (b"beep",) * 2
        with pytest.raises(RequestError, match="speed"):
            client.speak("voice", TEXT, speed=9, fallback=bytes)
    async with AsyncClient(api_key=key, base_url=server.url) as client:
        assert await client.speak("voice", TEXT, **late) == b"beep"
        assert [each async for each in client.speak_stream("voice", TEXT, **late)] == [b"beep"]
    assert len(fallen_back(server, "speakers", 4)) == 4


def test_raw_sound_comes_in_whole_samples():
    reader = SoundReader(2)
    assert [piece for data in (b"a", b"bcd", b"efg") for piece in reader.feed(data)] == [b"abcd", b"ef"]
    with pytest.raises(UnavailableError):
        reader.finish()


def test_words_have_the_times_that_rest_gives(server, client, http):
    audio, form = recorded(bursts(1)), {"model": "speech", "timestamp_granularities[]": "word"}
    words = ok(http.post("/v1/audio/transcriptions", data=form, files={"file": audio}))["words"]
    assert (expected := [Word(each["word"], each["start"], each["end"]) for each in words])
    assert client.transcribe("speech", audio, word_times=True) == expected
    with connected(server) as channel:
        found = channel.call(OURS, "Transcribe", model="speech", audio=audio, word_times=True).words
    assert [Word(each.text, each.start_s, each.end_s) for each in found] == expected


async def test_both_clients_hear_each_turn_and_the_last_needs_no_pause(server, client, dead_url, caplog):
    async def floats():
        for chunk in chunks(TWO_TURNS):
            yield np.stack([chunk / 2**15] * 2, axis=1)

    caplog.set_level(logging.DEBUG)
    heard = finals(client.listen("speech", chunks(TWO_TURNS), sample_rate=16000))
    assert [(turn, bool(text), error) for turn, text, error in heard] == [(0, True, None), (1, True, None)]
    async with AsyncClient(api_key=KEY, base_url=[dead_url, server.url]) as other:
        for audio in (floats(), [TWO_TURNS.tobytes()]):
            assert finals([each async for each in other.listen("speech", audio, sample_rate=16000)]) == heard
    assert KEY not in caplog.text and "input_audio" not in caplog.text


def test_without_detection_all_is_one_turn_and_silence_is_otherwise_none(client):
    whole = client.transcribe("speech", TWO_TURNS, sample_rate=16000).strip()
    assert finals(client.listen("speech", TWO_TURNS, detect_turns=False, **LISTEN)) == [(0, whole, None)]
    assert finals(client.listen("speech", CARD[:80], detect_turns=False, **LISTEN)) == [(0, "", None)]
    assert list(client.listen("speech", bytes(32000), **LISTEN)) == []


def test_a_refused_turn_and_a_refused_connection_fall_back_in_the_traces(server, http):
    key = ok(new_key(http, "listeners", requests_per_minute=1))["key"]
    with Client(api_key=key, base_url=server.url) as client:
        first, second = finals(client.listen("speech", TWO_TURNS, **LISTEN))
    assert (first[2], second) == (None, (1, "fell back", "rate_limit_exceeded"))
    (trace,) = fallen_back(server, "listeners", 1)
    assert (trace["kind"], trace["outcome"], trace["fallback_reason"]) == ("transcribe", "refused", "refused")
    with Client(api_key=ok(new_key(http, "hurried"))["key"], base_url=server.url) as client:
        heard = finals(client.listen("speech", TWO_TURNS, budget_ms=0.01, **LISTEN))
        with pytest.raises(BudgetError):
            next(client.listen("speech", TWO_TURNS, budget_ms=0.01, sample_rate=16000))
    assert heard == [(0, "fell back", "budget_unmeetable")]
    assert fallen_back(server, "hurried", 1)[0]["fallback_reason"] == "refused"


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"model": "absent"}, RequestError, "no model 'absent'"),
        ({"sample_rate": 12345}, RequestError, "rate"),
        ({"language": "klingon"}, RequestError, "language"),
        ({"audio": "speech.wav"}, TypeError, "transcribe takes a file"),
        ({"audio": [recorded(CARD)]}, RequestError, "no header"),
        ({"audio": [np.zeros(9, np.uint8)]}, RequestError, "int16"),
        ({"audio": [np.full(9, np.nan)]}, RequestError, "not finite"),
        ({"audio": map(open, ["no such microphone"])}, FileNotFoundError, "microphone"),
    ],
    ids=range(8),
)
def test_a_listeners_mistake_is_never_hidden_by_the_fallback(client, changes, error, words):
    with pytest.raises(error, match=words):
        list(client.listen(**{"model": "speech", "audio": TWO_TURNS} | LISTEN | changes))


def test_arrays_become_one_channel_of_int16():
    assert pcm(np.array([[0.5, 0], [2, 2], [-1, -1]], np.float32)) == np.int16([8192, 32767, -32768]).tobytes()
    assert pcm(np.array([2**30, -(2**16)], np.int32)) == np.int16([2**14, -1]).tobytes()
    assert pcm(np.arange(6, dtype=np.int16)[::2]) == np.int16([0, 2, 4]).tobytes()


def test_partial_words_add_up_and_a_turn_with_no_answer_falls_back_by_the_clients_own_timer():
    with scripted(*said("a", " Stop", " the", transcript=" Stop the belt."), *said("b", " Go")) as url:
        heard = list(Client(api_key=KEY, base_url=url).listen("m", [b"ab"], budget_ms=300, **LISTEN))
    assert [(each.turn, each.text) for each in heard if not each.is_final] == [(0, "Stop"), (0, "Stop the"), (1, "Go")]
    assert finals(heard) == [(0, "Stop the belt.", None), (1, "fell back", "budget_exceeded")]


@pytest.mark.parametrize("before", [[], said("a", ends=False)], ids=["between turns", "in a turn"])
def test_a_lost_connection_falls_back_once_and_leaves_the_microphone_usable(before):
    microphone = (b"ab" for _ in itertools.count())
    with scripted(*before, None) as url:
        client = Client(api_key=KEY, base_url=url)
        assert finals(client.listen("m", microphone, **LISTEN)) == [(0, "fell back", "unreachable")]
        with pytest.raises(UnavailableError, match="broke off"):
            list(client.listen("m", microphone, sample_rate=16000))


@pytest.mark.full
def test_a_server_that_hangs_in_silence_is_noticed(server, client):
    def audio():
        yield bytes(3200)
        server.process.send_signal(signal.SIGSTOP)
        yield TWO_TURNS

    try:
        assert finals(client.listen("speech", audio(), budget_ms=3000, **LISTEN)) == [(0, "fell back", "unreachable")]
    finally:
        server.process.send_signal(signal.SIGCONT)


def test_a_redirect_is_not_followed_with_the_key(server):
    def redirect(connection, request):
        (response := connection.respond(307, "")).headers["Location"] = server.url.replace("http", "ws") + request.path
        return response

    with scripted(process_request=redirect) as url, pytest.raises(RequestError, match="answered 307"):
        list(Client(api_key=KEY, base_url=url).listen("speech", [], sample_rate=16000))


def test_listening_trusts_whom_the_client_trusts(tmp_path, monkeypatch):
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=server"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(command.split(), check=True, cwd=tmp_path, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    with scripted(*said("a", transcript="Go."), ssl=context) as url:
        with pytest.raises(UnavailableError, match="CERTIFICATE_VERIFY_FAILED"):
            list(Client(api_key=KEY, base_url=url).listen("m", [b"ab"], sample_rate=16000))
        monkeypatch.setenv("SUBSTRATE_CA_FILE", str(tmp_path / "cert.pem"))
        assert finals(Client(api_key=KEY, base_url=url).listen("m", [b"ab"], **LISTEN)) == [(0, "Go.", None)]
