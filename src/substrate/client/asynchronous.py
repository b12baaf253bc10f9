"""The client for asyncio code."""

import asyncio
import inspect
import ssl
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import AsyncExitStack, aclosing
from typing import Any, Literal, Self, TypeVar, Unpack, overload

import httpx

from substrate.client import calls
from substrate.client.attempt import Attempt, as_pieces
from substrate.client.listening import ChunkReader, Listener, Transcript, Unanswered
from substrate.client.media import Media, pcm, pcm_chunks, with_length
from substrate.client.service import Service
from substrate.client.vision import DepthMap, Mask
from substrate.client.wire import Reader, StreamReader
from substrate.core.acting import Actions
from substrate.core.budget import Budget
from substrate.core.classification import Classification
from substrate.core.errors import SubstrateError
from substrate.core.transcription import Word
from substrate.core.vision import Detection

R = TypeVar("R")
T = TypeVar("T")


class AsyncClient:
    """As `Client`, and a fallback may be an `async` function."""

    def __init__(
        self,
        *,
        api_key: str | None = None,
        base_url: str | Sequence[str] | None = None,
        ssl_context: ssl.SSLContext | None = None,
    ) -> None:
        self._service = Service(api_key, base_url, ssl_context)

    async def generate(
        self,
        model: str,
        input: calls.Input,
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], T | Awaitable[T]] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.GenerateOptions],
    ) -> str | T:
        return await self._ask(
            lambda: calls.generate(model, input, options, stream=False), budget_ms, fallback, metadata
        )

    async def stream(
        self,
        model: str,
        input: calls.Input,
        *,
        budget_ms: float | None = None,
        token_budget_ms: float | None = None,
        fallback: Callable[[], object] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.GenerateOptions],
    ) -> AsyncIterator[str]:
        budget = Budget(budget_ms, token_budget_ms, streamed=True)
        attempt = Attempt(lambda: calls.generate(model, input, options, stream=True), budget, fallback, metadata)
        async with aclosing(self._stream(attempt, StreamReader(attempt.call.wants_json))) as pieces:
            async for piece in pieces:
                yield piece

    @overload
    async def embed(
        self,
        model: str,
        input: str,
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], T | Awaitable[T]] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.EmbedOptions],
    ) -> list[float] | T: ...

    @overload
    async def embed(
        self,
        model: str,
        input: Iterable[str],
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], T | Awaitable[T]] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.EmbedOptions],
    ) -> list[list[float]] | T: ...

    async def embed(
        self,
        model: str,
        input: str | Iterable[str],
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], T | Awaitable[T]] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.EmbedOptions],
    ) -> Any:
        return await self._ask(lambda: calls.embed(model, input, options), budget_ms, fallback, metadata)

    async def tokenize(
        self,
        model: str,
        input: calls.Input,
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], T | Awaitable[T]] | None = None,
        metadata: calls.Metadata | None = None,
    ) -> list[int] | T:
        return await self._ask(lambda: calls.tokenize(model, input), budget_ms, fallback, metadata)

    async def detokenize(
        self,
        model: str,
        tokens: Iterable[int],
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], T | Awaitable[T]] | None = None,
        metadata: calls.Metadata | None = None,
    ) -> str | T:
        return await self._ask(lambda: calls.detokenize(model, tokens), budget_ms, fallback, metadata)

    async def rerank(
        self,
        model: str,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        truncate: bool | None = None,
        instruction: str | None = None,
        budget_ms: float | None = None,
        fallback: Callable[[], T | Awaitable[T]] | None = None,
        metadata: calls.Metadata | None = None,
    ) -> list[calls.Ranked] | T:
        return await self._ask(
            lambda: calls.rerank(model, query, documents, top_n, truncate, instruction), budget_ms, fallback, metadata
        )

    @overload
    async def classify(
        self,
        model: str,
        input: str | None = None,
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], T | Awaitable[T]] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.ClassifyOptions],
    ) -> Classification | T: ...

    @overload
    async def classify(
        self,
        model: str,
        input: Iterable[str],
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], T | Awaitable[T]] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.ClassifyOptions],
    ) -> list[Classification] | T: ...

    async def classify(
        self,
        model: str,
        input: str | Iterable[str] | None = None,
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], T | Awaitable[T]] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.ClassifyOptions],
    ) -> Any:
        return await self._ask(lambda: calls.classify(model, input, options), budget_ms, fallback, metadata)

    @overload
    async def transcribe(
        self,
        model: str,
        audio: Media,
        *,
        word_times: Literal[False] = False,
        budget_ms: float | None = None,
        fallback: Callable[[], T | Awaitable[T]] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.TranscribeOptions],
    ) -> str | T: ...

    @overload
    async def transcribe(
        self,
        model: str,
        audio: Media,
        *,
        word_times: Literal[True],
        budget_ms: float | None = None,
        fallback: Callable[[], T | Awaitable[T]] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.TranscribeOptions],
    ) -> list[Word] | T: ...

    async def transcribe(
        self,
        model: str,
        audio: Media,
        *,
        word_times: bool = False,
        budget_ms: float | None = None,
        fallback: Callable[[], T | Awaitable[T]] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.TranscribeOptions],
    ) -> Any:
        return await self._ask(
            lambda: calls.transcribe(model, audio, word_times, options), budget_ms, fallback, metadata
        )

    async def listen(
        self,
        model: str,
        audio: AsyncIterable[Media] | Iterable[Media],
        *,
        sample_rate: int,
        detect_turns: bool = True,
        budget_ms: float | None = None,
        fallback: Callable[[], T | Awaitable[T]] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.ListenOptions],
    ) -> AsyncIterator[Transcript[str | T]]:
        budget = Budget(budget_ms)
        call = calls.listen(model, sample_rate, detect_turns, budget_ms, options)
        listener = Listener(self._service, lambda: Attempt(lambda: call, budget, fallback, metadata), detect_turns)
        async with AsyncExitStack() as stack:
            if isinstance(audio, AsyncIterable):
                chunks: AsyncIterable[bytes] = (pcm(chunk) async for chunk in audio)
            else:
                chunks = reader = ChunkReader(pcm_chunks(audio))
                stack.push_async_callback(asyncio.to_thread, reader.close)
            async for news in await stack.enter_async_context(aclosing(listener.news(chunks))):
                if isinstance(news, Unanswered):
                    yield Transcript(news.turn, await self._give_up(news.attempt, news.error), True, news.error)
                else:
                    yield news

    async def speak(
        self,
        model: str,
        input: str,
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], T | Awaitable[T]] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.SpeakOptions],
    ) -> bytes | T:
        attempt = Attempt(
            lambda: calls.speak(model, input, options), Budget(budget_ms, streamed=True), fallback, metadata
        )
        try:
            pieces = self._service.pieces(await self._post(attempt), calls.sound_reader(options))
            return with_length(b"".join([piece async for piece in pieces]))
        except (SubstrateError, TimeoutError) as error:
            value: T = await self._give_up(attempt, error)
            return value

    async def speak_stream(
        self,
        model: str,
        input: str,
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], object] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.SpeakOptions],
    ) -> AsyncIterator[bytes]:
        attempt = Attempt(
            lambda: calls.speak(model, input, options), Budget(budget_ms, streamed=True), fallback, metadata
        )
        async with aclosing(self._stream(attempt, calls.sound_reader(options))) as pieces:
            async for piece in pieces:
                yield piece

    async def detect(
        self,
        model: str,
        image: Media,
        *,
        threshold: float | None = None,
        camera: str | None = None,
        budget_ms: float | None = None,
        fallback: Callable[[], T | Awaitable[T]] | None = None,
        metadata: calls.Metadata | None = None,
    ) -> list[Detection] | T:
        return await self._ask(lambda: calls.detect(model, image, threshold, camera), budget_ms, fallback, metadata)

    async def segment(
        self,
        model: str,
        image: Media,
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], T | Awaitable[T]] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.SegmentOptions],
    ) -> list[Mask] | T:
        return await self._ask(lambda: calls.segment(model, image, options), budget_ms, fallback, metadata)

    async def depth(
        self,
        model: str,
        image: Media,
        *,
        camera: str | None = None,
        budget_ms: float | None = None,
        fallback: Callable[[], T | Awaitable[T]] | None = None,
        metadata: calls.Metadata | None = None,
    ) -> DepthMap | T:
        return await self._ask(lambda: calls.depth(model, image, camera), budget_ms, fallback, metadata)

    async def act(
        self,
        model: str,
        task: str | None,
        state: Iterable[float],
        images: Mapping[str, Media],
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], T | Awaitable[T]] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.ActOptions],
    ) -> Actions | T:
        return await self._ask(lambda: calls.act(model, task, state, images, options), budget_ms, fallback, metadata)

    async def close(self) -> None:
        await self._service.close()
        await asyncio.to_thread(self._service.reporter.flush)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _ask(
        self,
        make_call: Callable[[], calls.PreparedRequest[R]],
        budget_ms: float | None,
        fallback: Callable[[], T | Awaitable[T]] | None,
        metadata: calls.Metadata | None,
    ) -> R | T:
        attempt = Attempt(make_call, Budget(budget_ms), fallback, metadata)
        try:
            return attempt.result(await self._post(attempt))
        except (SubstrateError, TimeoutError) as error:
            value: T = await self._give_up(attempt, error)
            return value

    async def _stream(self, attempt: Attempt[Any, Any], reader: Reader[R]) -> AsyncGenerator[R]:
        try:
            response = await self._post(attempt)
        except (SubstrateError, TimeoutError) as error:
            if isinstance(value := await self._give_up(attempt, error), AsyncIterable):
                async for piece in value:
                    yield piece
            else:
                for piece in as_pieces(value):
                    yield piece
            return
        async with aclosing(self._service.pieces(response, reader)) as pieces:
            async for piece in pieces:
                yield piece

    async def _post(self, attempt: Attempt[Any, Any]) -> httpx.Response:
        try:
            async with asyncio.timeout(attempt.left_s):
                return await self._service.post(attempt)
        except TimeoutError:
            await self._service.abandon(attempt)
            raise

    async def _give_up(self, attempt: Attempt[Any, Any], error: SubstrateError | TimeoutError) -> Any:
        value = attempt.give_up(error, self._service.reporter.report)
        return await value if inspect.isawaitable(value) else value
