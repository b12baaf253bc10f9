"""Labels, depth and raw frames over HTTP, gRPC and the SDK, and their examples. One file, so one server starts."""

import asyncio
import base64
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import grpc
import msgspec
import numpy as np
import pytest
from PIL import Image

from substrate import AsyncClient, Client, RequestError
from substrate.client import calls
from substrate.tasks.media.pictures import Picture, file_of_pixels
from tests.support.admin import ok, refusal
from tests.support.media import saved, speckles
from tests.support.rpc import OURS, connected
from tests.support.servers import KEY, named, serving
from tests.support.vision_models import IMAGENET, make_detector

TEXTS = ["The belt is stuck", "é 😀 to Zürich", ""]
PIXELS = np.asarray(speckles(70, 56))
FILE = saved(Image.fromarray(PIXELS))
IMAGE = base64.b64encode(FILE).decode()
ROUTES = {"things": "/v1/classify", "detect": "/v1/vision/detect", "depth": "/v1/vision/depth"}


@pytest.fixture(scope="module")
def server(classifier, tagger, vit, depth_model, tmp_path_factory):
    detector = make_detector(tmp_path_factory.mktemp("detector"))
    models = {"classify": classifier, "entities": tagger, "things": vit, "depth": depth_model, "detect": detector}
    with serving(*named(models)) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(api_key=KEY, base_url=server.url) as client:
        yield client


def classify(http, model="classify", **fields):
    return http.post("/v1/classify", json={"model": model} | fields)


def raw(array):
    return {"shape": array.shape, "data": base64.b64encode(array.tobytes()).decode()}


@pytest.mark.full
def test_the_hint_at_the_start_is_a_request_that_is_answered(server):
    command = server.wait_for(r"Try:\n  (curl .*)\n")[1]
    reply = subprocess.check_output(["bash", "-c", command], env=os.environ | {"SUBSTRATE_ADMIN_KEY": KEY})
    assert msgspec.json.decode(reply)["data"][0]["num_classes"] == 3


def test_texts_get_rows_in_vllms_shape_at_both_paths(server, http):
    reply = ok(response := classify(http, input=TEXTS, top_k=2, budget_ms=60_000))
    assert ok(http.post("/classify", json={"model": "classify", "input": TEXTS, "top_k": 2}))["data"] == reply["data"]
    assert len({tuple(row["probs"]) for row in reply["data"]}) == len(TEXTS)
    for index, (text, row) in enumerate(zip(TEXTS, reply["data"], strict=True)):
        probs = ok(classify(http, input=text))["data"][0]["probs"]
        top = [{"label": f"LABEL_{best}", "score": probs[best]} for best in np.argsort(probs)[:0:-1]]
        assert row == {"index": index, "label": top[0]["label"], "probs": probs, "num_classes": 3, "top": top}
    trace = server.trace(response)
    assert (trace["kind"], trace["on_time"], reply["id"], reply["object"]) == ("classify", True, trace["id"], "list")
    assert reply["usage"]["prompt_tokens"] == reply["usage"]["total_tokens"] == trace["input_tokens"] > 0


def test_a_model_that_labels_tokens_gives_entities_with_places_in_code_points(http):
    rows = ok(classify(http, "entities", input=TEXTS))["data"]
    assert [bool(row["entities"]) for row in rows] == [True, True, False]
    for text, row in zip(TEXTS, rows, strict=True):
        assert all(text[each["start"] : each["end"]] == each["text"] for each in row["entities"])


def test_a_long_text_is_cut_only_if_that_is_asked_for(http):
    text = "ab" * 200 + "cd" * 200
    assert refusal(classify(http, input=text))[:2] == (400, "context_length_exceeded")
    asked = {"truncate": True}, {"truncate_prompt_tokens": 9}, {"truncate": True, "truncation_side": "left"}
    assert len({str(ok(classify(http, input=text, **fields))["data"]) for fields in asked}) == 3


@pytest.mark.parametrize(
    ("model", "fields", "param", "words"),
    [
        ("classify", {}, "input", "or an image"),
        ("classify", {"input": []}, "input", "one text or several"),
        ("classify", {"input": "a", "image": IMAGE}, "input", "not both"),
        ("classify", {"input": ["a"] * 4097}, "input", "4096"),
        ("classify", {"input": "a", "camera": "dock"}, "camera", "for an image"),
        ("classify", {"input": "a", "top_k": -1}, "top_k", ">= 0"),
        ("classify", {"input": "a", "use_activation": False}, "use_activation", "not supported"),
        ("classify", {"input": "a", "candidate_labels": ["b"]}, "candidate_labels", "not supported"),
        ("classify", {"image": IMAGE}, "image", "labels texts"),
        ("things", {"input": "a"}, "input", "labels images"),
        ("things", {"image": IMAGE, "camera": "c" * 201}, "camera", "200"),
        ("things", {"image": raw(PIXELS[..., :2])}, "image", "[height, width, 3]"),
        ("detect", {"image": raw(PIXELS[:0])}, "image", "[0, 70, 3]"),
        ("detect", {"image": {"shape": [-1, -1, 3], "data": "AAAA"}}, "image", "[-1, -1, 3]"),
        ("depth", {"image": raw(PIXELS.astype("f"))}, "image", "needs 11,760"),
        ("depth", {"image": {"shape": [10**9, 10**9, 3], "data": "AAAA"}}, "image", "has 3 bytes"),
        ("depth", {"image": IMAGE, "normalize": True}, "normalize", "not supported"),
    ],
)
def test_a_mistake_is_named(http, model, fields, param, words):
    response = http.post(ROUTES.get(model, "/v1/classify"), json={"model": model} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"], words in error["message"]) == (400, param, True), error


def test_depth_has_a_float_for_each_pixel_row_by_row(http):
    """At this size the tiny model resizes nothing."""
    reply = ok(http.post("/v1/vision/depth", json={"model": "depth", "image": IMAGE}))
    expected = ((PIXELS / 255 - IMAGENET["image_mean"]) / IMAGENET["image_std"]).mean(axis=2)
    depth = np.frombuffer(base64.b64decode(reply["depth"]), "<f4").reshape(reply["size"])
    np.testing.assert_allclose(depth, expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (5, 3), (2, 30_000)])
def test_raw_pixels_are_read_exactly(shape):
    pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    for array in [pixels, pixels.transpose(2, 0, 1)] if shape[1] != 3 else [pixels]:
        np.testing.assert_array_equal(Picture(file_of_pixels(array.shape, array.tobytes()), "", "").decode(), pixels)


@pytest.mark.parametrize("model", ROUTES)
def test_a_raw_frame_gets_what_its_file_does(http, model):
    def answer(image):
        reply = ok(http.post(ROUTES[model], json={"model": model, "image": image, "camera": "dock"}))
        return reply.get("data") or reply.get("objects") or reply["depth"]

    assert answer(IMAGE) == answer(raw(PIXELS)) == answer(raw(PIXELS.transpose(2, 0, 1))) != answer(raw(PIXELS // 2))


def test_what_is_large_goes_through_workers_and_comes_back_whole(server, http, client):
    frame = np.asarray(speckles().resize((1300, 900)))
    depth = client.depth("depth", frame, camera="dock")
    assert (depth.size, depth) == ((900, 1300), client.depth("depth", saved(Image.fromarray(frame), compress_level=1)))
    alone, many = client.classify("classify", "a"), ["a"] * 1300
    assert client.classify("classify", many) == [alone] * 1300
    with connected(server) as channel:
        assert channel.call(OURS, "Depth", model="depth", image=frame.tobytes(), shape=frame.shape).depth == depth.depth
        assert [x.probs for x in channel.call(OURS, "Classify", model="classify", input=many).data] == [
            alone.probs
        ] * 1300


def test_the_sdk_gives_one_result_for_a_text_or_an_image_and_a_list_for_a_list(server, http, client):
    async def ask():
        async with AsyncClient(api_key=KEY, base_url=server.url) as other:
            return await other.classify("things", image=FILE, top_k=1), await other.depth("depth", FILE)

    for model in ("classify", "entities"):
        results, rows = client.classify(model, iter(TEXTS)), ok(classify(http, model, input=TEXTS))["data"]
        assert [{"index": i} | asdict(x) for i, x in enumerate(results)] == [{"entities": None} | x for x in rows]
        assert client.classify(model, TEXTS[1]) == results[1]
    labels, depth = asyncio.run(ask())
    assert (len(labels.top), labels) == (1, client.classify("things", image=PIXELS, top_k=1, camera="dock"))
    assert (depth.array.shape, depth) == ((56, 70), client.depth("depth", PIXELS))
    assert client.detect("detect", PIXELS, camera="dock") == client.detect("detect", FILE) != []


def test_the_sdk_falls_back_but_not_for_a_mistake(client):
    assert client.classify("classify", "a", budget_ms=0.001, fallback=lambda: "late") == "late"
    assert client.depth("depth", PIXELS, budget_ms=0.001, fallback=lambda: "late") == "late"
    with pytest.raises(RequestError, match="or an image"):
        client.classify("classify", fallback=lambda: "late")
    for image in (PIXELS, FILE, Path("photo.png")):
        with pytest.raises(TypeError, match="image="):
            client.classify("things", image)


def test_the_sdk_sends_an_array_as_raw_pixels():
    made = calls.depth("m", PIXELS, None), calls.classify("m", None, {"image": PIXELS})
    made += calls.detect("m", PIXELS, None, None), calls.segment("m", PIXELS, {})
    assert [msgspec.json.decode(call.body)["image"] for call in made] == [raw(PIXELS) | {"shape": [56, 70, 3]}] * 4


def test_grpc_answers_as_http_does(server, client):
    frame = {"image": PIXELS.tobytes(), "shape": PIXELS.shape, "camera": "dock"}
    with connected(server) as channel:
        for model, fields, expected in [
            ("classify", {"input": TEXTS, "top_k": 0}, client.classify("classify", TEXTS, top_k=0)),
            ("entities", {"input": TEXTS}, client.classify("entities", TEXTS)),
            ("things", frame, [client.classify("things", image=FILE)]),
        ]:
            reply = channel.call(OURS, "Classify", model=model, **fields)
            assert reply == type(reply)(data=list(map(asdict, expected)), usage=reply.usage)
        depth = channel.call(OURS, "Depth", model="depth", **frame)
        assert (depth.height, depth.width, depth.depth) == (56, 70, client.depth("depth", FILE).depth)
        found = channel.call(OURS, "Detect", model="detect", **frame).objects
        assert [x.score for x in found] == [x.score for x in client.detect("detect", FILE)]
        for name, model in ("Classify", "things"), ("Depth", "depth"), ("Segment", "detect"):
            for changes, words in ({"image": b""}, "missing or empty"), ({"image": b"abc"}, "has 3 bytes"):
                with pytest.raises(grpc.RpcError, match=words):
                    channel.call(OURS, name, model=model, **frame | changes)


@pytest.mark.parametrize(
    ("example", "arguments", "words"),
    [
        ("classify", [], ": The belt is stuck again."),
        ("depth", ["drawn.png"], "70 × 56 values"),
        ("camera", ["--seconds", "0.2", "--rate", "50"], "10 frames, "),
    ],
)
def test_each_example_runs(server, tmp_path, example, arguments, words):
    (tmp_path / "photo.png").write_bytes(FILE)
    command = [sys.executable, Path(__file__).parents[2] / f"examples/{example}.py", "photo.png", *arguments]
    environment = os.environ | {"SUBSTRATE_BASE_URL": server.url, "SUBSTRATE_API_KEY": KEY}
    result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, words in result.stdout) == (0, True), result.stdout + result.stderr
