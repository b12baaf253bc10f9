"""Writes segments as SubRip and WebVTT files."""

import html
from collections.abc import Sequence

from substrate.core.transcription import Segment


def srt(segments: Sequence[Segment]) -> str:
    cues = (f"{number}\n{_times(each, ',')}\n{_line(each)}\n\n" for number, each in enumerate(segments, 1))
    return "".join(cues)


def vtt(segments: Sequence[Segment]) -> str:
    cues = (f"{_times(each, '.')}\n{html.escape(_line(each), quote=False)}\n\n" for each in segments)
    return "WEBVTT\n\n" + "".join(cues)


def _line(segment: Segment) -> str:
    """A blank line would end the cue, and an arrow would begin another."""
    return " ".join(segment.text.split()).replace("-->", "→")


def _times(segment: Segment, point: str) -> str:
    def clock(seconds: float) -> str:
        minutes, ms = divmod(round(seconds * 1000), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{ms // 1000:02}{point}{ms % 1000:03}"

    return f"{clock(segment.start_s)} --> {clock(segment.end_s)}"
