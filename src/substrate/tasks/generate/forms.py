"""Works out what a request's answer may be made of: thinking, a text or JSON, and calls."""

from collections.abc import Sequence

from substrate.core.generation import Conversation, GenerateRequest
from substrate.tasks.generate.grammar.grammars import Grammars
from substrate.tasks.generate.reply import Form
from substrate.tasks.generate.template import ChatTemplate
from substrate.tasks.generate.vocabulary import Vocabulary

_TAIL = 3  # tokens of a prompt, in which its template may have opened or closed the thinking


class Forms:
    def __init__(self, vocabulary: Vocabulary, template: ChatTemplate) -> None:
        self._dialect, self._ends = template.dialect, vocabulary.ends
        tags = [token for tag in ("<think>", "</think>") if (token := vocabulary.token_for(tag)) is not None]
        self._think_tags = tags if len(tags) == 2 and "think>" in template.source else []
        self._marks = {token: x.encode() for x in self._dialect.marks if (token := vocabulary.token_for(x))}
        self._grammars = Grammars(template.dialect)

    def form_for(self, request: GenerateRequest, prompt: Sequence[int], width: int) -> Form | None:
        """None for a plain text."""
        chat, choice = first if isinstance(first := request.prompts[0], Conversation) else None, request.tool_choice
        opening, closing = self._think_tags if chat and max(self._think_tags, default=width) < width else (None, None)
        if not (request.schema or choice.names or opening is not None):
            return None
        tail, grammars = prompt[-_TAIL:], self._grammars
        if continues := bool(chat and chat.continue_final_message):  # its thinking may have begun long before the end
            tail = [token for token in prompt if token in (opening, closing) or token in self._ends][-1:]
        is_thinking, unthinking = opening in tail and closing not in tail, list[range]()
        # Not every template can turn thinking off. Then the model may not begin it, or has to end it at once.
        if chat and chat.thinking is False and opening is not None and closing is not None:
            unthinking = [range(closing), range(closing + 1, width)] if is_thinking else [range(opening, opening + 1)]
        return Form(
            answer=grammars.for_answer(request.schema) if request.schema else None,
            calls=grammars.for_calls(chat.tools, choice) if chat and choice.names else None,
            must_call=choice.required,
            openers=[each.encode() for each in self._dialect.openers(choice.names)] if choice.names else (),
            opens_anywhere=self._dialect.opens_anywhere and not request.schema,
            marks=self._marks if request.schema or choice.names else {},
            ends=frozenset(end for end in self._ends if 0 <= end < width),
            think_tags=frozenset(self._think_tags),
            thinks_from=None if opening in tail or closing in tail else opening,
            thinks_until=closing,
            is_thinking=is_thinking,
            unthinking=[each for each in unthinking if each],
            continues=continues,
        )
