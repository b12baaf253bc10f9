"""A node's disk: a tmpfs that really runs out of room. Any user may mount one in a namespace of their own."""

import contextlib
import errno
import os
import subprocess
import sys

_INSIDE = "SOAK_HAS_MOUNTS"


def enter_own_namespace():
    """Starts this program again inside one."""
    if _INSIDE not in os.environ:
        command = ["unshare", "--map-root-user", "--mount", sys.executable, *sys.orig_argv[1:]]
        os.execvpe("unshare", command, os.environ | {_INSIDE: "1"})


class Disk:
    def __init__(self, folder):
        self._ballast = folder / "ballast"

    def fill(self):
        """Again and again, since the node frees some room now and then."""
        with self._ballast.open("ab", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(2**20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    def free(self):
        self._ballast.unlink()


@contextlib.contextmanager
def disk_at(folder):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1g", "soak", folder], check=True)
    try:
        yield Disk(folder)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
