"""Seeded classifiers of images, detectors and estimators of depth, served, against transformers."""

import base64
import json
import shutil
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from substrate.compiler.build import best_instruction_set
from substrate.convert import auto
from substrate.convert.configs import make_config
from substrate.convert.detr import open_detr
from substrate.convert.export import load
from substrate.core.errors import SetupError
from substrate.core.progress import silent
from substrate.grid.models.artifacts import files_for
from substrate.registry.blueprints.sources import Source
from substrate.registry.bundles.writing import write_bundle
from substrate.registry.listing import Listing
from substrate.registry.places import Places
from tests.support.admin import ok, put, refusal, rows
from tests.support.hub import running_hub
from tests.support.media import saved
from tests.support.servers import KEY, run_command, serving, serving_here
from tests.support.vision import photograph
from tests.support.vision_models import (
    DPT,
    LABELS,
    RT_DETR,
    make_depth,
    make_detector,
    make_family,
    make_vit,
    save_ready,
    their_outputs,
    their_probabilities,
    their_processor,
)

IMAGES = [photograph("coffee.png").resize((150, 100)), photograph("astronaut.png").resize((90, 131))]
CLASSIFY, DETECT, DEPTH = "/v1/classify", "/v1/vision/detect", "/v1/vision/depth"


def ask(http, route, model="m", image=IMAGES[0], **fields):
    return http.post(route, json={"model": model, "image": base64.b64encode(saved(image)).decode()} | fields)


def pixels_for(processor, image):
    return processor(image, return_tensors="pt").pixel_values


def run_file(path, pixels):
    session = onnxruntime.InferenceSession(path)
    arrays = session.run(None, {"pixel_values": pixels.numpy()})
    return SimpleNamespace(**{x.name: torch.tensor(y) for x, y in zip(session.get_outputs(), arrays, strict=True)})


def assert_boxes(response, processor, outputs, image, threshold):
    (found,) = processor.post_process_object_detection(outputs, threshold, [image.size[::-1]])
    order, objects = found["scores"].argsort(descending=True, stable=True), ok(response)["objects"]
    assert [x["label"] for x in objects] == [LABELS[x] for x in found["labels"][order]] != []
    np.testing.assert_allclose([x["score"] for x in objects], found["scores"][order], atol=1e-4)
    np.testing.assert_allclose(
        [x["box"] for x in objects], found["boxes"][order].numpy().clip(0, image.size * 2), atol=0.02
    )


def assert_depth(response, processor, outputs, image):
    (expected,), found = processor.post_process_depth_estimation(outputs, [image.size[::-1]]), ok(response)
    depth = np.frombuffer(base64.b64decode(found["depth"]), "<f4").reshape(found["size"])
    assert depth.std() > 0.1
    np.testing.assert_allclose(depth, expected["predicted_depth"], atol=1e-3)


async def assert_probabilities(source, name, served=None, tolerance=1e-4):
    async with serving_here(m=served or source) as inside:
        for image in IMAGES:
            (found,) = ok(await ask(inside.http, CLASSIFY, image=image))["data"]
            expected = their_probabilities(source, name, image)
            np.testing.assert_allclose(found["probs"], expected, atol=tolerance)
            assert found["label"] == LABELS[expected.argmax()]
        status, _, message = refusal(await inside.http.post(CLASSIFY, json={"model": "m", "input": "a cup"}))
        assert (status, "labels images" in message) == (400, True)


async def test_a_compiled_vit_gives_transformers_scores(tmp_path):
    await assert_probabilities(make_vit(tmp_path), "ViT", tolerance=0.01)


@pytest.mark.full
async def test_a_vit_of_odd_sizes_does_so_from_a_bundle(tmp_path):
    folder = make_vit(tmp_path / "m", {"size": 37}, image_size=37, patch_size=7, hidden_size=72, qkv_bias=False)
    write_bundle(str(folder), "bf16", best_instruction_set(), tmp_path / "bundle", silent)
    await assert_probabilities(folder, "ViT", tmp_path / "bundle", tolerance=0.005)  # bf16 rounds its weights


@pytest.mark.parametrize(
    ("changes", "words"), [({"processor": {"size": 48}}, "makes another size"), ({"num_channels": 1}, "num_channels")]
)
def test_a_vit_that_does_not_fit_its_images_is_refused(tmp_path, changes, words):
    with pytest.raises(SetupError, match=words):
        Source(str(make_vit(tmp_path, **changes))).read()


async def test_a_resnets_graph_gives_transformers_scores(tmp_path):
    """It is converted in this process, which has PyTorch already, and served as a ready file."""
    config = json.loads((make_family(tmp_path, "resnet") / "config.json").read_text())
    graph = auto.graph("image classifier", config, load_file(tmp_path / "model.safetensors"), 32, 32, is_fixed=True)
    (tmp_path / "model.onnx").write_bytes(graph)
    await assert_probabilities(tmp_path, "ConvNext")


@pytest.mark.full
@pytest.mark.parametrize(("family", "processor"), [("beit", "Beit"), ("swin", "ViT")])
async def test_a_converted_classifier_gives_transformers_scores(tmp_path, family, processor):
    await assert_probabilities(make_family(tmp_path, family), processor)


@pytest.mark.full
@pytest.mark.parametrize(("family", "side"), [("rt_detr_v2", None), ("rt_detr_v2", 128), ("d_fine", None)])
async def test_a_converted_detector_gives_transformers_boxes(tmp_path, family, side):
    folder, size = make_family(tmp_path, family), {"size": [side, side]} if side else {}
    processor = their_processor(folder, "RTDetr", **size)
    async with serving_here(m=Listing(str(folder), image_size=side)) as inside:
        for image in IMAGES:
            outputs = their_outputs(folder, pixels_for(processor, image), **{"anchor_image_size": None} if side else {})
            assert_boxes(await ask(inside.http, DETECT, image=image, threshold=0.3), processor, outputs, image, 0.3)


@pytest.mark.full
async def test_a_converted_rf_detr_gives_transformers_boxes(tmp_path):
    """Its processor needs torchvision. RT-DETR's reads boxes alike, and an image of the model's size is not resized."""
    folder, image = make_family(tmp_path, "rf_detr"), IMAGES[0].resize((84, 84))
    processor = transformers.RTDetrImageProcessorPil(size=[84, 84], do_normalize=True)
    async with serving_here(m=folder) as inside:
        outputs = their_outputs(folder, pixels_for(processor, image))
        assert_boxes(await ask(inside.http, DETECT, image=image, threshold=0.3), processor, outputs, image, 0.3)
        assert "a multiple of 28" in refusal(await put(inside.http, "m", folder, image_size=70))[2]


@pytest.mark.full
async def test_one_bundle_of_detr_gives_transformers_boxes_at_any_size(tmp_path):
    folder, bundle = make_family(tmp_path / "m", "detr"), str(tmp_path / "bundle")
    write_bundle(str(folder), None, best_instruction_set(), tmp_path / "bundle", silent)
    async with serving_here(own=bundle, small=Listing(bundle, image_size=32)) as inside:
        for name, size in {"own": {}, "small": {"size": {"shortest_edge": 32, "longest_edge": 60}}}.items():
            processor, image = their_processor(folder, "Detr", **size), IMAGES[1]
            outputs = their_outputs(folder, pixels_for(processor, image))
            assert_boxes(await ask(inside.http, DETECT, name, image, threshold=0.05), processor, outputs, image, 0.05)


@pytest.mark.full
async def test_a_converted_depth_anything_gives_transformers_map_for_any_shape(tmp_path):
    processor = their_processor(folder := make_family(tmp_path, "depth_anything"), "DPT")
    async with serving_here(m=folder) as inside:
        for image in (*IMAGES, IMAGES[0].resize((56, 56))):
            outputs = their_outputs(folder, pixels_for(processor, image))
            assert_depth(await ask(inside.http, DEPTH, image=image), processor, outputs, image)


async def test_ready_files_are_read_as_transformers_processors_read_them(tmp_path):
    within = RT_DETR | {"size": {"max_height": 96, "max_width": 96}, "do_pad": True, "pad_size": 96}
    sources = {"depth": make_depth(tmp_path / "depth"), "padded": make_detector(tmp_path / "padded", within)}
    sources |= {
        "RTDetr": make_detector(tmp_path / "rt"),
        "Detr": make_detector(tmp_path / "detr", {"size": 64}, "detr"),
    }
    async with serving_here(**sources) as inside:
        for image in IMAGES:
            processor = their_processor(sources["depth"], "DPT")
            outputs = run_file(sources["depth"] / "onnx/model.onnx", pixels_for(processor, image))
            assert_depth(await ask(inside.http, DEPTH, "depth", image), processor, outputs, image)
            for name in ("RTDetr", "Detr"):
                processor = their_processor(sources[name], name)
                outputs = run_file(sources[name] / "model.onnx", pixels_for(processor, image))
                assert_boxes(await ask(inside.http, DETECT, name, image, threshold=0.2), processor, outputs, image, 0.2)
        # A padded model's boxes are shares of the square, whose side is the image's width here.
        processor = their_processor(sources["padded"], "RTDetr")
        outputs = run_file(sources["padded"] / "model.onnx", pixels_for(processor, IMAGES[0]))
        assert_boxes(await ask(inside.http, DETECT, "padded"), processor, outputs, Image.new("L", (150, 150)), 0.5)
        assert "limit for depth" in refusal(await ask(inside.http, DEPTH, "depth", Image.new("1", (5000, 4000))))[2]


async def test_a_ready_file_that_does_not_fit_its_configs_is_refused_with_the_cause(tmp_path):
    flat = "{ logits = Flatten(x) }"
    graphs = {
        "makes images of 4 × 4": f"(float[1, 3, 8, 8] x) => (float[1, 192] logits) {flat}",
        "one image in floats": f"(uint8[1, 3, 4, 4] x) => (uint8[1, 48] logits) {flat}",
        "has 5 labels": f"(float[1, 3, 4, 4] x) => (float[1, 48] logits) {flat}",
        "must give logits": "(float[1, 3, 4, 4] x) => (float[1, n] a, float[1, n] b) { a = Flatten(x) b = Flatten(x) }",
    }
    async with serving_here() as inside:
        for words, graph in graphs.items():
            save_ready(tmp_path, "ViTForImageClassification", {"size": 4}, graph, model_type="vit")
            status, _, message = refusal(await put(inside.http, "m", tmp_path))
            assert status == 400 and words in message
        assert not rows(await inside.http.get("/v1/admin/models"))


async def test_a_ready_file_goes_with_its_weights_into_copies_bundles_and_the_grid(tmp_path):
    graph = "(float[1, 3, h, w] x) => (float[1, 1, h, w] y) <float[1, 3, 1, 1] k = {1, -2, 3}> { y = Conv(x, k) }"
    folder = save_ready(tmp_path / "m", "DPTForDepthEstimation", DPT, graph, external=True)
    (folder / "model.safetensors").write_bytes(b"not needed")
    files, *_ = files_for(listing := Listing(str(folder)), Places.of(listing))
    assert sorted(files) == ["config.json", "onnx/model.onnx", "onnx/model.onnx_data", "preprocessor_config.json"]
    write_bundle(str(folder), None, best_instruction_set(), tmp_path / "bundle", silent)
    async with serving_here(data_dir=tmp_path / "data") as inside:
        assert ok(await put(inside.http, "bare", folder / "onnx/model.onnx"))["kind"] == "infer"
        ok(await inside.http.delete("/v1/admin/models/bare"))
        ok(await put(inside.http, "m", folder))
        before = ok(await ask(inside.http, DEPTH))["depth"]
    shutil.rmtree(folder)
    async with serving_here(data_dir=tmp_path / "data", bundle=tmp_path / "bundle") as inside:
        assert [ok(await ask(inside.http, DEPTH, name))["depth"] for name in ("m", "bundle")] == [before] * 2


def test_a_repositorys_ready_file_needs_no_pytorch_and_keeps_its_image_size(tmp_path):
    (folder := make_detector(tmp_path / "m")).joinpath("pytorch_model.bin").touch()
    (tmp_path / "torch.py").write_text("raise ImportError")
    with running_hub(tmp_path / "hf") as hub:
        hub.push("org/detector", folder)
        hub.push("org/depth", make_depth(tmp_path / "depth"))
        arguments, variables = ("--data-dir", tmp_path / "data"), hub.variables | {"PYTHONPATH": str(tmp_path)}
        with serving(*arguments, **variables) as server, server.http() as http:
            own = ok(put(http, "own", "org/detector"))
            flags = "--image-size", 64, "--base-url", server.url, "--api-key", KEY
            assert not run_command("models", "add", "m", "org/detector", *flags).returncode
            small, usual = (ok(ask(http, DETECT, name)) for name in ("m", "own"))
            assert (small["usage"]["input_tokens"], usual["usage"]["input_tokens"]) == (4, 9)
            assert "only a detector" in refusal(put(http, "x", "org/depth", image_size=64))[2]
            assert "a multiple of 32" in refusal(put(http, "x", "org/detector", image_size=70))[2]
        assert "pytorch_model.bin" not in hub.fetched
        hub.asked = 0
        with serving(*arguments, **variables) as server, server.http() as http:
            row = rows(http.get("/v1/admin/models"))["m"]
            assert (row["kind"], row["image_size"], hub.asked) == ("detect", 64, 0) and row["version"] != own["version"]
            assert ok(ask(http, DETECT))["objects"] == small["objects"] != usual["objects"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"backbone": "org/backbone"}, "names the backbone"),
        ({"backbone_config": {"model_type": "timm_backbone", "backbone": "hf-hub:org/x"}}, "timm's"),
        ({"backbone_config": {"model_type": "their_own"}}, "code is never run"),
        ({"backbone_config": {"model_type": "dinov2", "quantization_config": {"bits": 4}}}, "quantization_config"),
    ],
)
def test_a_config_that_needs_more_than_its_own_files_is_refused(settings, words):
    with pytest.raises(ValueError, match=words):
        make_config(transformers.DepthAnythingConfig, settings)


def test_only_a_models_own_settings_reach_transformers():
    others = {"auto_map": {"AutoModel": "org/x--y.Z"}, "transformers_weights": "x.bin", "attn_implementation": "org/x"}
    config, _ = open_detr(others | {"num_queries": 7, "backbone_config": others | {"model_type": "resnet"}}, {})
    assert config.num_queries == 7
    for each in (config, config.backbone_config):
        assert (others.keys() & vars(each).keys(), each._attn_implementation) == (set(), None)


@pytest.mark.full
def test_a_vit_compiles_for_a_gpu(tmp_path):
    assert Source(str(make_vit(tmp_path)), capability=90).read().build().version


def test_a_depth_anything_whose_config_names_no_class_gives_depth(tmp_path):
    (make_depth(tmp_path) / "config.json").write_text('{"model_type": "depth_anything"}')
    assert Source(str(tmp_path)).read().kind == "depth"


def test_a_dpt_may_lack_only_the_tensors_that_it_never_calls():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 4}
    config = transformers.DPTConfig(**sizes, image_size=32, neck_hidden_sizes=[4] * 4, fusion_hidden_size=4)
    whole = (model_class := transformers.DPTForDepthEstimation)(config).state_dict()
    load(model_class, config, {name: x for name, x in whole.items() if "layers.0.residual_layer1" not in name})
    with pytest.raises(ValueError, match="is missing"):
        load(model_class, config, {name: x for name, x in whole.items() if "layers.1.residual_layer1" not in name})
