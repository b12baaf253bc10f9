"""What a user of the stock tritonclient does. It runs in that client's own environment: MODULE ADDRESS KEY."""

import importlib
import sys

import numpy as np
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

protocol, address, key = sys.argv[1:]
triton = importlib.import_module(f"tritonclient.{protocol}")
client, keyed = triton.InferenceServerClient(address), {"headers": {"authorization": f"Bearer {key}"}}
as_json = {"as_json": True} if protocol == "grpc" else {}


def given(name, array, **options):
    return triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, **options)


def refusal(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except InferenceServerException as error:
        return str(error)
    raise AssertionError(f"{function.__name__} was not refused")


assert client.is_server_live()
assert client.is_server_ready()
assert client.is_model_ready("acme/affine", "1", **keyed)
assert not client.is_model_ready("absent", **keyed)
assert client.get_server_metadata(**keyed, **as_json)["name"] == "substrate"
assert [each["name"] for each in client.get_model_metadata("acme/affine", **keyed, **as_json)["outputs"]] == [
    "y",
    "total",
]
config = client.get_model_config("acme/affine", **keyed, **as_json)
(entry,) = config.get("config", config)["input"]
assert (entry["data_type"], list(map(int, entry["dims"]))) == ("TYPE_FP32", [-1, 3])

x = np.random.default_rng(0).random((500_000, 3), np.float32)  # past gRPC's usual 4 MiB
result = client.infer("acme/affine", [given("x", x)], request_id="mine", timeout=60_000_000, **keyed)
np.testing.assert_array_equal(result.as_numpy("y"), x * np.float32([1, 2, 3]))
assert result.get_response(**as_json)["id"] == "mine"
small, total = [given("x", x[:2])], triton.InferRequestedOutput("total")
compressed = {"compression_algorithm" if protocol == "grpc" else "request_compression_algorithm": "gzip"}
result = client.infer("acme/affine", small, "1", [total], headers=dict(keyed["headers"]), **compressed)
assert (result.as_numpy("y"), result.as_numpy("total").shape) == (None, (2,))

arrays = {np_to_triton_dtype(np.dtype(code)): np.array([[0, 1, 100]], code) for code in "?BHILbhilefd"}
arrays["BYTES"] = np.array([["", "grüß", "a,[b]"]], object)
for options in [{}] if protocol == "grpc" else [{}, {"binary_data": False}]:
    inputs = [given(f"in_{name}", array, **options) for name, array in arrays.items()]
    outputs = [triton.InferRequestedOutput(f"out_{name}", **options) for name in arrays]
    keyed["headers"].pop("Inference-Header-Content-Length", None)  # the client writes into what it is given
    result = client.infer("echo", inputs, outputs=outputs, **keyed)
    for name, array in arrays.items():
        got = [each.decode() if isinstance(each, bytes) else each for each in result.as_numpy(f"out_{name}")[0]]
        assert got == array[0].tolist(), name

if protocol == "http":
    odd, spelled = np.float32([[np.nan, np.inf, -np.inf]]), [triton.InferRequestedOutput("y", binary_data=False)]
    result = client.infer("acme/affine", [given("x", odd)], outputs=spelled, headers=dict(keyed["headers"]))
    np.testing.assert_array_equal(result.as_numpy("y"), odd)

assert "send a key" in refusal(client.infer, "acme/affine", small)
assert "takes 'x' FP32 [-1, 3]" in refusal(client.infer, "acme/affine", [given("x", np.ones((1, 3)))], **keyed)
assert "needs a budget" in refusal(client.infer, "acme/affine", small, timeout=1, **keyed)
assert "sequence_id" in refusal(client.infer, "acme/affine", small, sequence_id=5, **keyed)
ranked = [triton.InferRequestedOutput("y", class_count=1)]
assert "classification" in refusal(client.infer, "acme/affine", small, outputs=ranked, **keyed)
for extension in (
    client.get_inference_statistics,
    client.get_model_repository_index,
    client.get_system_shared_memory_status,
    client.get_trace_settings,
    client.get_log_settings,
):
    assert "extension is not supported" in refusal(extension, **keyed)
