"""A good request for every route and method that infers, each with a given text wherever it takes one."""

import base64

from PIL import PngImagePlugin

from tests.support.media import bursts, image_part, recorded, saved, showing, speckles
from tests.support.policies import OBSERVATION
from tests.support.rpc import OURS, TENSORS

WORDS = "(string[n] words) => (string[n] same) { same = Identity(words) }"
STATE = OBSERVATION["state"].tolist()
_AUDIO = recorded(bursts(1))


def picture(text):
    (notes := PngImagePlugin.PngInfo()).add_text("note", text)
    return saved(speckles(), pnginfo=notes)


def over_http(text):
    """By name: the path, and the arguments of httpx's `post`. Detection and segmentation need real models."""
    image, few = base64.b64encode(picture(text)).decode(), {"max_tokens": 4, "ignore_eos": True}
    chat = {"model": "chat", "messages": showing(text), "user": text, "stop": [text]} | few
    speech = {"data": {"model": "speech", "prompt": text}, "files": {"file": (f"{text}.wav", _AUDIO + text.encode())}}
    words = {"name": "words", "datatype": "BYTES", "shape": [1], "data": [text]}
    tool = {"type": "function", "name": "f", "description": text, "parameters": {"properties": {text: {"const": text}}}}
    bodies = {
        "chat": ("/v1/chat/completions", chat),
        "stream": ("/v1/chat/completions", chat | {"stream": True, "stream_options": {"include_usage": True}}),
        "complete": ("/v1/completions", {"model": "chat", "prompt": text, "echo": True, "n": 2} | few),
        "respond": ("/v1/responses", {"model": "chat", "input": text, "tools": [tool], "max_output_tokens": 4}),
        "see": ("/v1/chat/completions", chat | {"model": "see", "messages": showing(image_part(picture(text)), text)}),
        "embed": ("/v1/embeddings", {"model": "embed", "input": [text, "more"]}),
        "rerank": ("/v1/rerank", {"model": "rerank", "query": text, "documents": [text, "more"]}),
        "classify": ("/v1/classify", {"model": "classify", "input": [text, "more"]}),
        "classify as vllm": ("/classify", {"model": "classify", "input": text}),
        "speak": ("/v1/audio/speech", {"model": "voice", "input": text, "response_format": "wav"}),
        "depth": ("/v1/vision/depth", {"model": "depth", "image": image, "camera": text}),
        "act": ("/v1/act", {"model": "arm", "task": text, "state": STATE, "images": {"top": image, "wrist": image}}),
        "infer": ("/v2/models/words/infer", {"inputs": [words]}),
        "infer a version": ("/v2/models/words/versions/1/infer", {"inputs": [words]}),
        "detect": ("/v1/vision/detect", {"model": "detect", "image": image}),
        "segment": ("/v1/vision/segment", {"model": "segment", "image": image, "points": [[9, 9]]}),
    }
    forms = {"transcribe": ("/v1/audio/transcriptions", speech), "translate": ("/v1/audio/translations", speech)}
    return {name: (path, {"json": body}) for name, (path, body) in bodies.items()} | forms


def over_grpc(text):
    """By method: the service, and the request's fields."""
    chat = {"model": "chat", "messages": [{"role": "user", "content": text}], "max_tokens": 4, "ignore_eos": True}
    speech = {"model": "speech", "audio": _AUDIO + text.encode(), "prompt": text}
    images = [{"camera": name, "data": picture(text)} for name in ("top", "wrist")]
    words = {"name": "words", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [text.encode()]}}
    ours = {
        "Generate": chat,
        "GenerateStream": chat,
        "Embed": {"model": "embed", "input": [text]},
        "Rerank": {"model": "rerank", "query": text, "documents": [text]},
        "Classify": {"model": "classify", "input": [text]},
        "Depth": {"model": "depth", "image": picture(text), "camera": text},
        "Transcribe": speech,
        "TranscribeStream": speech,
        "Speak": {"model": "voice", "input": text},
        "Act": {"model": "arm", "task": text, "state": STATE, "images": images},
        "Detect": {"model": "detect", "image": picture(text)},
        "Segment": {"model": "segment", "image": picture(text), "objects": [{"points": [{"x": 9, "y": 9}]}]},
    }
    tensors = {"ModelInfer": (TENSORS, {"model_name": "words", "inputs": [words]})}
    return {name: (OURS, fields) for name, fields in ours.items()} | tensors


def observation(text):
    """A frame for openpi's WebSocket."""
    return {"prompt": text, "state": STATE, "top": picture(text), "wrist": picture(text)}


def with_tiny_models(requests):
    return {name: each for name, each in requests.items() if name.lower() not in ("detect", "segment")}
