"""Words before a turn has ended: which of them are safe to send, and when the device may be asked for them."""

import asyncio
import contextlib
import difflib
import re
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese go by characters
_WORD = re.compile(rf"\s*(?:[{_UNSPACED}]|[^\s{_UNSPACED}]+)")


class LocalAgreement:
    """One turn's deltas. A word is sent once two hearings in a row have it, and is never taken back."""

    def __init__(self) -> None:
        self.sent: list[str] = []
        self._last: list[str] = []

    def add(self, text: str) -> str:
        """A hearing's last word may have been cut, so it does not count."""
        words = _WORD.findall(text)[:-1]
        before, now, self._last = self._unsent(self._last), self._unsent(words), words
        count = next((n for n, (a, b) in enumerate(zip(before, now, strict=False)) if a != b), len(before))
        self.sent += now[:count]
        return "".join(now[:count])

    def finish(self, text: str) -> str:
        return "".join(self._unsent(_WORD.findall(text)))

    def _unsent(self, words: list[str]) -> list[str]:
        """A later hearing may spell or count the sent words differently."""
        sent, heard = ([word.strip(" ,.?!").lower() for word in each] for each in (self.sent, words))
        blocks = difflib.SequenceMatcher(None, sent, heard[: len(sent) + 3], autojunk=False).get_matching_blocks()
        in_sent, in_heard, _ = blocks[-2] if len(blocks) > 1 else (0, 0, 0)
        return words[in_heard + len(sent) - in_sent :]


class Hearings:
    """A server's partial hearings. A model has one at a time, and none while it has a final to compute: without a
    budget, the scheduler could not tell the two apart."""

    def __init__(self) -> None:
        self._partials: dict[str, asyncio.Task[None]] = {}
        self._finals = Counter[str]()

    def start_partial(self, model: str, hear: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None] | None:
        if self._finals[model] or model in self._partials:
            return None
        self._partials[model] = task = asyncio.create_task(hear())
        task.add_done_callback(lambda _: self._partials.pop(model))
        return task

    @contextlib.contextmanager
    def final(self, model: str) -> Iterator[None]:
        if partial := self._partials.get(model):
            partial.cancel()
        self._finals[model] += 1
        try:
            yield
        finally:
            self._finals -= Counter([model])
