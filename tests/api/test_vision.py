"""The routes for boxes and masks, on a seeded detector and a seeded SAM 2."""

import base64
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file

from substrate import BudgetError, Client
from substrate.convert import sam2
from substrate.core.progress import silent
from substrate.registry.bundles.writing import write_bundle
from tests.support.media import saved
from tests.support.rpc import OURS, connected
from tests.support.servers import KEY, serving
from tests.support.vision import TorchSegmenter, photograph
from tests.support.vision_models import make_detector, make_segmenter

COFFEE = saved(photograph("coffee.png"))


@pytest.fixture(scope="module")
def sam(tmp_path_factory):
    return make_segmenter(tmp_path_factory.mktemp("sam"))


@pytest.fixture(scope="module")
def eyes(tmp_path_factory, sam):
    """SAM comes as a bundle that is converted in this process, which has PyTorch already."""
    folder, weights = tmp_path_factory.mktemp("eyes"), load_file(sam / "model.safetensors")

    def convert_here(checkpoint, part, *_):
        graph = sam2.image_encoder if part == "image encoder" else sam2.mask_decoder
        (folder / part).write_bytes(graph(checkpoint.read_json("config.json"), weights))
        return folder / part

    with mock.patch("substrate.registry.blueprints.foreign.convert", convert_here):
        write_bundle(str(sam), None, "portable", folder / "sam", silent)
    with serving(f"detect={make_detector(folder / 'detector')}", f"segment={folder / 'sam'}") as server:
        yield server


@pytest.fixture
def client(eyes):
    with Client(api_key=KEY, base_url=eyes.url) as client:
        yield client


def test_masks_are_those_of_transformers(client, sam):
    boxes, points = [[120, 40, 420, 320], [0, 0, 300, 400]], [[[300, 130, 1], [200, 280, 0]]]
    theirs = TorchSegmenter(sam).look_at(photograph("coffee.png"))
    ours = client.segment("segment", COFFEE, boxes=boxes) + client.segment("segment", COFFEE, points=points)
    for mask, (array, score) in zip(ours, theirs.masks(boxes) + theirs.masks(points=points), strict=True):
        assert (mask.array != array).mean() < 0.01 < min(array.mean(), 1 - array.mean())
        assert mask.score == pytest.approx(score, abs=0.002)


def test_grpc_and_arrays_give_the_boxes_and_masks_of_files_over_http(eyes, client):
    objects = client.detect("detect", np.asarray(photograph("coffee.png")))
    (mask,) = client.segment("segment", COFFEE, boxes=objects[:1])
    with connected(eyes) as channel:
        theirs = channel.call(OURS, "Detect", model="detect", image=COFFEE).objects
        box = {field.name: value for field, value in theirs[0].box.ListFields()}
        (same,) = channel.call(OURS, "Segment", model="segment", image=COFFEE, boxes=[box]).masks
    assert [(x.label, x.score, x.box.bottom) for x in theirs] == [(x.label, x.score, x.box[3]) for x in objects]
    assert (list(same.counts), same.height, same.width) == (mask.counts, 400, 600)


def test_no_boxes_give_no_masks_and_any_shape_of_image_is_taken(client):
    assert client.segment("segment", COFFEE, boxes=[]) == []
    for size in ((1, 1), (5000, 1)):
        assert client.detect("detect", saved(Image.new("RGB", size)), threshold=1) == []


def test_a_short_budget_is_refused_and_falls_back(eyes, client):
    with pytest.raises(BudgetError):
        client.detect("detect", COFFEE, budget_ms=0.01)
    assert client.segment("segment", COFFEE, budget_ms=0.01, fallback=lambda: "stop") == "stop"
    with eyes.http() as http:
        body = {
            "model": "segment",
            "image": base64.b64encode(COFFEE).decode(),
            "points": [[9, 9]],
            "budget_ms": 600_000,
        }
        assert (
            eyes.trace(http.post("/v1/vision/segment", json=body)).items()
            >= {"kind": "segment", "on_time": True}.items()
        )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"image": "not an image"}, "image"),
        ({"image": "file:///photo.png"}, "image"),
        ({"points": [[601, 1]]}, "points"),
        ({"points": [[1]]}, "points"),
        ({"points": [[]]}, "points"),
        ({"points": [[1, 1, 2]]}, "points"),
        ({"points": [[1, 1], [[1, 1]]]}, "points"),
        ({"points": [[1, 1]] * 65}, "points"),
        ({"points": [[1, 1]], "labels": [0]}, "labels"),
        ({"points": [[1, 1]], "boxes": [[1, 1, 2, 2]]}, "points"),
        ({"boxes": [[5, 5, 2, 9]]}, "boxes"),
        ({"boxes": [[700, 5, 800, 9]]}, "boxes"),
        ({"boxes": [1, 1, 2, 2]}, "boxes"),
        ({"box": [1, 1, 2, 2]}, "box"),
        ({"input_points": [[1, 1]]}, "input_points"),
        ({"text": "the cup"}, "text"),
        ({"multimask_output": True}, "multimask_output"),
        ({"image": base64.b64encode(saved(Image.new("L", (40_000, 1)))).decode()}, "image"),
        ({"points_per_side": 33}, "points_per_side"),
        ({"model": "detect"}, "model"),
    ],
)
def test_bad_input_names_its_field(eyes, fields, param):
    with eyes.http() as http:
        body = {"model": "segment", "image": base64.b64encode(COFFEE).decode()} | fields
        response = http.post("/v1/vision/segment", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("fields", [{"conf": 0.9}, {"classes": ["cup"]}, {"top_k": 1}])
def test_the_fields_of_other_detectors_are_refused(eyes, fields):
    with eyes.http() as http:
        response = http.post("/v1/vision/detect", json={"model": "detect", "image": ""} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, *fields)
