"""The robots of one deployment. Each has a session, and each of its observations is a request like any other."""

import asyncio
import os
import secrets
from dataclasses import dataclass, field
from typing import Any

from substrate.accounts.register import Peer
from substrate.api.lerobot import messages
from substrate.api.lerobot.contract import ALIGNMENT, Contract
from substrate.api.lerobot.deployment import Deployment
from substrate.api.lerobot.messages import Context, Envelope, Observation, Opening
from substrate.core.errors import RequestError, SubstrateError, UnavailableError
from substrate.core.faults import as_error
from substrate.frontend.access import CALLERS, INFERENCE, Access
from substrate.frontend.call import Call
from substrate.frontend.gate import Gate
from substrate.tasks.resources import in_background

MAX_SESSIONS = 256
ABSENCE_S = 10.0  # a session ends when its robot's liveliness token has been away so long
_DEFAULT_BUDGET_MS = 5000  # after which the client gives up, unless it is told otherwise


@dataclass(slots=True)
class _Session:
    contract: Contract
    mode: str
    generation: int = 0  # the robot raises it to disown all that it has asked for
    sequence: int = -1
    asking: set[asyncio.Task[Any]] = field(default_factory=set)
    ending: asyncio.TimerHandle | None = None

    def drop_requests(self) -> None:
        for task in self.asking:
            task.cancel()


class Sessions:
    def __init__(self, gate: Gate, name: str, deployment: Deployment) -> None:
        self.instance = secrets.token_hex(16)
        self._gate, self._name, self._deployment = gate, name, deployment
        self._headers = {"authorization": f"Bearer {os.environ[deployment.api_key_env]}"}
        # Zenoh lets in only these names, and does not say which of them sent a message. So each must suit the key.
        names = [frozenset([each.lower()]) for each in deployment.certificates] or [frozenset[str]()]
        self._peers = [Peer(deployment.loopback, each) for each in names]
        self._open: dict[str, _Session] = {}

    async def answer(self, topic: str, sent: Envelope | SubstrateError, size: int, arrived_ms: float) -> Envelope:
        """`topic` is the end of the key that it came to. If it could not be read, `sent` is why."""
        call = Call[Any](self._headers, self._peers[0], arrived_ms)
        try:
            if topic == "obs":
                self._admit(call, INFERENCE)
                with self._gate.attend(call, "act"):
                    call.model = self._deployment.model
                    call.hold_bytes(size)
                    return await self._act(call, _expect(sent, "observation"))
            if topic == "control":  # it takes nothing, and a robot may leave whatever has become of its key
                return self._control(_expect(sent, topic))
            self._admit(call, CALLERS)
            if topic == "request":
                raise RequestError("this server's policies write no text", code="unsupported")
            return self._describe(call, _expect(sent, topic)) if topic == "describe" else self._accept(call, sent)
        except Exception as fault:
            asked = sent if isinstance(sent, Envelope) else Envelope(1, "", self.instance, "", 0, "", {})
            return asked.refusal(as_error(fault))

    def note_presence(self, id: str, is_present: bool) -> None:
        if session := self._open.get(id):
            if session.ending:
                session.ending.cancel()
            session.ending = None if is_present else asyncio.get_running_loop().call_later(ABSENCE_S, self._close, id)

    def _admit(self, call: Call[Any], access: Access) -> None:
        for call.peer in self._peers:
            self._gate.admit(call, access, "lerobot")

    def _contract(self, call: Call[Any]) -> Contract:
        return Contract.of(self._deployment, self._gate.models_for(call).of_kind(self._deployment.model, "act"))

    def _budget_ms(self, call: Call[Any]) -> float:
        return self._deployment.budget_ms or call.key.budget_ms or _DEFAULT_BUDGET_MS

    def _descriptor(self, call: Call[Any], contract: Contract) -> dict[str, Any]:
        return {
            "deployment": self._name,
            "instance_id": self.instance,
            "artifact_identity": contract.version,
            "software": {"server": "substrate"},
            "semantics": contract.semantics,
            "capabilities": contract.capabilities,
            "execution_contracts": [ALIGNMENT],
            "ready": True,
            "available": len(self._open) < MAX_SESSIONS,
            "limits": {
                "action_deadline_s": self._budget_ms(call) / 1000,
                "idle_timeout_s": ABSENCE_S,
                "max_input_chars": messages.MAX_TASK_CHARACTERS,
            },
        }

    def _describe(self, call: Call[Any], sent: Envelope) -> Envelope:
        return sent.reply("descriptor", self._descriptor(call, self._contract(call)), instance_id=self.instance)

    def _accept(self, call: Call[Any], given: Envelope | SubstrateError) -> Envelope:
        opening = messages.read((sent := _expect(given, "open")).body, Opening)
        (contract := self._contract(call)).check(opening)
        if len(self._open) >= MAX_SESSIONS:
            raise UnavailableError(f"this deployment has {MAX_SESSIONS} robots, which is its limit")
        self._open[id := secrets.token_hex(16)] = _Session(contract, opening.mode)
        self.note_presence(id, False)
        agreed = {"mode": opening.mode, "chunk_settings": opening.chunk_settings}
        return sent.reply("accepted", self._descriptor(call, contract) | agreed, session_id=id)

    def _control(self, sent: Envelope) -> Envelope:
        session, operation = self._session_of(sent), sent.body.get("operation")
        if operation not in ("reset", "invalidate", "status", "close"):
            raise RequestError("the operation must be reset, invalidate, status or close")
        if operation == "close":
            self._close(sent.session_id)
        elif operation != "status" and sent.generation > session.generation:
            session.generation = sent.generation
            session.drop_requests()
        elif sent.generation != session.generation:
            raise _stale("the session is in another generation")
        return sent.reply("ack", {"operation": operation, "applied_generation": sent.generation})

    async def _act(self, call: Call[Any], sent: Envelope) -> Envelope:
        session, seen = self._session_of(sent), messages.read(sent.body, Observation)
        if sent.generation != session.generation or seen.sequence <= session.sequence:
            raise _stale("the observation is of another generation, or is not the newest")
        session.sequence, contract = seen.sequence, session.contract
        if {seen.artifact_identity, self._gate.models_for(call).find(contract.model).version} != {contract.version}:
            raise RequestError("the session began with another version of the model", code="incompatible")
        task = asyncio.current_task()
        assert task
        session.asking.add(task)
        task.add_done_callback(session.asking.discard)
        request = await in_background(contract.request, seen, session.mode, f"lerobot {sent.session_id}")
        actions = await self._gate.result(call, request, call.read_budget(self._budget_ms(call)))
        context = {name: getattr(seen, name) for name in Context.__struct_fields__}
        durations_s = {"queue": call.queue_ms / 1000, "policy": call.compute_ms / 1000}
        return sent.reply(
            "action", context | contract.answer(actions, session.mode) | {"server_durations": durations_s}
        )

    def _session_of(self, sent: Envelope) -> _Session:
        if sent.instance_id != self.instance or sent.session_id not in self._open:
            raise _stale("there is no such session; it may have ended")
        return self._open[sent.session_id]

    def _close(self, id: str) -> None:
        if session := self._open.pop(id, None):
            session.drop_requests()


def _expect(sent: Envelope | SubstrateError, message_type: str) -> Envelope:
    if isinstance(sent, SubstrateError):
        raise sent
    if sent.version != 1:
        raise RequestError("this server speaks version 1 of LeRobot's envelope", code="protocol")
    if sent.message_type != message_type:
        raise RequestError(f"this key takes messages of the type {message_type}")
    return sent


def _stale(message: str) -> RequestError:
    return RequestError(message, status=409, code="stale")
