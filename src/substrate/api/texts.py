"""The fields that embedding, reranking and classifying share."""

from typing import Annotated, Literal

from msgspec import Meta

from substrate.api.calls import CallParameters

MAX_TEXTS = 4096

# Other servers' fields that would change the answer on these routes, with the values at which they would not.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "add_special_tokens": (True,),
    "padding": ("do_not_pad",),
    "texts": (),
    **dict.fromkeys(("chat_template_kwargs", "mm_processor_kwargs", "media_io_kwargs", "options"), ({},)),
}


class TextParameters(CallParameters, kw_only=True):
    truncate: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None  # vLLM's; -1 is the model's length
    truncation: bool | None = None  # Jina's
    truncation_side: Literal["left", "right"] | None = None  # vLLM's
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None  # TEI's

    @property
    def keep_end(self) -> bool:
        return (self.truncation_side or self.truncation_direction) in ("left", "Left")

    @property
    def truncate_to(self) -> int | None:
        if self.truncate_prompt_tokens and self.truncate_prompt_tokens > 0:
            return self.truncate_prompt_tokens
        truncate = self.truncate if self.truncation is None else self.truncation  # the alias wins over a default
        return 2**31 if truncate or self.truncate_prompt_tokens else None
