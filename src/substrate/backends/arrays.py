"""Between named tensors and NumPy's arrays. Numbers are not copied."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from substrate.core.tensors import DATATYPES, Tensor, TensorSpec, join_strings, split_strings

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
