"""One ONNX file, loaded. It exists only in a child process."""

import contextlib
import itertools
import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from substrate.backends.arrays import as_array, as_tensor
from substrate.backends.onnx.memory import OUT_OF_MEMORY
from substrate.backends.onnx.messages import Feed, Message, Signature
from substrate.core.tensors import DATATYPES, TensorSpec

MAX_OUTPUT_BYTES = 512 * 2**20
_EXAMINATION_S = 30
_GUESSES = (64, 224, 16, 3, 1)  # for the sizes that a file leaves open
_TYPES = {"float16": "FP16", "float": "FP32", "double": "FP64", "string": "BYTES"}
_SOURCE_PLACES = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:cc|h):\d+ .*?\)(?: const)?(?: \[.*?\])? ")
# The last is what is left of ONNX Runtime's message when there is no memory to write more of it.
_NO_MEMORY = re.compile("bad_alloc|MemoryError|Unable to allocate|Could not allocate|Non-zero status$")

Arrays = dict[str, NDArray[Any]]


class Session:
    def __init__(self, path: str, threads: int) -> None:
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # both keep the largest step's memory
        options.add_session_config_entry("session.force_spinning_stop", "1")  # another model's step comes next
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self._inputs = tuple(map(_spec, self._session.get_inputs()))
        self._outputs = tuple(map(_spec, self._session.get_outputs()))
        self._defaults: list[TensorSpec] = []
        for value in self._session.get_overridable_initializers():
            with contextlib.suppress(ValueError):  # of a type that cannot be sent, so it keeps its default
                self._defaults.append(_spec(value))

    def signature(self, examine: bool) -> Signature:
        options = onnxruntime.RunOptions()
        timer = threading.Timer(_EXAMINATION_S, setattr, (options, "terminate", True))
        timer.start()
        examples = tuple(self._find_examples(options)) if examine else ()
        timer.cancel()
        return Signature(self._inputs, self._outputs, examples, defaults=tuple(self._defaults))

    def answer(self, feeds: Message, options: onnxruntime.RunOptions) -> Message:
        """Feeds that differ only in their number of rows run together. If that fails, each learns its own fate."""
        alike, results = defaultdict(list), dict[int, Feed]()
        for index, feed in enumerate(feeds):
            if len(feed.tensors) == len(self._inputs):  # an input that has a default need not have rows
                shapes = frozenset((x.spec.name, x.spec.shape[1:]) for x in feed.tensors)
                alike[shapes, feed.outputs].append(index)
        for indices in (each for each in alike.values() if len(each) > 1):
            with contextlib.suppress(Exception):
                given, names = [_arrays(feeds[index]) for index in indices], feeds[indices[0]].outputs
                results |= dict(zip(indices, map(_feed, self._run_together(given, names, options)), strict=True))
        return [results.get(index) or self._answer_alone(feed, options) for index, feed in enumerate(feeds)]

    def _answer_alone(self, feed: Feed, options: onnxruntime.RunOptions) -> Feed:
        try:
            return feed if feed.error else _feed(self._run(_arrays(feed), feed.outputs, options))
        except Exception as error:  # ONNX Runtime's have no other common base
            return Feed(error=reason_of(error))

    def _run(self, given: Arrays, names: Sequence[str], options: onnxruntime.RunOptions) -> Arrays:
        names = names or [spec.name for spec in self._outputs]
        return dict(zip(names, map(_array, self._session.run(names, given, options)), strict=True))

    def _run_together(self, given: list[Arrays], names: Sequence[str], options: onnxruntime.RunOptions) -> list[Arrays]:
        counts = [rows for (rows,) in ({len(array) for array in each.values()} for each in given)]
        whole = self._run({name: np.concatenate([each[name] for each in given]) for name in given[0]}, names, options)
        if any(len(array) != sum(counts) for array in whole.values()):
            raise ValueError("an output lacks a row for each input's")
        bounds = itertools.pairwise([0, *itertools.accumulate(counts)])
        return [{name: array[start:end] for name, array in whole.items()} for start, end in bounds]

    def _find_examples(self, options: onnxruntime.RunOptions) -> Iterator[tuple[TensorSpec, ...]]:
        for example in dict.fromkeys(tuple(_filled(spec, size) for spec in self._inputs) for size in _GUESSES):
            with contextlib.suppress(Exception):
                self._run(_noise(example), (), options)
                yield example


def reason_of(error: Exception) -> str:
    """In one line, without the places in ONNX Runtime's source."""
    text = " ".join(str(error).split()) or type(error).__name__
    if isinstance(error, MemoryError) or _NO_MEMORY.search(text):
        return OUT_OF_MEMORY
    return _SOURCE_PLACES.sub("", text)[:600]


def _spec(value: Any) -> TensorSpec:
    if re.fullmatch(r"seq\(map\(\w+,tensor\(float\)\)\)", value.type):  # scikit-learn's probabilities
        return TensorSpec(value.name, "FP32", (-1, -1))
    sequence = value.type.startswith("seq(")
    element = value.type.removeprefix("seq(").removeprefix("tensor(").rstrip(")")
    if (datatype := _TYPES.get(element, element.upper())) not in DATATYPES or sequence:
        raise ValueError(f"{value.name!r} is a {value.type}; only tensors of the usual types can be sent")
    return TensorSpec(value.name, datatype, tuple(n if isinstance(n, int) and n >= 0 else -1 for n in value.shape))


def _array(output: Any) -> NDArray[Any]:
    return np.array([[*row.values()] for row in output], np.float32, ndmin=2) if isinstance(output, list) else output


def _arrays(feed: Feed) -> Arrays:
    return {tensor.spec.name: as_array(tensor) for tensor in feed.tensors}


def _feed(arrays: Arrays) -> Feed:
    tensors = list(itertools.starmap(as_tensor, arrays.items()))
    if sum(len(tensor.data) for tensor in tensors) > MAX_OUTPUT_BYTES:
        raise ValueError(f"the outputs are larger than {MAX_OUTPUT_BYTES // 2**20} MiB; ask for fewer, or send less")
    return Feed(tensors)


def _filled(spec: TensorSpec, size: int) -> TensorSpec:
    shape = tuple(n if n >= 0 else size if axis else 1 for axis, n in enumerate(spec.shape))
    return TensorSpec(spec.name, spec.datatype, shape)


def _noise(specs: Sequence[TensorSpec]) -> Arrays:
    """Whole numbers are 0 or 1, which suit a token, a mask and an index alike."""
    random, arrays = np.random.default_rng(0), {}
    for spec in specs:
        if spec.count > 2**26:
            raise ValueError("too large a guess")
        if spec.datatype.startswith("FP"):
            array = np.asarray(random.random(spec.shape))
        else:
            array = np.asarray(random.integers(256 if spec.datatype == "UINT8" else 2, size=spec.shape))
        arrays[spec.name] = (array.astype(str) if spec.datatype == "BYTES" else array).astype(DATATYPES[spec.datatype])
    return arrays
