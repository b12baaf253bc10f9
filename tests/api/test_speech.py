"""/v1/audio/speech, with a stand-in voice whose sound tells what it was fed."""

import base64
import io
import json
import re
import wave
from difflib import SequenceMatcher

import av
import httpx
import openai
import pytest

from substrate.core.errors import SubstrateError
from substrate.registry.defaults import Defaults
from substrate.registry.listing import Listing
from substrate.tasks.speak.job import Speaking
from substrate.tasks.speak.phonemes import MAX_SENTENCE_PHONEMES
from tests.support.admin import ok, put
from tests.support.hub import running_hub
from tests.support.servers import KEY, eventually, family_of, run_command, serving, serving_here, until
from tests.support.voices import REAL_VOICE, make_voice, said_in

ROUTE = "/v1/audio/speech"
TEXT, PHONEMES = "Stop, please. Go!", ["stˈɑːp, plˈiːz.", "ɡˈoʊ!"]


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("voices")
    one, two = make_voice(folder / "one"), make_voice(folder / "two", ["ann", "bob"])
    with serving(f"one={one}", f"two={two}") as server:
        yield server


@pytest.fixture(scope="module")
def say(speaker):
    with speaker.http() as http:
        yield lambda text=TEXT, **fields: http.post(
            ROUTE, json={"model": "one", "input": text, "response_format": "pcm", **fields}
        )


def decoded(content):
    with av.open(io.BytesIO(content)) as file:
        frames = list(file.decode(audio=0))
        return file.streams[0].codec_context.codec.canonical_name, sum(x.samples / x.sample_rate for x in frames)


def test_the_stock_client_gets_each_sentence_and_any_voice_means_the_only_one(speaker):
    with speaker.openai() as stock:
        whole = stock.audio.speech.create(model="one", voice="alloy", input=TEXT, response_format="pcm")
        with stock.audio.speech.with_streaming_response.create(model="one", voice={"id": "x"}, input=TEXT) as stream:
            assert (stream.headers["content-type"], decoded(stream.read())[0]) == ("audio/mpeg", "mp3")
        with pytest.raises(openai.BadRequestError, match="instructions is not supported"):
            stock.audio.speech.create(model="one", voice="alloy", input=TEXT, instructions="Be cheerful.")
    assert said_in(whole.content) == PHONEMES
    trace = speaker.trace(whole.response)
    assert (trace["kind"], trace["outcome"], trace["input_tokens"]) == ("speak", "answered", len("".join(PHONEMES)))
    assert trace["output_tokens"] == pytest.approx(len(whole.content) / 960, abs=1)


@pytest.mark.parametrize("format", ["mp3", "opus", "aac", "flac", "wav"])
def test_each_format_has_the_whole_sound(say, format):
    codec, seconds = decoded(say(response_format=format).content)
    assert codec == format.replace("wav", "pcm_s16le")
    assert -0.001 < seconds - len(say().content) / 48_000 < 0.1  # a lossy format pads


def test_a_wav_file_opens_in_python_though_its_length_was_not_known(say):
    with wave.open(io.BytesIO(say(response_format="wav").content)) as file:
        assert (file.getframerate(), file.readframes(10**6)) == (24_000, say().content)


def test_events_carry_the_same_file_and_then_the_usage(say):
    *lines, last = say(stream_format="sse").text.removesuffix("\n\n").split("\n\n")
    *deltas, done = (json.loads(line.removeprefix("data: ")) for line in lines)
    assert {each["type"] for each in deltas} == {"speech.audio.delta"}
    assert b"".join(base64.b64decode(each["audio"]) for each in deltas) == say().content
    assert (done["type"], done["usage"]["input_tokens"], last) == ("speech.audio.done", 20, "data: [DONE]")


@pytest.mark.parametrize("speed", [0.25, 0.8, 4])
def test_speed_divides_the_length(say, speed):
    text = "The second belt has stopped, and the third is about to."
    assert len(say(text, speed=speed).content) == pytest.approx(len(say(text).content) / speed, rel=0.1)


@pytest.mark.parametrize(("voice", "number"), [(None, 0), ("ann", 0), ("bob", 1), ("1", 1)])
def test_voice_picks_a_speaker(say, voice, number):
    assert said_in(say(model="two", voice=voice).content, speaker=number) == PHONEMES


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"model": "two", "voice": "alloy"}, "voice", "one of ann, bob"),
        ({"model": "two", "voice": "2"}, "voice", "from 0 to 1"),
        ({"speed": 4.1}, "speed", "4"),
        ({"response_format": "ogg"}, "response_format", "ogg"),
        ({"token_budget_ms": 50}, "token_budget_ms", "not supported"),
        ({"input": ""}, "input", "nothing"),
        ({"input": " ... "}, "input", "nothing"),
        ({"input": "a" * 4097}, "input", "4,096"),
        ({"input": "7777777 " * 500}, "input", "phonemes"),
    ],
)
def test_bad_input_is_refused_by_name(say, fields, param, words):
    error = (response := say(**fields)).json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert words in error["message"]


@pytest.mark.parametrize(
    ("text", "read_as"),
    [
        ("say [[h@loU]]", "say h@loU"),
        ('<sub alias="go">stop</sub>', 'sub alias="go" stop /sub'),
        ("stop \x0150S now\x00 please", "stop 50S now please"),
    ],
)
def test_markup_is_read_and_never_obeyed(say, text, read_as):
    assert said_in(say(text).content) == said_in(say(read_as).content)


def test_no_text_spills_into_the_next_or_crashes_espeak(say):
    alone = said_in(say("Stop.").content)
    for before in "Hello..", "a." * 100, "a. " * 100:
        assert say(before).status_code == 200
        assert said_in(say("Stop.").content) == alone


def test_an_overlong_sentence_is_cut_after_clauses_and_nothing_is_lost(say):
    clause = said_in(say("the belt has stopped").content)[0]
    parts = said_in(say("the belt has stopped, " * 40).content)
    assert len(parts) > 2 and all(len(x) <= MAX_SENTENCE_PHONEMES and x.rstrip().endswith(",") for x in parts)
    assert "".join(parts).count(clause) == 40


def test_a_clause_too_long_for_espeak_loses_no_word(say):
    said = said_in(say("Count: " + " ".join(map(str, range(100, 300)))).content)
    assert "".join(said).count("hˈʌnd") == 200


def test_a_budget_is_kept_or_refused(say, speaker):
    assert say(budget_ms=0.01).json()["error"]["code"] == "budget_unmeetable"
    assert said_in((response := say(budget_ms=60_000)).content) == PHONEMES
    assert speaker.trace(response)["budget_ms"] == 60_000


def test_espeak_is_only_in_its_own_process_which_is_replaced_when_it_dies(say, speaker):
    holders = [each for each in family_of(speaker) if any("espeak" in x.path for x in each.memory_maps())]
    assert len(holders) == 2 and all("espeak_host.py" in each.cmdline()[2] for each in holders)
    for each in holders:
        each.kill()
    until(lambda: all(each.status() == "zombie" for each in holders))
    assert said_in(say().content) == PHONEMES
    assert "please" not in speaker.log.read_text()


async def test_a_reader_that_stalls_holds_the_rest_back_and_defaults_apply(tmp_path, monkeypatch):
    monkeypatch.setattr("substrate.frontend.call.MAX_BACKLOG", 4)
    voice = make_voice(tmp_path, ["ann", "bob"], id_samples=4096)
    async with serving_here(voice=Listing(str(voice), defaults=Defaults(voice="nobody"))) as inside:
        body = {"model": "voice", "input": "The belt has stopped. " * 180, "response_format": "pcm"}
        assert "nobody" in (await inside.http.post(ROUTE, json=body)).json()["error"]["message"]
        async with inside.http.stream("POST", ROUTE, json=body | {"voice": "bob"}):
            requests = inside.engine._requests
            await eventually(lambda: not inside.device.waiting and any(x.is_held for x in requests.values()))
            assert inside.job_count == 1
        await eventually(lambda: not inside.job_count)


async def test_a_failure_after_the_first_sentence_never_looks_like_a_whole_answer(tmp_path, monkeypatch):
    def fail_on_the_second(job, outputs):
        if job._request.has_output:
            raise SubstrateError("planted")
        take(job, outputs)

    async with serving_here(voice=make_voice(tmp_path)) as inside:
        take, body = Speaking.take, {"model": "voice", "input": TEXT}
        monkeypatch.setattr(Speaking, "take", fail_on_the_second)
        events = await inside.http.post(ROUTE, json=body | {"stream_format": "sse"})
        assert "speech.audio.delta" in events.text and "planted" in events.text and "[DONE]" not in events.text
        with pytest.raises(httpx.RemoteProtocolError):
            await inside.http.post(ROUTE, json=body, headers={"x-request-id": "broken"})
        assert (await inside.trace("broken"))["outcome"] == "failed"


@pytest.mark.full
def test_a_copy_a_backup_and_a_bundle_each_have_both_files(tmp_path):
    voice, bundle, data = make_voice(tmp_path / "voice"), tmp_path / "voice.bundle", tmp_path / "data"
    assert (made := run_command("compile", voice, "--out", bundle)).returncode == 0, made.stderr
    with serving("--data-dir", data) as server, server.http() as http:
        for name, source in {"file": voice, "bundle": bundle}.items():
            assert ok(put(http, name, source))["kind"] == "speak"
        backed_up = run_command("backup", tmp_path / "backup", "--base-url", server.url, SUBSTRATE_ADMIN_KEY=KEY)
        assert backed_up.returncode == 0, backed_up.stderr
    for path in (*voice.parent.iterdir(), bundle):
        path.unlink()
    restored = run_command("restore", tmp_path / "backup", "--data-dir", tmp_path / "restored")
    assert restored.returncode == 0, restored.stderr
    with serving("--data-dir", tmp_path / "restored") as server, server.http() as http:
        for name in ("file", "bundle"):
            sound = http.post(ROUTE, json={"model": name, "input": TEXT, "response_format": "pcm"}).content
            assert said_in(sound) == PHONEMES


@pytest.mark.full
def test_whisper_reads_a_real_voice_back():
    text = "The second belt has stopped. Please bring a new box to the front door, and close it when you leave."
    with serving(f"voice={REAL_VOICE}", "speech=openai/whisper-base") as server, server.openai() as stock:
        for format, speed in [("mp3", 1), ("opus", 1.3), ("wav", 0.8)]:
            sound = stock.audio.speech.create(model="voice", voice="", input=text, response_format=format, speed=speed)
            heard = stock.audio.transcriptions.create(model="speech", file=("speech", sound.content)).text
            words = [re.findall(r"\w+", each.lower()) for each in (heard, text)]
            assert SequenceMatcher(None, *words).ratio() >= 0.9, heard  # a voice says it a little differently each time


@pytest.mark.full
def test_of_a_repository_only_the_picked_voice_is_downloaded_and_its_commit_is_kept(tmp_path):
    for name in ("ann", "bob"):
        for path in list(make_voice(tmp_path / "voices" / name).parent.iterdir()):
            path.rename(path.with_name(path.name.replace("voice", f"en-{name}-low")))
    with running_hub(tmp_path / "hf") as hub:
        commit = hub.push("org/voices", tmp_path / "voices")
        with serving(**hub.variables) as server, server.http() as http:
            row = ok(put(http, "voice", "org/voices:en-bob-low"))
    assert (row["kind"], row["commit"]) == ("speak", commit)
    assert sorted(hub.fetched) == ["bob/en-bob-low.onnx", "bob/en-bob-low.onnx.json"]
