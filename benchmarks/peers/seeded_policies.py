"""Weights and observations from a seed. LeRobot's environment imports this too, so it needs nothing but NumPy."""

import functools
import math
import zlib

import numpy as np

TASK = "put the red_cube in the box"
DELAY = 6


@functools.cache
def _pool():
    return np.random.RandomState(0).standard_normal(1_000_003).astype(np.float32)  # a stream that no release changes


def seeded_weight(name, shape):
    """A run of one pool of numbers, since drawing billions would take minutes."""
    values = np.resize(np.roll(_pool(), zlib.crc32(name.encode()) % len(_pool())), shape)
    if name.endswith("running_var"):
        return 1 + np.abs(values) / 4
    if len(shape) > 1:
        values *= np.float32(math.prod(shape[1:]) ** -0.5)
        return values
    is_gemmas = "language_model" in name and "paligemma" in name  # which stores a gain less 1
    return values / 10 + (name.endswith("weight") and not is_gemmas)


def seeded_observation(config, seed=0):
    """LeRobot's inputs for a policy with this config.json, and the noise that a flow starts from."""
    stream, inputs = np.random.RandomState(seed), {}
    for name, feature in config["input_features"].items():
        if feature["type"] == "VISUAL":
            _, height, width = feature["shape"]
            patches = stream.randint(200, size=(height // 8 + 1, width // 8 + 1, 3)).repeat(8, 0).repeat(8, 1)
            inputs[name] = (patches[:height, :width] + stream.randint(56, size=(height, width, 3))).astype(np.uint8)
        else:
            inputs[name] = stream.uniform(-0.5, 0.5, feature["shape"]).astype(np.float32)
    return inputs, stream.standard_normal((config["chunk_size"], config.get("max_action_dim", 0))).astype(np.float32)


def seeded_request(config, seed=0):
    """The same, as arguments of the SDK's `act`."""
    inputs, noise = seeded_observation(config, seed)
    state = [x for name in ("observation.state", "observation.environment_state") for x in inputs.pop(name, [])]
    return {"task": TASK, "state": state, "images": inputs} | ({"noise": noise} if noise.size else {})
