"""The audio routes, on a model that talks nonsense. tests/real/test_whisper.py has the words."""

import asyncio
import json
import tempfile

import numpy as np
import pytest

from substrate.api.http import forms
from substrate.api.openai.audio import srt, vtt
from substrate.core.transcription import Segment
from substrate.tasks import resources
from tests.support.media import bursts, noise, recorded, saved, speckles
from tests.support.servers import eventually, serving_here

SHORT, LONG = recorded(bursts(2)), recorded(bursts(11))


def transcribe(http, file=SHORT, route="transcriptions", headers=None, **fields):
    return http.post(f"/v1/audio/{route}", data={"model": "speech"} | fields, files={"file": file}, headers=headers)


@pytest.mark.parametrize("file", [SHORT, LONG], ids=["one window", "several"])
def test_a_stream_joins_to_the_whole_text(floor, file):
    with floor.openai() as stock:
        text = stock.audio.transcriptions.create(model="speech", file=file).text
        *deltas, done = stock.audio.transcriptions.create(model="speech", file=file, stream=True)
        assert stock.audio.transcriptions.create(model="speech", file=file, response_format="text") == text + "\n"
    assert {delta.type for delta in deltas} == {"transcript.text.delta"}
    assert "".join(delta.delta for delta in deltas) == done.text == text


def test_segments_are_in_order_and_make_up_the_text(floor_http):
    reply = transcribe(floor_http, LONG, response_format="verbose_json", language="de-AT").json()
    times = [time for segment in reply["segments"] for time in (segment["start"], segment["end"])]
    assert times == sorted(times)
    assert (reply["duration"], reply["language"]) == (11, "german")
    assert 8 < times[-1] <= 11
    assert "".join(segment["text"] for segment in reply["segments"]).lstrip() == reply["text"]


def test_words_are_in_order_and_make_up_the_text(floor_http):
    reply = transcribe(floor_http, recorded(bursts(8)), **{"timestamp_granularities[]": "word"}).json()
    assert "".join(each["word"] for each in reply["words"]).replace(" ", "") == reply["text"].replace(" ", "") != ""
    times = [time for each in reply["words"] for time in (each["start"], each["end"])]
    assert times == sorted(times) and times[-1] <= 8


def test_each_option_reaches_the_model(floor_http):
    options = [{}, {"language": "German"}, {"prompt": "pallets " * 999}, {"route": "translations"}, {"temperature": 1}]
    replies = [
        transcribe(floor_http, **{"language": "en", "response_format": "verbose_json"} | each) for each in options
    ]
    assert len({json.dumps([each["avg_logprob"] for each in reply.json()["segments"]]) for reply in replies}) == 5


def test_segments_come_in_plain_json_if_they_are_asked_for_and_auto_is_the_default(floor_http):
    plain, verbose = (transcribe(floor_http, response_format=name).json() for name in ("json", "verbose_json"))
    assert "segments" not in plain
    assert transcribe(floor_http, **{"timestamp_granularities[]": "segment"}).json()["segments"] == verbose["segments"]
    assert transcribe(floor_http, language="auto", chunking_strategy="auto").json() == plain


@pytest.mark.parametrize("samples", [np.zeros(160_000), np.zeros(4000), np.zeros(3), noise(8), noise(6.5)])
def test_steady_sound_has_no_words_and_costs_no_step(floor, floor_http, samples):
    response = transcribe(floor_http, recorded(samples), budget_ms=60_000)
    assert response.json()["text"] == ""
    assert floor.trace(response).items() >= {"outcome": "answered", "output_tokens": 0, "compute_ms": 0}.items()
    assert '"text":""' in transcribe(floor_http, recorded(samples), stream="true").text


def test_subtitles_keep_their_form_whatever_is_said():
    segments = [Segment(0, 3599.99, 3601.5, " a <b> &\n\n1 --> 2", (), 0, 0)]
    assert srt(segments) == "1\n00:59:59,990 --> 01:00:01,500\na <b> & 1 → 2\n\n"
    assert vtt(segments) == "WEBVTT\n\n00:59:59.990 --> 01:00:01.500\na &lt;b&gt; &amp; 1 → 2\n\n"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"file": b""}, "file"),
        ({"file": b"not audio" * 100}, "file"),
        ({"file": saved(speckles())}, "file"),
        ({"language": "klingon"}, "language"),
        ({"temperature": "nan"}, "temperature"),
        ({"response_format": "xml"}, "response_format"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "srt", "stream": "true"}, "stream"),
        ({"timestamp_granularities[]": ["segment", "word"], "response_format": "srt"}, "timestamp_granularities"),
        ({"include[]": "logprobs"}, "include"),
        ({"timestamp_granularities[]": "segment", "response_format": "text"}, "timestamp_granularities"),
        ({"timestamp_granularities[]": "segment", "stream": "true"}, "timestamp_granularities"),
        ({"chunking_strategy": "server_vad"}, "chunking_strategy"),
        ({"budget_ms": "soon"}, "budget_ms"),
        ({"stream": "true", "headers": {"Substrate-Token-Budget-Ms": "50"}}, "token_budget_ms"),
        ({"model": ""}, "model"),
    ],
)
def test_bad_input_names_its_field(floor_http, fields, param):
    response = transcribe(floor_http, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ("application/json", b"{}"),
        ("multipart/form-data", b""),
        ("multipart/form-data; boundary=b", b"nothing"),
        ("multipart/form-data; boundary=b", b"--b\r\nno header\r\n\r\nx\r\n--b--\r\n"),
        ("multipart/form-data; boundary=b", b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\ncut short'),
        (
            "multipart/form-data; boundary=b",
            b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n\xff\r\n--b--\r\n',
        ),
        ("multipart/form-data; boundary=b", b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n\r\n' * 200),
    ],
)
def test_a_body_that_is_no_form_gets_a_400(floor_http, content_type, body):
    response = floor_http.post("/v1/audio/transcriptions", content=body, headers={"Content-Type": content_type})
    assert response.status_code == 400


def test_budgets_and_traces_cover_speech(floor, floor_http):
    assert transcribe(floor_http, recorded(bursts(600)), budget_ms=50).json()["error"]["code"] == "budget_unmeetable"
    for fields in ({}, {"stream": "true"}):
        trace = floor.trace(transcribe(floor_http, LONG, budget_ms=60_000, **fields))
        assert (trace["kind"], trace["input_tokens"], trace["on_time"]) == ("transcribe", 550, True)
        assert trace["output_tokens"] > 0


async def test_uploads_stay_off_the_disk_and_within_their_limits(whisper, monkeypatch):
    async with serving_here(speech=whisper) as inside:
        monkeypatch.delattr(tempfile, "TemporaryFile")
        assert (await transcribe(inside.http, LONG)).status_code == 200
        monkeypatch.setattr(resources, "MAX_HELD_BYTES", len(LONG) // 2)
        assert (await transcribe(inside.http, LONG)).json()["error"]["code"] == "overloaded"
        monkeypatch.setattr(forms, "MAX_FORM_BYTES", len(LONG))
        assert (await transcribe(inside.http, LONG)).status_code == 413
        await eventually(lambda: resources.Lease.held == 0)


async def test_recordings_that_wait_for_room_or_lose_it_get_the_same_words(whisper):
    async with serving_here(pages=4, speech=whisper) as inside:
        files = [recorded(bursts(7, seed)) for seed in range(4)]
        alone = [(await transcribe(inside.http, file)).json() for file in files]
        inside.device.shut_after(6)
        calls = [asyncio.create_task(transcribe(inside.http, file)) for file in files[:3]]
        await eventually(lambda: inside.job_count == 3 and inside.device.waiting)
        calls.append(asyncio.create_task(transcribe(inside.http, files[3], budget_ms=3_600_000)))
        await eventually(lambda: inside.job_count == 4)
        inside.device.gate.set()
        assert [response.json() for response in await asyncio.gather(*calls)] == alone
        assert inside.pages_held("speech") == 0


@pytest.mark.parametrize("name", ["payroll;b;c.wav", 'payroll; name="model"; y.wav', "payroll grüß 叉车.wav"])
def test_a_file_of_any_name_is_read_and_the_name_is_not_logged(floor, floor_http, name):
    parts = [("file", (name, SHORT)), ("model", (None, "speech"))]
    assert floor_http.post("/v1/audio/transcriptions", files=parts).status_code == 200
    assert "payroll" not in floor.log.read_text()
