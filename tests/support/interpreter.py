"""A GPU that is Triton's interpreter, so that the cuda back end's own kernels run on the processor."""

import contextlib
from unittest import mock

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from substrate.backends.cuda import gpu
from substrate.backends.cuda.resident import Resident

_BUILDER = interpreter.InterpreterBuilder
_DOT, _CAST = _BUILDER.create_dot, _BUILDER.cast_impl
_LOAD, _STORE, _SEND = _BUILDER.create_masked_load, _BUILDER.create_masked_store, Resident.send
_OPTIONS = interpreter.InterpreterOptions(sanitize_overflow=False)  # it computes checks that only `debug` looks at
_reachable = {"spans": [], "ends": None}


@contextlib.contextmanager
def interpreted_gpu():
    """It fails any load or store outside a launch's own arguments, and its spans' memories and adapters."""

    def send(resident, spans, *rest):
        memories = [(x.cross_kv.address, x.cross_kv.size) for x in spans if x.cross_kv]
        adapters = [(copy.data_ptr(), copy.nbytes) for x in spans if x.adapter for copy in x.adapter.copies.values()]
        _reachable["spans"] = memories + adapters
        _SEND(resident, spans, *rest)

    with mock.patch.object(gpu, "the_gpu", InterpretedGpu), mock.patch.object(Resident, "send", send):
        yield


class InterpretedGpu:
    name, capability, where = "an interpreted GPU", 90, torch.device("cpu")

    def free_bytes(self):
        return 2**30

    def loading(self):
        return contextlib.nullcontext()

    def trim(self):
        pass

    def compile(self, function, entry):
        return _Kernel(function)

    def capture(self, launches):
        def replay():
            with _interpreting():
                for launch in launches:
                    launch()

        return replay

    def pinned(self, size):
        return torch.zeros(size, dtype=torch.uint8)

    def mark(self):
        return lambda: None


class _Kernel:
    def __init__(self, function):
        self._function = function

    def __getitem__(self, grid):
        def launch(*arguments):
            given = [(x.data_ptr(), x.nbytes) for x in arguments if torch.is_tensor(x)]
            ranges = sorted({*given, *_reachable["spans"]})
            _reachable["ends"] = np.array([x for at, size in ranges for x in (at, at + size)], np.uint64)
            assert (np.diff(_reachable["ends"].astype(np.int64)) >= 0).all(), "a launch's arguments overlap"
            arguments = list(map(interpreter._implicit_cvt, arguments))
            interpreter.interpreter_builder.set_grid_dim(*grid)
            for place in np.ndindex(grid):
                interpreter.interpreter_builder.set_grid_idx(*place)
                self._function(*arguments)

        return launch


@contextlib.contextmanager
def _interpreting():
    """As TRITON_INTERPRET=1 would, but once for a whole step, and with bfloat16, which the interpreter only stores."""
    with (
        mock.patch.object(JITFunction, "__call__", _call),
        mock.patch.multiple(
            _BUILDER, create_dot=_dot, cast_impl=_cast, create_masked_load=_load, create_masked_store=_store
        ),
        mock.patch.object(interpreter.interpreter_builder, "options", _OPTIONS),
        np.errstate(all="ignore"),
        contextlib.ExitStack() as stack,
    ):
        for function in (_call, tl.standard.zeros.fn):  # each sees one of the two modules that need patching
            stack.callback(interpreter._patch_lang(function).restore)
        yield


def _call(function, *arguments, **named):
    if not hasattr(function, "interpreted"):
        function.interpreted = interpreter.FunctionRewriter(function.fn).rewrite_ast()
    return function.interpreted(*(tl.constexpr(x) if type(x) is int else x for x in arguments), **named)


def _check(pointers, mask):
    followed = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    assert (_reachable["ends"].searchsorted(followed, "right") & 1).all(), "a kernel strays"


def _load(builder, pointers, mask, *rest):
    _check(pointers, mask)
    return _LOAD(builder, pointers, mask, *rest)


def _store(builder, pointers, values, mask, *rest):
    _check(pointers, mask)
    return _STORE(builder, pointers, values, mask, *rest)


def _widened(x):
    if x.dtype.scalar != tl.bfloat16:
        return x
    return interpreter.TensorHandle(x.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)


def _dot(builder, a, b, *rest):
    return _DOT(builder, _widened(a), _widened(b), *rest)


def _cast(builder, x, kind):
    if kind.scalar != tl.bfloat16:
        return _CAST(builder, _widened(x), kind)
    return interpreter.TensorHandle(_widened(x).data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
