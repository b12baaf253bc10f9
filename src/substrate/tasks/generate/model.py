"""A language model, as the node sees it: a request becomes one job for each of its choices."""

from collections.abc import Sequence as Items

from substrate.backends.contract import Program
from substrate.core.errors import RequestError
from substrate.core.generation import Delta, GenerateRequest
from substrate.core.requests import Kind
from substrate.engine.contract import Job, Runner
from substrate.engine.decoder import Decoder
from substrate.tasks.contract import Caller
from substrate.tasks.generate.choice import Choice
from substrate.tasks.generate.drafter import Drafter
from substrate.tasks.generate.prompts import PromptReader, is_short
from substrate.tasks.media.resources import in_background


class LanguageModel:
    kind: Kind = "generate"

    def __init__(self, reader: PromptReader, version: str, program: Program) -> None:
        self.version, self.decoder, self.reader = version, Decoder(program), reader
        self.runners: list[Runner] = [self.decoder]
        self._drafter: Drafter | None = None

    def draft_with(self, smaller: "LanguageModel") -> None:
        self._drafter = Drafter(smaller.decoder.program, self.decoder.program.limits.tokens)
        self.runners.append(self._drafter)

    @property
    def context(self) -> int:
        return self.decoder.context

    async def open(self, request: GenerateRequest, caller: Caller[Delta]) -> Items[Job]:
        if request.images:
            raise RequestError(f"{request.model} takes text only; images need a model that sees", param="messages")
        if is_short(request):
            return self._make_choices(request, caller)
        return await in_background(self._make_choices, request, caller)

    def _make_choices(self, request: GenerateRequest, caller: Caller[Delta]) -> list[Choice]:
        prompts = self.reader.read(request, self.decoder.program.width, context := self.context)
        caller.usage.input_tokens = sum(map(len, prompts))
        sequences = (self.decoder.sequence(tokens, scope=caller.scope) for tokens in prompts for _ in range(request.n))
        form = self.reader.forms.form_for(request, prompts[0], self.decoder.program.width)
        return [
            Choice(index, request, sequence, context, self.reader.vocabulary, form, caller, self._drafter)
            for index, sequence in enumerate(sequences)
        ]
