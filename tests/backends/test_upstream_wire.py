"""Whatever an upstream sends becomes deltas that can be passed on, or one of our errors."""

import json
import math

import pytest

from substrate.backends.upstream import wire
from substrate.core.errors import RequestError, UnavailableError
from tests.support.spoiling import or_refused, quick_and_long, spoiled, spoiled_bytes

LIKELY = {"token": "Hi", "logprob": -0.5, "bytes": [72, 105]}
CALL = {"index": 0, "id": "call_1", "function": {"name": "look", "arguments": "{"}}
CHAT = {
    "index": 0,
    "delta": {"content": "Hi", "reasoning_content": "Hm", "tool_calls": [CALL]},
    "logprobs": {"content": [LIKELY | {"top_logprobs": [LIKELY]}]},
    "finish_reason": "length",
}
TEXT = {"text": "Hi", "logprobs": {"tokens": ["Hi"], "token_logprobs": [-0.5], "top_logprobs": [{"Hi": -0.5}]}}
USAGE = {"prompt_tokens": 3, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 0}}
REFUSAL = {"error": {"message": "too long", "code": "context_length_exceeded", "param": "prompt", "type": "invalid"}}


def spellings(document, share):
    yield from (json.dumps(each).encode() for each in spoiled(document, 4 * share, ["error", 255, 256]))
    yield from spoiled_bytes(json.dumps(document).encode(), 8000 * share)
    yield b'{"error":' * 100_000
    yield b'{"choices":[{"logprobs":{"content":[' + b'{"token":"","top_logprobs":[' * 100_000


@quick_and_long
@pytest.mark.parametrize("choice", [CHAT, TEXT])
def test_an_event(share, choice):
    event = {"choices": [choice], "usage": USAGE}
    assert wire.decode(json.dumps(event).encode())[0][0].scores[0].alternatives == ((b"Hi", -0.5),)
    for data in spellings(event, share):
        with or_refused(data, UnavailableError):
            for delta in wire.decode(data)[0]:
                texts = [delta.text, delta.reasoning, *(x for c in delta.calls for x in (c.id, c.name, c.arguments))]
                "".join(filter(None, texts)).encode()
                assert all(0 <= call.index < 2**31 for call in delta.calls)
                assert all(math.isfinite(score.logprob or 0) for score in delta.scores)


@quick_and_long
def test_a_refusal(share):
    for body in spellings(REFUSAL, share):
        error = wire.error_of(400, body)
        assert isinstance(error, RequestError)
        assert error.message.encode().startswith(b"the upstream refused this: ")
        assert error.code in ("invalid_request", "context_length_exceeded")
