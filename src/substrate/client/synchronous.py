"""The client for ordinary code.

Its I/O runs on an event loop in a thread of its own. The caller's thread only waits, so it can stop waiting at the
deadline whatever the request is stuck in: a name lookup, a connection, or a reply that trickles.
"""

import asyncio
import os
import ssl
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal, Self, TypeVar, Unpack, overload

import httpx

from substrate.client import calls
from substrate.client.attempt import Attempt, as_pieces
from substrate.client.listening import ChunkReader, Listener, Transcript, Unanswered
from substrate.client.media import Media, pcm_chunks, with_length
from substrate.client.service import Service, loop_of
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


class Client:
    """`base_url` is one address or several, of which the fastest available one is used. Threads can share a client."""

    def __init__(
        self,
        *,
        api_key: str | None = None,
        base_url: str | Sequence[str] | None = None,
        ssl_context: ssl.SSLContext | None = None,
    ) -> None:
        self._settings = api_key, base_url, ssl_context
        self._connect()

    def generate(
        self,
        model: str,
        input: calls.Input,
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], T] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.GenerateOptions],
    ) -> str | T:
        """The whole answer to `input`, which is a user's text or a list of chat messages; or else `fallback()`."""
        return self._ask(lambda: calls.generate(model, input, options, stream=False), budget_ms, fallback, metadata)

    def stream(
        self,
        model: str,
        input: calls.Input,
        *,
        budget_ms: float | None = None,
        token_budget_ms: float | None = None,
        fallback: Callable[[], object] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.GenerateOptions],
    ) -> Iterator[str]:
        """The answer, piece by piece. The budget is for its first token. Closing the iterator stops the work."""
        budget = Budget(budget_ms, token_budget_ms, streamed=True)
        attempt = Attempt(lambda: calls.generate(model, input, options, stream=True), budget, fallback, metadata)
        yield from self._stream(attempt, StreamReader(attempt.call.wants_json))

    @overload
    def embed(
        self,
        model: str,
        input: str,
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], T] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.EmbedOptions],
    ) -> list[float] | T: ...

    @overload
    def embed(
        self,
        model: str,
        input: Iterable[str],
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], T] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.EmbedOptions],
    ) -> list[list[float]] | T: ...

    def embed(
        self,
        model: str,
        input: str | Iterable[str],
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], T] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.EmbedOptions],
    ) -> Any:
        """The vector of one text, or a list of vectors for a list of texts."""
        return self._ask(lambda: calls.embed(model, input, options), budget_ms, fallback, metadata)

    def tokenize(
        self,
        model: str,
        input: calls.Input,
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], T] | None = None,
        metadata: calls.Metadata | None = None,
    ) -> list[int] | T:
        """The tokens of a plain text, or of the prompt that a list of messages makes."""
        return self._ask(lambda: calls.tokenize(model, input), budget_ms, fallback, metadata)

    def detokenize(
        self,
        model: str,
        tokens: Iterable[int],
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], T] | None = None,
        metadata: calls.Metadata | None = None,
    ) -> str | T:
        return self._ask(lambda: calls.detokenize(model, tokens), budget_ms, fallback, metadata)

    def rerank(
        self,
        model: str,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        truncate: bool | None = None,
        instruction: str | None = None,
        budget_ms: float | None = None,
        fallback: Callable[[], T] | None = None,
        metadata: calls.Metadata | None = None,
    ) -> list[calls.Ranked] | T:
        """The documents' indices and scores, the most relevant first."""
        return self._ask(
            lambda: calls.rerank(model, query, documents, top_n, truncate, instruction), budget_ms, fallback, metadata
        )

    @overload
    def classify(
        self,
        model: str,
        input: str | None = None,
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], T] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.ClassifyOptions],
    ) -> Classification | T: ...

    @overload
    def classify(
        self,
        model: str,
        input: Iterable[str],
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], T] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.ClassifyOptions],
    ) -> list[Classification] | T: ...

    def classify(
        self,
        model: str,
        input: str | Iterable[str] | None = None,
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], T] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.ClassifyOptions],
    ) -> Any:
        """The labels of one text or of an `image`, or a list of such results for a list of texts."""
        return self._ask(lambda: calls.classify(model, input, options), budget_ms, fallback, metadata)

    @overload
    def transcribe(
        self,
        model: str,
        audio: Media,
        *,
        word_times: Literal[False] = False,
        budget_ms: float | None = None,
        fallback: Callable[[], T] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.TranscribeOptions],
    ) -> str | T: ...

    @overload
    def transcribe(
        self,
        model: str,
        audio: Media,
        *,
        word_times: Literal[True],
        budget_ms: float | None = None,
        fallback: Callable[[], T] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.TranscribeOptions],
    ) -> list[Word] | T: ...

    def transcribe(
        self,
        model: str,
        audio: Media,
        *,
        word_times: bool = False,
        budget_ms: float | None = None,
        fallback: Callable[[], T] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.TranscribeOptions],
    ) -> Any:
        """The words in `audio`, which is a path, the bytes of a file, or an array of samples."""
        return self._ask(lambda: calls.transcribe(model, audio, word_times, options), budget_ms, fallback, metadata)

    def listen(
        self,
        model: str,
        audio: Iterable[Media],
        *,
        sample_rate: int,
        detect_turns: bool = True,
        budget_ms: float | None = None,
        fallback: Callable[[], T] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.ListenOptions],
    ) -> Iterator[Transcript[str | T]]:
        """Each turn's words while it is spoken, and then its final text. The budget counts from a turn's end."""
        budget = Budget(budget_ms)
        call = calls.listen(model, sample_rate, detect_turns, budget_ms, options)
        self._follow_fork()
        listener = Listener(self._service, lambda: Attempt(lambda: call, budget, fallback, metadata), detect_turns)
        with closing(ChunkReader(pcm_chunks(audio))) as chunks, closing(self._each(listener.news(chunks))) as heard:
            for news in heard:
                if isinstance(news, Unanswered):
                    value = news.attempt.give_up(news.error, self._service.reporter.report)
                    yield Transcript(news.turn, value, True, news.error)
                else:
                    yield news

    def speak(
        self,
        model: str,
        input: str,
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], T] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.SpeakOptions],
    ) -> bytes | T:
        """The sound of `input`, by default as a WAV file. The budget is for its first sound."""
        attempt = Attempt(
            lambda: calls.speak(model, input, options), Budget(budget_ms, streamed=True), fallback, metadata
        )
        try:
            response = self._post(attempt)
            return with_length(b"".join(self._each(self._service.pieces(response, calls.sound_reader(options)))))
        except (SubstrateError, TimeoutError) as error:
            return attempt.give_up(error, self._service.reporter.report)

    def speak_stream(
        self,
        model: str,
        input: str,
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], object] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.SpeakOptions],
    ) -> Iterator[bytes]:
        """That sound, piece by piece. Closing the iterator stops the work."""
        attempt = Attempt(
            lambda: calls.speak(model, input, options), Budget(budget_ms, streamed=True), fallback, metadata
        )
        yield from self._stream(attempt, calls.sound_reader(options))

    def detect(
        self,
        model: str,
        image: Media,
        *,
        threshold: float | None = None,
        camera: str | None = None,
        budget_ms: float | None = None,
        fallback: Callable[[], T] | None = None,
        metadata: calls.Metadata | None = None,
    ) -> list[Detection] | T:
        """The objects in `image`, the surest first. It is a path, the bytes of a file, or an array of pixels."""
        return self._ask(lambda: calls.detect(model, image, threshold, camera), budget_ms, fallback, metadata)

    def segment(
        self,
        model: str,
        image: Media,
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], T] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.SegmentOptions],
    ) -> list[Mask] | T:
        """One mask for the object that `points` mark, or one for each of `boxes`; with neither, the whole scene's."""
        return self._ask(lambda: calls.segment(model, image, options), budget_ms, fallback, metadata)

    def depth(
        self,
        model: str,
        image: Media,
        *,
        camera: str | None = None,
        budget_ms: float | None = None,
        fallback: Callable[[], T] | None = None,
        metadata: calls.Metadata | None = None,
    ) -> DepthMap | T:
        """The depth of each pixel of `image`, in the model's own units."""
        return self._ask(lambda: calls.depth(model, image, camera), budget_ms, fallback, metadata)

    def act(
        self,
        model: str,
        task: str | None,
        state: Iterable[float],
        images: Mapping[str, Media],
        *,
        budget_ms: float | None = None,
        fallback: Callable[[], T] | None = None,
        metadata: calls.Metadata | None = None,
        **options: Unpack[calls.ActOptions],
    ) -> Actions | T:
        """A chunk of actions, in the robot's units. `ControlLoop` turns chunks into one action a tick."""
        return self._ask(lambda: calls.act(model, task, state, images, options), budget_ms, fallback, metadata)

    def close(self) -> None:
        self._wait(self._service.close())
        self._service.reporter.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect(self) -> None:
        self._process = os.getpid()
        self._service, self._loop = Service(*self._settings), loop_of(self._process)

    def _ask(
        self,
        make_call: Callable[[], calls.PreparedRequest[R]],
        budget_ms: float | None,
        fallback: Callable[[], T] | None,
        metadata: calls.Metadata | None,
    ) -> R | T:
        attempt = Attempt(make_call, Budget(budget_ms), fallback, metadata)
        try:
            return attempt.result(self._post(attempt))
        except (SubstrateError, TimeoutError) as error:
            return attempt.give_up(error, self._service.reporter.report)

    def _stream(self, attempt: Attempt[Any, Any], reader: Reader[R]) -> Iterator[R]:
        try:
            response = self._post(attempt)
        except (SubstrateError, TimeoutError) as error:
            yield from as_pieces(attempt.give_up(error, self._service.reporter.report))
            return
        yield from self._each(self._service.pieces(response, reader))

    def _each(self, pieces: AsyncGenerator[R]) -> Generator[R]:
        try:
            while (piece := self._wait(_next(pieces))) is not None:
                yield piece
        except GeneratorExit:
            asyncio.run_coroutine_threadsafe(pieces.aclose(), self._loop)
            raise

    def _follow_fork(self) -> None:
        if self._process != os.getpid():  # a fork has the parent's sockets, and none of its threads
            self._connect()

    def _post(self, attempt: Attempt[Any, Any]) -> httpx.Response:
        self._follow_fork()
        try:
            return self._wait(self._service.post(attempt), attempt.left_s)
        except TimeoutError:
            asyncio.run_coroutine_threadsafe(self._service.abandon(attempt), self._loop)
            raise

    def _wait(self, work: Coroutine[Any, Any, T], timeout_s: float | None = None) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result(timeout_s)
        finally:
            future.cancel()


async def _next(pieces: AsyncGenerator[R]) -> R | None:
    return await anext(pieces, None)
