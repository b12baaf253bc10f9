"""Reads a request for text: its prompts' tokens and its answer's form. It refuses what the model cannot take."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from substrate.core.errors import RequestError
from substrate.core.generation import Conversation, GenerateRequest, Prompt, too_long
from substrate.core.tokenizing import MAX_TOKENS, Tokenized, TokenizeRequest
from substrate.models.checkpoint import Checkpoint, Remembered
from substrate.tasks.generate.grammar.grammars import answer_grammar, calls_grammar, constraint_grammar
from substrate.tasks.generate.outlines import Outliner
from substrate.tasks.generate.reply import Form
from substrate.tasks.generate.sections import Outline
from substrate.tasks.generate.template import WORKERS_FUEL, ChatTemplate, find_templates
from substrate.tasks.generate.vocabulary import Vocabulary
from substrate.tasks.tokenizer import check_ids, detokenized, tokenized, verbatim

# A conversation up to this long is always rendered, since its template may leave much of it out.
_RENDERED_CHARACTERS = 500_000
# Weights. A short request is read sooner than a thread would take it and hand it back. A long one goes to a worker.
SHORT, LONG = 1000, 2**18
_SCHEMA_WEIGHT = 6  # of each of its characters, since Python rewrites it with the GIL held
_MANY_MESSAGES = 1000

Render = Callable[[Conversation], str]


class PromptReader:
    def __init__(self, checkpoint: Checkpoint, content_in_parts: bool = False) -> None:
        checkpoint = Remembered.of(checkpoint)
        vocabulary, sources = Vocabulary(checkpoint), find_templates(checkpoint)
        self._files = checkpoint.packed()
        self._use(vocabulary, sources, str(checkpoint), content_in_parts)

    def with_template(self, sources: Mapping[str, str], vocabulary: Vocabulary, owner: str) -> Self:
        other = copy.copy(self)
        other._use(vocabulary, sources or self.template.sources, owner, self.template.in_parts)
        return other

    def _use(self, vocabulary: Vocabulary, sources: Mapping[str, str], owner: str, content_in_parts: bool) -> None:
        self.vocabulary, self.template = vocabulary, ChatTemplate(sources, owner, vocabulary, content_in_parts)
        dialect = self.template.dialect
        self._outliner = Outliner(dialect.channels, "".join(sources.values()), vocabulary)
        self._marks = {token: x.encode() for x in dialect.marks if (token := vocabulary.token_for(x))}
        # The tokens that end an answer. A GGUF file does not list them all, and Harmony's <|end|> is not one.
        self.ends = vocabulary.ends | {token for x in dialect.ends if (token := vocabulary.token_for(x)) is not None}
        self.ends -= set(self._outliner.tags)
        names, ends = tuple(vocabulary.special_tokens.items()), tuple(vocabulary.ends)
        self.for_workers = PortableReader(self._files, content_in_parts, tuple(sources.items()), names, ends, owner)

    def read(
        self, request: GenerateRequest, vocabulary_size: int, context: int, render: Render | None = None
    ) -> list[list[int]]:
        check_ids(request.sampling.logit_bias, vocabulary_size, "logit_bias")
        check_ids(request.stop_tokens, vocabulary_size, "stop_token_ids")
        prompts = []
        for prompt in request.prompts:
            param = "messages" if isinstance(prompt, Conversation) else "prompt"
            tokens = self._tokenize(prompt, render or self.template.render, request.model, context, param)
            if not tokens:
                raise RequestError("the prompt is empty", param=param, fault="it is empty")
            answer = max(request.min_tokens, 1) if request.max_tokens is None else request.max_tokens
            if len(tokens) + answer > context:
                asked = f" and asks for {answer} more" if len(tokens) <= context else ""
                raise too_long(f"{len(tokens)} tokens{asked}", request.model, context, param)
            check_ids(tokens, vocabulary_size, param)
            prompts.append(tokens)
        return prompts

    def tokenize(self, request: TokenizeRequest, render: Render | None = None) -> Tokenized:
        """As `read` does, but whatever the context."""
        vocabulary, given = self.vocabulary, request.prompt
        if given is None:
            return Tokenized(special_tokens=vocabulary.special_tokens, template=self.template.sources.get("default"))
        if isinstance(given, tuple):
            return detokenized(vocabulary.tokenizer, given)
        text = verbatim(given) if isinstance(given, str) else (render or self.template.render)(given)
        return tokenized(
            vocabulary.tokenizer, vocabulary.encode_up_to(text, MAX_TOKENS, framed=request.framed).ids, request
        )

    def form_for(self, request: GenerateRequest, prompt: Sequence[int], width: int) -> Form | None:
        """What its answer may be made of: thinking, a text or JSON, and calls. None for a plain text."""
        chat, choice = first if isinstance(first := request.prompts[0], Conversation) else None, request.tool_choice
        dialect, outline = self.template.dialect, self._outliner.outline(request, prompt, self.ends, width)
        if not (request.is_shaped or choice.names or outline):
            return None
        constrained = constraint_grammar(request.constraint) if request.constraint else None
        return Form(
            answer=answer_grammar(request.schema) if request.schema else constrained,
            calls=calls_grammar(dialect, chat.tools, choice) if chat and choice.names else None,
            must_call=choice.required,
            openers=[each.encode() for each in dialect.openers(choice.names)] if choice.names else (),
            opens_anywhere=bool(dialect.opener) and not request.schema,
            marks=self._marks if request.schema or choice.names else {},
            ends=frozenset(end for end in self.ends if 0 <= end < width),
            think_tags=frozenset(self._outliner.tags),
            outline=outline or Outline(),
            continues=bool(chat and chat.continue_final_message),
            is_verbatim=bool(request.constraint),
        )

    def _tokenize(self, prompt: Prompt, render: Render, model: str, context: int, param: str) -> list[int]:
        if isinstance(prompt, tuple):
            return list(prompt)
        if isinstance(prompt, Conversation):
            size = prompt.characters
            if size > _RENDERED_CHARACTERS and (at_least := size // self.vocabulary.longest_token) > context:
                raise too_long(f"at least {at_least} tokens", model, context, param)
        text = verbatim(prompt) if isinstance(prompt, str) else render(prompt)
        tokens = self.vocabulary.encode_up_to(text, context, framed=isinstance(prompt, str))
        if not tokens.whole:
            raise too_long(f"at least {len(tokens.ids)} tokens", model, context, param)
        return tokens.ids


@dataclass(frozen=True, slots=True)
class PortableReader:
    """What a worker makes the same reader from: its base model's files, and what an adapter may have changed."""

    files: bytes
    content_in_parts: bool
    templates: tuple[tuple[str, str], ...]
    special_tokens: tuple[tuple[str, str], ...]
    ends: tuple[int, ...]
    owner: str


@functools.lru_cache(2)
def reader_from(portable: PortableReader) -> PromptReader:
    base = _base_reader(portable.files, portable.content_in_parts)
    vocabulary = base.vocabulary.with_names(dict(portable.special_tokens), set(portable.ends))
    reader = base.with_template(dict(portable.templates), vocabulary, portable.owner)
    reader.template.set_fuel(WORKERS_FUEL)
    return reader


@functools.lru_cache(2)
def _base_reader(files: bytes, content_in_parts: bool) -> PromptReader:
    return PromptReader(Remembered.unpacked(files), content_in_parts)


def weight_of(request: GenerateRequest) -> int:
    """How much work it is to read, as a number of characters of plain text."""
    weight = len(request.sampling.logit_bias) + (_SCHEMA_WEIGHT * len(request.schema) + SHORT if request.schema else 0)
    if constraint := request.constraint:
        weight += SHORT + len(constraint.regex or "") + sum(map(len, constraint.choices))
    for prompt in request.prompts:
        if not isinstance(prompt, Conversation):
            weight += len(prompt)
        elif len(prompt.messages) > _MANY_MESSAGES:
            return LONG
        else:
            weight += prompt.characters + 50 * len(prompt.messages)
            weight += _SCHEMA_WEIGHT * sum(len(tool.parameters or "") for tool in prompt.tools)
            weight += SHORT if prompt.tools or any(m.calls or m.reasoning for m in prompt.messages) else 0
    return weight
