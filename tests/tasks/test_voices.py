"""Finding the speech in a recording, and cutting it into windows."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from substrate.tasks.transcribe.layout import Layout
from substrate.tasks.transcribe.voice import CHUNK, Silero, VoiceDetector
from tests.support.media import CARDS, READINGS, bursts, noise, samples_of

# In a process of its own, since importing the package changes PyTorch's number of threads.
THEIRS = """
import sys, numpy, silero_vad, torch
samples = torch.from_numpy(numpy.frombuffer(sys.stdin.buffer.read(), "f").copy())
sys.stdout.buffer.write(silero_vad.load_silero_vad().audio_forward(samples, 16000).numpy().tobytes())
"""


def floats(*parts):
    return (np.concatenate(parts) / 32768).astype(np.float32)


def test_the_network_gives_the_probabilities_of_its_makers_own_code():
    samples = floats(samples_of(READINGS[1]), noise(1), samples_of(CARDS[4]) // 50)[: 200 * CHUNK]
    theirs = subprocess.check_output([sys.executable, "-c", THEIRS], input=samples.tobytes())
    ours = Silero().hear(sliding_window_view(np.pad(samples, (64, 0)), 64 + CHUNK)[::CHUNK])
    np.testing.assert_allclose(ours, np.frombuffer(theirs, "f"), atol=1e-4)
    assert ours.min() < 0.1 < 0.9 < ours.max()


def test_a_stream_gets_the_same_probabilities_however_it_is_cut():
    samples, detector = floats(samples_of(READINGS[1])), VoiceDetector()
    pieces = [detector.add(piece) for piece in np.split(samples, [0, 1, 511, 512, 700, 20_000, 20_160])]
    assert list(map(len, pieces[:5])) == [0, 0, 0, 1, 0]
    np.testing.assert_allclose(np.concatenate(pieces), VoiceDetector().add(samples), atol=1e-4)


@pytest.mark.parametrize("gain", [1e-4, 1e-2, 1, 32768])
def test_speech_is_found_and_noise_is_not_at_any_level(gain):
    chances = VoiceDetector().add(floats(bursts(4), samples_of(READINGS[4])) * gain)
    assert chances[:120].max() < 0.5
    assert np.mean(chances[145:215] > 0.5) > 0.95


def layout_of(*stretches):
    """Of pairs: so many chunks without speech, and so many with it. Also gives each frame's truth."""
    chances = np.repeat([0.0, 1.0] * len(stretches) + [0.0], [*np.ravel(stretches), 1])
    voiced = chances[np.arange((len(chances) - 1) * CHUNK // 160) * 160 // CHUNK] > 0
    frames = np.repeat(np.where(np.r_[voiced, [False] * 2], 0, -10).astype("f")[:, None], 8, axis=1)
    return Layout.of(frames, chances, len(voiced), 3000), voiced


def cuts_of(layout, reach=3000):
    cuts = []
    while cut := layout.cut(cuts[-1].frames.stop if cuts else 0, reach):
        cuts.append(cut)
    return cuts


STRETCHES = st.tuples(st.integers(0, 40) | st.integers(0, 1500), st.integers(4, 200) | st.integers(4, 2500))


@given(st.lists(STRETCHES, min_size=1, max_size=12), st.sampled_from([400, 1500, 3000]))
def test_all_speech_is_in_exactly_one_window(stretches, reach):
    layout, voiced = layout_of(*stretches)
    times_heard = np.zeros(len(voiced), int)
    for cut in cuts_of(layout, reach):
        assert 0 < len(cut.frames) <= reach
        assert np.isfinite(layout.gains(cut.frames)).all()
        times_heard[cut.frames] += 1
    assert times_heard.max() == 1
    assert times_heard[voiced].all()


@given(st.lists(st.tuples(st.integers(10, 100), st.integers(10, 250)), min_size=1, max_size=40))
def test_windows_end_in_pauses(stretches):
    layout, voiced = layout_of(*stretches)
    cuts = cuts_of(layout)
    assert not any(voiced[cut.frames.stop] or cut.severed for cut in cuts[:-1])
    assert layout.after(0) == (len(cuts), sum(len(cut.frames) for cut in cuts))
