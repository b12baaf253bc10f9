"""substrate backup, restore and cache"""

import time
from pathlib import Path

import httpx
from cyclopts import App

from substrate.cli.connection import Connection
from substrate.cli.flags import File, Json
from substrate.cli.output import format_table, print_result, remark
from substrate.cli.progress import ProgressDisplay
from substrate.core.admin_key import find_local_data
from substrate.core.errors import SetupError
from substrate.core.folders import cache_folder, data_folder
from substrate.core.sizes import parse_size
from substrate.store import backup as backups
from substrate.store import pruning

_LOOK_EVERY_S = 0.25

cache_app = App(name="cache", help="See and free the cache of programs and packed weights on this machine.")


def backup(
    file: File, /, *, data_dir: File | None = None, json: Json = False, connection: Connection = Connection()
) -> None:
    """Copy a server's data folder into one file, while the server runs or not. Only you can read that file.

    Parameters
    ----------
    file
        Where to write it. An earlier backup there is replaced once the new one is whole.
    data_dir
        The server's data folder. By default, that of the server which this user runs at --base-url.
    """
    folder = data_dir or _data_folder_of(connection)
    backups.back_up(folder, file, ProgressDisplay(str(file)))
    size = file.stat().st_size
    facts = {"backup": str(file), "data_dir": str(folder), "bytes": size}
    print_result(facts, json, f"{folder} is backed up to {file} ({_spelt(size)})")


def restore(file: File, /, *, data_dir: File | None = None, json: Json = False) -> None:
    """Unpack a backup into an empty data folder, which no server is using.

    Parameters
    ----------
    file
        What `substrate backup` wrote.
    data_dir
        The folder to fill. By default, ~/.local/share/substrate.
    """
    folder = data_dir or data_folder()
    backups.restore(file, folder, ProgressDisplay(str(file)))
    print_result({"data_dir": str(folder)}, json, f"{folder} is restored; start a server with it as --data-dir")


@cache_app.default
@cache_app.command(name="list")
def list_cache(*, json: Json = False) -> None:
    """List what each model has in the cache. Models may share files."""
    try:
        entries = pruning.list_entries()
        needs, unneeded = pruning.list_needs(), sum(entry.bytes for entry in pruning.unneeded(entries))
    except OSError as error:
        raise SetupError(f"cannot read the cache in {cache_folder()}: {error.strerror}") from error
    sizes = {
        model: sum(entries[name].bytes for name in names & entries.keys()) for model, names in sorted(needs.items())
    }
    rows = [{"model": name, "bytes": size, "data_dir": folder} for (folder, name), size in sizes.items()]
    whole = sum(entry.bytes for entry in entries.values())
    table = [{"model": name, "size": _spelt(size), "data_dir": folder} for (folder, name), size in sizes.items()]
    summary = f"{cache_folder()} holds {_spelt(whole)}, of which no listed model needs {_spelt(unneeded)}"
    if private := sum(entry.bytes for name, entry in entries.items() if pruning.is_private_copy(name)):
        summary += f"; {_spelt(private)} are the copies that ONNX models run from"
    facts = {"data": rows, "folder": str(cache_folder()), "bytes": whole, "unneeded_bytes": unneeded}
    print_result(facts, json, f"{format_table(table)}\n\n{summary}" if table else summary)


@cache_app.command
def prune(*, size: str = "0", json: Json = False) -> None:
    """Delete what no listed model needs, of any server that uses this cache. It is built again if it is wanted.

    Parameters
    ----------
    size
        Stop once the cache is this small, like 5GiB. The least recently used goes first.
    """
    try:
        if (freed := pruning.prune(limit := parse_size(size))) is None:
            remark("waiting: a model is being loaded")
        while freed is None:
            time.sleep(_LOOK_EVERY_S)
            freed = pruning.prune(limit)
    except ValueError as error:
        raise SetupError(f"--size: {error}") from None
    except OSError as error:
        raise SetupError(f"cannot prune the cache in {cache_folder()}: {error.strerror}") from error
    print_result({"freed_bytes": freed}, json, f"{_spelt(freed)} are freed")


def _data_folder_of(connection: Connection) -> Path:
    if connection.is_local and (folder := find_local_data(httpx.URL(connection.url).port or 80)):
        return folder
    if connection.is_default:
        return data_folder()
    raise SetupError(f"this user runs no server at {connection.url}; back it up on its machine, with --data-dir")


def _spelt(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
