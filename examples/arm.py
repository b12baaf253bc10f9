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
parser.add_argument("--rate", type=float, help="ticks a second; by default 30, or fewer if the server is too slow")
parser.add_argument("--seconds", type=float, default=60)
options = parser.parse_args()

TASK = "pick up the red cube"
MAX_SPEED = 90  # degrees a second. The robot keeps its own limits, whoever gives the action.
joints = np.zeros(6)


def camera(joint):
    """A red square that moves with one joint."""
    frame, left = np.zeros((240, 320, 3), np.uint8), int(np.clip(140 + joints[joint], 0, 280))
    frame[100:140, left : left + 40, 0] = 255
    return frame


def cameras():
    return {"top": camera(0), "wrist": camera(4)}


def rate_for(client):
    """One at which a chunk lasts four times its latency. A real robot must keep the rate of its training data."""
    started = time.monotonic()
    chunk = client.act("arm", TASK, joints, cameras(), budget_ms=30_000, fallback=list)
    return min(len(chunk) / (4 * (time.monotonic() - started)), 30) or 30


with Client() as client:
    rate = options.rate or rate_for(client)
    print(f"{rate:.3g} ticks a second")
    with ControlLoop(client, "arm", rate_hz=rate, fallback=lambda: 0.95 * joints) as loop:
        ticks, served, late, said, started = int(options.seconds * rate), 0, 0, (None, 0), time.monotonic()
        for tick in range(ticks):
            time.sleep(max(started + tick / rate - time.monotonic(), 0))
            target = loop.tick(task=TASK, state=joints, images=cameras())
            joints += np.clip(target - joints, -MAX_SPEED / rate, MAX_SPEED / rate)

            served += loop.served
            late += time.monotonic() > started + (tick + 1) / rate
            if loop.served != said[0] or (loop.reason and tick - said[1] > 3 * rate):
                said = loop.served, tick
                print(
                    f"{tick / rate:.2f} s: following",
                    f"its own fallback: {loop.reason}" if loop.reason else "the service",
                )
print(f"{ticks} ticks, {served} served, {late} late")
