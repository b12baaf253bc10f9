"""An image reaches a model as transformers' processors would bring it."""

import json

import numpy as np
import pytest
import torch
from transformers.image_transforms import get_size_with_aspect_ratio

from substrate.core.errors import RequestError, SetupError
from substrate.models.checkpoint import Checkpoint
from substrate.models.processors import read_processor
from substrate.registry.bundles.reading import FirstBundled
from substrate.tasks.media.interpolation import interpolate
from substrate.tasks.media.pictures import Picture
from substrate.tasks.media.pixels import framing_of, pixel_values
from tests.support.media import saved
from tests.support.vision import photograph
from tests.support.vision_models import DPT, their_processor

IMAGES = [photograph("coffee.png").resize(size) for size in ((301, 200), (97, 230), (64, 64))]
CLASSES = ["ViT", "Beit", "DeiT", "Pvt", "Segformer", "Siglip", "ConvNext", "Bit", "CLIP", "MobileNetV1", "MobileNetV2"]
CLASSES += ["Detr", "ConditionalDetr", "DeformableDetr", "RTDetr", "DPT"]
WITHIN = {"size": {"max_height": 96, "max_width": 128}, "do_pad": True, "pad_size": {"height": 96, "width": 128}}


def processor_in(folder, name, settings):
    (folder / "config.json").write_text("{}")
    settings = {"image_processor_type": f"{name}ImageProcessor"} | settings
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return read_processor(Checkpoint.open(str(folder)))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in CLASSES),
        *((name, {"size": 240}) for name in ("ViT", "Bit", "DeiT", "Siglip", "Detr", "MobileNetV2")),
        ("ViT", {"size": {"height": 40, "width": 72}, "resample": 1, "do_rescale": False, "image_std": 50}),
        ("ViT", {"size": {"shortest_edge": 50}, "do_center_crop": True, "crop_size": 33, "rescale_factor": 0.01}),
        ("ConvNext", {"size": 224, "crop_pct": 0.9, "do_normalize": False}),
        ("Detr", {"size": 100, "max_size": 140, "format": "coco_detection"}),
        ("RTDetr", WITHIN | {"do_normalize": True}),
        ("DPT", DPT),
        ("DPT", DPT | {"size": 200, "do_pad": True, "size_divisor": 32}),
    ],
)
async def test_pixels_are_those_of_transformers(tmp_path, name, settings):
    ours, theirs = processor_in(tmp_path, name, settings), their_processor(tmp_path, name)
    for image in IMAGES:
        picture, expected = Picture(saved(image), "", ""), theirs(image, return_tensors="np").pixel_values[0]
        values = await pixel_values(picture, ours, framing_of(picture, ours))
        assert values.shape == expected.shape
        np.testing.assert_allclose(values, expected, atol=2e-5)


async def test_rf_detr_resizes_floats_without_antialiasing(tmp_path):
    """transformers has its processor only for torchvision, which makes this call."""
    ours, picture = processor_in(tmp_path, "RfDetr", {"size": [56, 84]}), Picture(saved(IMAGES[0]), "", "")
    levels = torch.tensor(np.asarray(IMAGES[0])).permute(2, 0, 1)[None] / 255
    means, deviations = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    expected = (torch.nn.functional.interpolate(levels, (56, 84), mode="bilinear")[0] - means) / deviations
    np.testing.assert_allclose(await pixel_values(picture, ours, framing_of(picture, ours)), expected, atol=2e-4)


@pytest.mark.parametrize("size", [(1, 1), (7, 300), (700, 150), (23, 11)])
def test_a_map_is_resized_as_pytorch_does(size):
    values = torch.randn(1, 1, 11, 23, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.interpolate(values, size[::-1], mode="bicubic")[0, 0]
    np.testing.assert_allclose(interpolate(values[0, 0].numpy(), *size, "bicubic"), expected, atol=1e-4)


def test_a_detector_sees_an_image_at_transformers_size(tmp_path):
    processor = processor_in(tmp_path, "Detr", {"size": {"shortest_edge": 800, "longest_edge": 1333}})
    for width, height in [(800, 1000), (1333, 750), *np.random.default_rng(0).integers(20, 5000, (2000, 2)).tolist()]:
        assert processor.framing(width, height).size[::-1] == get_size_with_aspect_ratio((height, width), 800, 1333)
    assert processor.framing(1, 50_000).size == (1, 1333)
    assert [processor.at_size(320).framing(*x).size for x in ((640, 480), (2000, 500))] == [(426, 320), (533, 133)]


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("ViT", {"do_flip_channel_order": True}, "do_flip_channel_order"),
        ("ViT", {"crop_pct": 0.9}, "crop_pct"),
        ("ViT", {"do_resize": False}, "do_resize"),
        ("ViT", {"size": {"longest_edge": 5}}, "size must"),
        ("ViT", {"size": {"min_pixels": 5}}, "min_pixels"),
        ("ViT", {"size": 10**6}, "size"),
        ("ViT", {"resample": "cubic"}, "resample"),
        ("ViT", {"image_std": [1, 0, 1]}, "image_std"),
        ("Bit", {"crop_size": 225}, "crop_size"),
        ("ConvNext", {"size": [9, 9]}, "shortest_edge"),
        ("Detr", WITHIN, "pad_size"),
        ("RTDetr", WITHIN | {"pad_size": 100}, "pad_size"),
        ("RfDetr", {"resample": 3}, "resample"),
        ("DPT", {"do_center_crop": True}, "do_center_crop"),
        ("EfficientNet", {}, "EfficientNetImageProcessor"),
    ],
)
def test_a_setting_that_is_not_applied_is_refused_by_name(tmp_path, name, settings, words):
    with pytest.raises(SetupError, match=words):
        processor_in(tmp_path, name, settings)


def test_a_bundle_of_the_first_release_opens_with_a_setting_that_it_passed_over(tmp_path):
    with pytest.raises(SetupError):
        processor_in(tmp_path, "Detr", {"pad_size": 1333})
    assert read_processor(FirstBundled("bundle", tmp_path)).framing(640, 480).size == (1066, 800)


async def test_a_sliver_is_cropped_before_it_is_enlarged_and_refused_if_it_would_be_seen_whole(tmp_path):
    picture, cropping = Picture(saved(IMAGES[0].resize((60_000, 1))), "", ""), processor_in(tmp_path, "Bit", {})
    assert (await pixel_values(picture, cropping, framing_of(picture, cropping))).shape == (3, 224, 224)
    with pytest.raises(RequestError, match="too narrow"):
        framing_of(picture, processor_in(tmp_path, "ViT", {"size": {"shortest_edge": 224}}))
