"""Damage to a file as a failing disk does it: in place, with its size and its time of change left as they were."""

import os


def rot(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(start := before.st_size // 3)
        flipped = bytes(byte ^ 0xFF for byte in file.read(max(min(start, 2**16), 1)))
        file.seek(start)
        file.write(flipped)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def cut_short(path):
    os.truncate(path, path.stat().st_size // 3)


def reported(caplog):
    """The files that the log has called damaged since the last call."""
    paths = [line.partition(" is damaged")[0] for line in caplog.messages if " is damaged" in line]
    caplog.clear()
    return paths
