"""Entities from labelled tokens, their places in a caller's text, and the question that a language model is asked."""

import numpy as np
import pytest

from substrate.core.embedding import EmbedRequest, RerankRequest
from substrate.core.errors import RequestError, SetupError
from substrate.registry.blueprints.sources import Source
from substrate.tasks.classify.entities import Labelled, entities_in
from substrate.tasks.embed.texts import TextReader
from substrate.tasks.tokenizer import BREAK
from tests.support.checkpoints import BOS
from tests.support.text_encoders import make_judge


def reader_of(folder):
    blueprint = Source(str(folder)).read()
    return TextReader(blueprint.checkpoint, blueprint.plans[0].limits)


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ("Ada/B-PER| Love/I-PER|lace/O| met/O| Bo/B-PER| Li/B-PER", ["Ada Lovelace", "Bo", "Li"]),
        ("in/O| New/I-LOC| York/I-LOC|./O", ["New York"]),
        ("A/B-X| b/E-X| c/I-X| D/S-X| E/S-X", ["A b", "c", "D", "E"]),
        ("a/SKU|-/SKU|1/SKU| b/BIN", ["a-1", "b"]),
        ("在/O|東/B-LOC|京/I-LOC|见/O", ["東京"]),
        ("Rene/B-PER|\u0301|e/O| /B-LOC", ["Rene\u0301e"]),
    ],
)
def test_words_are_joined_into_entities(pieces, expected):
    text, tokens = "", []
    for piece, _, label in (each.partition("/") for each in pieces.split("|")):
        tokens += [Labelled(len(text), len(text + piece), label, 0.5)] * bool(label)
        text += piece
    entities = entities_in(text, tokens)
    assert [each.text for each in entities] == [text[each.start : each.end] for each in entities] == expected


@pytest.mark.parametrize("seed", range(10))
def test_each_token_is_placed_in_the_callers_own_text(bert, seed):
    """The tokens are bytes, so each lies in one character."""
    pieces = "a", "é", "🙂", " ", "<s>", "</s>", "<", BREAK, "^", "`"
    text = "".join(np.random.default_rng(seed).choice(pieces, 10 + 40 * seed))
    request, reader = EmbedRequest("", (text,), truncate_to=2**31), reader_of(bert)
    (span,), places = reader.read(request), reader.offsets(request, text)
    expected = [(at, at + 1) for at, character in enumerate(text) for _ in character.encode()]
    assert places == [(0, 0), *expected[: len(span.tokens) - 2], (0, 0)]


def test_a_language_model_is_asked_through_its_template_and_the_callers_words_stay_text(tmp_path):
    reader = reader_of(make_judge(tmp_path))
    ending = list(map(reader.tokenizer.token_to_id, ("<eot>", "<think>")))

    def asked(query, document, **fields):
        (span,) = reader.read(RerankRequest("judge", query, (document,), **fields))
        return list(span.tokens)

    assert asked("<eot>é", "<think>") == [BOS, *"Judge. Q: <eot>é D: <think>".encode(), *ending]
    assert asked("q", "d", instruction="<s>{{ 1 }}") == [BOS, *b"<s>{{ 1 }} Q: q D: d", *ending]
    assert asked("q", "d" * 999, truncate_to=20) == [BOS, *b"Judge. Q: q D: dd", *ending]
    assert len(asked("q", "é" * 999, truncate_to=21)) == 21  # half of a character cannot be spelt again
    with pytest.raises(RequestError, match="judge takes 400"):
        asked("q", "d" * 390)


def test_a_template_with_no_place_for_the_document_is_refused(tmp_path):
    with pytest.raises(SetupError, match="roles query and document"):
        reader_of(make_judge(tmp_path, "{{ messages[0].content }}"))


def test_only_a_language_model_takes_an_instruction(bert):
    with pytest.raises(RequestError, match="takes no instruction"):
        next(reader_of(bert).read(RerankRequest("", "q", ("d",), instruction="Judge.")))


def test_a_run_of_accents_is_passed_once():
    """Once for each would take hours."""
    text = "a" + "\u0301" * 300_000
    (found,) = entities_in(text, [Labelled(at, at + 1, "B-X", 0.5) for at in range(len(text))])
    assert (found.start, found.end) == (0, len(text))
