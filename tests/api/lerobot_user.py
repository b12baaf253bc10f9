"""Four simulated arms on LeRobot's own client, each with other options. It runs in LeRobot's environment."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from lerobot.inference import FeatureSpec, RemoteInferenceConfig
from lerobot.remote_inference.client import RemoteClient
from lerobot.remote_inference.engine import RemoteInferenceEngine

JOINTS = tuple(f"joint{n}.pos" for n in range(6))
CAMERAS = "observation.images.top", "observation.images.wrist"
OPTIONS = [
    {},
    {"chunk_merge": "append", "encoding": "jpeg"},
    {"blend_steps": 5, "blend_components": list(JOINTS[:5]), "zenoh_mode": "client"},
    {"mode": "rtc_guided", "encoding": "jpeg"},
]


def run(options):
    waits = "max_observation_age_s", "action_starvation_grace_s", "action_timeout_s", "startup_timeout_s"
    patient = dict.fromkeys(waits, 60) | {"refill_seconds": 4, "zenoh_config_path": sys.argv[2]}
    config = RemoteInferenceConfig(endpoint=sys.argv[1], deployment="cell", semantics="degrees", **patient, **options)
    client = RemoteClient.connect(config)
    state, action = (
        FeatureSpec(x, (6,), "float32", "tensor", JOINTS, "degrees") for x in ("observation.state", "action")
    )
    features = state, *(FeatureSpec(x, (480, 640, 3), "uint8", "rgb", (), "degrees") for x in CAMERAS)
    client.admit(features=features, action_feature=action, semantics="degrees", action_interval=0.1, mode=config.mode)
    engine = RemoteInferenceEngine(client, config, task="pick up the red cube")
    engine.start()
    engine.reset()
    engine.resume()
    joints, moves, chunks = np.zeros(6, np.float32), 0, set()
    while moves < 30 or len(chunks) < 2:
        assert not engine.failed, engine.failure_traceback
        frame = np.full((480, 640, 3), int(joints[0]) % 256, np.uint8)
        engine.submit_observation({state.name: joints} | dict.fromkeys(CAMERAS, frame))
        if not engine.dispatch_allowed():
            engine.acknowledge_hold()
        elif (target := engine.get_action(None)) is not None:
            joints, moves = joints + np.clip(target.numpy() - joints, -5, 5), moves + 1
            chunks.add(engine.runtime.current.request_id)
        time.sleep(0.1)
    engine.stop()
    assert joints.any() and not engine.failed, engine.failure_traceback


with ThreadPoolExecutor(len(OPTIONS)) as robots:
    list(robots.map(run, OPTIONS))
