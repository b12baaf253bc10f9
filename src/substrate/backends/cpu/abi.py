"""Python's view of pool.c."""

import ctypes

MAX_THREADS = 256


class Run(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("count_tiles", "run_tile", "step")),
        ("phases", ctypes.c_int32),
        ("phase", ctypes.c_int32),
        ("busy_ns", ctypes.c_int64),
        ("opened_ns", ctypes.c_void_p),
        ("left", ctypes.c_int64 * MAX_THREADS),
    )
