"""A node's disk, which the soak can fill.

Where the system lets any user have a mount namespace, it is a tmpfs that really runs out of room. Elsewhere the node's
limit on the size of a file is set to nothing, which fails its writes likewise, and those of its log too.
"""

import contextlib
import errno
import os
import resource
import shutil
import subprocess
import sys
import tempfile

_UNSHARE = ["unshare", "--map-root-user", "--mount"]
_MOUNT = ["mount", "-t", "tmpfs", "-o", "size=1g", "soak"]
_INSIDE = "SOAK_HAS_MOUNTS"


def enter_own_namespace():
    """Starts this program again inside one, if it may."""
    if _INSIDE in os.environ or not shutil.which("unshare"):
        return
    with tempfile.TemporaryDirectory() as folder:
        refused = subprocess.run([*_UNSHARE, *_MOUNT, folder], capture_output=True).returncode
    if not refused:
        os.execvpe("unshare", [*_UNSHARE, sys.executable, *sys.orig_argv[1:]], os.environ | {_INSIDE: "1"})


def disk_at(folder):
    return _tmpfs(folder) if _INSIDE in os.environ else contextlib.nullcontext(SizeLimit())


class Tmpfs:
    def __init__(self, folder):
        self._ballast = folder / "ballast"

    def fill(self, pid):
        """Again and again, since the node frees some room now and then."""
        with self._ballast.open("ab", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(2**20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    def free(self, pid):
        self._ballast.unlink()


class SizeLimit:
    def fill(self, pid):
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))

    def free(self, pid):
        resource.prlimit(pid, resource.RLIMIT_FSIZE, resource.getrlimit(resource.RLIMIT_FSIZE))


@contextlib.contextmanager
def _tmpfs(folder):
    folder.mkdir()
    subprocess.run([*_MOUNT, folder], check=True)
    try:
        yield Tmpfs(folder)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
