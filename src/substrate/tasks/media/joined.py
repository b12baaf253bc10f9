"""Finds the recordings in a file that holds several end to end, where FFmpeg would stop or stumble after the first."""

import itertools
import re
from collections.abc import Iterator

MAX_PARTS = 2000

# How a file of each format begins. Each is too long to occur in a recording by chance.
_OPENINGS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        rb"RIFF....WAVE",
        rb"FORM....AIF[FC]",
        rb"caff\0\x01\0\0desc",
        rb"\.snd\0\0\0.....\0\0\0",
        rb"fLaC[\0\x80]\0\0\x22",
        rb"#!AMR(?:-WB)?\n",
        rb"\x1a\x45\xdf\xa3.{1,40}?\x42\x82.{1,8}?(?:webm|matroska)",
        rb"\0\0\0.ftyp[ -~]{4}",
        rb"OggS\0\x02\0{8}",
    )
]
_ID3 = re.compile(rb"ID3[\x02-\x04]\0[\0\x10\x20\x40\x80\xc0]([\0-\x7f]{4})")
_MPEG_AUDIO = re.compile(rb"ID3|\xff[\xe0-\xff]")
_CHUNK_NAME = re.compile(rb"[A-Za-z_][\w ]{3}")
_TRAILERS = (b"JUNK", b"LIST", b"id3 ", b"ID3", b"TAG", b"APETAGEX")
_MAX_CHUNKS = 1000
_STRETCH_BYTES, _LONGEST_MATCH = 2**16, 64


def parts_of(file: bytes) -> Iterator[bytes]:
    """Each is a whole file. A file of one recording is not copied."""
    opening = next((each for each in _OPENINGS if each.match(file)), None)
    if not opening:
        yield _without_inner_tags(file) if _MPEG_AUDIO.match(file) else file
        return
    start = 0
    for before, found in itertools.pairwise(_matches(opening, file)):
        # The streams of one link in a chain of Ogg, such as its picture and its sound, open on consecutive pages.
        if not file.startswith(b"OggS") or file.find(b"OggS", before.end()) < found.start():
            yield file[start : found.start()]
            start = found.start()
    yield file[start:]


def _without_inner_tags(file: bytes) -> bytes:
    """Joined MP3s have tags between their frames, and a cover picture in one looks like damaged sound."""
    kept, start = [], 0
    for tag in itertools.islice(_matches(_ID3, file), MAX_PARTS):
        if tag.start() >= max(start, 1):
            kept.append(file[start : tag.start()])
            start = tag.end() + sum(byte << 7 * place for place, byte in enumerate(reversed(tag[1])))
    return b"".join([*kept, file[start:]])


def _matches(pattern: re.Pattern[bytes], file: bytes) -> Iterator[re.Match[bytes]]:
    """A search holds the GIL, so it takes the file a stretch at a time."""
    for start in range(0, len(file), _STRETCH_BYTES):
        stop = start + _STRETCH_BYTES
        yield from (found for found in pattern.finditer(file, start, stop + _LONGEST_MATCH) if found.start() < stop)


def outruns_its_header(wav: bytes) -> bool:
    """Whether samples follow those that a WAV's header counts, as when it was written before the recording ended."""
    at = 12
    for _ in range(_MAX_CHUNKS):
        name, size = wav[at : at + 4], int.from_bytes(wav[at + 4 : at + 8], "little")
        at += 8 + size
        if name == b"data":
            return at + 1 < len(wav) and not any(_is_chunk(wav, start) for start in (at, at + size % 2))
        at += size % 2
    return False


def _is_chunk(wav: bytes, at: int) -> bool:
    fits = at + 8 + int.from_bytes(wav[at + 4 : at + 8], "little") <= len(wav)
    return wav.startswith(_TRAILERS, at) or bool(fits and _CHUNK_NAME.match(wav, at))
