"""A GPU that is Triton's interpreter, so that the cuda back end's own kernels run on the processor."""

import contextlib
import re
import time
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from substrate.backends.cuda import gpu
from substrate.backends.cuda.resident import Resident
from substrate.compiler.cuda import tiles
from substrate.compiler.cuda.kernels import overlap

_BUILDER = interpreter.InterpreterBuilder
_DOT, _CAST = _BUILDER.create_dot, _BUILDER.cast_impl
_LOAD, _STORE, _SENDER = _BUILDER.create_masked_load, _BUILDER.create_masked_store, Resident.sender
_OPTIONS = interpreter.InterpreterOptions(sanitize_overflow=False)  # it computes checks that only `debug` looks at
_reachable = {"spans": [], "ends": None, "constant": None, "has_waited": False}
_NUMPY_TYPES = {tl.bfloat16: ml_dtypes.bfloat16, tl.float8e4nv: ml_dtypes.float8_e4m3fn}


@contextlib.contextmanager
def interpreted_gpu():
    """It fails any load or store outside a launch's own arguments, and its spans' memories and adapters. Until a
    program has waited for the launch ahead, it may read only the step."""

    def sender(resident, spans, *rest):
        memories = [(x.cross_kv.address, x.cross_kv.size) for x in spans if x.cross_kv]
        adapters = [(copy.data_ptr(), copy.nbytes) for x in spans if x.adapter for copy in x.adapter.copies.values()]
        send, landing = _SENDER(resident, spans, *rest)

        def guarded():
            _reachable["spans"] = memories + adapters
            send()

        return guarded, landing

    with (
        mock.patch.object(gpu, "the_gpu", InterpretedGpu),
        mock.patch.object(Resident, "sender", sender),
        mock.patch.multiple(tiles, _PROGRAMS=32, _LEAST_PROGRAMS=16),
    ):  # a smaller GPU, since each program takes milliseconds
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

    def stopwatch(self):
        started = time.perf_counter()
        return lambda: lambda: 1000 * (time.perf_counter() - started)


class _Kernel:
    def __init__(self, function):
        self._function = function

    def __getitem__(self, grid):
        def launch(*arguments):
            given = [x for x in arguments if torch.is_tensor(x)]
            _reachable["ends"] = _ends_of(given, _reachable["spans"])
            _reachable["constant"] = _ends_of(given[:1])
            arguments = [*map(interpreter._implicit_cvt, arguments[:-1]), tl.constexpr(InterpretedGpu.capability)]
            interpreter.interpreter_builder.set_grid_dim(*grid)
            places = list(np.ndindex(grid))
            for index in np.random.default_rng(0).permutation(len(places)):  # no order is promised
                interpreter.interpreter_builder.set_grid_idx(*places[index])
                _reachable["has_waited"] = False
                self._function(*arguments)
                assert _reachable["has_waited"] or index, "a launch ends before the one ahead of it"

        return launch


def _ends_of(tensors, more=()):
    ranges = sorted({*((x.data_ptr(), x.nbytes) for x in tensors), *more})
    ends = np.array([x for at, size in ranges for x in (at, at + size)], np.uint64)
    assert (np.diff(ends.astype(np.int64)) >= 0).all(), "a launch's arguments overlap"
    return ends


@contextlib.contextmanager
def _interpreting():
    """As TRITON_INTERPRET=1 would, but once for a whole step, with narrow floats, and with our assembly."""
    with (
        mock.patch.object(JITFunction, "__call__", _call),
        mock.patch.multiple(
            _BUILDER,
            create_dot=_dot,
            cast_impl=_cast,
            create_masked_load=_load,
            create_masked_store=_store,
            create_inline_asm=_assembly,
            create_fp_to_fp=lambda builder, x, kind, _: _cast(builder, x, kind),
        ),
        mock.patch.object(interpreter.interpreter_builder, "options", _OPTIONS),
        mock.patch.multiple(overlap, gdc_wait=lambda: _reachable.update(has_waited=True), gdc_launch_dependents=list),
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
    ends = _reachable["ends" if _reachable["has_waited"] else "constant"]
    assert (ends.searchsorted(followed, "right") & 1).all(), "a kernel strays, or has not waited"


def _load(builder, pointers, mask, *rest):
    _check(pointers, mask)
    return _LOAD(builder, pointers, mask, *rest)


def _store(builder, pointers, values, mask, *rest):
    _check(pointers, mask)
    return _STORE(builder, pointers, values, mask, *rest)


def _assembly(builder, text, constraints, values, kinds, *_):
    """What each piece means. Only a GPU runs the text itself."""
    if not values:  # it only waits
        return SimpleNamespace(get_result=lambda _: interpreter.TensorHandle(np.zeros(1, np.int32), tl.int32))
    words, *scales = (x.data for x in values)
    codes = words >> int(re.search(r"codes, \$1, (\d+)", text)[1])
    if scales:
        step, lowest = (x.view(ml_dtypes.bfloat16).astype(np.float32) for x in scales)
    result = (
        ((codes & 15) * step + lowest if scales else codes.astype(np.int8)).astype(ml_dtypes.bfloat16).view(np.uint16)
    )
    return SimpleNamespace(get_result=lambda _: interpreter.TensorHandle(result, kinds[0].scalar))


def _widened(x):
    if x.dtype.scalar not in _NUMPY_TYPES:
        return x
    return interpreter.TensorHandle(x.data.view(_NUMPY_TYPES[x.dtype.scalar]).astype(np.float32), tl.float32)


def _dot(builder, a, b, *rest):
    return _DOT(builder, _widened(a), _widened(b), *rest)


def _cast(builder, x, kind):
    if kind.scalar not in _NUMPY_TYPES:
        return _CAST(builder, _widened(x), kind)
    rounded = _widened(x).data.astype(_NUMPY_TYPES[kind.scalar])
    return interpreter.TensorHandle(rounded.view(f"u{rounded.itemsize}"), kind.scalar)
