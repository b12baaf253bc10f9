"""Python's view of the structures in compiler/kernels/step.h and pool.c."""

import ctypes
import struct

from substrate.compiler.formats import MAX_ALTERNATIVES

MAX_THREADS = 256

DRAW = struct.Struct("6i5f")
NUDGE = struct.Struct("2if")
PICK = struct.Struct(f"if{MAX_ALTERNATIVES}i{MAX_ALTERNATIVES}f")


class Step(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("weights", "scratch", "cache")),
        *((name, ctypes.c_char_p) for name in ("rows", "pages", "draws", "nudges")),
        ("picks", ctypes.c_void_p),
        *((name, ctypes.c_int32) for name in ("row_count", "page_count", "draw_count", "nudge_count", "cache_pages")),
    )


class Run(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("count_tiles", "run_tile", "step")),
        ("phases", ctypes.c_int32),
        ("phase", ctypes.c_int32),
        ("busy_ns", ctypes.c_int64),
        ("left", ctypes.c_int64 * MAX_THREADS),
    )
