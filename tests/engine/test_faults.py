"""What goes wrong between the front end and an engine, other than the engine's death, costs one request at most."""

import asyncio
import errno
import threading

from substrate.frontend import engines
from substrate.tasks.generate.reply import Form
from tests.support.admin import refusal
from tests.support.servers import serving_here

ASKED = {"model": "tiny", "prompt": "a", "max_tokens": 3}


async def test_an_engine_that_cannot_be_launched_is_tried_again(tiny, monkeypatch):
    async with serving_here(tiny=tiny) as inside:
        (engine,) = inside.node.engines
        faults, launch = [OSError(errno.ENOMEM, "Cannot allocate memory")], engine._launch

        def launch_at_the_second_try():
            if faults:
                raise faults.pop()
            return launch()

        monkeypatch.setattr(engine, "_launch", launch_at_the_second_try)
        engine._restart()
        assert (await inside.http.post("/v1/completions", json=ASKED)).is_success and not faults


async def test_a_report_that_cannot_be_taken_in_fails_its_own_request_only(tiny, monkeypatch):
    faults, unpack = [OSError(errno.EMFILE, "Too many open files")], engines.unpack

    def unpack_all_but_one(*given):
        if faults:
            raise faults.pop()
        return unpack(*given)

    async with serving_here(tiny=tiny) as inside:
        monkeypatch.setattr(engines, "unpack", unpack_all_but_one)
        replies = await asyncio.gather(*(inside.http.post("/v1/completions", json=ASKED) for _ in range(4)))
        assert sorted(reply.status_code for reply in replies) == [200, 200, 200, 503]
        assert not inside.node.engines[0].listeners


async def test_a_grammar_that_outlasts_the_budget_is_a_refusal_and_no_broken_promise(tiny, monkeypatch):
    released, lexicon = threading.Event(), Form.lexicon
    monkeypatch.setattr(Form, "lexicon", lambda *given: released.wait() and lexicon(*given))
    chat = {"model": "tiny", "messages": [{"role": "user", "content": "a"}], "response_format": {"type": "json_object"}}
    async with serving_here(tiny=tiny) as inside:
        try:
            reply = await inside.http.post("/v1/chat/completions", json=chat | {"budget_ms": 1000})
        finally:
            released.set()
        assert refusal(reply)[:2] == (503, "budget_unmeetable") and "grammar" in reply.text
        assert (await inside.trace(reply.headers["x-request-id"]))["outcome"] == "refused"
