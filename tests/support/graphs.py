"""Small ONNX models, in ONNX's own text."""

import hashlib

import numpy as np
import onnx

from substrate.core.tensors import DATATYPES

_TYPES = {"FP16": "float16", "FP32": "float", "FP64": "double", "BYTES": "string"}
_NAMED = {name: _TYPES.get(name, name.lower()) for name in DATATYPES}

AFFINE = """(float[n, 3] x) => (float[n, 3] y, float[n] total)
<float[3] gains = {1, 2, 3}, int64[1] last = {1}> { y = Mul(x, gains) total = ReduceSum<keepdims = 0>(y, last) }"""

ECHO = "({}) => ({}) {{ {} }}".format(
    ", ".join(f"{kind}[n, m] in_{name}" for name, kind in _NAMED.items()),
    ", ".join(f"{kind}[n, m] out_{name}" for name, kind in _NAMED.items()),
    " ".join(f"out_{name} = Identity(in_{name})" for name in _NAMED),
)

LOOKUP = "(int64[n] index) => (float[n] value) <float[3] table = {10, 20, 30}> { value = Gather(table, index) }"

# It counts up to its input, which can take for ever.
COUNTER = """(int64 turns) => (float count) <float zero = {0}, bool go = {1}> {
    count = Loop(turns, go, zero) <body = body (int64 i, bool on, float before) => (bool still, float after)
        <float one = {1}> { still = Identity(on) after = Add(before, one) }>
}"""


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]> model {text}')


def saved(folder, text):
    """Under a name of its own, by which its process can be told from those of other tests."""
    name = hashlib.sha256(f"{folder} {text}".encode()).hexdigest()[:8]
    onnx.save(parsed(text), path := folder / f"{name}.onnx")
    return path


def infer(http, model, headers=None, **arrays):
    datatypes = {np.dtype(code): name for name, code in DATATYPES.items()}
    inputs = [
        {"name": name, "datatype": datatypes[array.dtype], "shape": array.shape, "data": array.ravel().tolist()}
        for name, array in arrays.items()
    ]
    return http.post(f"/v2/models/{model}/infer", json={"inputs": inputs}, headers=headers)


def values(response):
    assert response.status_code == 200, response.text
    return response.json()["outputs"][0]["data"]
