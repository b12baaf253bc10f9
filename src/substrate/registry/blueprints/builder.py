"""Downloads, copies, compiles and packs in a child process, whose work the server then finds in place.

There it holds neither the server's GIL nor its memory, gives way to requests, and can be stopped at once.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import msgspec

from substrate.core.children import child_environment
from substrate.core.errors import SetupError
from substrate.core.faults import log_to_standard_error
from substrate.core.progress import NotBuiltError, Progress, from_caches_only, silent
from substrate.core.threads import in_thread
from substrate.registry.blueprints.sources import Source
from substrate.registry.places import keep

T = TypeVar("T")


class _Failure(msgspec.Struct):
    message: str
    code: str


_Line = tuple[str, float] | _Failure  # of the child's output: its progress, or its error


@dataclass(frozen=True)
class Work:
    """What a child does with a source."""

    source: Source
    builds: bool = True  # or else it only reads, which may take a download
    copies: bytes = b""  # with this folder, it only makes a copy there

    def do(self, progress: Progress) -> None:
        if self.copies:
            keep(self.source.place, Path(os.fsdecode(self.copies)), progress)
            return
        blueprint = self.source.read(progress)
        if self.builds:
            blueprint.build(progress)


async def after_building(step: Callable[[], T], work: Work, progress: Progress, gently: bool) -> T:
    """Runs a step in a thread. If that needs slow work, a child does it first."""

    def quickly() -> T:
        with from_caches_only():
            return step()

    with contextlib.suppress(NotBuiltError):
        return await in_thread(quickly)
    await _build_in_child(work, progress, gently)
    try:
        return await in_thread(quickly)
    except NotBuiltError:
        raise SetupError(f"{work.source.place} changed while it was being read; add it once it is whole") from None


async def build_again(source: Source) -> None:
    """For a model that was built before: repeats its checks, and replaces those of its files that are damaged."""
    earlier = msgspec.structs.replace(source, newest=False)
    await after_building(lambda: earlier.read().build(silent), Work(earlier), silent, gently=False)


async def _build_in_child(work: Work, progress: Progress, gently: bool) -> None:
    child = subprocess.Popen(  # noqa: ASYNC220  (the event loop's own way would copy this process first)
        [sys.executable, "-P", "-m", __name__],
        env=child_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        process_group=0,  # but no session of its own, which Linux would give an equal share however nice it is
    )
    try:
        if gently:
            os.setpriority(os.PRIO_PGRP, child.pid, 19)
        await in_thread(lambda: _follow(child, work, progress))
    finally:
        if child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGTERM)


def _follow(child: subprocess.Popen[bytes], work: Work, progress: Progress) -> None:
    source, failure = work.source, None
    with child:
        assert child.stdin and child.stdout
        placeless = replace(work, source=msgspec.structs.replace(source, place=""))  # a path need not be UTF-8
        child.stdin.write(msgspec.msgpack.encode((os.fsencode(source.place), placeless)))
        child.stdin.close()
        for line in child.stdout:
            if isinstance(said := msgspec.json.decode(line, type=_Line), _Failure):
                failure = said
            else:
                progress(*said)
    if failure:
        raise SetupError(failure.message, code=failure.code)
    if child.returncode:
        raise SetupError(f"{source.place} could not be built: its process ended with {child.returncode}")


def _main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that half-written files are removed
    log_to_standard_error()
    place, work = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=tuple[bytes, Work])

    def say(line: _Line) -> None:
        os.write(1, msgspec.json.encode(line) + b"\n")

    def progress(activity: str, fraction: float) -> None:
        say((activity, fraction))

    try:
        replace(work, source=msgspec.structs.replace(work.source, place=os.fsdecode(place))).do(progress)
    except SetupError as error:
        say(_Failure(error.message.encode(errors="backslashreplace").decode(), error.code))
        sys.exit(1)


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):  # the server has gone
        _main()
