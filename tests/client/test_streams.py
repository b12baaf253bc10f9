"""How the SDK reads server-sent events, and replies that are not Substrate's."""

import contextlib
import json

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from substrate import RequestError, SubstrateError, UnavailableError
from substrate.client.wire import StreamReader, error_of
from tests.support.fuzzing import damaged, in_pieces, json_values

REPLIES = json_values(st.sampled_from(["error", "message", "code", "choices", "delta", "content"]))


def stream_of(texts, newline="\n", done="data: [DONE]"):
    events = (json.dumps({"choices": [{"delta": {"content": text}}]}, ensure_ascii=False) for text in texts)
    return "".join(f"{line}{newline * 2}" for line in (": a comment", *map("data: {}".format, events), done)).encode()


def read(*pieces):
    reader = StreamReader()
    texts = [text for piece in pieces for text in reader.feed(piece)]
    reader.finish()
    return texts


@given(st.lists(st.text() | st.sampled_from(["a\u2028b", "\x85\r\n", "data: [DONE]"])), st.booleans(), st.data())
def test_the_texts_are_the_same_however_the_bytes_arrive(texts, crlf, data):
    assert read(*data.draw(in_pieces(stream_of(texts, "\r\n" if crlf else "\n")))) == list(filter(None, texts))


def test_a_stream_never_ends_cleanly_without_its_last_event():
    whole = stream_of(["a", "漢"])
    for end in range(len(whole) - 1):
        with pytest.raises(UnavailableError, match="broke off"):
            read(whole[:end])


@pytest.mark.parametrize(
    ("error", "kind", "status"),
    [
        ({}, SubstrateError, 500),
        ({"type": "server_error", "code": "internal_error"}, SubstrateError, 500),
        ({"type": "server_error", "code": "stream_lost"}, UnavailableError, 503),
        ({"type": "server_error", "code": "upstream_failed"}, UnavailableError, 503),
        ({"type": "invalid_request_error", "code": "invalid_audio"}, RequestError, 400),
    ],
)
def test_an_error_in_mid_stream_is_the_one_that_it_would_be_before(error, kind, status):
    with pytest.raises(SubstrateError, match="it failed") as raised:
        read(stream_of(["a"], done=f"data: {json.dumps({'error': error | {'message': 'it failed'}})}"))
    assert (type(raised.value), raised.value.status) == (kind, status)


@given(damaged(stream_of(["a", "漢"]), [b"\n", b"null", b"[" * 5000]) | REPLIES.map(json.dumps).map(str.encode))
def test_other_bytes_give_texts_or_our_own_error(data):
    for stream in (data, b"data: %b\n\ndata: [DONE]\n\n" % data):
        with contextlib.suppress(SubstrateError):
            assert all(isinstance(text, str) for text in read(stream))
    response = httpx.Response(502, content=data, request=httpx.Request("POST", "http://proxy"))
    assert isinstance(error_of(response), UnavailableError)


def test_json_that_is_nested_without_end_is_not_substrates():
    with pytest.raises(UnavailableError, match="not in the form"):
        read(b"data: " + b"[" * 5000 + b"\n")
