"""/v1/act, gRPC's Act and openpi's WebSocket, on a tiny policy."""

import asyncio
import base64
import json
import struct
import subprocess
import threading
import time
from pathlib import Path

import aiohttp
import msgpack
import numpy as np
import pytest
from PIL import Image

from substrate import AsyncClient, Client, RequestError
from substrate.api.openpi import messages
from substrate.grid.peers import codec
from substrate.tasks.act.cameras import CameraImage
from substrate.tasks.resources import Lease
from tests.support.media import saved
from tests.support.policies import CASE, DATA, OBSERVATION, make_recorded
from tests.support.programs import relative_error
from tests.support.rpc import OURS, connected
from tests.support.servers import AUTHORIZED, KEY, eventually, serving, serving_here
from tests.support.torch_policy import TorchPolicy

FILES = {camera: saved(Image.fromarray(pixels)) for camera, pixels in OBSERVATION["images"].items()}
IMAGES = {camera: base64.b64encode(file).decode() for camera, file in FILES.items()}
BODY = {
    "model": "arm",
    "task": OBSERVATION["task"],
    "state": OBSERVATION["state"].tolist(),
    "images": IMAGES,
    "seed": 7,
}
FRAME = {"prompt": BODY["task"], "state": BODY["state"], **FILES}


@pytest.fixture(scope="module")
def cell(policy):
    with serving(f"arm={policy}") as server:
        yield server


@pytest.fixture
def http(cell):
    with cell.http() as client:
        yield client


def act(http, headers=None, **changes):
    return http.post("/v1/act", json=BODY | changes, headers=headers)


def test_the_sdk_gets_the_reference_actions_in_the_robots_units(cell, policy):
    async def ask():
        async with AsyncClient(api_key=KEY, base_url=cell.url) as client:
            images = {"top": FILES["top"], "wrist": OBSERVATION["images"]["wrist"].transpose(2, 0, 1)}
            return await client.act("arm", **OBSERVATION | {"images": images}, noise=CASE["noise"][0])

    assert (
        relative_error(np.array(asyncio.run(ask())), TorchPolicy(policy)(**OBSERVATION, noise=CASE["noise"][0])) < 0.05
    )
    assert "WARNING" not in cell.log.read_text()
    with Client(api_key=KEY, base_url=cell.url) as client, pytest.raises(RequestError, match="not finite"):
        client.act("arm", **OBSERVATION | {"state": np.full(6, np.nan)}, fallback=list)


def test_a_task_that_spells_the_image_token_is_text(cell, http):
    spelled, plain = (cell.trace(act(http, task=task))["input_tokens"] for task in ("see <image>", "see (image)"))
    assert spelled == plain


def test_files_arrays_long_names_and_grpc_give_the_same_actions(cell, http):
    expected = act(http).json()["actions"]
    top, wrist = OBSERVATION["images"]["top"], OBSERVATION["images"]["wrist"].transpose(2, 0, 1)
    raw = {
        name: {"shape": x.shape, "data": base64.b64encode(x.tobytes()).decode()}
        for name, x in [("wrist", wrist), ("observation.images.top", top)]
    }
    assert act(http, images=raw).json()["actions"] == expected != act(http, seed=8).json()["actions"]
    assert act(http, seed=None).json() != act(http, seed=None).json()
    assert act(http, noise=CASE["noise"][0].tolist()).json()["error"]["param"] == "seed"
    images = [
        {"camera": "top", "data": FILES["top"]},
        {"camera": "wrist", "data": wrist.tobytes(), "shape": wrist.shape},
    ]
    with connected(cell) as channel:
        assert [
            list(each.values) for each in channel.call(OURS, "Act", **BODY | {"images": images}).actions
        ] == expected
        assert (
            "value 2 of the state"
            in channel.start(OURS, "Act", **BODY | {"images": images, "state": [0, 0, np.nan] * 2}).details()
        )
    assert (
        http.get("/v1/models/arm").json().items()
        >= {"kind": "act", "cameras": ["top", "wrist"], "chunk_size": 50}.items()
    )


@pytest.mark.parametrize(
    ("changes", "param"),
    [
        ({"images": {"top": IMAGES["top"]}}, "images.wrist"),
        ({"images": IMAGES | {"side": IMAGES["top"]}}, "images"),
        ({"images": IMAGES | {"observation.images.top": IMAGES["top"]}}, "images.top"),
        ({"images": IMAGES | {"top": "AAAA"}}, "images.top"),
        ({"images": IMAGES | {"top": {"shape": [2, 2, 3], "data": "AAAA"}}}, "images.top"),
        ({"images": IMAGES | {"top": {"shape": [1, 3], "data": "AAAA"}}}, "images.top"),
        ({"state": [0] * 5}, "state"),
        ({"state": [0] * 7}, "state"),
        ({"state": [0] * 5 + [None]}, "state"),
        ({"state": [1e300] * 6}, "state"),
        ({"task": " "}, "task"),
        ({"delay": -1}, "delay"),
        ({"task": "go on " * 50}, "task"),
        ({"seed": None, "noise": [[0] * 6] * 50}, "noise"),
        ({"seed": None, "noise": [[1e300] * 32] * 50}, "noise"),
    ],
)
def test_a_wrong_observation_names_its_field(http, changes, param):
    response = act(http, **changes)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_nan_as_python_writes_it_names_its_field(http):
    response = http.post("/v1/act", content=json.dumps(BODY | {"state": [0, float("nan"), -float("inf")] * 2}))
    assert (response.status_code, response.json()["error"]["param"]) == (400, "state")


def test_budgets_and_traces_cover_actions(cell, http):
    assert act(http, budget_ms=0.01).json()["error"]["code"] == "budget_unmeetable"
    assert (
        cell.trace(act(http, budget_ms=60_000)).items() >= {"kind": "act", "on_time": True, "input_tokens": 41}.items()
    )


async def test_robots_share_steps_and_get_what_they_would_alone(policy):
    async with serving_here(arm=policy) as inside:
        asked = [{"seed": n, "task": "go" * (n + 1)} for n in range(4)]
        alone = [(await act(inside.http, **each)).json() for each in asked]
        steps = inside.device.steps
        inside.device.gate.clear()
        calls = asyncio.gather(*(act(inside.http, **each) for each in asked))
        await eventually(lambda: inside.job_count == 4)
        inside.device.gate.set()
        assert [response.json() for response in await calls] == alone
        assert inside.device.steps - steps < 2 * 13


async def test_the_newest_observation_replaces_a_waiting_one_of_its_robot_and_never_the_running_one(policy):
    async with serving_here(arm=policy) as inside:
        inside.device.gate.clear()
        calls = []
        for id, robot, jobs in [("running", "a", 1), ("other", "b", 2), ("waiting", "a", 2)]:
            calls.append(asyncio.create_task(act(inside.http, {"x-request-id": id}, robot=robot)))
            await eventually(lambda jobs=jobs: inside.job_count == jobs and inside.device.waiting)
        await eventually(lambda: inside.node.request_count == 3)
        assert (await act(inside.http, robot="a", state=[])).status_code == 400
        assert inside.node.request_count == 3
        calls.append(asyncio.create_task(act(inside.http, robot="a")))
        assert (await calls[2]).json()["error"]["code"] == "superseded"
        inside.device.gate.set()
        assert [(await call).status_code for call in calls] == [200, 200, 409, 200]
        assert (await inside.trace("waiting"))["outcome"] == "cancelled"


def test_the_stock_openpi_client_drives_it_unchanged(cell):
    python, url = Path(__file__).parents[2] / ".venv/openpi/bin/python", cell.url.replace("http", "ws")
    command = [
        python,
        Path(__file__).with_name("openpi_user.py"),
        f"{url}/v1/openpi/arm",
        KEY,
        DATA / "smolvla_case.npz",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert any(trace["budget_ms"] == 60_000 and trace["on_time"] for trace in cell.traces(9))


async def test_a_frame_counts_from_its_first_byte_and_not_from_a_ping(policy):
    async with serving_here(arm=policy) as inside, aiohttp.ClientSession(headers=AUTHORIZED) as session:
        socket = await session.ws_connect(f"{inside.http.base_url}/v1/openpi/arm", autoping=False)
        await socket.receive_bytes()
        await socket.ping(b"there?")
        assert (await socket.receive())[:2] == (aiohttp.WSMsgType.PONG, b"there?")
        await asyncio.sleep(0.05)
        frame, wire, began = msgpack.packb(FRAME), socket._writer.transport, time.time()
        wire.write(struct.pack("!BBQI", 0x82, 0xFF, len(frame), 0))  # binary, with a mask of zeros
        await asyncio.sleep(0.05)
        ended = time.time()
        wire.write(frame)
        await socket.receive_bytes()
        async with asyncio.timeout(60):
            while not (traces := (await inside.http.get("/v1/traces")).json()["data"]):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        assert began - 0.002 < traces[0]["time"] < ended - 0.002


async def test_a_socket_answers_every_frame_in_order_and_stops_when_it_closes(policy):
    async with serving_here(arm=policy) as inside, aiohttp.ClientSession(headers=AUTHORIZED) as session:
        socket = await session.ws_connect(f"{inside.http.base_url}/v1/openpi/arm")
        await socket.receive_bytes()
        inside.device.gate.clear()
        await socket.send_bytes(msgpack.packb(FRAME))
        await eventually(lambda: inside.device.waiting)
        for _ in range(3):
            await socket.send_bytes(msgpack.packb(FRAME))
        async with asyncio.timeout(60):
            while len((await inside.http.get("/v1/traces?outcome=cancelled")).json()["data"]) < 2:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        inside.device.gate.set()
        replies = [(await socket.receive()).data for _ in range(4)]
        assert [type(each) if isinstance(each, bytes) else each[:10] for each in replies] == [
            bytes,
            *["superseded"] * 2,
            bytes,
        ]

        inside.device.gate.clear()
        await socket.send_bytes(msgpack.packb(FRAME))
        await eventually(lambda: inside.job_count == 1)
        await socket.close()
        await eventually(lambda: inside.job_count == 0)
        inside.device.gate.set()
        await eventually(lambda: Lease.held == 0)


async def test_a_wrong_frame_is_told_why_and_leaves_the_socket_open(cell):
    objects = {b"__ndarray__": True, b"data": bytes(48), b"dtype": "|O", b"shape": [6]}
    frames = {
        "binary frame": "hello",
        "not msgpack": b"\xc1",
        "must be a map": msgpack.packb([1]),
        "over 100,000 values": msgpack.packb({"a": [[]] * 90_000}),
        "nested": b"\x81\xa1a" * 100 + b"\x00",
        "little-endian numbers": msgpack.packb(FRAME | {"state": objects}),
        "array of little": msgpack.packb(FRAME | {"state": ["x" * 10**6, *[0] * 90_000]}),
        "be text": msgpack.packb(FRAME | {"prompt": objects | {b"dtype": b"<U1"}}),
        "one vector": messages.encode(FRAME | {"state": np.zeros((2, 3))}),
        "not finite": messages.encode(FRAME | {"state": np.full(6, np.inf)}),
        "from 0 to 1": messages.encode(FRAME | {"top": np.full((4, 4, 3), 255.0)}),
        "several keys": msgpack.packb(FRAME | {"task": "too"}),
        "must be text": msgpack.packb(FRAME | {"prompt": 5}),
    }
    async with aiohttp.ClientSession(cell.url, headers=AUTHORIZED) as session:
        socket = await session.ws_connect("/v1/openpi/arm")
        await socket.receive_bytes()
        for words, frame in frames.items():
            await (socket.send_str(frame) if isinstance(frame, str) else socket.send_bytes(frame))
            assert words in await socket.receive_str()
        await socket.send_bytes(messages.encode(FRAME | {"top": np.ones((1, 3, 4, 4), np.float32)}))
        assert "actions" in msgpack.unpackb(await socket.receive_bytes())
        queries = "budget_ms=soon", "side=image", "state=a&state=b", "task=a&prompt=b"
        for path, status in ({"absent": 404} | {f"arm?{query}": 400 for query in queries}).items():
            with pytest.raises(aiohttp.WSServerHandshakeError) as caught:
                await session.ws_connect(f"/v1/openpi/{path}")
            assert caught.value.status == status


async def test_observations_that_come_faster_than_they_are_decoded_still_get_actions(policy, monkeypatch):
    decoding, square = [], CameraImage.square

    def slowly(frame, *arguments):
        if frame.bytes == len(FILES["top"]):
            decoding.append(done := threading.Event())
            done.wait(60)
        return square(frame, *arguments)

    async with serving_here(arm=policy) as inside:
        monkeypatch.setattr(CameraImage, "square", slowly)
        calls, images = [], IMAGES | {"wrist": {"shape": [1, 1, 3], "data": "AAAA"}}
        for count in (1, 2, 2):
            calls.append(asyncio.create_task(act(inside.http, robot="a", images=images)))
            await eventually(lambda count=count: decoding and inside.node.request_count >= count)
        await calls[1]
        for number, call in enumerate(calls[::2]):
            await eventually(lambda number=number: len(decoding) > number)
            decoding[number].set()
            await call
    assert ([call.result().status_code for call in calls], len(decoding)) == ([200, 409, 200], 2)


async def test_a_policy_that_takes_no_task_needs_none_on_any_protocol(tmp_path):
    folder = make_recorded(tmp_path, "act-blind")
    async with serving_here(arm=folder) as inside, aiohttp.ClientSession(headers=AUTHORIZED) as session:
        fields = {"model": "arm", "state": [0.5] * 10}
        expected = (await inside.http.post("/v1/act", json=fields | {"images": {}})).json()["actions"]
        async with AsyncClient(api_key=KEY, base_url=str(inside.http.base_url)) as client:
            assert await client.act("arm", None, fields["state"], {}) == expected
        socket = await session.ws_connect(f"{inside.http.base_url}/v1/openpi/arm")
        await socket.receive_bytes()
        await socket.send_bytes(msgpack.packb(fields))
        assert await socket.receive_bytes() == messages.encode({"actions": np.array(expected, np.float32)})

        def over_grpc():
            with connected(inside) as channel:
                return [list(each.values) for each in channel.call(OURS, "Act", **fields).actions]

        assert await asyncio.to_thread(over_grpc) == expected


async def test_previous_and_delay_reach_the_policy_on_every_protocol(policy, monkeypatch):
    async with serving_here(arm=policy) as inside, aiohttp.ClientSession(headers=AUTHORIZED) as session:
        asked, result, previous = [], inside.gate.result, np.arange(60.0).reshape(10, 6)
        monkeypatch.setattr(inside.gate, "result", lambda *given: asked.append(given[1]) or result(*given))
        async with AsyncClient(api_key=KEY, base_url=str(inside.http.base_url)) as client:
            chunk = await client.act("arm", **OBSERVATION, previous=previous, delay=3)
        assert (chunk.real_time_chunking, chunk.n_action_steps) == (True, 50)
        socket = await session.ws_connect(f"{inside.http.base_url}/v1/openpi/arm?previous=left")
        await socket.receive_bytes()
        await socket.send_bytes(messages.encode(FRAME | {"left": previous, "delay": 3}))
        await socket.receive_bytes()
        await socket.send_bytes(messages.encode(FRAME | {"left": previous, "delay": 0.5}))
        assert "whole number" in await socket.receive_str()
        fields = {"images": [{"camera": name, "data": file} for name, file in FILES.items()], "delay": 3}

        def over_grpc():
            with connected(inside) as channel:
                channel.call(OURS, "Act", **BODY | fields, previous=[{"values": row} for row in previous.tolist()])

        await asyncio.to_thread(over_grpc)
        assert [(each.previous, each.delay) for each in asked] == [(previous.tolist(), 3)] * 3
        assert codec.decode(codec.encode(asked[2])) == asked[2]  # as it goes to another node
