"""The .proto files that ship with the package, compiled when the server starts, so that no generated code is kept.

They get a pool of their own: tritonclient's files define the same names, and may be loaded in the same process.
"""

import functools
import tempfile
from importlib.resources import files
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2
from grpc_tools import protoc

from substrate.core.errors import SetupError


@functools.cache
def pool() -> Any:
    compiled = descriptor_pool.DescriptorPool()
    with tempfile.TemporaryDirectory() as folder:
        out, protos = Path(folder, "descriptors"), files("substrate") / "protos"
        if protoc.main(["protoc", f"-I{protos}", f"-o{out}", "substrate.proto", "open_inference.proto"]):
            raise SetupError(f"the files in {protos} do not compile; install Substrate again")
        for file in descriptor_pb2.FileDescriptorSet.FromString(out.read_bytes()).file:
            compiled.Add(file)
    for standard in (health_pb2, reflection_pb2):
        compiled.AddSerializedFile(standard.DESCRIPTOR.serialized_pb)
    return compiled
