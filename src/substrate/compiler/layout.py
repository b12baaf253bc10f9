"""The structures that a step is given in, as ctypes classes. They are read from the kernels' headers, which are their
one definition: for the processor's kernels, for the GPU's, and for the Python that fills them in."""

import ctypes
import re
from pathlib import Path
from typing import Any

_HEADERS = (Path(__file__).with_name("kernels") / name for name in ("step.h", "repeat.h"))
_SOURCE = re.sub(r"/\*.*?\*/|const ", "", "".join(header.read_text() for header in _HEADERS), flags=re.S)
_CONSTANTS = dict(re.findall(r"\b([A-Z_]+) = (\d+)", _SOURCE))
_SCALARS = {"int32_t": ctypes.c_int32, "float": ctypes.c_float}


def _structure(name: str) -> Any:
    (body,) = re.findall(rf"typedef struct {{([^}}]*)}} {name};", _SOURCE)
    fields = []
    for base, declarators in re.findall(r"(\w+) ([^;]+);", body):
        for star, field, count in re.findall(r"(\*?)(\w+)(?:\[(\w+)\])?", declarators):
            element: Any = ctypes.c_void_p if star else _SCALARS[base]
            fields.append((field, element * int(_CONSTANTS[count]) if count else element))
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})  # so a misspelt field is an error


Recurrence, Coordinates = map(_structure, ("Recurrence", "Coordinates"))
STRUCTURES = tuple(map(_structure, ("Step", "Span", "SampleRequest", "LogitBias", "SampledToken", "Repeats", "Feed")))
Step, Span, SampleRequest, LogitBias, SampledToken, Repeats, Feed = STRUCTURES
