"""A language model in the front end, which turns a request into tokens and the terms on which they are continued."""

import contextlib
import secrets
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from substrate.core.errors import RequestError
from substrate.core.generation import Conversation, Delta, GenerateRequest
from substrate.core.tokenizing import Tokenized, TokenizeRequest
from substrate.engine.decoder import context_of
from substrate.ipc.parcels import pack, recipe, remote
from substrate.tasks.contract import Caller, Model, Prepared, Programs
from substrate.tasks.generate.grammar.checks import Endings
from substrate.tasks.generate.job import Generator, Images, Prompts, outputs_of
from substrate.tasks.generate.prompts import LONG, SHORT, PortableReader, PromptReader, reader_from, weight_of
from substrate.tasks.generate.template import OutOfFuelError
from substrate.tasks.resources import in_background, in_worker


class LanguageModel(Model):
    kind = "generate"
    Output = Delta

    def __init__(self, reader: PromptReader, version: str, programs: Programs) -> None:
        self.reader, self.version, self.programs = reader, version, programs
        self.context, self.width = programs.plans[0].limits.context, programs.plans[0].width
        self.draft_with(None)

    def draft_with(self, smaller: "LanguageModel | None") -> None:
        spelling = self.reader.vocabulary.spelling(self.width)
        self.in_engine = recipe(Generator, self.programs.recipe, spelling, smaller.programs.recipe if smaller else None)

    def allow(self, pages: int) -> None:
        self.context = context_of(self.programs.plans[0].limits, pages)

    async def prepare(self, request: GenerateRequest, caller: Caller) -> Prepared:
        _refuse_images(request)
        weight, terms = weight_of(request), (request, self.width, self.context, caller.scope)
        with contextlib.suppress(OutOfFuelError):
            if weight < SHORT:
                return _read(self.reader, *terms)
            if weight < LONG:
                return await in_background(_read, self.reader, *terms)
        return await in_worker(_read, self.reader.for_workers, *terms)

    async def tokenize(self, request: TokenizeRequest) -> Tokenized:
        _refuse_images(request)
        with contextlib.suppress(OutOfFuelError):
            if not request.is_long:
                return await in_background(self.reader.tokenize, request)
        return await in_worker(_tokenize, self.reader.for_workers, request)


def _refuse_images(request: GenerateRequest | TokenizeRequest) -> None:
    if request.images:
        raise RequestError(f"{request.model} takes text only; images need a model that sees", param="messages")


@remote
def _tokenize(reader: PortableReader, request: TokenizeRequest) -> Tokenized:
    return reader_from(reader).tokenize(request)


@remote
def _read(
    reader: PromptReader | PortableReader, request: GenerateRequest, width: int, context: int, scope: bytes
) -> Prepared:
    reader = reader_from(reader) if isinstance(reader, PortableReader) else reader
    return prepared(for_engine(reader, request, reader.read(request, width, context), width, context, scope))


def for_engine(
    reader: PromptReader,
    request: GenerateRequest,
    prompts: Sequence[list[int]],
    width: int,
    context: int,
    scope: bytes,
    images: Images | None = None,
) -> Prompts:
    vocabulary, sampling, first = reader.vocabulary, request.sampling, request.prompts[0]
    # A control token adds no text, so a stop string that spells one has to be found as the token.
    stop_tokens = {token for stop in request.stop if (token := vocabulary.token_for(stop)) is not None}
    stop_tokens.update(request.stop_tokens)
    echoed = zip(request.prompts, prompts, strict=True) if request.echo else ()
    return Prompts(
        tokens=[np.array(tokens, np.int32) for tokens in prompts],
        n=request.n,
        context=context,
        max_tokens=request.max_tokens,
        sampling=replace(sampling, seed=None, top_k=min(max(sampling.top_k, 0), 2**31 - 1)),
        seed=str(secrets.randbits(128) if sampling.seed is None else sampling.seed),
        stop=request.stop,
        ends=stop_tokens if request.ignore_eos else stop_tokens | reader.ends,
        alternatives=request.alternatives,
        echoes=[prompt if isinstance(prompt, str) else vocabulary.decode(tokens) for prompt, tokens in echoed],
        opens_message=isinstance(first, Conversation) and not (first.continue_final_message or request.constraint),
        must_be_whole=request.must_be_whole,
        resumed=request.resumed,
        scope=scope,
        form=reader.form_for(request, prompts[0], width),
        images=images,
        min_tokens=request.min_tokens,
    )


def prepared(prompts: Prompts, lease: object = None) -> Prepared:
    outputs = [outputs_of(prompts, len(tokens)) for tokens in prompts.tokens]
    to_write = prompts.n * sum(needed for needed, _ in outputs), prompts.n * sum(most for _, most in outputs)
    finish = Endings.for_form(prompts.form, prompts.resumed)
    return Prepared(pack(prompts), sum(map(len, prompts.tokens)), to_write, finish, lease)
