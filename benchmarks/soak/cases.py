"""The requests. Every text, picture and recording holds the marker, which no log or file may.

The verdict goes by two words in a name: a "large" case needs a worker, and a newer frame may replace a "camera"'s.
"""

import base64
import json
from collections.abc import Callable
from dataclasses import dataclass

import httpx
import msgpack
import numpy as np

from benchmarks.soak.protocols import events, lerobot, openpi, post, realtime, rpc, sdk
from benchmarks.soak.stage import REAL
from tests.support import kinds
from tests.support.media import CARDS, bursts, image_part, recorded, samples_of, showing
from tests.support.speakers import pieces, with_pause

MARKER = "quartzjackdaw"
_TOKENS = list(MARKER.encode())  # as the seeded models have them
# The marker, its tokens as they might be logged, and the end of its phonemes.
MARKS = MARKER, str(_TOKENS)[1:-1], ",".join(map(str, _TOKENS)), "dʒɐkdˌɔː"
PICTURE = kinds.picture(MARKER)
_TEXT = f"{MARKER} tell me of rivers"
_AUDIO = recorded(bursts(1)) + MARKER.encode()
_IMAGE = base64.b64encode(PICTURE).decode()
_SCHEMA = {"type": "object", "properties": {MARKER: {"enum": [1, 2, 3]}, "safe": {"type": "boolean"}}}
_SCHEMA |= {"required": [MARKER, "safe"], "additionalProperties": False}
_PREVIOUS = [kinds.STATE] * 20  # the rest of the last chunk
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_CHAT = "/v1/chat/completions"


@dataclass(frozen=True)
class Case:
    name: str
    model: str | None
    send: Callable  # takes a Line
    due_error: str | None = None

    @property
    def is_heavy(self):
        return self.model in REAL


def all_cases(with_real_models):
    cases = [*_generation(), *_shaped(), *_texts(), *_vision(), *_speech(), *_robots(), *_tensors(), *_bad_input()]
    return [case for case in cases if with_real_models or not case.is_heavy]


def _generation():
    # Prompts of several lengths, the longer of which fill cache pages that others then share.
    lengths = [("chat", 60, 1), ("chat", 12, 20), ("swapped-chat", 30, 8)]
    for model, tokens, repeats in (
        *lengths,
        ("hybrid", 20, 1),
        ("hybrid", 8, 12),
        ("gguf", 20, 2),
        ("real-chat", 12, 1),
    ):
        text, name = " ".join([_TEXT] * repeats), f"{model} {tokens}"
        drawn = {"seed": repeats, "temperature": 0.8, "ignore_eos": True}
        options = drawn | {"max_tokens": tokens}
        chat = {"model": model, "messages": [{"role": "user", "content": text}]} | options
        yield _http(f"chat {name}", _CHAT, chat)
        yield _http(f"chat stream {name}", _CHAT, chat | _STREAMED)
        if (model, tokens, repeats) not in lengths:
            continue
        completion = {"model": model, "prompt": text, "logprobs": 1} | options
        response = {"model": model, "input": text, "max_output_tokens": tokens} | drawn
        yield _http(f"completions {name}", "/v1/completions", completion | {"n": 2})
        yield _http(f"completions stream {name}", "/v1/completions", completion | _STREAMED)
        yield _http(f"responses {name}", "/v1/responses", response)
        yield _http(f"responses stream {name}", "/v1/responses", response | {"stream": True})
        yield _http(f"messages {name}", "/v1/messages", chat)
        yield _http(f"messages stream {name}", "/v1/messages", chat | {"stream": True})
        for method in ("Generate", "GenerateStream"):
            yield _case(f"grpc {method} {name}", model, rpc, method, chat)
        for method in ("generate", "stream"):
            yield _case(f"sdk {method} {name}", model, sdk, method, model, text, **options)


def _shaped():
    chat = {"model": "chat", "messages": showing(_TEXT), "max_tokens": 60, "seed": 1}
    checked = _SCHEMA | {"not": {"properties": {MARKER: {"const": 4}}}}  # which no grammar enforces, so a child checks
    for name, fields in {
        "schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": _SCHEMA}}},
        "checked": {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": checked}}},
        "regex": {"structured_outputs": {"regex": rf"{MARKER} [A-Z]{{2}}\d{{4}}"}},
        "choice": {"structured_outputs": {"choice": [f"{MARKER} {x}" for x in ("ok", "fault")]}},
        # With a detail of its own, a budget cannot make it look less closely.
        "image": {"model": "see", "messages": showing(image_part(PICTURE, "high"), _TEXT), "max_tokens": 12},
    }.items():
        yield _http(name, _CHAT, chat | fields)
        yield _http(f"{name} stream", _CHAT, chat | fields | _STREAMED)


def _texts():
    texts = [_TEXT, "more", _TEXT * 2]
    yield from _usual("embed", "rerank", "classify", "classify as vllm", "Embed", "Rerank", "Classify")
    yield _http("real embed", "/v1/embeddings", {"model": "real-embed", "input": texts})
    yield _http("large embed", "/v1/embeddings", {"model": "embed", "input": [f"{MARKER}{n}" for n in range(260)]})
    yield _http("cohere rerank", "/v2/rerank", {"model": "rerank", "query": _TEXT, "documents": texts})
    yield _http("classify tokens", "/v1/classify", {"model": "tag", "input": texts})
    yield _http("tokenize", "/tokenize", {"model": "chat", "prompt": _TEXT, "return_token_strs": True})
    yield _http("detokenize", "/detokenize", {"model": "gguf", "tokens": _TOKENS})
    yield _http("count tokens", "/v1/messages/count_tokens", {"model": "swapped-chat", "messages": showing(_TEXT)})
    yield _case("sdk embed", "embed", sdk, "embed", "embed", texts)
    yield _case("sdk rerank", "rerank", sdk, "rerank", "rerank", _TEXT, texts)
    yield _case("sdk classify", "tag", sdk, "classify", "tag", texts)


def _vision():
    yield from _usual("segment", "Segment", "Detect")
    for model in ("detect", "real-detect"):
        yield _http(model, "/v1/vision/detect", {"model": model, "image": _IMAGE, "threshold": 0.01})
        yield _case(f"sdk {model}", model, sdk, "detect", model, PICTURE, threshold=0.01)
    yield _http("classify an image", "/v1/classify", {"model": "label", "image": _IMAGE})
    for model, path in {"label": "/v1/classify", "detect": "/v1/vision/detect", "depth": "/v1/vision/depth"}.items():
        yield _http(f"camera {model}", path, {"model": model, "image": _frame(48, 64), "camera": MARKER})
    yield _case("grpc camera", "depth", rpc, "Depth", {"model": "depth", "image": PICTURE, "camera": MARKER})
    yield _case("sdk depth", "depth", sdk, "depth", "depth", PICTURE)
    yield _case("large grpc", "label", rpc, "Classify", {"model": "label", "image": PICTURE + bytes(2**22)})
    yield LARGE_FRAME


def _speech():
    yield from _usual("Transcribe", "TranscribeStream", "Speak")
    yield _form("transcribe", post, _AUDIO)
    yield _form("transcribe stream", events, _AUDIO, stream="true")
    yield _form("translate", post, _AUDIO, "/v1/audio/translations")
    yield _case("sdk transcribe", "speech", sdk, "transcribe", "speech", _AUDIO)
    # Too short for partial words, which would be billed by how many hearings there was time for.
    turn = with_pause(samples_of(CARDS[0])).tobytes() + MARKER.encode()
    yield _case("realtime", "speech", realtime, pieces(turn), MARKER)
    said = {"model": "voice", "input": f"{_TEXT}. And of seas.", "response_format": "pcm", "stream_format": "sse"}
    yield _case("speak", "voice", events, "/v1/audio/speech", json.dumps(said).encode())
    for method in ("speak", "speak_stream"):
        yield _case(f"sdk {method}", "voice", sdk, method, "voice", said["input"])


def _robots():
    act, chunking = kinds.over_http(MARKER)["act"][1]["json"] | {"seed": 1}, {"previous": _PREVIOUS, "delay": 5}
    yield _http("act", "/v1/act", act)
    yield _http("act, real-time chunking", "/v1/act", act | chunking)
    yield _http("act, a robot's cameras", "/v1/act", act | chunking | {"robot": MARKER})
    yield _case("grpc Act", "arm", rpc, "Act", kinds.over_grpc(MARKER)["Act"][1] | {"seed": 1})
    cameras = {"top": PICTURE, "wrist": PICTURE}
    yield _case("sdk act", "arm", sdk, "act", "arm", _TEXT, kinds.STATE, cameras, seed=1, **chunking)
    yield _case("openpi", "arm", openpi, msgpack.packb(kinds.observation(MARKER)))
    yield _case("openpi, real-time chunking", "arm", openpi, msgpack.packb(kinds.observation(MARKER) | chunking))
    rgb = {"__lerobot_type__": "rgb", "dtype": "uint8", "shape": (24, 32, 3), "channel_order": "RGB", "encoding": "raw"}
    features = {f"observation.images.{name}": rgb | {"data": _pixels(24, 32)} for name in cameras}
    seen = {"sequence": 1, "observation_id": MARKER, "capture_time": 0, "task": _TEXT, "task_version": 0, "delay": 5}
    seen |= {"features": features | {"observation.state": _floats(kinds.STATE)}}
    yield _case("lerobot", "arm", lerobot, seen | {"canonical_continuation": _floats(_PREVIOUS)})


def _tensors():
    yield from _usual("ModelInfer")
    yield _infer("infer", "words", "words", "BYTES", [1], [_TEXT])
    yield _infer("large tensors", "words", "words", "BYTES", [30], [_TEXT * 350] * 30)
    yield _infer("infer swapped", "swapped-tensors", "x", "FP32", [2, 3], [1, 2, 3, 4, 5, 6])


def _bad_input():
    chat, invalid = {"model": "chat", "messages": showing(_TEXT), "max_tokens": 4}, "invalid_request"
    seeing = chat | {"model": "see", "messages": showing(image_part(PICTURE[:100]), _TEXT)}
    arm = {"model": "arm", "task": _TEXT, "state": [1], "images": {"top": _IMAGE, "wrist": _IMAGE}}
    refused = [
        (_case("half a body", None, post, _CHAT, json.dumps(chat).encode()[:-20]), invalid),
        (_case("deep JSON", None, post, _CHAT, b'{"metadata":' + b"[" * 5000), invalid),
        (_http("a prompt for a model", _CHAT, chat | {"model": _TEXT}), "model_not_found"),
        (_http("a prompt for a number", _CHAT, chat | {"temperature": _TEXT}), invalid),
        (_http("too long", _CHAT, chat | {"messages": showing(_TEXT * 100)}), "context_length_exceeded"),
        (_http("another kind", "/v1/embeddings", {"model": "chat", "input": _TEXT}), "wrong_kind_of_model"),
        (_http("half an image", _CHAT, seeing), "invalid_image"),
        (_form("no recording", post, _TEXT.encode() * 20), "invalid_audio"),
        (_http("a short state", "/v1/act", arm), invalid),
        (_infer("a wrong shape", "words", "words", "BYTES", [2], [_TEXT]), "invalid_tensor"),
        (_http("large prompt", _CHAT, chat | {"messages": showing(_TEXT * 150_000)}), "context_length_exceeded"),
        (_http("a wrong regex", _CHAT, chat | {"guided_regex": f"({MARKER}"}), "invalid_schema"),
        (_http("no messages", "/v1/messages", chat | {"messages": _TEXT}), invalid),
        (
            _http("half a frame", "/v1/classify", {"model": "label", "image": _frame(8, 8) | {"shape": [16, 8, 3]}}),
            "invalid_image",
        ),
        (_case("grpc, no message", None, rpc, "Generate", b"\xff" + _TEXT.encode()), invalid),
        (_case("sdk, no model", None, sdk, "generate", _TEXT, _TEXT), "model_not_found"),
        (_case("openpi, no msgpack", "arm", openpi, b"\xc1" + _TEXT.encode()), invalid),
    ]
    return [Case(case.name, None, case.send, code) for case, code in refused]


def _case(name, model, protocol, *arguments, **options):
    return Case(name, model, lambda line: protocol(line, *arguments, **options))


def _http(name, path, body, model=None):
    return _case(name, model or body["model"], events if body.get("stream") else post, path, json.dumps(body).encode())


def _usual(*names):
    """Of the tests' own requests, by route or by gRPC's method."""
    by_http, by_grpc = kinds.over_http(MARKER), kinds.over_grpc(MARKER)
    for name in names:
        if name in by_http:
            yield _http(name, by_http[name][0], by_http[name][1]["json"])
        else:
            fields = by_grpc[name][1]
            yield _case(f"grpc {name}", fields.get("model") or fields["model_name"], rpc, name, fields)


def _infer(name, model, tensor, datatype, shape, data):
    inputs = [{"name": tensor, "datatype": datatype, "shape": shape, "data": data}]
    return _http(name, f"/v2/models/{model}/infer", {"inputs": inputs}, model)


def _form(name, protocol, audio, path="/v1/audio/transcriptions", **fields):
    fields |= {"model": "speech", "prompt": MARKER}
    form = httpx.Request("POST", path, data=fields, files={"file": (f"{MARKER}.wav", audio)})
    return _case(name, "speech", protocol, path, form.read(), form.headers["content-type"])


def _pixels(height, width):
    return (MARKER.encode() * height * width)[: 3 * height * width]


def _frame(height, width):
    return {"shape": [height, width, 3], "data": base64.b64encode(_pixels(height, width)).decode()}


def _floats(values):
    fields = {"shape": np.shape(values), "data": np.array(values, "<f4").tobytes()}
    return {"__lerobot_type__": "tensor", "dtype": "float32", "endianness": "little"} | fields


# For the faults, which need requests that are sure to be in a certain process.
LARGE_FRAME = _http("large frame", "/v1/classify", {"model": "label", "image": _frame(1000, 1100)})
COUNT = _infer("count", "counter", "turns", "INT64", [], [3])
COUNT_FOR_EVER = _infer("count for ever", "counter", "turns", "INT64", [], [2**60])
