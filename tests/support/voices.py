"""A stand-in for a Piper voice. Each id becomes a constant level, so a test can read from the sound what was fed."""

import json

import numpy as np
import onnx

REAL_VOICE = "rhasspy/piper-voices:en_US-ljspeech-medium"
RATE, ID_SAMPLES = 22_050, 256
PHONEMES = "_^$ !,.:;?abdefhijklmnoprstuvwxzæðŋɐɑɒɔəɚɛɜɡɪɹɾʃʊʌʒʔˈˌːθᵻ"
_PEAK_ID = 100  # comes last, so that every sentence is scaled alike; a speaker's number is added to the others

_GRAPH = """
<ir_version: 9, opset_import: ["": 18]>
voice (int64[1, n] input, int64[1] input_lengths, float[3] scales{sid}) => (float[1, 1, 1, samples] output) {{
    speaker = {speaker}
    shifted = Add(input, speaker)
    peak = Constant<value = int64[1, 1] {{{peak}}}>()
    ids = Concat<axis = 1>(shifted, peak)
    levels = Cast<to = 1>(ids)
    column = Transpose(levels)
    width = Constant<value = int64[2] {{1, {samples}}}>()
    held = Tile(column, width)
    shape = Constant<value = int64[4] {{1, 1, 1, -1}}>()
    output = Reshape(held, shape)
}}
"""


def make_voice(folder, speakers=(), id_samples=ID_SAMPLES, **config):
    """Returns the .onnx file, which is the source."""
    folder.mkdir(parents=True, exist_ok=True)
    sid, speaker = (", int64[1] sid", "Identity(sid)") if speakers else ("", "Constant<value = int64[1] {0}>()")
    graph = _GRAPH.format(sid=sid, speaker=speaker, peak=_PEAK_ID, samples=id_samples)
    onnx.save(onnx.parser.parse_model(graph), path := folder / "voice.onnx")
    usual = {
        "audio": {"sample_rate": RATE},
        "espeak": {"voice": "en-us"},
        "num_symbols": 256,
        "phoneme_id_map": {phoneme: [id] for id, phoneme in enumerate(PHONEMES)},
        "num_speakers": len(speakers) or 1,
        "speaker_id_map": {name: id for id, name in enumerate(speakers)},
    }
    (folder / "voice.onnx.json").write_text(json.dumps(usual | config))
    return path


def said_in(pcm, rate=24_000, speaker=0):
    """The phonemes of each sentence in a stand-in's sound."""
    samples, step = np.frombuffer(pcm, np.int16), ID_SAMPLES * rate / RATE
    ids = np.rint(samples[np.arange(step / 2, len(samples), step).astype(int)] / 32767 * _PEAK_ID).astype(int)
    text = "".join(PHONEMES[id - speaker] for id in ids if id != _PEAK_ID)
    return [sentence.removeprefix("^") for sentence in text.replace("_", "").split("$")[:-1]]
