"""The requests. Every text, picture and recording holds the marker, which no log or file may."""

import base64
import json
from collections.abc import Callable
from dataclasses import dataclass

import httpx
import msgpack

from benchmarks.soak.protocols import events, openpi, post, rpc, sdk
from benchmarks.soak.stage import REAL
from tests.support import kinds
from tests.support.media import bursts, image_part, recorded, showing

MARKER = "quartzjackdaw"
PICTURE = kinds.picture(MARKER)
_TEXT = f"{MARKER} tell me of rivers"
_AUDIO = recorded(bursts(1)) + MARKER.encode()
_IMAGE = base64.b64encode(PICTURE).decode()
_SCHEMA = {"type": "object", "properties": {MARKER: {"enum": [1, 2, 3]}, "safe": {"type": "boolean"}}}
_SCHEMA |= {"required": [MARKER, "safe"], "additionalProperties": False}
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
    cases = [*_generation(), *_other_kinds(), *_bad_input()]
    return [case for case in cases if with_real_models or not case.is_heavy]


def _generation():
    # Prompts of several lengths, the longer of which fill cache pages that others then share.
    for model, tokens, repeats in (("chat", 60, 1), ("chat", 12, 20), ("swapped-chat", 30, 8), ("real-chat", 12, 1)):
        text, name = " ".join([_TEXT] * repeats), f"{model} {tokens}"
        drawn = {"seed": repeats, "temperature": 0.8, "ignore_eos": True}
        options = drawn | {"max_tokens": tokens}
        chat = {"model": model, "messages": [{"role": "user", "content": text}]} | options
        yield _http(f"chat {name}", _CHAT, chat)
        yield _http(f"chat stream {name}", _CHAT, chat | _STREAMED)
        if model in REAL:
            continue
        completion = {"model": model, "prompt": text, "logprobs": 1} | options
        response = {"model": model, "input": text, "max_output_tokens": tokens} | drawn
        yield _http(f"completions {name}", "/v1/completions", completion | {"n": 2})
        yield _http(f"completions stream {name}", "/v1/completions", completion | _STREAMED)
        yield _http(f"responses {name}", "/v1/responses", response)
        yield _http(f"responses stream {name}", "/v1/responses", response | {"stream": True})
        for method in ("Generate", "GenerateStream"):
            yield _case(f"grpc {method} {name}", model, rpc, method, chat)
        for method in ("generate", "stream"):
            yield _case(f"sdk {method} {name}", model, sdk, method, model, text, **options)
    shaped = {"type": "json_schema", "json_schema": {"name": "reply", "schema": _SCHEMA}}
    chat = {"model": "chat", "messages": showing(_TEXT), "max_tokens": 60, "seed": 1}
    yield _http("structured", _CHAT, chat | {"response_format": shaped})
    yield _http("structured stream", _CHAT, chat | {"response_format": shaped} | _STREAMED)
    # With a detail of its own, a budget cannot make it look less closely.
    seeing = chat | {"model": "see", "messages": showing(image_part(PICTURE, "high"), _TEXT), "max_tokens": 12}
    yield _http("image", _CHAT, seeing)
    yield _http("image stream", _CHAT, seeing | _STREAMED)


def _other_kinds():
    texts, cameras = [_TEXT, "more", _TEXT * 2], {"top": PICTURE, "wrist": PICTURE}
    by_http, by_grpc = kinds.over_http(MARKER), kinds.over_grpc(MARKER)
    for kind, model in {"embed": "embed", "rerank": "rerank", "act": "arm", "infer": "words"}.items():
        path, arguments = by_http[kind]
        yield _http(kind, path, arguments["json"] | ({"seed": 1} if kind == "act" else {}), model)
    for kind in ("detect", "segment"):
        yield _http(
            kind, by_http[kind][0], by_http[kind][1]["json"] | ({"threshold": 0.01} if kind == "detect" else {})
        )
    yield _http("real embed", "/v1/embeddings", {"model": "real-embed", "input": texts})
    yield _form("transcribe", post, _AUDIO)
    yield _form("transcribe stream", events, _AUDIO, stream="true")
    x = {"name": "x", "datatype": "FP32", "shape": [2, 3], "data": [1, 2, 3, 4, 5, 6]}
    yield _http("infer swapped", "/v2/models/swapped-tensors/infer", {"inputs": [x]}, "swapped-tensors")
    for method, (_, fields) in by_grpc.items():
        if not method.startswith("Generate"):
            model = fields.get("model") or fields["model_name"]
            yield _case(f"grpc {method}", model, rpc, method, fields | ({"seed": 1} if method == "Act" else {}))
    yield _case("sdk embed", "embed", sdk, "embed", "embed", texts)
    yield _case("sdk rerank", "rerank", sdk, "rerank", "rerank", _TEXT, texts)
    yield _case("sdk transcribe", "speech", sdk, "transcribe", "speech", _AUDIO)
    yield _case("sdk act", "arm", sdk, "act", "arm", _TEXT, kinds.STATE, cameras, seed=1)
    yield _case("sdk detect", "detect", sdk, "detect", "detect", PICTURE, threshold=0.01)
    yield _case("openpi", "arm", openpi, msgpack.packb(kinds.observation(MARKER)))


def _bad_input():
    chat, invalid = {"model": "chat", "messages": showing(_TEXT), "max_tokens": 4}, "invalid_request"
    seeing = chat | {"model": "see", "messages": showing(image_part(PICTURE[:100]), _TEXT)}
    words = {"name": "words", "datatype": "BYTES", "shape": [2], "data": [_TEXT]}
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
        (_http("a wrong shape", "/v2/models/words/infer", {"inputs": [words]}, "words"), "invalid_tensor"),
        (_case("grpc, no message", None, rpc, "Generate", b"\xff" + _TEXT.encode()), invalid),
        (_case("sdk, no model", None, sdk, "generate", _TEXT, _TEXT), "model_not_found"),
        (_case("openpi, no msgpack", "arm", openpi, b"\xc1" + _TEXT.encode()), invalid),
    ]
    return [Case(case.name, None, case.send, code) for case, code in refused]


def _case(name, model, protocol, *arguments, **options):
    return Case(name, model, lambda line: protocol(line, *arguments, **options))


def _http(name, path, body, model=None):
    return _case(name, model or body["model"], events if body.get("stream") else post, path, json.dumps(body).encode())


def _form(name, protocol, audio, **fields):
    path, fields = "/v1/audio/transcriptions", fields | {"model": "speech", "prompt": MARKER}
    form = httpx.Request("POST", path, data=fields, files={"file": (f"{MARKER}.wav", audio)})
    return _case(name, "speech", protocol, path, form.read(), form.headers["content-type"])
