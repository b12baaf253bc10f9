"""The process that checks answers. It reads a line with a schema and a text, and writes one with the verdict.

It is run by its path and imports nothing of the server's, so that it starts quickly.
"""

import json
import os
import resource
import signal
import sys

CPU_LIMIT_S = 1.0  # for one check, which usually takes a thousandth of that
_MEMORY_BYTES = 2**30
_NICENESS = 5  # that of the threads that run the models


def main() -> None:
    import jsonschema_rs

    os.nice(_NICENESS)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to all, and running requests must finish
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would hold callers' data
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, CPU_LIMIT_S)  # nothing handles its signal, so that ends the process
        schema, text = json.loads(line)
        try:
            validator = jsonschema_rs.Draft202012Validator(json.loads(schema), validate_formats=True, offline=True)
            if text is not None:
                validator.validate(json.loads(text))
            keyword = None
        except jsonschema_rs.ValidationError as error:
            keyword = error.kind.name
        print(json.dumps(keyword), flush=True)


if __name__ == "__main__":
    main()
