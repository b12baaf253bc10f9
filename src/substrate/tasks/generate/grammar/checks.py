"""Checks a whole answer against what its grammar could not enforce.

A caller's pattern can backtrack for years, and its references can take as long or overflow a stack. So the check runs
in a child process, which is ended if it takes too long. One that is idle is kept for the next check, and ends with the
server, when its input closes.
"""

import contextlib
import json
import queue
import subprocess
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from substrate.core.children import child_environment
from substrate.core.errors import mismatch
from substrate.core.generation import Delta, join_deltas
from substrate.core.requests import Usage
from substrate.tasks.contract import Finish
from substrate.tasks.generate.grammar import checker
from substrate.tasks.generate.grammar.limits import SchemaCounts, SchemaError
from substrate.tasks.generate.grammar.schemas import normalised
from substrate.tasks.generate.reply import Form
from substrate.tasks.resources import in_background

_idle: queue.LifoQueue[subprocess.Popen[bytes]] = queue.LifoQueue(4)


def check_answer(what: str, schema: str, text: str) -> None:
    try:
        keyword = _ask(schema, text)
    except SchemaError as error:
        raise mismatch(what, str(error)) from None
    if keyword:
        raise mismatch(what, f"it fails `{keyword}`, which can be checked only once it is whole")


@dataclass
class Endings:
    """Holds back the last delta of each choice until it is checked. So no wrong answer looks whole."""

    _schemas: dict[str, str]
    _resumed: list[int]  # for each choice, how many of its deltas the caller has had from another node

    def __post_init__(self) -> None:
        self._said = defaultdict[int, list[Delta]](list)

    @staticmethod
    def for_form(form: Form | None, resumed: Sequence[Sequence[int]]) -> Finish | None:
        return Endings(form.checked_schemas, list(map(len, resumed))) if form and form.checked_schemas else None

    async def __call__(self, deltas: list[Delta], _: Usage) -> AsyncIterator[Delta]:
        for delta in deltas:
            self._said[delta.choice].append(delta)
            if self._resumed and len(self._said[delta.choice]) <= self._resumed[delta.choice]:
                continue
            if delta.finish_reason in ("stop", "tool_calls"):
                (whole,) = join_deltas(self._said.pop(delta.choice))
                calls = [(f"a call of {call.name}", call.name or "", call.arguments) for call in whole.calls]
                for what, name, text in calls or [("the answer", "", whole.text)]:
                    if schema := self._schemas.get(name):
                        await in_background(check_answer, what, schema, text)
            yield delta


def check_unguided(what: str, schema: str, text: str) -> None:
    """Of a text that no grammar of ours has shaped, against a schema as its caller wrote it."""
    try:
        json.loads(text)
        schema = json.dumps(normalised(schema, SchemaCounts(), lenient=True))
    except (ValueError, RecursionError):
        raise mismatch(what, "it is not JSON") from None
    except SchemaError as error:
        raise mismatch(what, str(error)) from None
    check_answer(what, schema, text)


def check_schema(schema: str) -> None:
    """That answers can be checked against it. Like a check, this blocks."""
    if keyword := _ask(schema, None):
        raise SchemaError("a pattern in it is no valid regex" if keyword == "format" else f"see its `{keyword}`")


def _ask(schema: str, text: str | None) -> str | None:
    """The keyword that fails."""
    child = _take_child()
    assert child.stdin and child.stdout
    line = b""
    with contextlib.suppress(BrokenPipeError):
        child.stdin.write(json.dumps([schema, text]).encode() + b"\n")
        child.stdin.flush()
        line = child.stdout.readline()
    if not line:
        child.communicate()
        raise SchemaError(f"it is too complex to check in {checker.CPU_LIMIT_S:g} s")
    try:
        _idle.put_nowait(child)
    except queue.Full:
        child.communicate()
    keyword: str | None = json.loads(line)
    return keyword


def _take_child() -> subprocess.Popen[bytes]:
    with contextlib.suppress(queue.Empty):
        while (child := _idle.get_nowait()).poll() is not None:
            child.communicate()
        return child
    return subprocess.Popen(
        [sys.executable, "-P", checker.__file__],
        env=child_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # a traceback could quote the answer
        process_group=0,  # Ctrl-C is for the server, which lets running requests finish
    )
