"""From each token's label to the entities of a text.

A word takes the label of its first token, which is the only one that such models are trained on.
"""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from substrate.core.classification import Entity

# The prefixes of the BIO, BIOES and BILOU schemes. A label without one continues an entity, as I does.
_BEGINS, _ENDS = ("B-", "S-", "U-"), ("E-", "L-", "S-", "U-")


@dataclass(frozen=True, slots=True)
class Labelled:
    start: int
    end: int
    label: str
    score: float


def entities_in(text: str, tokens: Sequence[Labelled]) -> list[Entity]:
    runs: list[list[Labelled]] = []
    for word in _words(text, tokens):
        last = runs[-1][-1].label if runs else None
        if last and _kind_of(last) == _kind_of(word.label) and last[:2] not in _ENDS and word.label[:2] not in _BEGINS:
            runs[-1].append(word)
        else:
            runs.append([word])
    return [
        Entity(kind, round(fmean(word.score for word in run), 6), start, end, text[start:end])
        for run in runs
        if (kind := _kind_of(run[0].label)) != "O"
        for start, end in [(run[0].start, run[-1].end)]
    ]


def _kind_of(label: str) -> str:
    return label[2:] if label[:2] in ("I-", *_BEGINS, *_ENDS) else label


def _words(text: str, tokens: Sequence[Labelled]) -> Iterator[Labelled]:
    word = None
    for token in tokens:
        piece, end = text[token.start : token.end], token.end
        if not piece.strip():
            continue
        start, end = end - len(piece.lstrip()), token.start + len(piece.rstrip())
        end = max(end, word.end) if word and start < word.end else end  # or each accent would pass all the rest again
        while end < len(text) and unicodedata.category(text[end])[0] == "M":  # an accent that the tokenizer dropped
            end += 1
        if word and (start < word.end or (start == word.end and all(map(_is_in_a_word, text[start - 1 : start + 1])))):
            word = Labelled(word.start, end, word.label, word.score)
            continue
        if word:
            yield word
        word = Labelled(start, end, token.label, token.score)
    if word:
        yield word


def _is_in_a_word(character: str) -> bool:
    """Chinese and Japanese leave no space between words, so there each token stands alone."""
    return unicodedata.category(character)[0] in "LMN" and unicodedata.east_asian_width(character) != "W"
