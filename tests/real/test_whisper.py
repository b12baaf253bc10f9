"""Whisper on recorded speech."""

import difflib
import re

import numpy as np
import pytest
import torch
import transformers

from tests.real.conftest import MODELS
from tests.support.media import CARDS, READINGS, bursts, noise, recorded, samples_of
from tests.support.servers import serving

SENTENCE = READINGS[4]


def words(text):
    return re.findall(r"[\w']+", text.lower())


def transcribe(stock, file, **options):
    return stock.audio.transcriptions.create(model="speech", file=file, **options)


def expected_texts(source, paths, prompt=None, **options):
    processor = transformers.WhisperProcessor.from_pretrained(source)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(source)
    options |= {"prompt_ids": processor.get_prompt_ids(prompt, "pt")} if prompt else {}
    for path in paths:
        features = processor(samples_of(path) / 32768, sampling_rate=16000, return_tensors="pt").input_features
        with torch.no_grad():
            yield processor.decode(model.generate(features, **options)[0], skip_special_tokens=True)


def assert_same_words(stock, source):
    for path, expected in zip(READINGS + CARDS, expected_texts(source, READINGS + CARDS), strict=True):
        assert words(transcribe(stock, path).text) == words(expected)


def test_tiny_says_transformers_words(stock):
    assert_same_words(stock, MODELS["speech"])


@pytest.mark.full
@pytest.mark.parametrize("source", ["openai/whisper-base", "openai/whisper-small"])
def test_the_larger_ones_say_transformers_words(source):
    with serving(f"speech={source}") as server, server.openai() as stock:
        assert_same_words(stock, source)


def test_a_prompt_a_language_and_translation_act_as_in_transformers(stock):
    plain, prompt = transcribe(stock, CARDS[0]).text, "Nine of hearts. Eight of spades."
    (prompted,) = expected_texts(MODELS["speech"], CARDS[:1], prompt)
    assert words(transcribe(stock, CARDS[0], prompt=prompt).text) == words(prompted) != words(plain)
    assert transcribe(stock, SENTENCE, response_format="verbose_json").language == "english"
    assert transcribe(stock, SENTENCE, language="de").text != transcribe(stock, SENTENCE).text
    (translated,) = expected_texts(MODELS["speech"], [SENTENCE], task="translate")
    assert words(stock.audio.translations.create(model="speech", file=SENTENCE).text) == words(translated)


@pytest.mark.parametrize(
    "kind",
    [
        {"container": "webm", "codec": "libopus", "rate": 48000, "live": "1"},
        {"container": "ipod", "codec": "aac", "rate": 44100, "layout": "stereo"},
        {"container": "mp3", "codec": "mp3", "rate": 44100},
        {"container": "flac", "codec": "flac", "rate": 22050},
        {"container": "ogg", "codec": "libopus", "rate": 48000},
        {"rate": 48000, "layout": "stereo", "codec": "pcm_s24le"},
        {"rate": 8000},
    ],
    ids=lambda kind: "-".join(map(str, kind.values())),
)
def test_any_format_gives_the_words_of_the_wav(stock, kind):
    text = transcribe(stock, recorded(samples_of(SENTENCE), **kind)).text
    assert words(text) == words("He might even have been made amiable himself.")


@pytest.mark.parametrize("response_format", ["json", "verbose_json"])
def test_silence_and_noise_have_no_words(stock, response_format):
    beeps = 9000 * np.sin(np.arange(96_000) * 0.4) * (np.arange(96_000) % 16_000 < 5000)
    thumps = [np.r_[np.zeros(32_000), noise(2, seed=seed), np.zeros(32_000)] for seed in range(4)]
    for samples in (np.zeros(80_000), noise(5, 0.01), noise(0.5), noise(35, 0.3), bursts(6), beeps, *thumps):
        assert transcribe(stock, recorded(samples), response_format=response_format).text == ""


def test_quiet_or_noisy_speech_is_not_taken_for_silence(stock):
    speech = samples_of(SENTENCE)
    for samples in (
        speech // 30,
        speech + noise(4, speech.std() / 32768 / 3)[: len(speech)],
        np.r_[noise(20, 0.001), speech],
    ):
        assert "might even have been made" in transcribe(stock, recorded(samples)).text


def test_a_long_recording_is_heard_whole_with_its_times(stock):
    readings = [np.r_[samples_of(path), noise(0.7, 0.001)] for path in READINGS]
    parts = [*readings, *readings[::-1], noise(65, 0.001), samples_of(SENTENCE)]
    file, duration = recorded(np.concatenate(parts)), sum(map(len, parts)) / 16000
    said = [transcribe(stock, path).text for path in READINGS]
    reply = transcribe(stock, file, response_format="verbose_json", timestamp_granularities=["segment"])
    expected = words(" ".join([*said, *said[::-1], said[4]]))
    assert difflib.SequenceMatcher(None, words(reply.text), expected, autojunk=False).ratio() > 0.93
    assert reply.duration == pytest.approx(duration)
    assert reply.segments[0].start < 1
    assert reply.segments[-1].start == pytest.approx(duration - 3.3, abs=1.5)
    assert reply.segments[-1].end == pytest.approx(duration, abs=1)

    assert "".join(event.delta for event in transcribe(stock, file, stream=True) if "delta" in event.type) == reply.text
    for name, point in (("srt", ","), ("vtt", r"\.")):
        cues = re.findall(
            rf"(?m)^00:0\d:\d\d{point}\d{{3}} --> .*\n(.*)\n$", transcribe(stock, file, response_format=name)
        )
        assert cues == [segment.text.strip() for segment in reply.segments]
