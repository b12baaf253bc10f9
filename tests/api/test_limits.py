"""Each limit on a request, from just below it and from far above. Those on time and on connections are not here."""

import asyncio
import base64
import io
import json
import re
import resource
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import aiohttp
import grpc
import msgpack
import numpy as np
import pytest
from PIL import Image

from tests.support import graphs, kinds
from tests.support.media import bursts, image_part, recorded, saved, showing, speckles
from tests.support.rpc import KEYED, OURS, TENSORS, connected
from tests.support.servers import AUTHORIZED, named, serving

MIB = 2**20
CAP_BYTES = 2048 * MIB  # on top of what the idle server has
REFUSAL_BYTES = 400 * MIB  # a few copies of the largest body
JSON_BYTES, FORM_BYTES = 64 * MIB, 256 * MIB
TOTAL = "(double[n] x) => (double total) { total = ReduceSum<keepdims = 0>(x) }"
SPREAD = "(int64[1] n) => (float[m] zeros) { zeros = ConstantOfShape(n) }"
SPEECH, PICTURE = recorded(bursts(1)), saved(speckles())
PADDABLE = SPEECH + b"JUNK" + (2**31 - 2).to_bytes(4, "little")  # a WAV file whose last chunk is passed over
USER = {"role": "user", "content": "a"}


@dataclass
class Limit:
    """`send` takes a server and a size, and gives None if that is served, or else the error's code and message."""

    name: str
    send: Callable
    below: int
    far_above: int
    refusal: str  # a pattern
    heavy: bool = False
    otherwise: str | None = None  # what stops a request within the limit, since no tiny model could serve it


# Ways to send


def post(server, path, body=None, **arguments):
    """A `body` is JSON: as values, as bytes, or as pieces whose length is not announced."""
    with server.http() as http:
        response = http.post(path, **({"json": body} if isinstance(body, dict) else {"content": body}), **arguments)
    if response.is_success:
        return None
    if response.headers["Content-Type"] != "application/json":
        return f"{response.status_code}: {response.text}"
    error = response.json()["error"]
    if path.startswith("/v2"):
        return f"{response.headers['Substrate-Code']}: {error}"
    return f"{error['code']}: {error['message']}"


def call(server, method, data=None, service=OURS, **fields):
    with connected(server) as channel:
        send = channel.raw.unary_unary(f"/{service}/{method}").future
        sent = channel.start(service, method, **fields) if data is None else send(data, metadata=KEYED)
        if sent.code() == grpc.StatusCode.OK:
            return None
        return f"{dict(sent.trailing_metadata()).get('substrate-code', sent.code().name)}: {sent.details()}"


def observe(server, more):
    """A good observation, with the msgpack in `more` under a key that the policy does not use."""

    async def ask(frame):
        async with (
            aiohttp.ClientSession(server.url, headers=AUTHORIZED) as session,
            session.ws_connect("/v1/openpi/arm") as socket,
        ):
            await socket.receive_bytes()
            sending = asyncio.ensure_future(socket.send_bytes(frame))
            reply = await socket.receive()
            await asyncio.gather(sending, return_exceptions=True)
            return {aiohttp.WSMsgType.BINARY: None, aiohttp.WSMsgType.TEXT: reply.data}.get(reply.type, "closed")

    return asyncio.run(ask(msgpack.packb(kinds.observation("pick") | {"more": None})[:-1] + more))


def chat(server, headers=None, **fields):
    body = {"model": "chat", "messages": [USER], "max_tokens": 1} | fields
    return post(server, "/v1/chat/completions", body, headers=headers)


def chat_with(server, value, **arguments):
    """`value` is JSON text, for a field that is ignored."""
    return post(server, "/v1/completions", b'{"model":"chat","prompt":"a","max_tokens":1,"x":%b}' % value, **arguments)


def with_schema(server, schema):
    return chat(server, response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def with_tools(server, count, **function):
    tools = [{"type": "function", "function": {"name": f"f{n}"} | function} for n in range(count)]
    return chat(server, tools=tools, tool_choice="none")


def embed(server, texts):
    return post(server, "/v1/embeddings", {"model": "embed", "input": texts, "truncate": True})


def transcribe(server, file=SPEECH, **fields):
    return post(server, "/v1/audio/transcriptions", data={"model": "speech"} | fields, files={"file": file})


def upload(server, body):
    return post(server, "/v1/audio/transcriptions", body, headers={"Content-Type": "multipart/form-data; boundary=b"})


def see(server, *files):
    return chat(server, model="see", messages=showing(*(image_part(file, "low") for file in files)))


def segment(server, **fields):
    return post(server, "/v1/vision/segment", {"model": "none", "image": base64.b64encode(PICTURE).decode()} | fields)


def act(server, **fields):
    return post(server, "/v1/act", kinds.over_http("pick")["act"][1]["json"] | fields)


def infer(server, model, name, datatype, count, data, more=b"", depth=0):
    tensor = b'{"name":"%b","datatype":"%b","shape":[%d],"data":%b}' % (name, datatype, count, nested(depth, data))
    return post(server, f"/v2/models/{model}/infer", b'{"inputs":[%b]%b}' % (tensor, more))


def infer_binary(server, count):
    tensor = {"name": "x", "datatype": "FP64", "shape": [count], "parameters": {"binary_data_size": 8 * count}}
    headers = {"Inference-Header-Content-Length": str(len(head := json.dumps({"inputs": [tensor]}).encode()))}
    return post(server, "/v2/models/total/infer", head + bytes(8 * count), headers=headers)


def infer_strings(server, count):
    tensor = field(1, b"words") + field(2, b"BYTES") + b"\x18" + varint(count) + field(5, field(8, b"") * count)
    return call(server, "ModelInfer", field(1, b"words") + field(5, tensor), TENSORS)


def infer_integers(server, count):
    tensor = field(1, b"x") + field(2, b"INT64") + field(5, field(3, bytes(count)))
    return call(server, "ModelInfer", field(1, b"total") + field(5, tensor), TENSORS)


# What to send


def nested(depth, inner=b""):
    return b"[" * depth + inner + b"]" * depth


def listed(count, value=b"0"):
    return b"[" + (value + b",") * (count - 1) + value + b"]"


def within(depth, wrap, inner):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


def pieces(head, size, tail, filler=b" "):
    return iter([head, *[filler * MIB] * (size // MIB), filler * (size % MIB), tail])


def gzipped(parts):
    packer = zlib.compressobj(1, wbits=31)
    return b"".join(map(packer.compress, parts)) + packer.flush()


def padded(size):
    return pieces(b'{"model":"chat","prompt":"a","max_tokens":1', size - 44, b"}")


def part(name):
    return b'\r\n--b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n' % name


def form(size=0, before=0):
    head = b"\n" * before + part(b"model") + b"speech" + part(b"file") + PADDABLE
    return pieces(head, max(size - len(head) - 9, 0), b"\r\n--b--\r\n", b"\0")


def silence(minutes):
    return recorded(np.zeros(minutes * 60 * 1000, np.int16), "flac", "flac", 1000, given_rate=1000)


def blank(side):
    """Past the limit only its header says so, since making the rest would take gigabytes."""
    Image.new("1", (min(side, 9000),) * 2).save(file := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">2I", side, side) + file.getvalue()[24:29]
    return file.getvalue()[:12] + header + zlib.crc32(header).to_bytes(4) + file.getvalue()[33:]


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def properties(count, each):
    return {"type": "object", "properties": {f"p{n}": each for n in range(count)}}


def required(count):
    return (schema := properties(count, {"const": 1})) | {"required": list(schema["properties"])}


def report(server, count):
    return post(server, "/v1/traces/fallbacks", {"data": [{"id": "one"}] * count})


def respond(server, count, length):
    items = [{"role": "assistant", "content": "a" * length}] * count
    return post(server, "/v1/responses", {"model": "chat", "input": [USER, *items], "max_output_tokens": 1})


TOO_LARGE, TOO_MANY = "request_too_large: .* 64 MiB", "request_too_large: .* 500,000 values"
TOO_LONG, GZIP = "context_length_exceeded", {"Content-Encoding": "gzip"}
Heavy = partial(Limit, heavy=True)

# fmt: off
LIMITS = [
    # A body
    Heavy("bytes", lambda s, n: chat_with(s, b'"%b"' % (b"a" * (n - 51))), JSON_BYTES, 2 * JSON_BYTES, TOO_LARGE),
    Heavy("bytes in chunks", lambda s, n: post(s, "/v1/completions", padded(n)), JSON_BYTES, 1024 * MIB, TOO_LARGE),
    Heavy("bytes once unpacked", lambda s, n: post(s, "/v1/completions", gzipped(padded(n)), headers=GZIP),
          JSON_BYTES, 512 * MIB, TOO_LARGE),
    Limit("values", lambda s, n: chat_with(s, listed(n)), 499_990, 2_000_000, TOO_MANY),
    Limit("values beside a text of commas", lambda s, n: chat_with(s, listed(n, b'"\\",[{,\\\\"')), 499_990, 10**6,
          TOO_MANY),
    Heavy("quotes", lambda s, n: chat_with(s, b'"' * n), 2, 60 * MIB, TOO_MANY),
    Heavy("lists", lambda s, n: chat_with(s, listed(n, b"[]")), 99_990, 20_000_000, TOO_MANY),
    Limit("nesting", lambda s, n: chat_with(s, nested(n)), 899, 100_000, "invalid_request: .* nested .* 900"),
    Limit("a header", lambda s, n: chat(s, {"X-Long": "x" * n}), 8190 - 6, 60_000, "400: .* 8190 bytes"),
    Limit("headers", lambda s, n: chat(s, {f"X-{x}": "x" for x in range(n)}), 118, 2000, "400: Too many headers"),
    Limit("a request's id", lambda s, n: chat(s, {"x-request-id": "x" * n}), 200, 8000, "invalid_request: .* 200"),
    Limit("a budget", lambda s, n: chat(s, budget_ms=n), 86_400_000, 10**30, "invalid_request: .* at most a day"),
    Limit("metadata", lambda s, n: chat(s, metadata={"a": "x" * (n - 8)}), 2**16, 4 * MIB,
          "invalid_request: .* 64 KiB"),
    Limit("nested metadata", lambda s, n: chat(s, metadata=within(n, lambda x: {"a": x}, 0)), 16, 800,
          "invalid_request: .* 16 deep"),
    Limit("fallback reports", report, 10_000, 90_000, "invalid_request: .* 10000"),
    # Generation
    Limit("context", lambda s, n: post(s, "/v1/completions", {"model": "chat", "prompt": [7] * n, "max_tokens": 1}),
          2047, 400_000, f"{TOO_LONG}: .* 2048"),
    Heavy("a prompt's text", lambda s, n: chat(s, messages=showing("a" * n)), 2000, 60 * MIB, f"{TOO_LONG}: .* 2048"),
    Limit("choices", lambda s, n: chat(s, n=n), 128, 10**9, "invalid_request: .* 128"),
    Limit("prompts", lambda s, n: post(s, "/v1/completions", {"model": "chat", "prompt": ["a"] * n, "max_tokens": 1}),
          128, 400_000, "invalid_request: .* 128"),
    Limit("messages", lambda s, n: chat(s, messages=[USER] * n), 10_000, 70_000, "invalid_request: .* 10000",
          otherwise=TOO_LONG),
    Heavy("items", lambda s, n: respond(s, n - 1, 60 * MIB // n - 50), 10_000, 70_000, "invalid_request: .* 10000",
          otherwise=TOO_LONG),
    Limit("stops", lambda s, n: chat(s, stop=["x" * 1000] * n), 64, 4000, "invalid_request: .* 64"),
    Limit("a stop", lambda s, n: chat(s, stop="x" * n), 1000, 4 * MIB, "invalid_request: .* 1000"),
    Limit("biases", lambda s, n: chat(s, logit_bias=dict.fromkeys(range(n), 1)), 4096, 200_000,
          "invalid_request: .* 4096", otherwise="invalid_request: logit_bias has a token id outside"),
    Limit("alternatives", lambda s, n: chat(s, logprobs=True, top_logprobs=n), 20, 10**9, "invalid_request: .* 20"),
    Limit("a word of a few", lambda s, n: chat(s, reasoning_effort="low".ljust(n)), 3, 4 * MIB,
          "invalid_request: reasoning_effort cannot be "),
    # Tools and schemas
    Limit("tools", with_tools, 256, 40_000, "invalid_request: .* 256"),
    Limit("tools' characters", lambda s, n: with_tools(s, 2, strict=True, parameters={"title": "a" * (n // 2 - 12)}),
          MIB, 8 * MIB, "invalid_schema: .* 1,048,576"),
    Limit("a schema's characters", lambda s, n: with_schema(s, {"title": "a" * (n - 12)}), MIB, 8 * MIB,
          "invalid_schema: .* 1,048,576"),
    Heavy("a schema's values", lambda s, n: with_schema(s, {"enum": list(range(n - 2))}), 50_000, 150_000,
          "invalid_schema: .* 50,000"),
    Heavy("a schema's properties", lambda s, n: with_schema(s, properties(n // 100, properties(99, {"const": 1}))),
          5000, 40_000, "invalid_schema: .* 5,000"),
    Heavy("an object's properties", lambda s, n: with_schema(s, required(n)), 1000, 20_000,
          "invalid_schema: .* 1,000"),
    Limit("a schema's nesting", lambda s, n: with_schema(s, within(n - 1, lambda x: {"items": x}, {})), 64, 800,
          "invalid_schema: .* 64"),
    Limit("a constant's characters", lambda s, n: with_schema(s, {"const": "a" * n}), 4096, 10**6,
          "invalid_schema: .* 4,096"),
    Limit("branches to combine", lambda s, n: with_schema(s, {"type": "object", "allOf": [
          {"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(n)]}), 4, 200,
          "invalid_schema: .* 100,000"),
    # Texts to embed and rerank
    Heavy("texts", lambda s, n: embed(s, ["a"] * n), 4096, 400_000, "invalid_request: .* 4096"),
    Heavy("documents", lambda s, n: post(s, "/v1/rerank", {"model": "rerank", "query": "a", "documents": ["a"] * n}),
          4096, 400_000, "invalid_request: .* 4096"),
    Heavy("a text's characters", lambda s, n: embed(s, "a," * (n // 2)), 10**6, 60 * MIB, f"{TOO_LONG}: .* 1,000,000"),
    Heavy("all texts' characters", lambda s, n: embed(s, ["a," * 2000] * (n // 4000)), 16 * 10**6, 16_380_000,
          f"{TOO_LONG}: .* 16,000,000"),
    # Forms and recordings
    Heavy("a form", lambda s, n: upload(s, form(n)), FORM_BYTES, 1024 * MIB, "request_too_large: .* 256 MiB"),
    Limit("a form's preamble", lambda s, n: upload(s, form(before=n)), 990, 8 * MIB,
          "invalid_request: .* 1,000 lines"),
    Limit("a form's field", lambda s, n: transcribe(s, prompt="a" * n), MIB, 8 * MIB, "request_too_large: .* 1 MiB"),
    Limit("a form's parts", lambda s, n: transcribe(s, **{f"x{x}": "a" for x in range(n - 2)}), 100, 5000,
          "invalid_request: .* 100 parts"),
    Heavy("a recording", lambda s, n: transcribe(s, silence(n)), 90, 900, "invalid_audio: .* 90 minutes"),
    # Images
    Heavy("pixels", lambda s, n: see(s, blank(n)), 8944, 10**6, "invalid_image: .* 80,000,000"),
    Limit("images", lambda s, n: see(s, *[PICTURE if n < 65 else b"x"] * n), 64, 20_000, "invalid_request: .* 64",
          otherwise=TOO_LONG),
    Limit("boxes", lambda s, n: segment(s, boxes=[[0, 0, 9, 9]] * n), 256, 50_000, "invalid_request: .* 256",
          otherwise="model_not_found"),
    Limit("objects", lambda s, n: segment(s, points=[[[1, 1, 1]] * 64] * n), 256, 1000, "invalid_request: .* 256",
          otherwise="model_not_found"),
    Limit("an object's points", lambda s, n: segment(s, points=[[[1, 1]] * n]), 64, 50_000, "invalid_request: .* 64",
          otherwise="model_not_found"),
    Limit("a scene's points", lambda s, n: segment(s, points_per_side=n), 32, 10**9, "invalid_request: .* 32",
          otherwise="model_not_found"),
    # Tensors
    Heavy("a tensor's bytes", infer_binary, JSON_BYTES // 8 - 20, JSON_BYTES // 4, TOO_LARGE),
    Heavy("a tensor in JSON", lambda s, n: infer(s, "total", b"x", b"FP64", n, listed(n, b"0.1234567890123")),
          JSON_BYTES // 16 - 10, JSON_BYTES // 8, TOO_LARGE),
    Heavy("a tensor's strings", lambda s, n: infer(s, "words", b"words", b"BYTES", n, listed(n, b'"a,["')),
          500_000, 950_000, "invalid_tensor: .* 500,000"),
    Heavy("far more strings", lambda s, n: infer(s, "words", b"words", b"BYTES", n, listed(n, b'""')), 2, 10_000_000,
          TOO_MANY),
    Heavy("strings in nested lists", lambda s, n: infer(s, "words", b"words", b"BYTES", n, listed(n, b'""'), depth=800),
          490_000, 950_000, "invalid_tensor: .* 500,000"),
    Heavy("a tensor's metadata", lambda s, n: infer(s, "total", b"x", b"FP64", 1, b"[1]",
                                                   b',"metadata":{"a":%b}' % listed(n, b"[]")), 21_000, 20_000_000,
          "invalid_request: .* 64 KiB"),
    Heavy("a reply's tensors", lambda s, n: infer(s, "spread", b"n", b"INT64", 1, b"[%d]" % (n // 4),
                                                 b',"parameters":{"binary_data_output":true}'), 511 * MIB, 1024 * MIB,
          "invalid_request: .* 512 MiB"),
    # Robots
    Heavy("a task", lambda s, n: act(s, task="a" * n), 9, 60 * MIB, f"{TOO_LONG}: .* the policy takes"),
    Heavy("cameras", lambda s, n: act(s, images={f"c{x}": "" for x in range(n)}), 64, 400_000, "invalid_request: .* 64",
          otherwise="invalid_request: camera 'top' is missing"),
    Heavy("a frame's bytes", lambda s, n: observe(s, msgpack.packb(bytes(n - 20_000))), JSON_BYTES, 2 * JSON_BYTES,
          "closed"),
    Heavy("a frame's values", lambda s, n: observe(s, msgpack.packb([0] * n)), 99_900, 20_000_000,
          "invalid_request: .* 100,000 values"),
    Heavy("a frame's lists that never end", lambda s, n: observe(s, (b"\xdd" + (99_000).to_bytes(4) + b"\xe0" * 98_999)
                                                                 * n + b"\0"), 1, 600,
          "invalid_request: .* 100,000 values"),
    Heavy("a frame's nesting", lambda s, n: observe(s, b"\x81\xa1a" * n + b"\0"), 16, 10**6,
          "invalid_request: .* 16 deep"),
    # gRPC
    Heavy("a message's bytes", lambda s, n: call(s, "Transcribe", model="speech", audio=PADDABLE.ljust(n - 20, b"\0")),
          JSON_BYTES, 2 * JSON_BYTES, "RESOURCE_EXHAUSTED: .* 67108864"),
    Heavy("a message's messages", lambda s, n: call(s, "Generate", field(1, b"chat") + field(4, field(1, b"user")) * n),
          10_000, 8_000_000, TOO_MANY, otherwise=TOO_LONG),
    Heavy("a message's texts", lambda s, n: call(s, "Embed", field(1, b"embed") + field(3, b"a" * (n < 5000)) * n),
          4096, 33_000_000, TOO_MANY),
    Heavy("a message's numbers", lambda s, n: call(s, "Act", field(1, b"arm") + field(5, field(3, bytes(n)))),
          8, 60 * MIB, TOO_MANY, otherwise="invalid_request: the task is empty"),
    Heavy("a message's strings", infer_strings, 500_000, 33_000_000, "request_too_large: .* values"),
    Heavy("a message's integers", infer_integers, 15_990_000, 60 * MIB, "request_too_large: .* raw contents",
          otherwise="invalid_tensor"),
    Heavy("a message's tensors", lambda s, n: call(s, "ModelInfer", field(1, b"total") + field(5, b"") * n, TENSORS),
          4096, 33_000_000, "request_too_large: .* values", otherwise="invalid_tensor"),
    Limit("a health check", lambda s, n: call(s, "ServerLive", field(15, bytes(n - 3)), TENSORS), 4096, 8 * MIB,
          "request_too_large: .* 4,096"),
    Limit("a message's metadata", lambda s, n: call(s, "Embed", model="embed", input=["a"],
                                                   metadata_={"a": "x" * (n - 8)}), 2**16, 4 * MIB,
          "invalid_request: .* 64 KiB"),
]
# fmt: on


def memory(server, figure):
    return 1024 * int(re.search(rf"{figure}:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


@pytest.fixture(scope="module")
def capped(every_kind, tmp_path_factory):
    files = {name: graphs.saved(tmp_path_factory.mktemp(name), x) for name, x in (("total", TOTAL), ("spread", SPREAD))}
    with serving(*named(every_kind | files)) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (memory(server, "VmData") + CAP_BYTES,) * 2)
        yield server
        assert not re.findall(".* ERROR .*|Traceback", server.log.read_text())


def check(server, limit):
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # its peak starts anew
    before = memory(server, "VmHWM")
    refusal = limit.send(server, limit.far_above)
    assert re.match(limit.refusal, refusal or "served", re.DOTALL), (refusal or "served")[:1000]
    assert len(refusal) < 1000
    assert memory(server, "VmHWM") - before < REFUSAL_BYTES
    outcome = limit.send(server, limit.below)
    assert outcome.startswith(limit.otherwise) if limit.otherwise else outcome is None, outcome


@pytest.mark.parametrize("limit", [each for each in LIMITS if not each.heavy], ids=lambda limit: limit.name)
def test_just_below_is_served_and_far_above_is_told_the_limit(floor, limit):
    check(floor, limit)


@pytest.mark.full
@pytest.mark.parametrize("limit", LIMITS, ids=lambda limit: limit.name)
def test_and_so_it_is_for_every_limit_with_capped_memory(capped, limit):
    check(capped, limit)
