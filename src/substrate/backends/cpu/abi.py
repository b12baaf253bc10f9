"""Python's view of the structures in compiler/kernels/step.h and pool.c."""

import ctypes
import struct

MAX_THREADS = 256

SPAN = struct.Struct("3P7i4x")
DRAW = struct.Struct("P7i5f")
NUDGE = struct.Struct("3if")


class Step(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("weights", "scratch", "cache")),
        *((name, ctypes.c_char_p) for name in ("spans", "tokens", "row_spans", "pages", "draws", "nudges")),
        ("picks", ctypes.c_void_p),
        *((f"{name}_count", ctypes.c_int32) for name in ("span", "row", "page", "draw", "nudge")),
        ("cache_pages", ctypes.c_int32),
        ("adapted", ctypes.c_int32),
    )


class Run(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("count_tiles", "run_tile", "step")),
        ("phases", ctypes.c_int32),
        ("phase", ctypes.c_int32),
        ("busy_ns", ctypes.c_int64),
        ("opened_ns", ctypes.c_void_p),
        ("left", ctypes.c_int64 * MAX_THREADS),
    )
