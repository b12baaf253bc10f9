"""The tokens that go around one text, or around and between a query and a document."""

import re
from array import array
from collections.abc import Sequence

import minijinja
from tokenizers import Tokenizer

from substrate.backends.contract import Span
from substrate.core.errors import RequestError
from substrate.tasks.generate.template import FUEL
from substrate.tasks.tokenizer import BREAK, Escaper, encode_whole, framed_sample

# No escaped text has two marks in a row.
_QUERY, _DOCUMENT = (f"{BREAK}{BREAK}{role}{BREAK}{BREAK}" for role in ("query", "document"))


class TokenFrame:
    def __init__(self, parts: list[list[int]], second_segment_from_end: int | None = None) -> None:
        self.parts, self.length, self._second_segment_from_end = parts, sum(map(len, parts)), second_segment_from_end

    @staticmethod
    def of(tokenizer: Tokenizer, texts: int) -> "TokenFrame":
        sample = framed_sample(tokenizer, texts == 2)
        parts: list[list[int]] = [[] for _ in range(texts + 1)]
        part = 0
        for token, text in zip(sample.ids, sample.sequence_ids, strict=True):
            if text is None:
                parts[part].append(token)
            else:
                part = text + 1
        return TokenFrame(
            parts, sample.type_ids.count(1) - sample.sequence_ids.count(1) if 1 in sample.type_ids else None
        )

    def inside(self, tokens: Sequence[int]) -> list[int] | None:
        """One text's own tokens, or None if these lack the frame."""
        opening, closing = self.parts
        text = list(tokens[len(opening) : len(tokens) - len(closing)])
        return text if [*opening, *text, *closing] == list(tokens) else None

    def around(self, *texts: list[int]) -> Span:
        tokens = array("i", self.parts[0])  # a tenth of a list's size, and a request may have millions
        for text, after in zip(texts, self.parts[1:], strict=True):
            tokens.extend(text + after)
        second = 0 if self._second_segment_from_end is None else self._second_segment_from_end + len(texts[-1])
        return Span(tokens, second_segment=len(tokens) - second)


class TemplateFrame(TokenFrame):
    """For a language model that is asked whether a document is relevant. Its chat template words the question."""

    def __init__(self, tokenizer: Tokenizer, escaper: Escaper, template: str, instruction: str, limit: int) -> None:
        said = {"system": escaper.text(instruction), "query": _QUERY, "document": _DOCUMENT}
        messages = [{"role": role, "content": content} for role, content in said.items() if content]
        environment = minijinja.Environment(trim_blocks=True, lstrip_blocks=True, debug=False, fuel=FUEL)
        try:
            prompt = environment.render_str(template, messages=messages, add_generation_prompt=True)
        except minijinja.TemplateError as error:
            raise RequestError(f"its chat template refuses a query and a document: {error.message}") from error
        pieces = re.split(f"({re.escape(_QUERY)}|{re.escape(_DOCUMENT)})", prompt)
        if pieces[1::2] != [_QUERY, _DOCUMENT]:
            raise RequestError(
                "its chat template must write the messages of the roles query and document, in that order"
            )
        if instruction and said["system"].strip() not in prompt:
            raise RequestError("its chat template has no place for an instruction", param="instruction")
        self._tokenizer, self._escaper, self._words, self._limit = tokenizer, escaper, pieces[::2], limit
        super().__init__([self._encode(words) for words in self._words])

    def around(self, *texts: list[int]) -> Span:
        """The prompt is read as one text, since tokens form across its seams."""
        query, document = (
            self._escaper.text(self._tokenizer.decode(text, skip_special_tokens=False)) for text in texts
        )
        before, between, after = self._words
        tokens = self._encode(f"{before}{query}{between}{document}{after}")
        return Span(array("i", tokens)) if len(tokens) <= self._limit else super().around(*texts)

    def _encode(self, text: str) -> list[int]:
        return encode_whole(self._tokenizer, text, framed=False)
