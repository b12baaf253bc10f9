"""LeRobot's protocol, spoken by plain Zenoh sessions on loopback; and by LeRobot's own client."""

import asyncio
import contextlib
import json
import socket
import subprocess
import uuid
from pathlib import Path

import msgpack
import numpy as np
import pytest
import zenoh
from PIL import Image

from substrate.api.lerobot import messages, sessions
from substrate.api.lerobot.contract import Contract
from substrate.api.lerobot.deployment import Deployment
from substrate.api.lerobot.transport import serving_lerobot
from substrate.core.errors import RequestError, SetupError
from substrate.registry.card import Card
from substrate.server.config import Options
from substrate.server.settings import settle
from substrate.server.tls import load_tls
from tests.support.admin import new_key, ok
from tests.support.certificates import make_certificates
from tests.support.media import saved
from tests.support.servers import KEY, eventually, serving, serving_here

JOINTS = tuple(f"joint{n}.pos" for n in range(6))
TABLE = {"model": "arm", "api_key_env": "ARM_KEY", "semantics": "degrees", "action_names": JOINTS}
SHAPES = {"top": (24, 32), "wrist": (24, 32)}
PIXELS = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def floats(values):
    array = np.array(values, "<f4")
    fields = {"dtype": "float32", "shape": array.shape, "endianness": "little", "data": array.tobytes()}
    return {"__lerobot_type__": "tensor"} | fields


def rgb(encoding="raw", pixels=PIXELS):
    data = pixels.tobytes() if encoding == "raw" else saved(Image.fromarray(pixels), "JPEG")
    fields = {"dtype": "uint8", "shape": PIXELS.shape, "channel_order": "RGB", "encoding": encoding, "data": data}
    return {"__lerobot_type__": "rgb"} | fields


FEATURES = {
    "observation.state": floats([1] * 6),
    "observation.images.top": rgb(),
    "observation.images.wrist": rgb("jpeg"),
}


class Robot:
    def __init__(self, link):
        self.link, self.heard, self.ids = link, {}, {"instance_id": "", "session_id": "", "generation": 0}
        self._sequence = 0

    def _envelope(self, kind, body, id):
        return msgpack.packb({"version": 1, "message_type": kind, "request_id": id, "body": body} | self.ids)

    async def query(self, key, kind, **body):
        def ask():
            return [
                x.ok.payload.to_bytes() for x in self.link.get(key, payload=self._envelope(kind, body, "q")) if x.ok
            ]

        replies = await asyncio.to_thread(ask)
        return msgpack.unpackb(replies[0]) if replies else None

    async def describe(self):
        return await self.query("lerobot/inference/v1/deployments/cell/describe", "describe")

    async def open(self, **changes):
        self.told = told = (await self.describe())["body"]
        self.ids["instance_id"] = told["instance_id"]
        instance = f"lerobot/inference/v1/deployments/cell/instances/{told['instance_id']}"
        body = {name: told["capabilities"][name] for name in ("features", "action_feature", "action_interval")}
        body |= {"semantics": "degrees", "mode": "chunk", "encoding": "raw"} | changes
        if (reply := await self.query(f"{instance}/open", "open", **body))["message_type"] == "accepted":
            self.ids["session_id"], self.key = reply["session_id"], f"{instance}/sessions/{reply['session_id']}"
            self.token = self.link.liveliness().declare_token(f"{self.key}/alive")
            self.link.declare_subscriber(f"{self.key}/act", zenoh.handlers.Callback(self._hear, indirect=False))
            await self.control("reset")
        return reply["body"]

    async def control(self, operation):
        return (await self.query(f"{self.key}/control", "control", operation=operation))["body"]

    def send(self, **changes):
        self._sequence += 1
        body = {"sequence": self._sequence, "artifact_identity": self.told["artifact_identity"], "features": FEATURES}
        body |= {"observation_id": "seen", "capture_time": 1.5, "task": "go", "task_version": 0, "delay": 0}
        self.link.put(f"{self.key}/obs", self._envelope("observation", body | changes, id := uuid.uuid4().hex))
        return id

    async def reply(self, id):
        await eventually(lambda: id in self.heard)
        return self.heard[id]

    async def ask(self, **changes):
        return await self.reply(self.send(**changes))

    def _hear(self, sample):
        reply = msgpack.unpackb(sample.payload.to_bytes())
        self.heard[reply["request_id"]] = reply["body"]


class Site:
    def __init__(self, inside, stack, monkeypatch):
        self.inside, self._stack, self._monkeypatch = inside, stack, monkeypatch

    async def deploy(self, tenant="robots", pems=None, terms={}, **changes):  # noqa: B006
        self.key = ok(await new_key(self.inside.http, tenant, **terms))
        self._monkeypatch.setenv("ARM_KEY", self.key["key"])
        listen = f"{'tls' if pems else 'tcp'}/{free_address()}"
        deployment = Deployment(**TABLE | {"listen": listen, "camera_shapes": SHAPES} | changes)
        await self._stack.enter_async_context(serving_lerobot(self.inside.gate, "cell", deployment, pems))
        return listen

    async def connect(self, endpoint, mode="peer", **tls):
        config = {
            "mode": mode,
            "connect": {"endpoints": [endpoint], "timeout_ms": 0, "exit_on_failure": True},
            "listen": {"endpoints": []},
            "scouting": {"multicast": {"enabled": False}, "gossip": {"enabled": False}},
            "transport": {"shared_memory": {"enabled": False}, "link": {"tls": tls}},
        }
        link = await asyncio.to_thread(zenoh.open, zenoh.Config.from_json5(json.dumps(config)))
        self._stack.push_async_callback(asyncio.to_thread, link.close)
        return Robot(link)

    async def robot(self, endpoint, mode="chunk"):
        robot = await self.connect(endpoint)
        assert (await robot.open(mode=mode))["mode"] == mode
        return robot

    async def traces(self, count):
        async with asyncio.timeout(60):
            while len(found := ok(await self.inside.http.get("/v1/traces"))["data"]) < count:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        return found


@pytest.fixture
def site(policy, monkeypatch):
    @contextlib.asynccontextmanager
    async def entered():
        async with serving_here(arm=policy) as inside, contextlib.AsyncExitStack() as stack:
            yield Site(inside, stack, monkeypatch)

    return entered()


async def test_robots_get_chunks_as_one_keys_requests_and_no_action_for_part_of_an_observation(site, monkeypatch):
    async with site as site:
        asked, result = [], site.inside.gate.result
        monkeypatch.setattr(site.inside.gate, "result", lambda *given: asked.append(given[1]) or result(*given))
        endpoint = await site.deploy(budget_ms=60_000, n_action_steps=20)
        plain, guided = await site.robot(endpoint), await site.robot(endpoint, "rtc_guided")
        answer = await plain.ask(cursor=7, observation_cursor=5)
        assert answer.items() >= {"cursor": 7, "observation_cursor": 5, "capture_time": 1.5, "task": "go"}.items()
        assert (answer["canonical_actions"]["shape"], answer["execution_steps"]) == ([20, 6], 20)
        answer = await guided.ask(canonical_continuation=floats([[2] * 6] * 30), delay=40)
        assert answer["model_actions"]["shape"] == answer["canonical_actions"]["shape"] == [50, 6]
        assert (asked[1].previous, asked[1].delay, asked[1].state) == ([[2] * 6] * 30, 30, [1] * 6)
        assert asked[0].cameras["top"].data == PIXELS.tobytes()
        for trace in await site.traces(2):
            assert trace.items() >= {"tenant": "robots", "kind": "act", "budget_ms": 60_000, "on_time": True}.items()

        top, state = "observation.images.top", "observation.state"
        for code, changes in [
            ("incompatible", {"features": {state: FEATURES[state], top: rgb()}}),
            ("incompatible", {"features": FEATURES | {state: floats([1] * 5)}}),
            ("incompatible", {"artifact_identity": "another"}),
            ("malformed", {"features": FEATURES | {state: floats([np.nan] * 6)}}),
            ("malformed", {"features": FEATURES | {state: FEATURES[state] | {"dtype": "object"}}}),
            ("malformed", {"features": FEATURES | {top: rgb(pixels=PIXELS[1:])}}),
            ("malformed", {"features": FEATURES | {top: rgb("jpeg", PIXELS[1:])}}),
            ("malformed", {"canonical_continuation": floats([[2] * 5])}),
            ("stale", {"sequence": 0}),
        ]:
            assert (await guided.ask(**changes))["code"] == code, changes
        guided.link.put(f"{guided.key}/obs", b"\xc1")
        assert (await guided.reply(""))["code"] == "malformed"
        await site.traces(12)

        other = await site.connect(endpoint)
        assert (await other.open(mode="rtc_trained"))["code"] == "unsupported"
        assert "action_interval" in (await other.open(action_interval=0.1))["message"]
        ok(await site.inside.http.delete(f"/v1/admin/keys/{site.key['id']}"))
        assert "revoked" in (await plain.ask())["message"]
        assert "revoked" in (await other.describe())["body"]["message"]


async def test_limits_budgets_and_a_table_that_does_not_fit_are_told_in_the_protocols_way(site):
    async with site as site:
        robot = await site.robot(await site.deploy(terms={"requests_per_minute": 1, "budget_ms": 0.001}))
        assert [(await robot.ask())["code"] for _ in range(2)] == ["timeout", "busy"]
        robot = await site.connect(await site.deploy(action_names=JOINTS[1:], state_names=JOINTS))
        assert "action_names has 5 names" in (await robot.describe())["body"]["message"]


@pytest.mark.parametrize("mode", ["peer", "client"])
async def test_newer_observations_resets_and_absence_end_older_work(site, monkeypatch, mode):
    monkeypatch.setattr(sessions, "ABSENCE_S", 3600)
    async with site as site:
        robot, inside = await site.connect(await site.deploy(budget_ms=60_000), mode), site.inside
        await robot.open()
        inside.device.gate.clear()
        running = robot.send()
        await eventually(lambda: inside.device.waiting)
        waiting, newest = robot.send(), robot.send()
        assert (await robot.reply(waiting))["code"] == "stale"
        inside.device.gate.set()
        assert [(await robot.reply(id))["execution_steps"] for id in (running, newest)] == [50, 50]

        inside.device.gate.clear()
        disowned = robot.send()
        await eventually(lambda: inside.job_count == 1)
        robot.ids["generation"] = 1
        assert await robot.control("invalidate") == {"operation": "invalidate", "applied_generation": 1}
        await eventually(lambda: inside.job_count == 0)
        inside.device.gate.set()
        assert "canonical_actions" in await robot.ask()
        assert disowned not in robot.heard

        monkeypatch.setattr(sessions, "ABSENCE_S", 0)
        robot.token.undeclare()
        async with asyncio.timeout(20):
            while (await robot.control("status")).get("code") != "stale":  # noqa: ASYNC110
                await asyncio.sleep(0.01)


async def test_nobody_reads_another_robots_observations_or_answers_in_our_place(site):
    async with site as site:
        ours, theirs = await site.deploy(), await site.deploy("others")
        robot, neighbour, forger, stranger = [await site.connect(each, "client") for each in (*[ours] * 3, theirs)]
        await robot.open()
        seen = [
            each.link.declare_subscriber(key)
            for each, key in [(neighbour, "**"), (neighbour, f"{robot.key}/obs"), (stranger, f"{robot.key}/*")]
        ]
        forger.link.put(f"{robot.key}/act", msgpack.packb({"request_id": "forged", "body": {}}))
        await neighbour.describe(), await forger.describe(), await stranger.describe()
        id = robot.send()
        assert "canonical_actions" in await robot.reply(id)
        await neighbour.describe(), await stranger.describe()
        assert ([each.try_recv() for each in seen], list(robot.heard)) == ([None] * 3, [id])


async def test_mutual_tls_lets_in_only_the_deployments_own_certificates(site, tmp_path):
    def tls(name):
        own = {"connect_certificate": f"{tmp_path}/{name}.pem", "connect_private_key": f"{tmp_path}/{name}.key"}
        return {"root_ca_certificate": f"{tmp_path}/ca.pem"} | (own | {"enable_mtls": True} if name else {})

    make_certificates(tmp_path)
    pems = load_tls(*(tmp_path / each for each in ("server.pem", "server.key", "ca.pem"))).pems
    async with site as site:
        endpoint = await site.deploy(pems=pems, certificates=("robot",))
        await (robot := await site.connect(endpoint, **tls("robot"))).open()
        assert "canonical_actions" in await robot.ask()
        assert await (await site.connect(endpoint, **tls("visitor"))).describe() is None
        for name in ("forged", None):
            with pytest.raises(zenoh.ZError):
                await site.connect(endpoint, "client", **tls(name))
        await site.inside.gate.accounts.register.change_tenant("robots", certificates=("another",))
        assert "certificate" in (await robot.ask())["message"]


def write_config(folder, **changes):
    lines = (f"{key} = {json.dumps(value)}" for key, value in (TABLE | changes).items())
    (path := folder / "site.toml").write_text("\n".join(["[lerobot.cell]", *lines]))
    return path


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"listen": "tcp/0.0.0.0:7447"}, "needs mutual TLS"),
        ({"listen": "tls/0.0.0.0:7447", "certificates": ["robot"]}, "--tls-client-ca"),
        ({"listen": "udp/127.0.0.1:7447"}, "an address and a port"),
        ({"listen": "tcp/127.0.0.1:7447#iface=eth0"}, "an address and a port"),
        ({"certificates": ["robot"]}, "need each other"),
        ({"api_key_env": "sk-secret"}, "environment variable"),
        ({"fps": 0}, "lerobot.cell.fps"),
        ({"actions_names": []}, "did you mean action_names"),
    ],
)
def test_an_unsafe_or_wrong_deployment_stops_the_start(tmp_path, monkeypatch, changes, words):
    monkeypatch.setenv("ARM_KEY", KEY)
    assert settle([], Options(), write_config(tmp_path)).lerobot["cell"].listen == "tcp/127.0.0.1:7447"
    with pytest.raises(SetupError, match=words) as caught:
        settle([], Options(), write_config(tmp_path, **changes))
    assert "sk-" not in str(caught.value)


def test_the_contract_follows_the_kind_of_policy():
    def contract(deployment={}, **interface):  # noqa: B006
        sizes = {"cameras": [], "state_size": 6, "action_size": 6, "chunk_size": 50} | interface
        return Contract.of(Deployment(**TABLE | deployment), Card("arm", "act", "v", 0, 0, interface=sizes))

    trained = contract(real_time_chunking=True, max_delay=4, execution_horizon=3)
    assert (trained.modes, trained.capabilities["training_max_delay"]) == (("chunk", "rtc_trained"), 4)
    seen = {"artifact_identity": "v", "observation_id": "", "capture_time": 0, "task": "", "task_version": 0}
    seen |= {"sequence": 1, "features": {"observation.state": floats([1] * 6)}}
    continuing = messages.read(seen | {"canonical_continuation": floats([[1] * 6, [2] * 6])}, messages.Observation)
    assert trained.request(continuing, "rtc_trained", "").previous == [[1] * 6, [2] * 6, [2] * 6]
    seen["features"] = {"observation.environment_state": floats([2, 3])} | seen["features"]
    request = contract(state_size=8, environment_state_size=2).request(
        messages.read(seen, messages.Observation), "chunk", ""
    )
    assert request.state == [1] * 6 + [2, 3]
    with pytest.raises(RequestError, match="ensembling"):
        contract(temporal_ensemble_coeff=0.01, n_action_steps=1)
    assert contract({"n_action_steps": 20}, temporal_ensemble_coeff=0.01).modes == ("chunk",)


@pytest.mark.full
def test_lerobots_own_client_runs_four_simulated_robots_on_one_model(policy, tmp_path):
    config = write_config(tmp_path, listen=(endpoint := f"tcp/{free_address()}"), fps=10, budget_ms=60_000)
    waits = dict.fromkeys(("wait_before_drop", "max_wait_before_drop_fragments"), 60_000_000)  # on a busy machine
    link = {"tx": {"queue": {"congestion_control": {"drop": waits}}}}
    (zenoh_config := tmp_path / "zenoh.json5").write_text(json.dumps({"transport": {"link": link}}))
    with serving(f"arm={policy}", "--config", config, ARM_KEY=KEY) as server:
        command = [Path(__file__).parents[2] / ".venv/lerobot/bin/python", Path(__file__).with_name("lerobot_user.py")]
        result = subprocess.run([*command, endpoint, zenoh_config], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert sum(bool(trace["on_time"]) for trace in server.traces(8)) >= 8
        server.stop()
        assert "ERROR" not in server.log.read_text()
