"""What may be said in a window of audio, and what is made of it."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from substrate.models.checkpoint import Checkpoint
from substrate.tasks.transcribe.forecast import Forecast
from substrate.tasks.transcribe.grammar import Grammar
from substrate.tasks.transcribe.window import Window
from tests.support.encoders import END, WINDOW_FRAMES, ZERO

SIZE = ZERO + WINDOW_FRAMES // 2 + 1


@pytest.fixture(scope="module")
def grammar(whisper):
    return Grammar(Checkpoint.open(str(whisper)), SIZE)


def hear(grammar, *said, last=False, no_speech=0.0, logprob=-0.2):
    """Of texts, times in seconds and END: the segments, and the seconds that need not be heard again."""
    tokens = [[END] if x is END else x.encode() if isinstance(x, str) else [ZERO + round(x * 50)] for x in said]
    tokens, window = list(itertools.chain(*tokens)), Window(grammar, range(1000, 1300), last, True, no_speech)
    pieces = [piece for n, token in enumerate(tokens, 1) for piece in window.add(token, logprob, n == len(tokens))]
    return [
        (x.start_s - 10, x.text, x.end_s - 10) for piece in pieces for x in piece.segments
    ], window.heard_frames / 100


def test_the_next_window_starts_where_the_last_whole_segment_ended(grammar):
    assert hear(grammar, 0, "a", 2, END) == ([(0, "a", 2)], 3)
    assert hear(grammar, 0, "a", 2, 2, END) == ([(0, "a", 2)], 2)
    assert hear(grammar, 0, "a", 2, 2, "b", END) == ([(0, "a", 2)], 2)
    assert hear(grammar, 0, "a", 2, 2, "b", last=True) == ([(0, "a", 2)], 2)  # it ran out of room


def test_words_that_no_window_would_hear_again_are_kept(grammar):
    assert hear(grammar, 0, "é", END) == ([(0, "é", 3)], 3)
    assert hear(grammar, 0, "a", 0.5, 0.5, "b", END) == ([(0, "a", 0.5), (0.5, "b", 3)], 3)
    assert hear(grammar, 0, "a", 2, 2, "b", END, last=True) == ([(0, "a", 2), (2, "b", 3)], 3)


@pytest.mark.parametrize(
    ("no_speech", "logprob", "kept"), [(0.5, -3, True), (0.7, -2, False), (0.7, -0.6, True), (0.9, -0.6, False)]
)
def test_words_in_a_doubtful_window_must_be_likely(grammar, no_speech, logprob, kept):
    assert bool(hear(grammar, 0, "a", 2, END, no_speech=no_speech, logprob=logprob)[0]) == kept


@given(st.randoms(), st.booleans(), st.booleans(), st.integers(1, WINDOW_FRAMES))
def test_whatever_the_grammar_allows_gives_ordered_segments_and_progress(grammar, random, timestamps, last, frames):
    window, pieces = Window(grammar, range(frames), last, timestamps, 0), []
    while not window.ended:
        allowed = set(range(SIZE)).difference(*grammar.banned(window.said, timestamps))
        pieces += window.add(random.choice(sorted(allowed)), -1, len(window.said) == 20)
    segments = [segment for piece in pieces for segment in piece.segments]
    times = [0, *(time for each in segments for time in (each.start_s, each.end_s)), window.heard_frames / 100]
    assert times == sorted(times)
    assert min(frames, 100) <= window.heard_frames <= frames


def test_a_loop_is_broken_but_a_repeated_word_is_not(grammar):
    def banned(text):
        return set().union(*grammar.banned(list(text.encode()), timestamps=False))

    assert ord("n") not in banned("no " * 5)
    assert ord("n") in banned("no " * 14)


def test_the_forecast_settles_above_most_recordings():
    forecast, counts = Forecast(3000), [40, 90, 60, 120, 80, 100, 70, 110, 50, 130] * 30
    covered = []
    for tokens in counts:
        covered.append(tokens <= forecast.tokens(1000))
        forecast.learn(1000, tokens)
    assert sum(covered[100:]) >= 180
    assert forecast.tokens(1000) < 200
