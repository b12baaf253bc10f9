"""Runs NATS and three nodes on this machine, until it is interrupted.

usage: local_grid.py [NAME=SOURCE ...] [FLAGS]

Its arguments go to every node; `substrate serve --help` lists the flags. Any NAME=SOURCE among them takes the place of
the two usual models. The variables PORT (8000) and NATS_PORT (14222) move the ports, and the nodes' are ten apart.
"""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from substrate.core.admin_key import ensure_admin_key
from substrate.core.errors import SetupError
from substrate.core.folders import data_folder
from substrate.core.locks import begin_starting, end_starting, sole_use_of
from substrate.core.machine import usable_memory, usable_threads

CHAT, EMBED = "chat=HuggingFaceTB/SmolLM2-135M-Instruct", "embed=sentence-transformers/all-MiniLM-L6-v2"
NODES = {"a": [CHAT], "b": [CHAT, EMBED], "c": [EMBED]}
FIRST_PORT = int(os.environ.get("PORT", 8000))  # the nodes' are ten apart
NATS_PORT = int(os.environ.get("NATS_PORT", 14222))  # not 4222, which Debian's own service may hold


def main(folder: Path) -> None:
    begin_starting()
    key, _ = ensure_admin_key(folder)
    for name, stored in itertools.product(NODES, folder.glob("admin-key.json")):  # so that commands find it
        (folder / name).mkdir(mode=0o700, exist_ok=True)
        shutil.copy(stored, folder / name)
    names_models = any("=" in word and not word.startswith("-") for word in sys.argv[1:])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):  # or Popen would not wait for them

        def start(name: str, *command: object) -> subprocess.Popen[bytes]:
            with (folder / f"{name}.log").open("w") as log:
                process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, process_group=0)
            stack.enter_context(process)
            stack.callback(process.terminate)
            return process

        program = shutil.which("nats-server") or "/usr/sbin/nats-server"
        started = {"nats": start("nats", program, "-js", "-a", "127.0.0.1", "-p", NATS_PORT, "-sd", folder / "nats")}
        print(f"The logs are in {folder}. The first start downloads and compiles two models.", flush=True)
        for number, (name, models) in enumerate(NODES.items()):
            url = f"http://127.0.0.1:{(port := FIRST_PORT + 10 * number)}"
            flags = ["--grid", f"nats://127.0.0.1:{NATS_PORT}", "--node", name, "--data-dir", folder / name]
            flags += ["--port", port, "--grpc-port", port + 1]
            means = {"--threads": max(usable_threads() // 3, 1), "--memory": f"{usable_memory() // 3 >> 20}MiB"}
            flags += [word for flag, value in means.items() if flag not in sys.argv for word in (flag, value)]
            command = sys.executable, "-m", "substrate", "serve", *([] if names_models else models)
            started[name] = start(name, *command, *sys.argv[1:], *flags)
            while "Ready at" not in (folder / f"{name}.log").read_text():
                time.sleep(0.2)
                for each, process in started.items():
                    if process.poll() is not None:
                        sys.exit(f"{each} did not start:\n{(folder / f'{each}.log').read_text()}")
            print(f"Node {name} is ready at {url}, as process {started[name].pid}", flush=True)
        end_starting()
        print(f"Admin key: {key}\nTry `substrate nodes` and `substrate chat`. Ctrl-C stops them all.", flush=True)
        signal.pause()


if __name__ == "__main__":
    if {"-h", "--help"} & {*sys.argv[1:]}:
        print(__doc__)
        sys.exit()
    try:
        with sole_use_of(home := data_folder() / "grid"):
            main(home)
    except SetupError as error:
        sys.exit(f"error: {error.message.replace('--data-dir', 'XDG_DATA_HOME')}")
