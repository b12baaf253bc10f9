from hypothesis import given
from hypothesis import strategies as st

from substrate.core.generation import TokenScore
from substrate.tasks.generate.detokenizer import Detokenizer

LETTERS = "ab🙂漢"


def transcribe(pieces, stops):
    transcript, texts, scores = Detokenizer(tuple(stops)), [], []
    for index, piece in enumerate(pieces):
        text, released = transcript.add(piece, TokenScore(piece, 0), last=index == len(pieces) - 1)
        texts.append(text)
        scores += released
        if transcript.stopped:
            break
    return texts, scores, b"".join(pieces[: index + 1]).decode(errors="ignore")


@given(st.text(LETTERS, min_size=1), st.lists(st.text(LETTERS, min_size=1, max_size=4), max_size=3), st.data())
def test_the_text_sent_is_all_that_precedes_the_first_stop_however_it_is_cut(text, stops, data):
    raw = text.encode()
    cuts = sorted(data.draw(st.sets(st.integers(0, len(raw)))) | {0, len(raw)})
    texts, scores, seen = transcribe([raw[a:b] for a, b in zip(cuts, cuts[1:], strict=False)], stops)  # noqa: RUF007
    end = min((seen.index(stop) for stop in stops if stop in seen), default=len(text))
    assert "".join(texts) == text[:end]
    spelled = [score.token for score in scores]
    assert b"".join(spelled).startswith(text[:end].encode())
    assert not spelled or len(b"".join(spelled[:-1])) < len(text[:end].encode())


def test_held_text_is_sent_as_soon_as_it_cannot_match():
    assert transcribe([b"xE", b"N", b"x", b"E"], ["END"])[0] == ["x", "", "ENx", "E"]


def test_half_a_character_at_the_end_is_dropped():
    assert transcribe([b"a", "🙂".encode()[:2]], [])[0] == ["a", ""]


def test_a_token_is_held_back_until_all_of_it_has_been_sent():
    transcript, held = Detokenizer(("abc",)), []
    for piece in (b"", b"xa", b"b", b"a", b"\xf0\x9f", b"\x99\x82"):
        transcript.add(piece, None, last=False)
        held.append(transcript.held_back)
    assert held == [0, 1, 2, 1, 2, 0]
