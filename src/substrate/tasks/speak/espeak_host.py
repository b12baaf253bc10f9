"""The child process that holds espeak-ng. It answers each line of JSON, a text, with one that has the text's clauses.

It is run as a script, and loads neither Substrate nor the rest of Piper's package, so it starts quickly and is small.
"""

import importlib
import json
import resource
import signal
import socket
import sys


def main(package: str, language: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would hold callers' texts
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to all, and running requests must finish
    sys.path.append(package)
    espeak = importlib.import_module("espeakbridge")
    espeak.initialize(f"{package}/espeak-ng-data")
    espeak.set_voice(language)
    link = socket.socket(fileno=sys.stdin.fileno())
    for line in link.makefile("rb"):
        signal.alarm(60)  # if espeak-ng hangs after the server has gone, nothing else would end this process
        link.sendall(json.dumps(espeak.get_phonemes(json.loads(line))).encode() + b"\n")
        signal.alarm(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
