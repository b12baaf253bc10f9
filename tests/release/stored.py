"""What a kept data folder needs around it, both when it is made and when it is opened.

Each folder under data/ has `folder/`, the data folder itself, and `recorded.json`, what its release said of it.
"""

import contextlib
import errno
import shutil
from pathlib import Path

from tests.support.destinations import Hook
from tests.support.servers import serving, until

DATA = Path(__file__).parent / "data"
SOURCE = "example/tiny"  # a Hugging Face id, since a model list keeps a folder's whole path


def offline_hub(folder, checkpoint):
    """The variables with which SOURCE is that checkpoint, and the hub is never asked."""
    repository, commit = folder / f"models--{SOURCE.replace('/', '--')}", "0" * 40
    shutil.copytree(checkpoint, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    return {"HF_HUB_CACHE": str(folder), "HF_HUB_OFFLINE": "1"}


@contextlib.contextmanager
def site(data_dir, hub, webhook, *more):
    """A server, and the webhook that its stored route names, which answers 503 until it is told otherwise.

    The webhook has its address before the server starts and until it has ended, so nobody else is sent a result.
    """
    with contextlib.closing(hook := Hook(*webhook)):
        hook.answer = lambda _: 503
        until(lambda: _has_started(hook))
        options = "--data-dir", data_dir, "--node", "press-1", "--trace-age", "36500d"
        with serving(f"chat={SOURCE}", *more, *options, SUBSTRATE_ADMIN_KEY="", **hub) as server:
            yield server, hook


def _has_started(hook):
    try:
        return hook.start()
    except OSError as error:
        if error.errno != errno.EADDRINUSE:  # by another run of these tests
            raise
        return None
