"""ViT and ResNet-50 beside ONNX Runtime in float32; then a camera that sends more than a detector takes, beside chat.

python -m benchmarks.vision [--rounds 7] [--seconds 15] [--image-size 480]

The first run also converts three checkpoints, which takes some minutes.
"""

import asyncio
import contextlib
import time
from functools import partial
from statistics import median

import httpx
import numpy as np
import onnxruntime
import uvloop

from benchmarks import servers
from benchmarks.command import parser_for
from benchmarks.encoders import figures, race
from substrate import AsyncClient, SubstrateError
from substrate.backends.contract import Span
from substrate.backends.cpu.device import CpuDevice
from substrate.cli.bench.summary import percentile
from substrate.cli.output import print_table
from substrate.convert.conversion import convert
from substrate.core.progress import silent
from substrate.models.checkpoint import Checkpoint
from substrate.models.processors import read_processor
from substrate.tasks.classify.images import PatchReader
from substrate.tasks.media.pictures import Picture
from substrate.tasks.media.pixels import framing_of, pixel_values
from tests.support.media import saved
from tests.support.programs import load_model, output_of
from tests.support.vision import DETR, RESNET, VIT, photograph

BARE = "ONNX Runtime, bare"
PHOTO = photograph("coffee.png").resize((640, 480))
JPEG = saved(PHOTO, "JPEG", quality=90)
EXCESS = 5  # frames that the camera sends in the time of one


async def bare(source):
    """A run of its ONNX file on pixels that are ready, and those pixels."""
    checkpoint, picture, options = Checkpoint.open(source), Picture(JPEG, "", ""), onnxruntime.SessionOptions()
    processor, options.intra_op_num_threads = read_processor(checkpoint), servers.THREADS
    values = await pixel_values(picture, processor, framing_of(picture, processor))
    _, height, width = values.shape
    file = convert(checkpoint, "image classifier", silent, (width, height, True))
    session = onnxruntime.InferenceSession(file, options)
    return partial(session.run, None, {"pixel_values": values[None]}), values


async def vit_in_process(rounds):
    (in_engine := load_model(VIT).in_engine.make()).load()
    (theirs, values), reader = await bare(VIT), PatchReader(Checkpoint.open(VIT))

    def ours():
        rows = reader.rows(values)
        return output_of(device, in_engine.runners[0].program, [Span([0] * len(rows), features=rows)])

    with contextlib.closing(CpuDevice(servers.THREADS)) as device:
        times, _ = await race({BARE: theirs, "Substrate's program": ours}, rounds, 5)
    print("ViT-Base. The ratio is ONNX Runtime's time over each one's.")
    print_table([figures(times, name, BARE) for name in times])


async def resnet_served(client, rounds):
    images = {"a 256 × 256 array": np.asarray(PHOTO.resize((256, 256))), "a 640 × 480 JPEG": JPEG}
    rivals = {f"served, {name}": partial(client.classify, "resnet", image=image) for name, image in images.items()}
    times, _ = await race({BARE: (await bare(RESNET))[0]} | rivals, rounds, 10)
    added = {name: median(np.subtract(times[name], times[BARE])) for name in times}
    print("ResNet-50. A served one's time includes the SDK, decoding and resizing.")
    print_table([figures(times, name, BARE) | {"added_ms": added[name]} for name in times])


async def age_of(client, frame):
    """In milliseconds; or None if a newer frame replaced it."""
    taken = time.monotonic()
    try:
        await client.detect("detect", frame, camera="dock")
    except SubstrateError as error:
        if error.code != "superseded":
            raise
        return None
    return 1000 * (time.monotonic() - taken)


@contextlib.asynccontextmanager
async def chatting(server, streams):
    """It gives a list that gets an entry for each token."""
    tokens, body = [], {"model": "chat", "prompt": "Once", "max_tokens": 200, "ignore_eos": True, "stream": True}

    async def chat():
        async with httpx.AsyncClient(base_url=server.url, headers={"Authorization": f"Bearer {servers.KEY}"}) as http:
            while True:
                async with http.stream("POST", "/v1/completions", json=body, timeout=None) as response:
                    async for line in response.raise_for_status().aiter_lines():
                        tokens.extend([None] * line.startswith("data: {"))

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(chat()) for _ in range(streams)]
        yield tokens
        for task in tasks:
            task.cancel()


async def camera(server, client, seconds):
    frame, rows = JPEG, []
    for streams in (0, 1):
        frame_ms = median([await age_of(client, frame) for _ in range(7)])
        async with chatting(server, streams) as tokens:
            await asyncio.sleep(2)  # until the chat is under way
            started, before, sent = time.monotonic(), len(tokens), []
            for due_s in np.arange(0, seconds, frame_ms / EXCESS / 1000):
                await asyncio.sleep(started + due_s - time.monotonic())
                sent.append(asyncio.create_task(age_of(client, frame)))
            *ages, _ = [age for age in await asyncio.gather(*sent) if age]  # nothing replaces the last while it waits
            row = {"chats": streams, "frame_ms": frame_ms, "sent": len(sent), "answered": len(ages)}
            row |= {"median_age_ms": percentile(ages, 50), "oldest_ms": max(ages)}
            row |= {"oldest_in_frames": f"{max(ages) / frame_ms:.2f}"}
            rows.append(row | {"chunks_a_second": (len(tokens) - before) / (time.monotonic() - started)})
    print("DETR. A frame's time is that of a caller who waits for each answer, on the idle server.")
    print_table(rows)


async def through_the_server(server, options):
    body, headers = {"source": DETR, "image_size": options.image_size}, {"Authorization": f"Bearer {servers.KEY}"}
    async with httpx.AsyncClient(base_url=server.url, headers=headers, timeout=None) as http:
        (await http.put("/v1/admin/models/detect", json=body)).raise_for_status()
    async with AsyncClient(api_key=servers.KEY, base_url=server.url) as client:
        await resnet_served(client, options.rounds)
        await camera(server, client, options.seconds)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=15, help="of each run of the camera")
    parser.add_argument("--image-size", type=int, default=480, help="the detector's")
    options = parser.parse_args()
    print(servers.hardware())
    uvloop.run(vit_in_process(options.rounds))
    with servers.substrate({"resnet": RESNET, "chat": servers.SMALL}) as server:
        uvloop.run(through_the_server(server, options))


if __name__ == "__main__":
    main()
