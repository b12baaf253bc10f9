"""However a forwarded request ends, its prompt is freed then, and not at some later collection."""

import asyncio
from types import SimpleNamespace

import pytest

from substrate.core.budget import Budget
from substrate.frontend import promises
from substrate.frontend.call import Call
from substrate.grid.peers.calls import Caller
from substrate.grid.routing.forwarding import Forwarding
from tests.support.cycles import leaving_no_cycles


async def forward(ending):
    """To a node that says nothing. Returns the code of the error."""

    async def send_to_a_slow_reader(_):
        assert not answer.error  # and so its frame holds the answer, as a node's does
        async with promises.in_time(late, "reading"):
            await asyncio.Event().wait()

    answer, late, caller = Call(), Call(), Caller(lambda frame: None, lambda load: None)
    answer.budget, late.budget = Budget(60_000), Budget(1)
    member = SimpleNamespace(call=caller.ask, round_trip_ms=0, requests=0)
    forwarding = Forwarding(answer, SimpleNamespace(model="m"), lambda: iter(()), lambda: False, print)
    if ending == "refused":
        forwarding._send_to = send_to_a_slow_reader
    task = asyncio.create_task(forwarding.run(iter([member]), None))
    await asyncio.sleep(0)
    if ending == "left":
        task.cancel()
    elif ending == "lost":
        caller.close("b")
    await asyncio.wait([task])
    assert not caller.calls
    return answer.error and answer.error.code


@pytest.mark.parametrize(
    ("ending", "code"), [("left", None), ("lost", "model_unavailable"), ("refused", "budget_unmeetable")]
)
async def test_a_forwarded_request_leaves_no_cycle(ending, code):
    with leaving_no_cycles():
        assert await forward(ending) == code
        await asyncio.sleep(0)
