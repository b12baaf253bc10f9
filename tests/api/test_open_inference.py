"""The Open Inference Protocol, over REST and gRPC."""

import json
import subprocess
from pathlib import Path

import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from substrate.api.decoding import decode_json
from substrate.api.open_inference.bodies import Body, read_inputs
from substrate.core.errors import RequestError
from tests.support.graphs import infer, values
from tests.support.rpc import TENSORS, connected
from tests.support.servers import KEY

X = {"name": "x", "datatype": "FP32", "shape": [1, 3]}
EXPECTED = "acme/affine takes 'x' FP32 [-1, 3]"


@pytest.fixture
def http(own):
    with own.http() as client:
        yield client


@pytest.fixture(scope="module")
def channel(own):
    with connected(own) as channel:
        yield channel


def post(http, *inputs, binary=b"", model="acme/affine", **fields):
    text = json.dumps({"inputs": inputs} | fields).encode()
    headers = {"Inference-Header-Content-Length": str(len(text))}
    return http.post(f"/v2/models/{model}/infer", content=text + binary, headers=headers)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_stock_tritonclient_needs_only_the_address_and_a_key(own, protocol):
    python, address = Path(__file__).parents[2] / ".venv/triton/bin/python", own.url.removeprefix("http://")
    script = Path(__file__).with_name("triton_user.py")
    command = [python, script, protocol, own.grpc_address if protocol == "grpc" else address, KEY]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("change", "size", "words"),
    [
        ({"name": "image"}, 12, "no input 'image'"),
        ({"datatype": "FP64"}, 24, "wrong type"),
        ({"datatype": "float32"}, 12, "wrong type"),
        ({"shape": [3]}, 12, "wrong shape"),
        ({"shape": [1, 4]}, 16, "wrong shape"),
        ({"shape": [-1, 3]}, 12, "wrong shape"),
        ({}, 11, "has 11 bytes, and its shape needs 12"),
        ({"shape": [2**30, 3]}, 12, "has 12 bytes (3 values)"),
        ({"shape": [2**62, 3]}, 12, "wrong shape"),
    ],
)
def test_a_wrong_tensor_is_told_what_the_model_expects(http, channel, change, size, words):
    response = post(http, X | change | {"parameters": {"binary_data_size": size}}, binary=bytes(size))
    fields = {"model_name": "acme/affine", "inputs": [X | change], "raw_input_contents": [bytes(size)]}
    error = channel.start(TENSORS, "ModelInfer", **fields).exception()
    assert (response.status_code, error.code()) == (400, grpc.StatusCode.INVALID_ARGUMENT)
    assert response.json() == {"error": error.details()}
    assert words in error.details()
    assert error.details().endswith(EXPECTED)


@pytest.mark.parametrize(
    ("inputs", "fields", "words"),
    [
        ([], {}, "'x' is missing"),
        ([X | {"data": [1, 2, 3]}] * 2, {}, "given twice"),
        ([X], {}, "either `data` or"),
        ([X | {"data": [1, 2]}], {}, "(2 values)"),
        ([X | {"data": [1, None, "a"]}], {}, "no FP32"),
        ([X | {"data": [1, "NaN", "2"]}], {}, "no FP32"),
        ([X | {"data": [1, 2, 3]}], {"parameters": {"sequence_start": True}}, "sequence_start"),
        ([X | {"data": [1, 2, 3], "parameters": {"content_type": "base64"}}], {}, "base64"),
        ([X | {"data": [1, 2, 1e99]}], {}, "no FP32"),
        ([X | {"data": {"a": 1}}], {}, "no FP32"),
        ([X | {"data": [1, 2, 3], "shape": [1.5]}], {}, "whole numbers"),
        ([X | {"data": [1, 2, 3]}], {"outputs": [{"name": "z"}]}, "gives 'y' FP32 [-1, 3], 'total'"),
        ([X | {"parameters": {"binary_data_size": 12}}], {"binary": bytes(13)}, "13 bytes follow"),
        ([X | {"parameters": {"shared_memory_region": "a"}}], {}, "shared_memory_region"),
        ([{"name": "index", "datatype": "INT64", "shape": [1], "data": [0.5]}], {"model": "lookup"}, "no INT64"),
        ([{"name": "index", "datatype": "INT64", "shape": [1], "data": [2**63]}], {"model": "lookup"}, "no INT64"),
    ],
)
def test_a_wrong_body_gets_a_400_in_the_protocols_shape(http, inputs, fields, words):
    response = post(http, *inputs, **fields)
    assert response.status_code == 400
    assert words in response.json()["error"]


def test_an_input_that_the_model_fails_on_is_told_to_its_caller_and_not_to_the_log(own, http):
    response = infer(http, "lookup", index=np.array([987654321]))
    assert (response.status_code, own.trace(response)["outcome"]) == (400, "invalid")
    assert "987654321" in response.text
    assert "987654321" not in own.log.read_text()


def test_an_image_worth_of_json_and_no_rows_at_all_are_both_taken(http):
    x = np.arange(1_500_000, dtype=np.float32).reshape(-1, 3)
    assert values(infer(http, "acme/affine", x=x)) == (x * [1, 2, 3]).ravel().tolist()
    assert values(infer(http, "acme/affine", x=x[:0])) == []


@given(st.integers(1, 3), st.integers(0, 9000), st.sampled_from([None, 1]))
def test_nested_json_is_read_in_row_major_order(rows, columns, indent):
    array = np.arange(rows * columns, dtype=np.int32).reshape(rows, columns)
    entry = {"name": "x", "datatype": "INT32", "shape": array.shape, "data": array.tolist()}
    (tensor,) = read_inputs(decode_json(json.dumps({"inputs": [entry]}, indent=indent).encode(), Body).inputs, b"")
    assert tensor.data == array.tobytes()


def test_nested_json_may_be_flattened_in_part_but_not_transposed():
    def read(*nesting):
        entry = {"name": "x", "datatype": "INT32", "shape": [1, 2, 3], "data": np.arange(6).reshape(nesting).tolist()}
        return bytes(read_inputs(decode_json(json.dumps({"inputs": [entry]}).encode(), Body).inputs, b"")[0].data)

    assert read(1, 2, 3) == read(2, 3) == read(1, 6) == read(6, 1) == read(6)
    with pytest.raises(RequestError, match=r"rows of 2 values, and the shape \[1, 2, 3\]"):
        read(1, 3, 2)


@pytest.mark.parametrize(
    ("fields", "typed", "raw"),
    [
        ({}, True, True),  # Triton's Java, Scala and Node examples read the raw form, and KServe's `data` the typed
        ({"parameters": {"binary_data_output": {"bool_param": True}}}, False, True),
        ({"parameters": {"binary_data_output": {"bool_param": False}}}, True, False),
        (
            {"outputs": [{"name": "y"}, {"name": "total", "parameters": {"binary_data": {"bool_param": True}}}]},
            False,
            True,
        ),
    ],
)
def test_typed_contents_are_answered_in_both_forms_unless_one_is_asked_for(channel, fields, typed, raw):
    inputs = [X | {"contents": {"fp32_contents": [1, 1, 1]}}]
    reply, expected = (
        channel.call(TENSORS, "ModelInfer", model_name="acme/affine", inputs=inputs, **fields),
        [[1, 2, 3], [6]],
    )
    assert [list(each.contents.fp32_contents) for each in reply.outputs] == (expected if typed else [[], []])
    assert [np.frombuffer(each, "<f4").tolist() for each in reply.raw_output_contents] == expected * raw


def test_floats_that_are_not_finite_travel_in_json_as_strings(http):
    assert values(post(http, X | {"data": [3e38, 3e38, -3e38]}))[1:] == ["Infinity", "-Infinity"]
    assert values(post(http, X | {"data": ["NaN", "-Infinity", 1]})) == ["NaN", "-Infinity", 3]


def test_typed_contents_of_the_wrong_kind_or_size_are_refused(channel):
    inputs = [X | {"contents": {"int_contents": [1, 1, 1]}}]
    assert "fp32_contents" in channel.start(TENSORS, "ModelInfer", model_name="acme/affine", inputs=inputs).details()
    inputs = [X | {"datatype": "BYTES", "contents": {"bytes_contents": [b""] * 500_001}}]
    assert "500,000" in channel.start(TENSORS, "ModelInfer", model_name="acme/affine", inputs=inputs).details()


@pytest.mark.parametrize("parameters", [{"timeout": 30_000_000}, {"budget_ms": 30_000, "timeout": 40_000_000}])
def test_a_parameter_may_be_the_budget(own, http, parameters):
    trace = own.trace(post(http, X | {"data": [1, 2, 3]}, parameters=parameters))
    assert trace.items() >= {"kind": "infer", "model": "acme/affine", "budget_ms": 30_000, "on_time": True}.items()


def test_other_kinds_versions_and_routes_are_refused_in_the_protocols_shape(http, floor_http):
    assert floor_http.get("/v2/models/embed").json()["error"].endswith("its route is /v1/embeddings")
    error = http.post("/v1/embeddings", json={"model": "echo", "input": "a"}).json()["error"]
    assert error["message"].endswith("its route is /v2/models/echo/infer")
    for path in ("models/echo/versions/2", "models/absent/config", "nothing"):
        assert (http.get(f"/v2/{path}").status_code, type(http.get(f"/v2/{path}").json()["error"])) == (404, str)
