"""Another node's request, at the node that computes it. Its key, limits, trace and meter are the other node's."""

import dataclasses
from typing import Any

from substrate.accounts.limits import Allowance, Tab
from substrate.accounts.records import Key
from substrate.core.shares import SHARE
from substrate.grid.peers.calls import Reply
from substrate.grid.peers.messages import Accepted, Output, Work
from substrate.node.answer import Answer
from substrate.node.call import Call
from substrate.node.node import Node

_UNTOLD_TOKENS = 8


async def compute(node: Node, work: Work, reply: Reply) -> Output:
    """An answer that is not streamed travels whole, so that a loss halfway leaves nothing to undo. Its usage goes
    ahead of it, to count against the key's rate if the caller leaves or the deadline passes."""
    SHARE.set(work.tenant)
    key, answer, events = Key(id="", tenant=work.tenant, role=work.role), Answer[Any](work.tenant), []
    answer.arrived_ms -= work.spent_ms
    call = Call("", key, Tab(0, key, Allowance(), lambda _: 0, {}), answer, work.request.kind)
    told = 0
    with node.attend(call):
        await node.infer(call, work.request, work.budget)
        reply.say(Accepted(call.version, answer.predicted_ms, call.held, call.lightened))
        async for some in answer:
            if work.budget.streamed:
                reply.say(_output(answer, some))
                await reply.may_go_on.wait()
            else:
                events += some
                if answer.usage.output_tokens >= told + _UNTOLD_TOKENS:
                    told = answer.usage.output_tokens
                    reply.say(_output(answer, []))
    return _output(answer, events)


def _output(answer: Answer[Any], events: list[Any]) -> Output:
    times = answer.first_token_ms, answer.queue_ms, answer.compute_ms, answer.device_ms
    return Output(events, dataclasses.replace(answer.usage), *times)
