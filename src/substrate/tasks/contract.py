"""What a kind of work offers the front end. Its other half, in the engine, is an `EngineModel`."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from substrate.backends.contract import Loadable, Program
from substrate.backends.onnx.messages import Signature
from substrate.compiler.plan import Plan
from substrate.core.errors import RequestError
from substrate.core.requests import Kind, Usage
from substrate.core.tokenizing import Tokenized, TokenizeRequest
from substrate.ipc.parcels import Parcel, Recipe

# Turns the next outputs of a request's jobs into its events, and may count its output tokens.
Finish = Callable[[list[Any], Usage], AsyncIterator[Any]]


@dataclass(frozen=True, slots=True)
class Programs:
    """A model's compiled programs: what is known of them here, and how an engine opens them."""

    plans: Sequence[Plan]
    recipe: Recipe[Sequence[Program]]


@dataclass(frozen=True, slots=True)
class Prepared:
    """A request that is ready for an engine."""

    inputs: Parcel  # of its `EngineModel.Inputs`
    input_tokens: int
    tokens_to_write: tuple[int, int] = 0, 0  # that an acceptable answer has, and at most; its key's limits hold them
    finish: Finish | None = None  # without it, the outputs are the events
    lease: object = None  # on the memory that the inputs take, which is kept until the request ends


class Caller(Protocol):
    @property
    def scope(self) -> bytes:
        """It shares cached prefixes only with callers of the same."""

    @property
    def is_waiting(self) -> bool:
        """False once it has been given an error, as when it is replaced."""

    async def foresee(self, sketch: Prepared) -> None:
        """Raises the refusal that the request would get. The sketch lacks only what is slow to make."""


class Model(ABC):
    kind: Kind
    Output: Any  # the type of what its jobs emit
    version: str  # changes whenever the weights do
    context = 0
    in_engine: Recipe[Loadable]

    @abstractmethod
    async def prepare(self, request: Any, caller: Caller) -> Prepared:
        """Checks a request of its own kind, and turns it into tokens and arrays."""

    async def tokenize(self, request: TokenizeRequest) -> Tokenized:
        raise RequestError(f"{request.model} reads no text", code="wrong_kind_of_model", param="model")

    def note_loaded(self, signatures: Sequence[Signature]) -> None:
        """An engine has loaded it. These are its ONNX programs'."""
        return

    def allow(self, pages: int) -> None:
        """Its cache in each engine may fill so many."""
        return


def pixel_tokens(width: int, height: int) -> int:
    """What an image counts for with a model that has no tokens: one for each 32 × 32 pixels that the model sees."""
    return -(-width // 32) * -(-height // 32)
