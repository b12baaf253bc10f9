"""Piper's own package in one process. For each line of text, it prints the milliseconds to the first sound."""

import sys
import time

from piper import PiperVoice

voice = PiperVoice.load(sys.argv[1])
for text in sys.stdin:
    started = time.perf_counter()
    assert next(iter(voice.synthesize(text.strip()))).audio_int16_bytes
    print(1000 * (time.perf_counter() - started), flush=True)
