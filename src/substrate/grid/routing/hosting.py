"""Another node's request, at the node that computes it. Its key, limits, trace and meter are the other node's."""

import dataclasses
from typing import Any

from substrate.accounts.records import Key
from substrate.core.shares import SHARE
from substrate.frontend.call import Call
from substrate.frontend.node import Node
from substrate.grid.peers.calls import Reply
from substrate.grid.peers.messages import Accepted, Output, Reserve, Work

_UNTOLD_TOKENS = 8


async def compute(node: Node, work: Work, reply: Reply) -> Output:
    """An answer that is not streamed travels whole, so that a loss halfway leaves nothing to undo. Its usage goes
    ahead of it, to count against the key's rate if the caller leaves or the deadline passes."""
    SHARE.set(work.tenant)
    call, events, told = Call[Any](), list[Any](), 0
    call.key = Key(id="", tenant=work.tenant, role=work.role)
    call.arrived_ms -= work.spent_ms
    with node.attend(call):
        await node.infer(call, work.request, work.budget)
        reply.say(Accepted(call.version, call.predicted_ms, call.held_tokens, call.lightened, call.estimate))
        async for some in call:
            if work.budget.streamed:
                reply.say(_output(call, some))
                await reply.may_go_on.wait()
            else:
                events += some
                if call.usage.output_tokens >= told + _UNTOLD_TOKENS:
                    told = call.usage.output_tokens
                    reply.say(_output(call, []))
    return _output(call, events)


async def keep_reserved(node: Node, wanted: Reserve, reply: Reply) -> None:
    SHARE.set(wanted.tenant)
    call = Call[Any]()
    call.key = Key(id="", tenant=wanted.tenant, role=wanted.role)
    with node.attend(call):
        await node.reserve(call, wanted.request, wanted.budget, wanted.every_ms)
        reply.say(Accepted(call.version, None, call.held_tokens, False))
        await anext(call, None)  # it has no events, so this waits for its end


def _output(call: Call[Any], events: list[Any]) -> Output:
    times = call.first_token_ms, call.queue_ms, call.compute_ms, call.device_ms, call.busy_ms
    return Output(events, dataclasses.replace(call.usage), *times)
