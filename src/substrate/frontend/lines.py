"""Keeps a robot from waiting behind its own stale observations: a request replaces those before it in its line."""

import itertools
from typing import Any

from substrate.core.errors import SUPERSEDED, SubstrateError
from substrate.engine.loop import Worker
from substrate.frontend.call import Call


class Lines:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._lines: dict[Call[Any], tuple[str, str, str]] = {}  # oldest first: each one's tenant, model and line

    def join(self, answer: Call[Any], tenant: str, model: str, line: str | None) -> None:
        if line:
            self._lines[answer] = tenant, model, line

    def leave(self, answer: Call[Any]) -> None:
        self._lines.pop(answer, None)

    def replace_older(self, newest: Call[Any], spare_one: bool) -> None:
        """Until the newest has been decoded, one that is being read is spared. Or, with observations that come faster
        than they are decoded, none would ever run."""
        if not (line := self._lines.get(newest)) or newest.error:
            return
        worker, older = self._worker, itertools.takewhile(lambda answer: answer is not newest, self._lines)
        waiting = [each for each in older if self._lines[each] == line and not (each.error or each.has_begun)]
        spared = next((each for each in waiting if spare_one and not worker.has_accepted(each)), None)
        for answer in waiting:
            if answer is not spared:
                message = "a newer observation from the same robot has replaced this one"
                worker.cancel(answer, SubstrateError(message, status=409, code=SUPERSEDED))
