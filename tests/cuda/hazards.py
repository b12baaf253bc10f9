"""Finds where a kernel for Hopper writes a register that a product is still reading in the background."""

import re
import subprocess

import triton

_PRODUCT = re.compile(r"[HQ]GMMA\S* R\d+, R(\d+),")  # whose left side is in four registers
_WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\w+)")
_WRITE = re.compile(r"(?![HQ]GMMA)([A-Z]\S*) (?:P\w+, )?R(\d+),")
_WIDTHS = {".128": 4, ".64": 2, ".WIDE": 2, "M88.4": 4, "M88.2": 2, "MT88.4": 4, "MT88.2": 2, "CS2R": 2}


def code_of(kernel, folder):
    """Its instructions, and its labels, which end in a colon."""
    (cubin := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    text = subprocess.check_output(
        [triton.knobs.nvidia.nvdisasm.path, "-c", cubin], text=True, stderr=subprocess.DEVNULL
    )
    return [one or other for one, other in re.findall(r"^(\.L_x_\d+:)|/\*[0-9a-f]{4,}\*/\s+(.*?) ;", text, re.M)]


def products_from_registers(code):
    return [(place, int(found[1])) for place, line in enumerate(code) if (found := _PRODUCT.search(line))]


def hazards_in(code):
    """Follows every path from each such product, until a wait that covers it."""
    labels = {line[:-1]: place for place, line in enumerate(code) if line.endswith(":")}
    for start, first in products_from_registers(code):
        paths, seen = [(start, 0)], set()
        while paths:
            place, groups = path = paths.pop()  # with the groups that have been committed since, its own too
            if path in seen or place == len(code):
                continue
            seen.add(path)
            line = code[place]
            if ((wait := _WAIT.search(line)) and groups > int(wait[1], 16)) or line == "EXIT":
                continue
            if write := _WRITE.search(line):
                width = max((n for mark, n in _WIDTHS.items() if mark in write[1]), default=1)
                if first - width < int(write[2]) < first + 4:
                    yield code[start], line
            groups = min(groups + ("GMMA" in line and line.endswith("gsb0")), 32)
            if jump := re.search(r"BRA.*`\((\S+)\)", line):
                paths.append((labels[jump[1]], groups))
            if not line.startswith("BRA `"):
                paths.append((place + 1, groups))
