"""Turns a request's prompts into tokens, and refuses those that the model cannot take."""

import copy
from collections.abc import Callable, Iterable
from typing import Self

from substrate.core.errors import RequestError
from substrate.core.generation import Conversation, GenerateRequest, Prompt
from substrate.models.checkpoint import Checkpoint
from substrate.tasks.generate.forms import Forms
from substrate.tasks.generate.template import ChatTemplate, find_template
from substrate.tasks.generate.vocabulary import Vocabulary
from substrate.tasks.tokenizer import verbatim

# A conversation up to this long is always rendered, since its template may leave much of it out.
_RENDERED_CHARACTERS = 500_000

Render = Callable[[Conversation], str]


class PromptReader:
    def __init__(self, checkpoint: Checkpoint, content_in_parts: bool = False) -> None:
        self._use(Vocabulary(checkpoint), find_template(checkpoint), str(checkpoint), content_in_parts)

    def with_template(self, source: str | None, vocabulary: Vocabulary, owner: str) -> Self:
        other = copy.copy(self)
        other._use(vocabulary, source or self.template.source or None, owner, self.template.in_parts)
        return other

    def _use(self, vocabulary: Vocabulary, source: str | None, owner: str, content_in_parts: bool) -> None:
        self.vocabulary, self.template = vocabulary, ChatTemplate(source, owner, vocabulary, content_in_parts)
        self.forms = Forms(vocabulary, self.template)

    def read(
        self, request: GenerateRequest, vocabulary_size: int, context: int, render: Render | None = None
    ) -> list[list[int]]:
        _check_ids(request.sampling.logit_bias, vocabulary_size, "logit_bias")
        prompts = []
        for prompt in request.prompts:
            param = "messages" if isinstance(prompt, Conversation) else "prompt"
            tokens = self._tokenize(prompt, render or self.template.render, request.model, context, param)
            if not tokens:
                raise RequestError("the prompt is empty", param=param)
            answer = 1 if request.max_tokens is None else request.max_tokens
            if len(tokens) + answer > context:
                asked = f" and asks for {answer} more" if len(tokens) <= context else ""
                raise _too_long(f"{len(tokens)} tokens{asked}", request.model, context, param)
            _check_ids(tokens, vocabulary_size, param)
            prompts.append(tokens)
        return prompts

    def _tokenize(self, prompt: Prompt, render: Render, model: str, context: int, param: str) -> list[int]:
        if isinstance(prompt, tuple):
            return list(prompt)
        if isinstance(prompt, Conversation):
            size = _characters(prompt)
            if size > _RENDERED_CHARACTERS and (at_least := size // self.vocabulary.longest_token) > context:
                raise _too_long(f"at least {at_least} tokens", model, context, param)
        text = verbatim(prompt) if isinstance(prompt, str) else render(prompt)
        tokens = self.vocabulary.encode_up_to(text, context, framed=isinstance(prompt, str))
        if not tokens.whole:
            raise _too_long(f"at least {len(tokens.ids)} tokens", model, context, param)
        return tokens.ids


def _characters(conversation: Conversation) -> int:
    texts: list[object] = [text for x in conversation.tools for text in (x.description, x.parameters)]
    for message in conversation.messages:
        texts += message.content if isinstance(message.content, tuple) else [message.content]
        texts += message.name, message.reasoning, message.call_id
        texts += (text for call in message.calls for text in (call.id, call.name, call.arguments))
    return sum(len(text) for text in texts if isinstance(text, str))


def is_short(request: GenerateRequest) -> bool:
    """Whether reading it takes less time than handing it to a thread and back would."""
    size = len(request.sampling.logit_bias)
    for prompt in request.prompts:
        if not isinstance(prompt, Conversation):
            size += len(prompt)
        elif prompt.tools or any(m.calls or m.reasoning for m in prompt.messages):
            return False
        else:
            size += _characters(prompt) + 50 * len(prompt.messages)
    return size < 1000 and not request.schema


def _too_long(size: str, model: str, context: int, param: str) -> RequestError:
    message = f"the prompt has {size}; {model} takes {context} tokens, its answer included"
    return RequestError(message, code="context_length_exceeded", param=param)


def _check_ids(tokens: Iterable[int], vocabulary_size: int, param: str) -> None:
    if min(tokens, default=0) < 0 or max(tokens, default=0) >= vocabulary_size:
        raise RequestError(f"{param} has a token id outside the model's 0 to {vocabulary_size - 1}", param=param)
