"""A model with an adapter. Its jobs are its base's, in the base's queues, so they share steps with all the others."""

import copy
import hashlib
from typing import Any

from tokenizers import Tokenizer

from substrate.backends.contract import Loadable
from substrate.core.errors import SetupError
from substrate.core.tokenizing import Tokenized, TokenizeRequest
from substrate.ipc.parcels import Recipe
from substrate.models.checkpoint import Checkpoint
from substrate.models.sentences import read_sentences
from substrate.tasks.contract import Caller, Model, Prepared
from substrate.tasks.embed.model import TextModel
from substrate.tasks.generate.model import LanguageModel
from substrate.tasks.generate.template import find_templates
from substrate.tasks.generate.vocabulary import listed_ends
from substrate.tasks.tokenizer import TokenizerSettings, open_tokenizer, pieces_of

_MERGE = "merge it into its base with peft's merge_and_unload, and serve the result as a model"


class TextSettings:
    """What an adapter's own folder says of how its text is read. Its base's files stand in for those that it lacks."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._name, self._templates, self._ends = str(checkpoint), find_templates(checkpoint), listed_ends(checkpoint)
        self._named = TokenizerSettings(checkpoint).named
        padding = self._named.pop("pad_token", None)  # trainers often add one, and no prompt has it
        self._sentences = read_sentences(checkpoint) if checkpoint.has("modules.json") else None
        self._pieces, self._added = None, dict[str, int]()
        if checkpoint.has("tokenizer.json"):
            self._pieces = _digest_of_pieces(tokenizer := open_tokenizer(checkpoint))
            added = tokenizer.get_added_tokens_decoder().items()
            self._added = {token.content: number for number, token in added if token.content != padding}

    @property
    def version(self) -> str:
        """All that changes an answer, which for most adapters is nothing."""
        settings = *self._templates.values(), sorted(self._named.items()), sorted(self._ends)
        return "".join(map(repr, filter(None, settings)))

    def applied_to(self, base: Model) -> Model:
        if isinstance(base, TextModel):
            self._check_tokenizer(base.reader.tokenizer)
            if self._sentences not in (None, base.reader.sentences):
                raise SetupError(f"{self._name}: its pooling, prompts or length are not its base's; {_MERGE}")
        elif isinstance(base, LanguageModel):
            self._check_tokenizer((vocabulary := base.reader.vocabulary).tokenizer)
            base = copy.copy(base)
            vocabulary = vocabulary.with_names(self._named, self._ends)
            base.reader = base.reader.with_template(self._templates, vocabulary, self._name)
        return base

    def _check_tokenizer(self, base: Tokenizer) -> None:
        known = {token.content: number for number, token in base.get_added_tokens_decoder().items()}
        known |= {token.replace(" ", "▁"): number for token, number in known.items()}  # as it was before GGUF
        new = [token for token, number in self._added.items() if known.get(token) != number]
        if new := new or [token for token in self._named.values() if base.token_to_id(token) is None]:
            raise SetupError(f"{self._name}: its tokenizer has the token {new[0]!r}, unlike its base's; {_MERGE}")
        if self._pieces and self._pieces != _digest_of_pieces(base):
            raise SetupError(f"{self._name}: its tokenizer has another vocabulary than its base's; {_MERGE}")


def _digest_of_pieces(tokenizer: Tokenizer) -> bytes:
    return hashlib.sha256(repr(sorted(pieces_of(tokenizer).items())).encode()).digest()


class AdaptedModel(Model):
    def __init__(self, base: Model, adapter: Recipe[Loadable], version: str, text: TextSettings | None = None) -> None:
        self.kind, self.version, self.in_engine = base.kind, version, adapter
        self.Output = base.Output
        self._base, self._reading = base, text.applied_to(base) if text else base

    @property
    def context(self) -> int:  # type: ignore[override]
        return self._base.context

    async def prepare(self, request: Any, caller: Caller) -> Prepared:
        self._reading.context = self._base.context
        return await self._reading.prepare(request, caller)

    async def tokenize(self, request: TokenizeRequest) -> Tokenized:
        return await self._reading.tokenize(request)
