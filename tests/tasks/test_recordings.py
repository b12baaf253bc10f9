import io
import struct
import wave
from fractions import Fraction

import av
import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from substrate.client.media import audio_file
from substrate.core.errors import RequestError
from substrate.tasks.media.joined import MAX_PARTS
from substrate.tasks.media.recordings import MAX_DURATION_S, Recording
from substrate.tasks.transcribe.spectrogram import Spectrogram, as_window, mel_filters
from tests.support.damage import overwritten
from tests.support.media import READINGS, bursts, noise, recorded, samples_of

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
    for block in np.split((samples / 32768).astype("f"), [1000, 1001, 1100, 50_000]):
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
        assert (len(heard), heard[8000] * 32768) == pytest.approx((16000, 1000), abs=2)


def heard(file):
    return np.concatenate(list(Recording(file).blocks(16000)))


def loud_seconds(file):
    """A mark for each second, by the level at its middle."""
    samples = heard(file)
    return "".join(".#"[int(samples[at - 800 : at].std() > 0.01)] for at in range(8000, len(samples), 16000))


@pytest.mark.parametrize("signs", [(1, -1), (1, -0.8), (1, 1, -1, -1), (0, 1, -1), (1, -1) * 16])
def test_channels_that_are_wired_the_other_way_round_do_not_cancel(signs):
    samples = noise(2.5) / 32768
    mixed = heard(audio_file(np.outer(samples, signs), 16000))
    np.testing.assert_allclose(abs(mixed), abs(samples) * np.abs(signs).mean(), atol=1e-6)


def test_floats_are_neither_clipped_nor_rounded_and_what_is_no_number_is_silence():
    samples = np.array([20_000, -1e-6, np.nan, np.inf, 0.5], np.float32)
    np.testing.assert_array_equal(heard(audio_file(samples, 16000)), np.array([20_000, -1e-6, 0, 0, 0.5], np.float32))


@pytest.mark.parametrize("counted", [0, 8000, 8001, 2**32 - 1])
def test_a_wav_is_read_to_its_end_whatever_its_header_counts(counted):
    file = audio_file(noise(2), 16000)
    assert len(heard(file[:40] + struct.pack("<I", counted) + file[44:])) == 32000


@pytest.mark.parametrize("tail", [b"LIST\4\0\0\0INFO", b"cue \4\0\0\0abcd", b"TAG" + b"x" * 125])
def test_what_follows_a_wavs_samples_is_not_sound(tail):
    assert len(heard(audio_file(noise(2), 16000) + tail)) == 32000


@pytest.mark.parametrize(
    "kind",
    [("wav", "pcm_s16le"), ("aiff", "pcm_s16be"), ("caf", "pcm_s16le"), ("au", "pcm_mulaw"), ("flac", "flac"),
     ("ogg", "libopus"), ("ogg", "flac"), ("webm", "libopus"), ("mp4", "aac"), ("adts", "aac"), ("mp3", "mp3")],
    ids="-".join,
)  # fmt: skip
def test_joined_files_are_all_heard_though_their_rates_and_channels_differ(kind):
    shapes = (48000, "stereo"), (16000, "mono"), (24000, "stereo")
    assert loud_seconds(b"".join(recorded(np.r_[noise(1), np.zeros(16000)], *kind, *x) for x in shapes)) == "#.#.#."


@pytest.mark.parametrize(
    "kind", [("wav", "pcm_s16le"), ("flac", "flac"), ("ogg", "libopus"), ("webm", "libopus"), ("mp4", "aac")]
)
def test_the_start_of_another_header_does_not_spoil_a_recording(kind):
    file = recorded(noise(2), *kind)
    for length in range(30, 61, 3):
        assert loud_seconds(file + file[:length]) == "##", length


def test_a_header_may_come_twice_but_a_lost_recording_is_not_passed_over():
    file = recorded(noise(2), "webm", "libopus", live="1")
    header = file[: file.index(b"\x1f\x43\xb6\x75")]  # up to the first cluster
    assert loud_seconds(header + file) == "##"
    for damaged in (header + header, file + header[:60] + bytes(50_000)):
        with pytest.raises(RequestError, match="damaged"):
            heard(damaged)


def test_many_short_mp3s_with_cover_pictures_are_not_taken_for_damage():
    tag = b"ID3\4\0\0\0\0\x40\0" + np.random.default_rng(0).bytes(8192)
    file = (tag + recorded(noise(1), "mp3", "mp3", 44100, id3v2_version="0")) * 12
    assert seconds_in(file) == pytest.approx(12.5, abs=0.5)


def test_too_many_joined_files_are_refused():
    with pytest.raises(RequestError, match="joined end to end"):
        Recording(audio_file(noise(0.01), 16000) * (MAX_PARTS + 1))


def tracks(container, codec, *starts, default=None):
    """Each track has a second of noise at each of its starts, and no packets between them."""
    with av.open(file := io.BytesIO(), "w", format=container) as output:
        streams = [output.add_stream(codec, rate=16000, layout="mono") for _ in starts]
        if default is not None:
            streams[default].disposition = av.stream.Disposition.default
        for stream, seconds in zip(streams, starts, strict=True):
            for at in (second * 16000 + offset for second in seconds for offset in range(0, 16000, 320)):
                frame = av.AudioFrame.from_ndarray(noise(0.02, seed=at)[None], "s16", "mono")
                frame.sample_rate, frame.time_base, frame.pts = 16000, Fraction(1, 16000), at
                output.mux(stream.encode(frame))
            output.mux(stream.encode(None))
    return file.getvalue()


@pytest.mark.parametrize(
    ("container", "codec", "starts", "marks"),
    [
        ("matroska", "pcm_s16le", [2, 5], "..#..#"),
        ("webm", "libopus", [0, 3], "#..#"),
        ("mp4", "libopus", [2, 5], "..#..#"),
        ("mpegts", "libopus", [500, 503, 900], "#..##"),  # a broadcast's clock starts anywhere, and may be changed
        ("matroska", "pcm_s16le", [9000, 9002], "#.#"),  # a piece of a long stream
    ],
)
def test_a_late_start_and_holes_keep_their_time(container, codec, starts, marks):
    assert loud_seconds(file := tracks(container, codec, starts)) == marks
    assert Recording(file).duration_s == pytest.approx(len(marks), abs=0.2)  # which admission goes by


def test_a_hole_counts_towards_the_longest_duration():
    with pytest.raises(RequestError, match="90 minutes"):
        Recording(tracks("matroska", "pcm_s16le", [0, 10**6]))


@pytest.mark.parametrize(("default", "marks"), [(None, "#"), (1, "#.#")])
def test_the_default_track_is_heard(default, marks):
    assert loud_seconds(tracks("matroska", "pcm_s16le", [0], [0, 2], default=default)) == marks


@pytest.mark.parametrize(
    ("opening", "speech", "comfort_noise"),
    [(b"#!AMR\n", b"\x3c" + bytes(31), b"\x44" + bytes(5)), (b"#!AMR-WB\n", b"\x14" + bytes(32), b"\x4c" + bytes(5))],
)
def test_the_frames_that_amr_sends_in_pauses_are_silence(opening, speech, comfort_noise):
    pause = (comfort_noise + b"\x7c" * 9) * 10
    samples = heard(opening + pause + speech * 50 + pause)
    assert len(samples) == pytest.approx(5 * 16000, abs=100)
    assert samples[32000:48000].any()
    assert not samples[:32000].any()
