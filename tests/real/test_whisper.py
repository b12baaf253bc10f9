"""Whisper on recorded speech."""

import contextlib
import difflib
import re
import subprocess

import numpy as np
import pytest
import torch
import transformers

from substrate.client.media import audio_file
from substrate.models.checkpoint import Checkpoint
from substrate.tasks.transcribe.settings import SpeechReader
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


def assert_same_words(stock, source, paths=(*READINGS, *CARDS)):
    for path, expected in zip(paths, expected_texts(source, paths), strict=True):
        assert words(transcribe(stock, path).text) == words(expected)


def test_tiny_says_transformers_words(stock):
    assert_same_words(stock, MODELS["speech"], [*READINGS[:2], CARDS[1]])


@pytest.mark.full
@pytest.mark.parametrize("source", ["openai/whisper-tiny", "openai/whisper-base", "openai/whisper-small"])
def test_each_size_says_transformers_words_for_every_recording(source):
    with serving(f"speech={source}") as server, server.openai() as stock:
        assert_same_words(stock, source)


@pytest.mark.parametrize("source", [MODELS["speech"], pytest.param("openai/whisper-base", marks=pytest.mark.full)])
def test_words_have_transformers_times(request, source):
    theirs, apart_s = transformers.pipeline("automatic-speech-recognition", source, num_beams=1), []
    is_shared = source == MODELS["speech"]
    with (
        contextlib.nullcontext(request.getfixturevalue("site")) if is_shared else serving(f"speech={source}") as server
    ):
        for path in [SENTENCE] if is_shared else READINGS:
            expected = theirs(samples_of(path) / np.float32(32768), return_timestamps="word")["chunks"]
            with server.openai() as stock:
                timed = transcribe(stock, path, response_format="verbose_json", timestamp_granularities=["word"]).words
            matcher = difflib.SequenceMatcher(None, [x.word for x in timed], [x["text"].strip() for x in expected])
            assert matcher.ratio() > 0.6
            pairs = [
                (timed[a + i], expected[b + i]) for a, b, size in matcher.get_matching_blocks() for i in range(size)
            ]
            apart_s += [np.subtract((word.start, word.end), chunk["timestamp"]) for word, chunk in pairs]
    print(f"{len(apart_s)} words; at the median and the 90th percentile:", np.percentile(np.abs(apart_s), [50, 90]))
    assert np.median(np.abs(apart_s)) <= 0.1


def test_a_prompt_a_language_and_translation_act_as_in_transformers(stock):
    plain, prompt = transcribe(stock, CARDS[0]).text, "Nine of hearts. Eight of spades."
    (prompted,) = expected_texts(MODELS["speech"], CARDS[:1], prompt)
    assert words(transcribe(stock, CARDS[0], prompt=prompt).text) == words(prompted) != words(plain)
    assert transcribe(stock, SENTENCE, response_format="verbose_json").language == "english"
    assert transcribe(stock, SENTENCE, language="de").text != transcribe(stock, SENTENCE).text
    (translated,) = expected_texts(MODELS["speech"], [SENTENCE], task="translate")
    assert words(stock.audio.translations.create(model="speech", file=SENTENCE).text) == words(translated)


def test_a_prompt_that_spells_special_tokens_or_times_stays_text():
    grammar = (reader := SpeechReader(Checkpoint.open(MODELS["speech"]), 51865)).grammar
    prompt = "<|endoftext|><|de|> <|translate|><|0.00|>a<|12.34|>"
    _, *tokens = reader.hint(prompt, 448)
    assert max(tokens) < grammar.end
    assert b"".join(map(grammar.spelling.spell, tokens)).decode() == f" {prompt}"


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


@pytest.mark.full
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


# Of each reading: words that tell it from the others and that whisper-tiny always gets right.
PHRASES = ["leisure to consider", "young man", "rather cold", "had he married", "might even have been"]


def silence(seconds):
    return np.zeros(round(seconds * 16000), np.int16)


def counts(text):
    return [" ".join(words(text)).count(phrase) for phrase in PHRASES]


def assert_heard_once_and_in_time(stock, index, offset_s):
    sentence = samples_of(READINGS[index])
    samples = np.r_[silence(offset_s), sentence, silence(60)][: 60 * 16000]
    reply = transcribe(stock, audio_file(samples, 16000), response_format="verbose_json")
    assert counts(reply.text) == [int(each == index) for each in range(5)], (offset_s, reply.text)
    assert len(words(reply.text)) == pytest.approx([22, 8, 14, 19, 8][index], abs=3), (offset_s, reply.text)
    times = reply.segments[0].start, reply.segments[-1].end
    assert times == pytest.approx((offset_s, offset_s + len(sentence) / 16000), abs=1)


@pytest.mark.parametrize(("index", "offset_s"), [(1, 28.5), (0, 26.03), (4, 56.7)])
def test_a_sentence_in_a_minute_of_silence_is_heard_once_and_in_time(stock, index, offset_s):
    assert_heard_once_and_in_time(stock, index, offset_s)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(10))
def test_and_so_it_is_at_200_offsets(stock, seed):
    for count, share in enumerate(np.random.default_rng(seed).random(20)):
        assert_heard_once_and_in_time(stock, count % 5, share * (60 - len(samples_of(READINGS[count % 5])) / 16000))


def test_a_quiet_second_speaker_is_heard(stock):
    samples = np.r_[samples_of(READINGS[0]), silence(1), samples_of(READINGS[2]) // 10]
    assert counts(transcribe(stock, recorded(samples)).text) == [1, 0, 1, 0, 0]
    close_behind = np.r_[samples_of(READINGS[4])[:-2000], samples_of(READINGS[2])[3000:] // 4]
    assert counts(transcribe(stock, recorded(close_behind)).text) == [0, 0, 1, 0, 1]


@pytest.mark.parametrize(("gain", "dtype"), [(1e-8, "f"), (1, "f"), (1, "i")])
def test_an_array_is_heard_whatever_its_scale(stock, gain, dtype):
    file = audio_file((samples_of(SENTENCE) * gain).astype(dtype), 16000)
    assert counts(transcribe(stock, file).text) == [0, 0, 0, 0, 1]


def test_a_phrase_that_really_is_said_many_times_is_kept(stock):
    assert counts(transcribe(stock, recorded(np.tile(samples_of(READINGS[1]), 8))).text) == [0, 8, 0, 0, 0]


def test_a_short_phrase_between_pauses_is_counted_right(stock):
    text = transcribe(stock, recorded(np.tile(np.r_[samples_of(CARDS[0]), silence(1)], 6))).text
    assert words(text).count("clubs") == 6


def test_speech_that_opens_with_the_prompts_words_is_kept(stock):
    two = recorded(np.r_[samples_of(READINGS[1]), silence(0.5), samples_of(READINGS[4])])
    assert counts(transcribe(stock, two, prompt="He was not an ill-disposed young man.").text) == [0, 1, 0, 0, 1]
    assert "Mr. John Dashwood had" in transcribe(stock, READINGS[0], prompt="Mr. John Dashwood").text
    assert "Mister Jon Dashwood had" in transcribe(stock, READINGS[0], prompt="Mister Jon Dashwood, Elinor").text


@pytest.mark.full
def test_speech_without_a_pause_or_in_noise_is_heard_whole(stock):
    breathless = np.concatenate([samples_of(path)[4500:-3500] for path in READINGS] * 3)
    assert counts(transcribe(stock, recorded(breathless)).text) == [3] * 5
    speech = np.concatenate([samples_of(path) for path in READINGS] * 2)
    noisy = speech + noise(50, speech.std() / 32768 / 6)[: len(speech)]
    assert counts(transcribe(stock, recorded(noisy)).text) == [2] * 5


@pytest.mark.parametrize("pause_s", [1, pytest.param(24, marks=pytest.mark.full)])
def test_each_speaker_is_heard_in_their_own_language(stock, pause_s):
    greeting = "Guten Morgen, meine Damen und Herren. Wir beginnen heute mit dem Bericht aus der Werkstatt."
    spoken = subprocess.check_output(["espeak-ng", "-v", "de", "-s", "145", "--stdout", greeting])
    english = np.concatenate([silence(pause_s), *map(samples_of, READINGS[:3])])
    reply = transcribe(stock, spoken + recorded(english), response_format="verbose_json")
    assert "meine Damen und Herren" in reply.text
    assert (counts(reply.text), reply.language) == ([1, 1, 1, 0, 0], "english")


def test_a_short_second_language_amid_english_is_not_made_into_english(stock, tmp_path):
    greeting = "Guten Morgen, wie geht es Ihnen heute? Das Wetter ist sehr schön."
    subprocess.run(["espeak-ng", "-v", "de", "-s", "160", "-w", tmp_path / "de.wav", greeting], check=True)
    before, after = np.r_[samples_of(READINGS[1]), silence(0.8)], np.r_[silence(0.8), samples_of(READINGS[4])]
    text = transcribe(stock, recorded(before) + (tmp_path / "de.wav").read_bytes() + recorded(after)).text
    assert "Guten Morgen" in text
    assert counts(text) == [0, 1, 0, 0, 1]
