import io
import wave

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from substrate.core.errors import RequestError
from substrate.tasks.media.recordings import MAX_DURATION_S, Recording
from substrate.tasks.transcribe.spectrogram import Spectrogram, as_window, mel_filters
from tests.support.damage import overwritten
from tests.support.media import READINGS, bursts, recorded, samples_of

FILES = [recorded(bursts(1), *kind) for kind in [(), ("mp3", "mp3"), ("webm", "libopus", 48000), ("mp4", "aac")]]


def seconds_in(file):
    return sum(map(len, Recording(file).blocks(16000))) / 16000


@pytest.mark.parametrize("kind", [("flac", "flac"), ("matroska", "flac")])
def test_a_small_file_of_hours_is_refused_before_it_is_decoded(kind):
    file = recorded(np.zeros((MAX_DURATION_S + 60) * 1000, np.int16), *kind, rate=1000, given_rate=1000, live="1")
    assert len(file) < 2**20
    with pytest.raises(RequestError, match="90 minutes"):
        Recording(file)


def test_the_limit_holds_when_the_packets_lie_about_their_length(monkeypatch):
    recording = Recording(recorded(bursts(5)))
    monkeypatch.setattr("substrate.tasks.media.recordings.MAX_DURATION_S", 2)
    with pytest.raises(RequestError, match="longer than"):
        list(recording.blocks(16000))


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    (tmp_path / "private.wav").write_bytes(FILES[0])
    monkeypatch.chdir(tmp_path)
    hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{tmp_path}/private.wav\n#EXT-X-ENDLIST\n"
    for playlist in ("ffconcat version 1.0\nfile private.wav\n", hls):
        with pytest.raises(RequestError, match="not audio"):
            Recording(playlist.encode())


def test_recordings_cut_short_or_joined_keep_what_they_hold():
    for kind in [(), ("mp3", "mp3"), ("webm", "libopus", 48000)]:
        file = recorded(bursts(20), *kind)
        assert seconds_in(file[: len(file) // 2 + 1]) == pytest.approx(10, abs=1)
    joined = [recorded(bursts(3), "mp3", "mp3", *shape, write_xing="0") for shape in [(44100, "stereo"), (22050,)]]
    assert seconds_in(b"".join(joined)) == pytest.approx(6, abs=0.3)


@given(st.sampled_from(range(len(FILES))), st.floats(0, 1), st.binary(max_size=40))
def test_a_damaged_file_is_read_or_refused(kind, where, damage):
    file = FILES[kind]
    at = int(where**3 * len(file))
    try:
        assert seconds_in(file[:at] + damage + file[at + 20 :]) <= MAX_DURATION_S
    except RequestError as error:
        assert error.code == "invalid_audio"


@pytest.fixture(scope="module")
def short_files():
    kinds = [(), ("flac", "flac"), ("mp3", "mp3"), ("mp4", "aac"), ("ogg", "libopus"), ("webm", "libopus")]
    kinds += [("aiff", "pcm_s16be"), ("caf", "pcm_s16le"), ("au", "pcm_mulaw"), ("avi", "mp3"), ("mpegts", "aac")]
    return [recorded(bursts(0.3), *kind) for kind in kinds]


@given(st.data())
def test_whatever_its_header_says_a_recording_is_refused_or_gives_a_finite_spectrogram(short_files, data):
    file, spectrogram = data.draw(st.sampled_from(short_files).flatmap(overwritten)), Spectrogram(mel_filters(8))
    try:
        for block in (recording := Recording(file)).blocks(16_000):
            spectrogram.add(block)
    except RequestError as error:
        assert error.code == "invalid_audio"
    else:
        assert 0 <= recording.duration_s <= MAX_DURATION_S + 1
        assert np.isfinite(spectrogram.finish()).all()


@pytest.mark.parametrize("bands", [80, 128])
def test_the_spectrogram_is_transformers_however_the_samples_arrive(bands):
    samples, spectrogram = samples_of(READINGS[0]), Spectrogram(mel_filters(bands))
    for block in np.split(samples, [1000, 1001, 1100, 50_000]):
        spectrogram.add(block)
    expected = transformers.WhisperFeatureExtractor(bands)(samples / 32768, sampling_rate=16000).input_features[0]
    np.testing.assert_allclose(as_window(spectrogram.finish(), 3000), expected.T, atol=2e-4)


@pytest.mark.parametrize("channels", [2, 4, 6, 8, 9, 16])
def test_every_microphone_of_an_array_is_heard(channels):
    for channel in range(channels):
        samples = np.zeros((8000, channels), np.int16)
        samples[:, channel] = 1000 * channels
        with wave.open(file := io.BytesIO(), "wb") as output:
            output.setparams((channels, 2, 8000, 0, "NONE", ""))
            output.writeframes(samples.tobytes())
        heard = np.concatenate(list(Recording(file.getvalue()).blocks(16000)))
        assert (len(heard), heard[8000]) == pytest.approx((16000, 1000), abs=2)
