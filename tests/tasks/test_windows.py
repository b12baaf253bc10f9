"""What may be said in a window of audio, and what is made of it."""

import itertools
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from substrate.core.errors import RequestError
from substrate.core.transcription import TranscribeRequest
from substrate.models.checkpoint import Checkpoint
from substrate.tasks.transcribe.job import WorkForecast
from substrate.tasks.transcribe.languages import LanguageChoice, code_of
from substrate.tasks.transcribe.layout import Cut
from substrate.tasks.transcribe.settings import SpeechReader
from substrate.tasks.transcribe.window import SHORTEST_RETRY, Window, echo_of, words_of
from tests.support.encoders import END, GERMAN, PREVIOUS, WINDOW_FRAMES, ZERO

SIZE = ZERO + WINDOW_FRAMES // 2 + 1


@pytest.fixture(scope="module")
def grammar(whisper):
    return SpeechReader(Checkpoint.open(str(whisper)), SIZE).grammar


def hear(grammar, *said, voices=(), length=3, severed=True, no_speech=0.0, logprob=-0.2):
    """Of texts, times in seconds and END: the segments, and the seconds that need not be heard again."""
    tokens = [[END] if x is END else x.encode() if isinstance(x, str) else [ZERO + round(x * 50)] for x in said]
    tokens, pieces = list(itertools.chain(*tokens)), []
    voices = [range(1000 + round(start * 100), 1000 + round(stop * 100)) for start, stop in voices]
    window = Window(grammar, Cut(range(1000, 1000 + length * 100), voices, voices, severed), True, no_speech)
    for count, token in enumerate(tokens, 1):
        pieces += [] if window.ended else window.add(token, logprob, count == len(tokens))
    segments = [(round(x.start_s - 10, 2), x.text, round(x.end_s - 10, 2)) for each in pieces for x in each.segments]
    return segments, "in halves" if window.failed else (window.heard_to - 1000) / 100


def test_the_next_window_starts_where_the_last_whole_segment_ended(grammar):
    assert hear(grammar, 0, "a", 2, END) == ([(0, "a", 2)], 3)
    assert hear(grammar, 0, "a", 2, 2, END) == ([(0, "a", 2)], 2)
    assert hear(grammar, 0, "a", 2, 2, "b", END) == ([(0, "a", 2)], 2)
    assert hear(grammar, 0, "a", 2, 2, "b", severed=False) == ([(0, "a", 2)], 2)  # it ran out of room


def test_words_that_no_window_would_hear_again_are_kept(grammar):
    assert hear(grammar, 0, "é", END) == ([(0, "é", 3)], 3)
    assert hear(grammar, 0, "a", 0.5, 0.5, "b", END) == ([(0, "a", 0.5), (0.5, "b", 3)], 3)
    assert hear(grammar, 0, "a", 2, 2, "b", END, severed=False) == ([(0, "a", 2), (2, "b", 3)], 3)


THREE_VOICES = {"voices": [(0.5, 3), (5, 8), (9, 9.5)], "length": 12, "severed": False}


def test_times_are_those_of_the_voices_and_words_in_silence_are_dropped(grammar):
    said = 0, "one", 5.5, 5.5, "two", 8.5, 8.5, "x", 10, 10, "thanks", 12, END
    assert hear(grammar, *said, **THREE_VOICES) == ([(0.5, "one", 3), (5.5, "two", 8), (9, "x", 9.5)], 12)


@pytest.mark.parametrize(
    ("said", "heard_to"),
    [
        ((0, "one", 3, END), 4.7),
        ((0, "one", 5.6, END), 4.7),  # the time ran on into the next voice
        ((0, "one", 3, 9, "x", 10, END), 4.7),
        ((0, "one and a", 6.5, END), 6.5),
        ((0, "one and two", 7.4, END), 8.7),
        ((0, "one, two, x", 9.4, END), 12),
        ((0, END), "in halves"),
        ((0, "a", 10, END), "in halves"),  # too few words for so much speech
        ((0, "no " * 14, 10, END), "in halves"),
        ((0, "one " * 4, 9.4, END), "in halves"),  # a count across pauses cannot be trusted
    ],
)
def test_speech_that_whisper_passes_over_is_heard_again(grammar, said, heard_to):
    assert hear(grammar, *said, **THREE_VOICES)[1] == heard_to


@pytest.mark.parametrize(
    ("no_speech", "logprob", "voice_s", "kept"),
    [(0.1, -3, 0, True), (0.5, -3, 0, False), (0.5, -3, 0.5, True), (0.7, -2, 0.5, False), (0.7, -0.6, 0, True),
     (0.9, -0.6, 0, False), (0.9, -3, 2, True)],
)  # fmt: skip
def test_words_must_be_likely_only_if_the_detector_found_little_voice(grammar, no_speech, logprob, voice_s, kept):
    voices = [(0, voice_s)] if voice_s else []
    assert bool(hear(grammar, 0, "a", 2, END, voices=voices, no_speech=no_speech, logprob=logprob)[0]) == kept


@given(st.randoms(), st.booleans(), st.booleans(), st.integers(1, 2 * WINDOW_FRAMES), st.data())
def test_whatever_is_allowed_gives_ordered_segments_and_progress(grammar, random, timestamps, severed, frames, data):
    edges = sorted(data.draw(st.sets(st.integers(0, frames), max_size=8)))
    voices = list(map(range, edges[::2], edges[1::2]))
    window, pieces = Window(grammar, Cut(range(frames), voices, voices, severed), timestamps, 0), []
    while not window.ended:
        allowed = set(range(SIZE)).difference(*window.banned())
        pieces += window.add(random.choice(sorted(allowed)), -1, len(window.said) == 20)
    segments = [segment for piece in pieces for segment in piece.segments]
    times = [0, *(time for each in segments for time in (each.start_s, each.end_s)), window.heard_to / 100]
    assert times == sorted(times)
    assert window.heard_to <= frames
    assert window.heard_to > 0 or (window.failed and frames > SHORTEST_RETRY)


@pytest.mark.parametrize(("text", "let_out"), [("too few", ""), ("enough for five seconds", "enough for five seconds")])
def test_without_timestamps_too_few_words_are_held_back_and_written_again(grammar, text, let_out):
    window = Window(grammar, Cut(range(600), [range(500)]), False, 0)
    pieces = [piece for token in [*text.encode(), END] for piece in window.add(token, -0.2, False)]
    assert ("".join(piece.text for piece in pieces), window.needs_timestamps) == (let_out, not let_out)


@pytest.mark.parametrize(
    ("prompt", "opening", "echo"),
    [("Mr. John Dashwood", "And mr John Dash", "mr john"), ("Ask Elinor", "Elinor had then", "elinor"),
     ("the pallet, the dock", "And then the man", ""), ("今天天气", "天气很好", "天 气")],
)  # fmt: skip
def test_an_echo_is_a_run_of_the_prompts_words_or_its_last_one(prompt, opening, echo):
    assert " ".join(echo_of(words_of(prompt), words_of(opening))) == echo


@pytest.mark.parametrize(("text", "let_out"), [("So, Al ran", "So, Al ran"), ("ran", "")])
def test_words_are_held_back_until_the_echo_is_among_them(grammar, text, let_out):
    window = Window(grammar, Cut(range(200), [range(150)]), False, 0, echo=["al"])
    pieces = [piece for token in [*text.encode(), END] for piece in window.add(token, -0.2, False)]
    assert ("".join(piece.text for piece in pieces), window.skipped_echo) == (let_out, not let_out)


@pytest.mark.parametrize(
    ("logprobs", "may_be_mixed", "expected"),
    [
        ((-0.2, -0.2, -1.5), True, ("ab", 370)),
        ((-0.2, -0.6, -1.5), True, ("a", 170)),  # the shaky one goes with it
        ((-1.5, -0.2, -0.2), True, ("", 0)),
        ((-0.6, -0.2, -0.6), True, ("abc", None)),
        ((-0.2, -0.2, -1.5), False, ("abc", None)),
    ],
)
def test_an_improbable_segment_is_heard_again_for_its_language(grammar, logprobs, may_be_mixed, expected):
    voices, pieces = [range(at, at + 120) for at in (0, 200, 400)], []
    window = Window(grammar, Cut(range(550), voices, voices), True, 0, may_be_mixed=may_be_mixed)
    for voice, letter, logprob in zip(voices, b"abc", logprobs, strict=True):
        for token in (ZERO + voice.start // 2, letter, ZERO + voice.stop // 2):
            pieces += [] if window.ended else window.add(token, logprob, False)
    pieces += [] if window.ended else window.add(END, 0, False)
    assert ("".join(piece.text for piece in pieces), window.heard_to if window.seems_foreign else None) == expected


def test_suspicions_end_after_two_in_vain():
    choice, allowed = LanguageChoice(), []
    for chances in ({"en": 0.9}, {"de": 0.45, "da": 0.3}, {"en": 0.9}, {"en": 0.9}):
        choice.suspect("en")
        allowed.append((choice.choose(chances, can_cut=True, speech_s=4), choice.may_suspect))
    assert allowed == [("en", True), ("de", True), ("en", True), ("en", False)]


def test_a_loop_is_broken_only_when_nobody_could_have_said_it(grammar):
    def is_broken(times, voice_s):
        window = Window(grammar, Cut(range(900), [range(voice_s * 100)]), False, 0)
        window.said = list(b"no " * times)
        return any(ord("n") in each for each in window.banned())

    assert [is_broken(5, 1), is_broken(14, 1), is_broken(14, 8), is_broken(27, 8)] == [False, True, False, True]


def test_a_prompt_stays_text_and_only_its_end_is_tokenized(whisper, monkeypatch):
    reader = SpeechReader(Checkpoint.open(str(whisper)), SIZE)
    prompt = f"a<|{END}|><|{GERMAN}|> <|<|"
    assert reader.hint(prompt, 448) == [PREVIOUS, *f" {prompt}".encode()]
    given, encode = [], reader.vocabulary.encode
    monkeypatch.setattr(reader.vocabulary, "encode", lambda text, **how: given.append(text) or encode(text, **how))
    assert reader.hint("pallet " * 100_000 + "forklift", 20) == [PREVIOUS, *b" forklift"]
    assert 0 < len("".join(given)) < 500


def changed(folder, **files):
    for name, changes in files.items():
        (path := folder / f"{name}.json").write_text(json.dumps(json.loads(path.read_text()) | changes))
    return SpeechReader(Checkpoint.open(str(folder)), SIZE)


def test_a_model_from_the_trainer_has_a_list_of_ends_and_its_own_language(whisper, tmp_path):
    reader = changed(
        shutil.copytree(whisper, tmp_path / "copy"), generation_config={"eos_token_id": [END], "language": "german"}
    )
    assert reader.grammar.end == END
    assert [reader.language_of(TranscribeRequest("m", b"", language=x)) for x in (None, "en")] == ["de", "en"]


def test_turbo_refuses_to_translate_unless_it_was_tuned_to(whisper, tmp_path):
    folder, request = shutil.copytree(whisper, tmp_path / "copy"), TranscribeRequest("m", b"", translate=True)
    with pytest.raises(RequestError, match="cannot translate"):
        changed(folder, config={"encoder_layers": 32, "decoder_layers": 4}).language_of(request)
    assert changed(folder, generation_config={"task": "translate"}).language_of(request) is None


def test_a_language_may_go_by_another_code():
    given = "no", "nb", "nb-NO", "iw", "jv", "fil", "in_ID", "zh-Hant-TW", "Haitian Creole", "Mandarin"
    assert list(map(code_of, given)) == ["no", "no", "no", "he", "jw", "tl", "id", "zh", "ht", "zh"]


def test_the_language_changes_on_good_evidence_only():
    (choice := LanguageChoice()).note("hi", "words")
    windows = {"ur": 0.6, "hi": 0.3}, {"nn": 0.3}, {"en": 0.8, "hi": 0.1}
    assert [choice.choose(chances, can_cut=False) for chances in windows] == ["hi", "hi", "en"]
    assert [choice.choose({"hi": 0.6}, can_cut=True) for _ in range(6)] == [None, "hi", None, "hi", "hi", "hi"]


def test_the_forecast_settles_above_most_recordings():
    forecast, counts = WorkForecast(3000), [40, 90, 60, 120, 80, 100, 70, 110, 50, 130] * 30
    covered = []
    for tokens in counts:
        covered.append(tokens <= forecast.tokens(1000))
        forecast.learn(1000, tokens)
    assert sum(covered[100:]) >= 180
    assert forecast.tokens(1000) < 200
