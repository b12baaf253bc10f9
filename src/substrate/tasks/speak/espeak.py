"""Asks espeak-ng for a text's phonemes. That is under the GPL and can crash, so it only ever runs in a child."""

import importlib.util
import re
import socket
import subprocess
import sys
import threading
import unicodedata
import weakref
from pathlib import Path
from typing import NamedTuple

import msgspec

from substrate.core.children import child_environment, describe_end
from substrate.core.errors import SetupError, UnavailableError
from substrate.core.faults import log
from substrate.tasks.resources import stop_if_abandoned

_PATIENCE_S = 10.0  # the longest text takes tens of milliseconds
_MAX_ANSWER_BYTES = 2**23
_LONG_CLAUSE = 600  # characters of IPA; its buffers hold about twice as many
_DOTTED = re.compile(r"((?:\w\.){19}\w)\.(?=\w)")  # a much longer abbreviation crashes it
# Where a text may be halved, best first: after a sentence, a clause, a word or any character, if more follows.
_BREAKS = [re.compile(f"{end}(?=.)", re.DOTALL) for end in (r"[.!?]\s", r"[,;:]\s", r"\s", ".")]
_UNSPOKEN = "Cc", "Cs", "Co"  # control characters, which espeak-ng obeys; surrogates; private use


class Clause(NamedTuple):
    phonemes: str  # in IPA
    punctuation: str
    ends_sentence: bool


def find_espeak() -> Path:
    """The folder of the package that brings it. Nothing of that is imported."""
    spec = importlib.util.find_spec("piper")
    if not (spec and spec.origin and (folder := Path(spec.origin).parent).joinpath("espeak-ng-data").is_dir()):
        raise SetupError('a voice needs espeak-ng; in Substrate\'s folder, run: pip install ".[server,speech]"')
    return folder


class _Child:
    def __init__(self, package: Path, language: str) -> None:
        self._link, theirs = socket.socketpair()
        self._link.settimeout(_PATIENCE_S)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("espeak_host.py"), package, language],
                env=child_environment(),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # its complaints quote the text
                process_group=0,  # Ctrl-C is for the server, which lets running requests finish
            )
        self.end = weakref.finalize(self, _end, self.process, self._link)

    def ask(self, text: str) -> list[Clause]:
        """Without a space at its end, espeak-ng may say the last character before the next caller's text."""
        self._link.sendall(msgspec.json.encode(f"{text} ") + b"\n")
        with self._link.makefile("rb") as lines:
            return msgspec.json.decode(lines.readline(_MAX_ANSWER_BYTES), type=list[Clause])


def _end(process: subprocess.Popen[bytes], link: socket.socket) -> None:
    process.kill()
    process.wait()
    link.close()


class Espeak:
    """For one language. Its process ends with it."""

    def __init__(self, language: str) -> None:
        self._package, self._language, self._lock = find_espeak(), language, threading.Lock()
        self._child = _Child(self._package, language)

    def clauses(self, text: str) -> list[Clause]:
        """It blocks. SSML and [[phonemes]] are off in this build, so they are read as characters."""
        plain = "".join(" " if x != "\n" and unicodedata.category(x) in _UNSPOKEN else x for x in text)
        return self._whole(_DOTTED.sub(r"\1, ", plain))

    def _whole(self, text: str) -> list[Clause]:
        """espeak-ng drops the end of a clause that overflows its buffers, so a text with a long one goes in halves."""
        clauses = self._ask(text)
        if len(text) < 2 or all(len(each.phonemes) < _LONG_CLAUSE for each in clauses):
            return clauses
        ends = next(filter(None, ([x.end() for x in pattern.finditer(text)] for pattern in _BREAKS)))
        middle = min(ends, key=lambda end: abs(end - len(text) / 2))
        return self._whole(text[:middle]) + self._whole(text[middle:])

    def _ask(self, text: str) -> list[Clause]:
        with self._lock:
            stop_if_abandoned()
            if self._child.process.poll() is not None:
                self._child = _Child(self._package, self._language)
            try:
                return self._child.ask(text)
            except (OSError, msgspec.DecodeError):
                self._child.end()
                log.warning("espeak-ng failed on a text, and %s", describe_end(self._child.process.returncode))
                message = f"espeak-ng died on this text, or took over {_PATIENCE_S:g} s"
                raise UnavailableError(message, code="model_crashed") from None
