"""Our own parsers give what was sent, or our own error, whatever the bytes."""

import asyncio
import base64
import bisect
import contextlib
import json
import math
from unittest import mock

import msgpack
import numpy as np
import pytest
from aiohttp import StreamReader
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from hypothesis import example, given
from hypothesis import strategies as st
from yarl import URL

from substrate.accounts.register import Peer
from substrate.api import decoding
from substrate.api.grpc import messages as protobuf
from substrate.api.grpc import schema
from substrate.api.http import queries
from substrate.api.http.forms import read_form
from substrate.api.open_inference.bodies import Body, read_inputs
from substrate.api.openai.chat import ChatParameters
from substrate.api.openpi import messages
from substrate.api.openpi.keys import Keys
from substrate.core.budget import MAX_BUDGET_MS
from substrate.core.errors import RequestError
from substrate.core.tensors import DATATYPES, split_strings
from substrate.frontend.call import Call
from substrate.tasks.media.pictures import Picture
from tests.support import kinds
from tests.support.fuzzing import SCALARS, damaged, in_pieces, json_values
from tests.support.media import saved, speckles

pytestmark = pytest.mark.filterwarnings("ignore:::aiohttp.multipart")  # as forms.py does for a server


def ours():
    return contextlib.suppress(RequestError)


# JSON

MARKS = st.text('",[{\\a漢', max_size=8)


def lists_in(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, list) + sum(map(lists_in, inner))


@given(json_values(MARKS, MARKS | st.none()), st.integers(1, 9))
def test_what_stands_in_a_string_is_no_value_wherever_a_slice_ends(value, slice_bytes):
    with mock.patch.object(decoding, "_SLICE_BYTES", slice_bytes):
        assert [*decoding.count_marks(json.dumps(value).encode(), {b"[": 1})][-1][0] == lists_in(value)


@given(st.text() | st.sampled_from(["`$.é`", "field `x`", "x" * 9000]))
def test_an_error_names_our_field_whatever_word_it_quotes(word):
    with pytest.raises(RequestError) as raised:
        decoding.checked({"model": "a", "messages": [{"role": f"{word}!"}]}, ChatParameters)
    assert (raised.value.param, len(raised.value.message) < 400) == ("messages", True)


@pytest.mark.parametrize(
    "field",
    [
        '"metadata": %s',
        '"tools": [{"function": {"name": "f", "parameters": %s}}]',
        '"response_format": {"type": "json_schema", "schema": %s}',
        '"messages": [{"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": %s}}]}]',
    ],
    ids=["metadata", "tools", "schema", "arguments"],
)
def test_json_that_is_only_just_shallow_enough_to_read_is_no_fault(http, field):
    """What has been read is written again, from elsewhere in the stack."""

    def reply(depth):
        value = field % ('{"a":' * depth + "0" + "}" * depth)
        return http.post("/v1/chat/completions", content=f'{{"model": "tiny", "max_tokens": 1, {head}{value}}}')

    head = "" if "messages" in field else '"messages": [{"role": "user", "content": "a"}], '
    unreadable = bisect.bisect(range(2000), False, key=lambda depth: "body's JSON is nested" in reply(depth).text)
    assert 900 < unreadable < 2000
    assert {reply(depth).status_code for depth in range(unreadable - 20, unreadable)} <= {200, 400}


# Forms

BOUNDARY = b"\r\n--bound"
FILES = st.lists(st.binary(max_size=9) | st.sampled_from([b"\r\n", b"--bound", BOUNDARY[:-1]])).map(b"".join)


def form_of(prompt, file):
    parts = {b"name=prompt": prompt.encode(), b'name="a[]"': b"1", b'name="file"; filename="a;b;c"': file}
    body = b"".join(b"%b\r\nContent-Disposition: form-data; %b\r\n\r\n%b" % (BOUNDARY, *x) for x in parts.items())
    return body[2:] + BOUNDARY + b"--\r\n"


async def received(pieces, content_type="multipart/form-data; boundary=bound"):
    content = StreamReader(mock.Mock(), 2**16, loop=asyncio.get_running_loop())
    http = mock.MagicMock(content_type="multipart/form-data", content_length=None, content=content)
    http.headers = {"Content-Type": content_type}
    reading = asyncio.ensure_future(read_form(http))
    for piece in pieces:
        content.feed_data(piece)
        await asyncio.sleep(0)
    content.feed_eof()
    return await reading


@given(st.text(min_size=1), FILES.filter(lambda file: BOUNDARY not in b"\r\n" + file), st.data())
def test_a_form_is_the_same_however_its_bytes_arrive(prompt, file, data):
    form = asyncio.run(received(data.draw(in_pieces(form_of(prompt, file)))))
    assert (form.fields, form.file) == ({"prompt": prompt, "a": ["1"]}, file)


def test_a_form_that_is_cut_short_never_passes_for_the_whole():
    whole = form_of("hi", b"0123456789")
    for end in range(len(whole)):
        with ours():
            assert asyncio.run(received([whole[:end]])) == asyncio.run(received([whole]))


HEADS = [b"\r\n", BOUNDARY, b'"', b"*=", b"*0*=utf-7''", b"*=idna''%ff", b"_charset_", b"\xff"]
HEADS += [b"\r\nContent-Type: multipart/mixed; boundary=x\r\n", b"\r\nContent-Transfer-Encoding: base64\r\n"]


@given(damaged(form_of("hi", b"sound"), HEADS), st.sampled_from(["; boundary=bound"] * 5 + ["", "; boundary=", "; é"]))
@example(form_of("hi", b"").replace(b"name=prompt", b"name*0=a; name*=b"), "; boundary=bound")
@example(form_of("hi", b"").replace(b"name=prompt", b"name*=\0''a"), "; boundary=bound")
@example(form_of("hi", b"").replace(b"name=prompt", b"name=\xff"), "; boundary=bound")
@example(form_of("utf-8", b"").replace(b"name=prompt", b'name="_charset_"'), "; boundary=bound")
def test_a_damaged_form_is_read_or_refused(body, parameters):
    with ours():
        assert (asyncio.run(received([body], f"multipart/form-data{parameters}")).file or b"") in body


# Tensors


def tensors_of(inputs, binary=b""):
    return read_inputs(decoding.decode_json(json.dumps({"inputs": inputs}).encode(), Body).inputs, memoryview(binary))


def flat(value):
    return [x for each in value for x in flat(each)] if isinstance(value, list) else [value]


@given(st.sampled_from(list(DATATYPES)), st.recursive(SCALARS | st.integers(0, 300) | MARKS, st.lists, max_leaves=6))
@example("INT32", ["1[2"])
@example("BYTES", [["a", "[,"], [], ["漢"]])
def test_a_tensor_in_json_has_the_values_that_were_sent_or_is_refused(datatype, data):
    with ours():
        (tensor,) = tensors_of([{"name": "x", "datatype": datatype, "shape": [1], "data": data}])
        if datatype == "BYTES":
            assert [each.decode() for each in split_strings(tensor.data)] == flat(data)
        else:
            rounded = np.dtype(DATATYPES[datatype]).type if datatype.startswith("FP") else lambda value: value
            assert np.frombuffer(tensor.data, DATATYPES[datatype]).tolist() == list(map(rounded, flat(data)))


@given(st.lists(st.binary(max_size=9), max_size=4), st.lists(st.integers(-9, 9) | st.just(2**70), max_size=4))
def test_binary_data_is_divided_by_its_sizes_or_refused(parts, other_sizes):
    def divided(sizes):
        inputs = [{"name": "x", "datatype": "UINT8", "shape": [], "parameters": {"binary_data_size": x}} for x in sizes]
        return [bytes(tensor.data) for tensor in tensors_of(inputs, b"".join(parts))]

    assert divided(map(len, parts)) == parts
    with ours():
        found = divided(other_sizes)
        assert (list(map(len, found)), b"".join(found)) == (other_sizes, b"".join(parts))


@given(damaged(b'{"inputs":[{"name":"x","datatype":"INT8","shape":[2,1],"data":[[1],[2]]}]}', [b"[", b"-", b"1e999"]))
def test_a_damaged_body_of_tensors_is_read_or_refused(text):
    with ours():
        assert len(read_inputs(inputs := decoding.decode_json(text, Body).inputs, memoryview(b""))) == len(inputs)


# openpi

ARRAY = {b"__ndarray__": True, b"data": bytes(range(12)), b"dtype": "|u1", b"shape": [2, 2, 3]}
ODD = json_values(scalars=SCALARS | st.binary(max_size=12) | st.sampled_from(["<f4", ">f4", "|O", "<U3", -1, 0, 3]))
ARRAYS = st.builds(dict.__or__, st.just(ARRAY), st.dictionaries(st.sampled_from([*ARRAY, b"__npgeneric__"]), ODD))
OBSERVATION = {"prompt": "pick", "state": [1.5, 2], "top": ARRAY}


def requested(frame):
    return Keys.of({}, ["top"], {}).request("arm", messages.decode(frame), "robot")


@given(st.dictionaries(st.text(max_size=3), st.lists(ODD, max_size=20) | SCALARS, max_size=20))
def test_a_frame_is_read_as_msgpack_itself_reads_it(observation):
    assert messages.decode(msgpack.packb(observation)) == observation


@given(st.sampled_from(list("?bhilBHILefd")), st.lists(st.integers(0, 3), max_size=4))
def test_an_array_comes_back_as_it_was(code, shape):
    array = np.arange(math.prod(shape)).reshape(shape).astype(code)
    found = messages.numbers(messages.decode(messages.encode({"a": {"b": array}}))["a/b"], "a/b")
    np.testing.assert_array_equal(found, array, strict=True)


@given(
    st.dictionaries(st.sampled_from(list(OBSERVATION)), ARRAYS | ODD).map(OBSERVATION.__or__).map(msgpack.packb)
    | damaged(msgpack.packb(OBSERVATION), [b"\x81", b"\x91", b"\xdd\xff\xff\xff\xff", b"\xc7\x0c\xff", b"\xd6\xff"])
)
@example(b"")
def test_any_other_frame_is_a_request_or_is_refused(frame):
    with ours():
        request = requested(frame)
        assert isinstance(request.task, str) and all(isinstance(value, float) for value in request.state)


# protobuf

GRPC_REQUESTS = kinds.over_grpc("pick")


@pytest.mark.parametrize(("name", "method"), [("substrate.v1.ActRequest", "Act"), ("inference.ModelInferRequest", "")])
@given(data=st.data())
def test_counting_a_message_changes_nothing_of_how_it_is_read(name, method, data):
    message_class = GetMessageClass(schema.pool().FindMessageTypeByName(name))
    fields = GRPC_REQUESTS[method or "ModelInfer"][1] | ({"images": [{"shape": [1, 300]}]} if method else {})
    whole = message_class(**fields).SerializeToString()
    sent = data.draw(st.just(whole) | damaged(whole, [b"\xff" * 10, b"\x2a\x00"]))
    try:
        wanted = message_class.FromString(sent).SerializeToString(deterministic=True)
    except DecodeError:
        wanted = None
    long = b"\xfa\x7f\x80\x80\x04" + bytes(2**16)  # a field that no message has, since a short one is not counted
    try:
        (found := protobuf.opened(protobuf.parse(long + sent, message_class))).DiscardUnknownFields()
    except RequestError:
        assert wanted is None or (any(byte & 7 == 3 for byte in sent) and sent != whole)  # proto2's groups are refused
    else:
        (plain := message_class.FromString(wanted)).DiscardUnknownFields()
        assert found.SerializeToString(deterministic=True) == plain.SerializeToString(deterministic=True)


# Images, headers and queries

PICTURE = saved(speckles(170, 140))  # its base64 is longer than the slices that it is read in


@given(
    st.sampled_from(["", "data:image/png;base64,", "DATA:;charset=utf-8;BASE64,"]),
    st.sampled_from([base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes]),
    st.sampled_from(["", "=", "=\n"]),
)
def test_an_image_may_be_in_any_spelling_of_base64(head, encode, left_off):
    assert Picture(head + encode(PICTURE).decode().rstrip(left_off), "it", "image").file == PICTURE


@given(damaged(b"data:image/png;base64," + base64.b64encode(saved(speckles(3, 2))), [b",", b"=", b"%2B", b"\xe9"]))
def test_a_damaged_url_is_an_image_or_is_refused(url):
    with ours():
        assert Picture(url.decode("latin-1"), "it", "image").decode().size == (3, 2)


NUMBERS = st.floats().map(str) | st.text("0123456789.e-+_ ,٣nainf", max_size=8) | st.text(max_size=5)


@given(NUMBERS, st.sampled_from(["substrate-budget-ms", "substrate-token-budget-ms"]))
def test_a_budget_header_is_its_number_or_is_named(text, header):
    field = header.removeprefix("substrate-").replace("-", "_")
    try:
        budget = Call({header: text}, Peer()).read_budget(streamed=True)
    except RequestError as error:
        assert error.param == field
    else:
        assert 0 < getattr(budget, field) == float(text) <= MAX_BUDGET_MS


@given(NUMBERS | st.sampled_from(["model, node", "model,,", "15m", "2026-01-31", "1000"]))
def test_a_query_gives_values_within_their_limits_or_is_refused(text):
    http = mock.Mock(query=URL("/").with_query(dict.fromkeys(["limit", "by", "since"], text)).query)
    with ours():
        assert 1 <= queries.page_size(http) == int(text) <= 1000
    with ours():
        assert {*queries.groups(http, ["model", "node"], [])} == {name.strip() for name in text.split(",")} - {""}
    with ours():
        assert 0 <= queries.since_until(http)[0] < math.inf
