"""The kinds of work, and what their requests have in common."""

import base64
import contextlib
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar

Kind = Literal[
    "generate", "embed", "rerank", "classify", "transcribe", "speak", "detect", "segment", "depth", "infer", "act"
]
Work = Kind | Literal["tokenize"]  # no model is of this last kind, and any that reads text does it

ROUTES: dict[Kind, str] = {
    "generate": "/v1/chat/completions",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "classify": "/v1/classify",
    "transcribe": "/v1/audio/transcriptions",
    "speak": "/v1/audio/speech",
    "detect": "/v1/vision/detect",
    "segment": "/v1/vision/segment",
    "depth": "/v1/vision/depth",
    "infer": "/v2/models/NAME/infer",
    "act": "/v1/act",
}

TEXT_KINDS: tuple[Kind, ...] = "generate", "embed", "rerank", "classify"  # whose models may have a tokenizer
MAX_BODY_BYTES = 64 * 2**20
MAX_TOKEN_CHARACTERS = 1024  # no vocabulary has a longer token
IMAGE_TYPES = {"iVBO": "png", "/9j/": "jpeg", "R0lG": "gif", "UklG": "webp"}  # by how their base64 begins
_SLICE = 2**16  # of base64. Decoding holds the GIL, and the event loop gets it between two slices

Event = TypeVar("Event")


def does(kind: Kind, work: str) -> bool:
    return kind == work or (work == "tokenize" and kind in TEXT_KINDS)


@dataclass(frozen=True, slots=True)
class Image:
    source: str | bytes  # a URL or base64; or the file itself
    detail: Literal["auto", "low", "high"] = "auto"

    def as_file(self) -> "Image":
        """If it is sound base64, or a data: URL whose media type the file itself tells, since an upstream needs it."""
        if not isinstance(self.source, str):
            return self
        head, _, start = self.source[:50].partition(";base64,")
        kind = IMAGE_TYPES.get(start[:4])
        if ":" not in head or (kind and head in (f"data:image/{kind}", "data:image/*")):
            with contextlib.suppress(ValueError):
                return replace(self, source=from_base64(self.source) or self.source)
        return self


def from_base64(text: str) -> bytes:
    """It may be a data: URL. The words of a ValueError follow the image's name."""
    start = text.find(",") + 1 if text[:5].lower() == "data:" else None
    if start is not None and not text[:start].lower().endswith(";base64,"):
        raise ValueError("is a data: URL that is not in base64")
    file, rest = io.BytesIO(), ""
    try:
        for at in range(start or 0, len(text), _SLICE):
            rest += "".join(text[at : at + _SLICE].split())
            whole = len(rest) // 4 * 4
            file.write(base64.urlsafe_b64decode(rest[:whole]))
            rest = rest[whole:]
        file.write(base64.urlsafe_b64decode(rest + "=="))
    except ValueError:
        raise ValueError("is neither a data: URL nor base64") from None
    return file.getvalue()


@dataclass(frozen=True)
class Request(Generic[Event]):
    """Its answer is a series of `Event`s."""

    kind: ClassVar[Work]
    images_param: ClassVar[str] = "image"  # the field that an error about one of its images names

    model: str

    @property
    def camera_or_robot(self) -> str | None:
        """A newer request from the same one replaces this one, if no step has begun on it."""
        return None

    @property
    def is_live(self) -> bool:
        """Whether the world moves on while it is computed, so that even without a budget it should not wait long."""
        return bool(self.camera_or_robot)

    @property
    def forecast_key(self) -> int | None:
        """If it sets no limit on its answer's length: a hash that requests with similar answers have in common."""
        return None

    @property
    def must_be_whole(self) -> bool:
        """Whether the first part of its answer is of no use."""
        return True

    @property
    def prefix_salt(self) -> str:
        """The request shares cached prefixes only with those of its tenant that have the same salt."""
        return ""

    @property
    def images(self) -> list[Image]:
        return []

    def with_images(self, change: Callable[[Image], Image]) -> Self:
        return self

    def output_tokens(self, forecast: int) -> int:
        """The tokens that it asks to have generated. `forecast` stands in for a limit that it does not set."""
        return 0

    def bytes_of(self, event: Event) -> int:
        """What keeping one takes, if that is far more than the request does."""
        return 0

    def check_size(self, context: int) -> None:
        """Refuses, by lengths alone, a text that can never fit a model with so many positions. 0 is any number."""

    def without_soft_limit(self, defaults: Mapping[str, Any]) -> Self | None:
        """The request to try next if its limit on the answer's length does not fit the context, and may give way."""
        return None

    def lighter(self) -> Self | None:
        """What the caller would take instead, if this cannot be done within its budget."""
        return None


@dataclass(slots=True)
class Usage:
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0

    def counts(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("input_tokens", "output_tokens", "cached_tokens")}
