"""A simulated arm that follows a policy. Stop or kill the server while it runs: it eases home, and later carries on.

.venv/bin/python -m tests.support.policies tiny tiny-policy   # no skill; needs the set-up of `make test`
.venv/bin/substrate serve arm=tiny-policy --show-key
SUBSTRATE_API_KEY=sk-... .venv/bin/python examples/arm.py [--rate 30] [--seconds 60]
"""

import argparse
import time

import numpy as np

from substrate import Client, ControlLoop

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--rate", type=float, default=30, help="ticks a second")
parser.add_argument("--seconds", type=float, default=60)
options = parser.parse_args()

MAX_SPEED = 90  # degrees a second. The robot keeps its own limits, whoever gives the action.
joints = np.zeros(6)


def camera(joint):
    """A red square that moves with one joint."""
    frame, left = np.zeros((240, 320, 3), np.uint8), int(np.clip(140 + joints[joint], 0, 280))
    frame[100:140, left : left + 40, 0] = 255
    return frame


with Client() as client, ControlLoop(client, "arm", rate_hz=options.rate, fallback=lambda: 0.95 * joints) as loop:
    ticks, served, late, was_served, started = int(options.seconds * options.rate), 0, 0, None, time.monotonic()
    for tick in range(ticks):
        time.sleep(max(started + tick / options.rate - time.monotonic(), 0))
        target = loop.tick(task="pick up the red cube", state=joints, images={"top": camera(0), "wrist": camera(4)})
        joints += np.clip(target - joints, -MAX_SPEED / options.rate, MAX_SPEED / options.rate)

        served += loop.served
        late += time.monotonic() > started + (tick + 1) / options.rate
        if was_served != (was_served := loop.served):
            print(f"{tick / options.rate:.2f} s: following {'the service' if loop.served else 'its own fallback'}")
print(f"{ticks} ticks, {served} served, {late} late")
