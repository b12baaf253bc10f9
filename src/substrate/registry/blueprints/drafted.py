"""A language model together with a smaller one that drafts for it."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from substrate.core.errors import SetupError
from substrate.core.progress import Progress
from substrate.registry.blueprints.contract import Blueprint, Built, Footprint, Sites
from substrate.tasks.contract import Model
from substrate.tasks.generate.model import LanguageModel


@contextlib.contextmanager
def blaming_the_draft() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(f"the draft: {error.message}", param="draft") from error


class DraftedBlueprint(Blueprint):
    def __init__(self, main: Blueprint, draft: Blueprint) -> None:
        with blaming_the_draft():
            drafts_in = draft.text_vocabulary
        if not (drafts_in and main.text_vocabulary):
            raise SetupError("a model and its draft must both be language models", param="draft")
        if not main.text_vocabulary.spells_like(drafts_in):
            raise SetupError("the draft model has another vocabulary; name one of the same family", param="draft")
        self.kind, self.weights, self.context = main.kind, main.weights, main.context
        self._main, self._draft = main, draft
        # Drafts pay only while few streams run. One that finds no room goes on without them.
        self._draft_pages = 2 * draft.footprint().fair_pages

    @property
    def sites(self) -> Sites:
        return self._main.sites

    @property
    def sampling(self) -> Mapping[str, Any]:
        return self._main.sampling

    def footprint(self, built: Built | None = None) -> Footprint:
        main, draft = self._main.footprint(built and self._built[0]), self._draft.footprint(built and self._built[1])
        fixed = main.fixed_bytes + draft.fixed_bytes + self._draft_pages * draft.page_bytes
        return replace(main, fixed_bytes=fixed, mapped_bytes=main.mapped_bytes + draft.mapped_bytes)

    def build(self, progress: Progress) -> Built:
        """The version is the larger model's, since a draft changes no answer."""
        with blaming_the_draft():
            draft = self._draft.build(progress)
        self._built = (main := self._main.build(progress)), draft
        return Built(main.version, {**main.files, **{f"draft-{name}": path for name, path in draft.files.items()}})

    def load(self, built: Built, cache_pages: int) -> Model:
        with blaming_the_draft():
            draft = self._draft.load(self._built[1], self._draft_pages)
        main = self._main.load(self._built[0], cache_pages)
        assert isinstance(main, LanguageModel) and isinstance(draft, LanguageModel)
        main.draft_with(draft)
        return main
