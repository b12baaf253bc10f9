"""DETR and SAM 2 as transformers runs them in float32, and real photographs to show them."""

import io
import json
from pathlib import Path

import numpy as np
import skimage.data
import torch
import transformers
from PIL import ExifTags, Image, ImageOps
from safetensors.torch import load_file

from substrate.convert.detr import open_detr
from substrate.core.progress import silent
from substrate.models.checkpoint import Checkpoint
from tests.support.media import saved

DETR, SAM = "facebook/detr-resnet-50", "facebook/sam2.1-hiera-tiny"
RESNET, VIT = "microsoft/resnet-50", "google/vit-base-patch16-224"


def photograph(name):
    """Without its colour profile, which transformers would ignore."""
    return Image.fromarray(np.asarray(Image.open(Path(skimage.data.__file__).with_name(name)).convert("RGB")))


def from_a_phone(image):
    """A JPEG file that is stored on its side, and the picture that it shows."""
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    file = saved(image.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=92)
    return file, ImageOps.exif_transpose(Image.open(io.BytesIO(file)))


def box_overlap(a, b):
    shared = np.prod((np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0))
    return shared / (np.prod(np.subtract(a[2:], a[:2])) + np.prod(np.subtract(b[2:], b[:2])) - shared)


def mask_overlap(a, b):
    return (a & b).sum() / (a | b).sum()


class TorchDetector:
    def __init__(self, source):
        """timm does not import here, so the backbone is transformers' own ResNet under the converter's names."""
        checkpoint = Checkpoint.open(str(source))
        config = json.loads(checkpoint.read_text("config.json"))
        config, weights = open_detr(config, load_file(*checkpoint.weight_files(silent)))
        self._model = transformers.DetrForObjectDetection.from_pretrained(None, config=config, state_dict=weights)
        self._processor = transformers.DetrImageProcessorPil.from_pretrained(source)

    @torch.inference_mode()
    def __call__(self, image, threshold=0.5):
        """Labels, scores and boxes, the surest first."""
        outputs = self._model(**self._processor(image, return_tensors="pt"))
        (found,) = self._processor.post_process_object_detection(outputs, threshold, [image.size[::-1]])
        labels = [self._model.config.id2label[label] for label in found["labels"].tolist()]
        found = zip(labels, found["scores"].tolist(), found["boxes"].tolist(), strict=True)
        return sorted(found, key=lambda each: -each[1])


class TorchSegmenter:
    """SAM 2's processor needs torchvision, so its resizing is done here with the same calls to PyTorch."""

    def __init__(self, source):
        self._model = transformers.Sam2Model.from_pretrained(source, dtype=torch.float32)
        self._side = self._model.config.prompt_encoder_config.image_size

    @torch.inference_mode()
    def look_at(self, image):
        pixels = torch.tensor(np.asarray(image)).permute(2, 0, 1)[None]
        pixels = torch.nn.functional.interpolate(pixels, (self._side,) * 2, mode="bilinear", antialias=True) / 255
        means, deviations = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        self._features, self._size = self._model.get_image_embeddings((pixels - means) / deviations), image.size
        return self

    @torch.inference_mode()
    def masks(self, boxes=None, points=None):
        """A mask and a score for each box, or for each list of [x, y, label]."""
        scale = self._side / torch.tensor(self._size)
        if boxes:
            given = {"input_boxes": (torch.tensor(boxes) * scale.repeat(2))[None], "multimask_output": False}
        else:
            points = torch.tensor([points])
            given = {"input_points": points[..., :2] * scale, "input_labels": points[..., 2].int()}
            given["multimask_output"] = points.shape[2] == 1
        found = self._model(image_embeddings=self._features, **given)
        scores, best = found.iou_scores[0].max(dim=1)
        logits = found.pred_masks[0][range(len(best)), best][:, None]
        masks = torch.nn.functional.interpolate(logits, self._size[::-1], mode="bilinear")[:, 0] > 0
        return list(zip(masks.numpy(), scores.tolist(), strict=True))
