"""Between named tensors and NumPy's arrays. Numbers are not copied."""

import json
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from substrate.core.tensors import DATATYPES, Tensor, TensorSpec, join_strings, split_strings

Carried = list[tuple[TensorSpec, NDArray[np.uint8]]]  # tensors in a parcel, which shares arrays and copies the rest

_SLICE_VALUES = 2**12
_DATATYPE_OF = {np.dtype(code): name for name, code in DATATYPES.items()}


def as_array(tensor: Tensor) -> NDArray[Any]:
    if tensor.spec.datatype == "BYTES":
        return np.array([each.decode() for each in split_strings(tensor.data)], object).reshape(tensor.spec.shape)
    return np.frombuffer(tensor.data, DATATYPES[tensor.spec.datatype]).reshape(tensor.spec.shape)


def as_tensor(name: str, array: NDArray[Any]) -> Tensor:
    spec = TensorSpec(name, _DATATYPE_OF[array.dtype], array.shape)
    if spec.datatype == "BYTES":
        return Tensor(spec, join_strings(each.encode() for each in array.flat))
    return Tensor(spec, array.ravel().view(np.uint8).data)


def as_carried(tensors: Iterable[Tensor]) -> Carried:
    return [(tensor.spec, np.frombuffer(tensor.data, np.uint8)) for tensor in tensors]


def from_carried(carried: Carried) -> list[Tensor]:
    return [Tensor(spec, array.data) for spec, array in carried]


def as_json(tensor: Tensor) -> object:
    """A flat list. It is made a slice at a time, since as Python's objects its values take far more memory."""
    if tensor.spec.datatype == "BYTES":
        return [each.decode() for each in split_strings(tensor.data)]
    values = np.frombuffer(tensor.data, DATATYPES[tensor.spec.datatype])
    slices = (_spelled(values[at : at + _SLICE_VALUES]) for at in range(0, len(values), _SLICE_VALUES))
    return msgspec.Raw(b"[%b]" % b",".join(msgspec.json.encode(each)[1:-1] for each in slices))


def _spelled(values: NDArray[Any]) -> list[object]:
    """JSON has no NaN or infinity. They become the strings of protobuf's JSON, which NumPy reads as numbers."""
    listed: list[object] = values.tolist()
    for index in np.flatnonzero(~np.isfinite(values)):
        listed[index] = json.dumps(listed[index])
    return listed
