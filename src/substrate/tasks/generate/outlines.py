"""Works out a request's outline: where its prompt leaves the model, and which sections the answer may have."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from substrate.core.generation import Conversation, GenerateRequest
from substrate.tasks.generate.sections import Channels, Header, Outline, Section
from substrate.tasks.generate.vocabulary import Vocabulary

_TAIL = 2  # tokens that a template may write after it has opened or closed the thinking


class Outliner:
    """A family's channels, in one model's tokens."""

    def __init__(self, channels: Channels, template: str, vocabulary: Vocabulary) -> None:
        def headers(section: Section, *texts: str) -> tuple[Header, ...]:
            return tuple(Header(tuple(vocabulary.encode(x, framed=False)), section, x.encode()) for x in texts)

        opening = vocabulary.token_for(channels.thinking[: channels.thinking.index(">") + 1])
        closing = vocabulary.token_for(channels.closing)
        # The tokens that open and close the thinking, if the model has them.
        self.tags: tuple[int, ...] = ()
        if opening is not None and closing is not None and channels.sign in template:
            self.tags = opening, closing
        (self._thinking,) = headers("thinking", channels.thinking)
        if vocabulary.token_for(channels.thinking) is not None:  # without the space that a tokenizer may put before it
            self._thinking = Header(self.tags[:1], "thinking")
        self._text, self._preamble = headers("text", *channels.text), headers("preamble", *channels.preamble)
        self._calls = headers("calls", *channels.calls)
        self._between = tuple(vocabulary.encode(channels.between, framed=False))

    def outline(
        self, request: GenerateRequest, prompt: Sequence[int], ends: Collection[int], width: int
    ) -> Outline | None:
        """None if the answer has no sections."""
        if not isinstance(chat := request.prompts[0], Conversation) or max(self.tags, default=width) >= width:
            return None
        most = 0 if chat.thinking is False else chat.thinking_budget
        outline = Outline(closing=self.tags[1], most_thinking=most, width=width)
        return (
            self._with_headers(outline, request, chat) if self._text else self._with_tags(outline, chat, prompt, ends)
        )

    def _with_tags(self, outline: Outline, chat: Conversation, prompt: Sequence[int], ends: Collection[int]) -> Outline:
        (opening, closing), tail = self.tags, prompt[-_TAIL - len(self._thinking.tokens) :]
        if chat.continue_final_message:  # its thinking may have begun long before the end
            tail = [token for token in prompt if token in self.tags or token in ends][-1:]
        if opening in tail and closing not in tail:
            return replace(outline, section="thinking")
        if chat.thinking is False:  # not every template can turn it off
            return replace(outline, not_first=(opening,))
        return outline if closing in tail else replace(outline, first=(self._thinking,))

    def _with_headers(self, outline: Outline, request: GenerateRequest, chat: Conversation) -> Outline:
        def after_closing(headers: tuple[Header, ...]) -> tuple[Header, ...]:
            return tuple(replace(each, tokens=self._between + each.tokens) for each in headers)

        choice = request.tool_choice
        answers = (self._calls if choice.names else ()) + (() if choice.required else self._text)
        answers += self._preamble if choice.names and not (choice.required or request.schema) else ()
        outline = replace(outline, later=after_closing(answers))
        if chat.continue_final_message:
            return outline
        first = answers if outline.most_thinking == 0 else (self._thinking, *answers)
        return replace(outline, section=None, first=first if chat.add_generation_prompt else after_closing(first))
