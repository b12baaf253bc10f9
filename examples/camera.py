"""A simulated camera pans over a photo, and sends every frame. A slower detector answers the newest that it has.

.venv/bin/substrate serve detect=PekingU/rtdetr_v2_r18vd --show-key
SUBSTRATE_API_KEY=sk-... .venv/bin/python examples/camera.py PHOTO [--rate 30] [--seconds 10]
"""

import argparse
import asyncio
import time

import numpy as np
from PIL import Image

from substrate import AsyncClient, SubstrateError

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("photo")
parser.add_argument("--rate", type=float, default=30, help="frames a second")
parser.add_argument("--seconds", type=float, default=10)
options = parser.parse_args()

scene = np.asarray(Image.open(options.photo).convert("RGB").resize((640, 480)))


async def look(client, number):
    """Whether the frame was answered."""
    frame, taken = np.roll(scene, 4 * number, axis=1), time.monotonic()
    try:
        objects = await client.detect("detect", frame, camera="dock-1")
    except SubstrateError as error:
        if error.code == "superseded":
            return False
        raise
    print(f"frame {number}, {1000 * (time.monotonic() - taken):.0f} ms old: {[each.label for each in objects]}")
    return True


async def main():
    looks, started = [], time.monotonic()
    async with AsyncClient() as client, asyncio.TaskGroup() as group:
        for number in range(int(options.seconds * options.rate)):
            await asyncio.sleep(started + number / options.rate - time.monotonic())
            looks.append(group.create_task(look(client, number)))  # it never waits for an answer
    print(f"{len(looks)} frames, {sum(each.result() for each in looks)} answered")


asyncio.run(main())
