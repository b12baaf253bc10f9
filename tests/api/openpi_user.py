"""What a user of the stock openpi-client does. It runs in that client's own environment: URL KEY CASE."""

import sys

import numpy as np
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy

url, key, case = sys.argv[1], sys.argv[2], np.load(sys.argv[3])
top, wrist, state = (case[f"observation.{name}"] for name in ("images.top", "images.wrist", "state"))


def refusal(policy, observation):
    try:
        policy.infer(observation)
    except RuntimeError as error:
        return str(error)
    raise AssertionError("it was not refused")


policy = WebsocketClientPolicy(host=f"{url}?budget_ms=60000", api_key=key)
assert policy.get_server_metadata()["cameras"] == ["top", "wrist"]
aloha = {"state": state, "images": {"top": top.transpose(2, 0, 1), "wrist": wrist}, "prompt": "pick it up"}
assert "has 5 values" in refusal(policy, aloha | {"state": state[:5]})
assert "wrist=KEY" in refusal(policy, aloha | {"images": {"top": top}})
actions = policy.infer(aloha)["actions"]
assert (actions.shape, actions.dtype, np.isfinite(actions).all()) == ((50, 6), np.float32, True)

keys = "top=observation/exterior_image&wrist=observation/wrist_image&state=observation/joints,observation/gripper"
broker = ActionChunkBroker(WebsocketClientPolicy(host=f"{url}?{keys}", api_key=key), action_horizon=3)
droid = {"observation/exterior_image": top, "observation/wrist_image": wrist, "prompt": np.str_("pick it up")}
droid |= {"observation/joints": state[:5], "observation/gripper": state[5], "unused": None}
assert [broker.infer(droid)["actions"].shape for _ in range(7)] == [(6,)] * 7

hurried = WebsocketClientPolicy(host=f"{url}?budget_ms=0.01", api_key=key)
assert all("budget_unmeetable" in refusal(hurried, aloha) for _ in range(2))
