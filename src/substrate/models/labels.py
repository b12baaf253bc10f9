"""What a classifier's config says of its head."""

from typing import Annotated, Literal

import msgspec

_MAX_LABELS = 100_000


class Head(msgspec.Struct, frozen=True, kw_only=True):
    architectures: list[str] | None = None
    id2label: Annotated[dict[str, str], msgspec.Meta(max_length=_MAX_LABELS)] | None = None
    num_labels: Annotated[int, msgspec.Meta(ge=1, le=_MAX_LABELS)] = 2
    problem_type: Literal["regression", "single_label_classification", "multi_label_classification"] | None = None

    @property
    def task(self) -> str:
        """As in transformers' names, such as TokenClassification; or "" for a model with no head."""
        return (self.architectures or [""])[0].partition("For")[2]

    @property
    def labels(self) -> list[str]:
        named = self.id2label or {}
        return [named.get(str(index), f"LABEL_{index}") for index in range(len(named) or self.num_labels)]
