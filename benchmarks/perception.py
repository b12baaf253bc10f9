"""Detection, segmentation and a plain ONNX model beside bare ONNX Runtime and PyTorch; then embeddings beside them.

python -m benchmarks.perception [--rounds 11] [--seconds 60]
"""

import asyncio
import gc
import io
import json
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import aiohttp
import numpy as np
import onnxruntime
import torch
import transformers
import uvloop
from PIL import Image

from benchmarks import servers
from benchmarks.command import parser_for
from benchmarks.encoders import figures, race
from benchmarks.floor import RATE, embed_after, punctuality
from substrate import AsyncClient
from substrate.cli.output import print_table
from substrate.registry.blueprints.sources import Source
from tests.support.media import saved
from tests.support.vision import DETR, RESNET, SAM, TorchDetector, TorchSegmenter, photograph

BARE = "ONNX Runtime, bare"
PHOTO = photograph("motorcycle_left.png")
FILE = saved(PHOTO, "JPEG", quality=92)
SAM_SIZE = 1024, 1024
BOX = [110, 70, 690, 450]
STATISTICS = {"means": np.float32([0.485, 0.456, 0.406]), "deviations": np.float32([0.229, 0.224, 0.225])}


def bare(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = servers.THREADS
    return partial(onnxruntime.InferenceSession(path, options).run, None)


def pixels(size):
    return {"pixels": np.asarray(PHOTO.resize(size, Image.Resampling.BILINEAR))[None]} | STATISTICS


def detection(client):
    (run,), theirs = map(bare, Source(DETR).read().build().files.values()), TorchDetector(DETR)
    return {
        BARE: partial(run, pixels((800 * PHOTO.width // PHOTO.height, 800))),
        "PyTorch": lambda: theirs(Image.open(io.BytesIO(FILE))),
        "Substrate": partial(client.detect, "detect", FILE),
    }


def segmentation(client):
    (encode, decode), theirs = map(bare, Source(SAM).read().build().files.values()), TorchSegmenter(SAM)
    given, prompt = pixels(SAM_SIZE), {"points": np.float32([BOX]).reshape(1, 2, 2), "labels": np.int32([[2, 3]])}
    return {
        BARE: lambda: decode(dict(zip(("fine", "middle", "coarse"), encode(given), strict=True)) | prompt),
        "PyTorch": lambda: theirs.look_at(Image.open(io.BytesIO(FILE))).masks([BOX]),
        "Substrate": partial(client.segment, "segment", FILE, boxes=[BOX]),
    }


def classification(session, path):
    image = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    entry = {
        "name": "image",
        "datatype": "FP32",
        "shape": image.shape,
        "parameters": {"binary_data_size": image.nbytes},
    }
    header = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True}}).encode()

    async def ask():
        headers = {"Inference-Header-Content-Length": str(len(header))}
        async with session.post("/v2/models/own/infer", data=header + image.tobytes(), headers=headers) as response:
            response.raise_for_status()
            await response.read()

    return {BARE: partial(bare(path), {"image": image}), "Substrate": ask}


def export_resnet(path):
    model = transformers.ResNetForImageClassification.from_pretrained(RESNET)
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    torch.onnx.export(model, (torch.zeros(2, 3, 224, 224),), path, input_names=["image"], dynamic_shapes=shapes)


async def embeddings_beside_segmentation(client, session, seconds):
    segmented = 0

    async def keep_segmenting():
        nonlocal segmented
        while True:
            await client.segment("segment", FILE, boxes=[BOX])
            segmented += 1

    gc.freeze()
    callers, draw = [asyncio.create_task(keep_segmenting()) for _ in range(2)], random.Random(0)
    started = time.monotonic()
    latencies = await asyncio.gather(
        *(embed_after(session, "", draw.uniform(0, seconds)) for _ in range(RATE * seconds))
    )
    for caller in callers:
        caller.cancel()
    print_table([punctuality(latencies) | {"segmentations_a_minute": 60 * segmented / (time.monotonic() - started)}])


async def compare(server, resnet, rounds, seconds):
    async with (
        AsyncClient(api_key=servers.KEY, base_url=server.url) as client,
        aiohttp.ClientSession(server.url, headers={"Authorization": f"Bearer {servers.KEY}"}) as session,
    ):
        rows = []
        for work, make_rivals, repeats in (
            ("DETR", partial(detection, client), 1),
            ("SAM 2.1", partial(segmentation, client), 1),
            ("ResNet-50", partial(classification, session, resnet), 15),
        ):
            times, _ = await race(make_rivals(), rounds, repeats)
            rows += [{"model": work} | figures(times, name, "Substrate") for name in times]
        print("The ratio is Substrate's time over each one's.")
        print_table(rows)
        await embeddings_beside_segmentation(client, session, seconds)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=int, default=60, help="of the embeddings")
    options = parser.parse_args()
    torch.set_num_threads(servers.THREADS)
    print(servers.hardware())
    with tempfile.TemporaryDirectory() as folder:
        export_resnet(resnet := Path(folder, "resnet.onnx"))
        with servers.substrate(
            {"detect": DETR, "segment": SAM, "own": resnet, "embed": servers.MODELS["embed"]}
        ) as server:
            uvloop.run(compare(server, resnet, options.rounds, options.seconds))


if __name__ == "__main__":
    main()
