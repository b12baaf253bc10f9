"""DETR, SAM 2.1, ResNet-50 and ViT, served, against transformers in float32 on real photographs."""

import asyncio
import base64
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import transformers
from PIL import Image
from safetensors.numpy import save_file

from substrate import AsyncClient, Client, draw
from substrate.core.errors import SetupError
from substrate.registry.blueprints.sources import Source
from tests.support.media import saved
from tests.support.openapi import Checker
from tests.support.rpc import OURS, connected
from tests.support.servers import KEY, serving, serving_here, until
from tests.support.vision import (
    DETR,
    RESNET,
    SAM,
    VIT,
    TorchDetector,
    TorchSegmenter,
    box_overlap,
    from_a_phone,
    mask_overlap,
    photograph,
)
from tests.support.vision_models import their_probabilities

pytestmark = pytest.mark.full

COFFEE = saved(photograph("coffee.png"))
MORE = ["astronaut.png", "chelsea.png", "rocket.jpg", "camera.png"]


@pytest.fixture(scope="module")
def eyes():
    with serving(f"detect={DETR}", f"segment={SAM}") as server:
        yield server


@pytest.fixture
def client(eyes):
    with Client(api_key=KEY, base_url=eyes.url) as client:
        yield client


@pytest.fixture(scope="module")
def detector():
    return TorchDetector(DETR)


@pytest.fixture(scope="module")
def segmenter():
    return TorchSegmenter(SAM)


def shot(name):
    """A file, and the picture that it shows."""
    if name == "phone":
        return from_a_phone(photograph("motorcycle_left.png").resize((4032, 2720)))
    return saved(image := photograph(name)), image


SHOTS = ["coffee.png", "phone", *MORE]
SUBJECTS = {"coffee.png": "cup", "phone": "motorcycle", "astronaut.png": "person", "chelsea.png": "cat"}


@pytest.mark.parametrize("name", SHOTS)
def test_boxes_are_those_of_transformers(client, detector, name):
    file, image = shot(name)
    ours, expected = client.detect("detect", file, threshold=0.3), detector(image, 0.3)
    assert [each.label for each in ours] == [label for label, _, _ in expected]
    assert name not in SUBJECTS or SUBJECTS[name] in [each.label for each in ours if each.score > 0.9]
    for found, (_, score, box) in zip(ours, expected, strict=True):
        assert found.score == pytest.approx(score, abs=0.001)
        assert box_overlap(found.box, box) >= 0.95


@pytest.mark.parametrize("name", SHOTS)
def test_masks_are_those_of_transformers(client, segmenter, name):
    file, image = shot(name)
    shares = [
        [0.2, 0.1, 0.7, 0.8],
        [0.05, 0.05, 0.95, 0.95],
        [0.5, 0.2, 0.8, 0.8],
        [0.3, 0.4, 0.6, 0.9],
        [0, 0, 0.5, 1],
    ]
    boxes, (width, height) = (np.array(shares) * (image.size * 2)).tolist(), image.size
    objects = [[[width / 2, height / 2, 1]], [[width / 2, height / 3, 1], [width / 3, height * 0.7, 0]]]
    ours = client.segment("segment", file, boxes=boxes) + client.segment("segment", file, points=objects)
    expected = segmenter.look_at(image).masks(boxes) + [segmenter.masks(points=[each])[0] for each in objects]
    for mask, (array, score) in zip(ours, expected, strict=True):
        assert mask_overlap(mask.array, array) >= 0.95
        assert mask.score == pytest.approx(score, abs=0.02)


def test_a_whole_scene_has_the_coffee_once(client):
    (coffee,) = client.segment("segment", COFFEE, boxes=[[205, 95, 375, 195]])
    masks = client.segment("segment", COFFEE, points_per_side=6)
    assert len(masks) > 3
    assert [mask.score for mask in masks] == sorted((mask.score for mask in masks), reverse=True)
    assert sum(mask_overlap(mask.array, coffee.array) > 0.8 for mask in masks) == 1


async def test_several_prompts_encode_the_image_once():
    async with serving_here(segment=SAM) as inside:
        steps, body = inside.device.steps, {"model": "segment", "image": base64.b64encode(COFFEE).decode()}
        reply = await inside.http.post("/v1/vision/segment", json=body | {"boxes": [[9, 9, 99, 99]] * 5})
        assert (len(reply.json()["masks"]), inside.device.steps - steps) == (5, 3)  # four prompts fit a step


def test_grpc_and_arrays_give_what_files_over_http_do(eyes, client):
    async def ask():
        async with AsyncClient(api_key=KEY, base_url=eyes.url) as other:
            objects = await other.detect("detect", pixels := np.asarray(photograph("coffee.png")))
            return objects, await other.segment("segment", pixels, boxes=objects[:1])

    objects, (mask,) = asyncio.run(ask())
    with connected(eyes) as channel:
        theirs = channel.call(OURS, "Detect", model="detect", image=COFFEE).objects
        box = {field.name: value for field, value in theirs[0].box.ListFields()}
        (same,) = channel.call(OURS, "Segment", model="segment", image=COFFEE, boxes=[box]).masks
        assert not channel.call(OURS, "Segment", model="segment", image=COFFEE).masks
    assert [(x.label, x.score, x.box.bottom) for x in theirs] == [(x.label, x.score, x.box[3]) for x in objects]
    assert (list(same.counts), same.height, same.width) == (mask.counts, 400, 600)

    tinted = (np.asarray(draw(COFFEE, [mask])) != np.asarray(photograph("coffee.png"))).any(axis=2)
    assert mask_overlap(tinted, mask.array) > 0.999


def test_both_give_back_what_they_computed_with(eyes, client):
    """Each of the detector and the image encoder holds over 400 MiB more while it runs."""
    client.segment("segment", COFFEE, boxes=client.detect("detect", COFFEE)[:1])
    until(
        lambda: (
            max(each.memory_info().rss for each in psutil.Process(eyes.process.pid).children(recursive=True))
            < 350 * 2**20
        )
    )


@pytest.mark.parametrize(("example", "words"), [("detect", "cup"), ("segment", "pixels")])
def test_each_example_draws_its_picture(eyes, tmp_path, example, words):
    (tmp_path / "photo.png").write_bytes(COFFEE)
    command = [sys.executable, Path(__file__).parents[2] / f"examples/{example}.py", "photo.png", "drawn.jpg"]
    environment = os.environ | {"SUBSTRATE_BASE_URL": eyes.url, "SUBSTRATE_API_KEY": KEY}
    assert words in subprocess.check_output(command, env=environment, cwd=tmp_path, text=True)
    assert Image.open(tmp_path / "drawn.jpg").size == (600, 400)


def test_only_a_first_conversion_needs_the_extra(eyes, tmp_path, monkeypatch):
    monkeypatch.setattr("substrate.convert.conversion.find_spec", lambda name: None)
    assert list(Source(DETR).read().build().files) == ["detector"]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(SetupError, match=r"^[^\n]*`convert` extra[^\n]*$"):
        Source(DETR).read().build()


def test_a_checkpoint_that_cannot_be_converted_says_why(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "detr", "dilation": true}')
    (tmp_path / "preprocessor_config.json").write_text("{}")
    save_file({}, tmp_path / "model.safetensors")
    with pytest.raises(SetupError, match="without dilation"):
        Source(str(tmp_path)).read().build()


def test_boxes_and_masks_keep_to_the_openapi_document(eyes):
    body = {"image": base64.b64encode(COFFEE).decode()}
    with eyes.http() as http:
        check = Checker(http.get("/openapi.json").json())
        assert check(http.post("/v1/vision/detect", json=body | {"model": "detect"})).json()["objects"]
        assert check(http.post("/v1/vision/segment", json=body | {"model": "segment", "points": [[9, 9]]})).json()[
            "masks"
        ]


@pytest.mark.parametrize(("source", "processor", "tolerance"), [(RESNET, "ConvNext", 1e-4), (VIT, "ViT", 0.08)])
def test_labels_are_those_of_transformers(source, processor, tolerance):
    names = transformers.AutoConfig.from_pretrained(source).id2label
    with serving(f"m={source}") as server, server.http() as http:
        for file, image in map(shot, SHOTS):
            body = {"model": "m", "image": base64.b64encode(file).decode()}
            (ours,) = http.post("/v1/classify", json=body).json()["data"]
            expected = their_probabilities(source, processor, image)
            assert ours["label"] == names[expected.argmax()]
            np.testing.assert_allclose(ours["probs"], expected, atol=tolerance)
