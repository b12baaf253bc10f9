"""The `substrate` command. It is installed with the SDK alone too, and must then say what is missing."""

import os
import sys

from substrate.core.children import NO_TELEMETRY


def main() -> None:
    if sys.platform != "linux":
        sys.exit("error: the substrate command runs on Linux only; the SDK runs anywhere")
    # Each of these would start a pool of its own, to compete with the one that runs the models.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.update(NO_TELEMETRY)
    try:
        if sys.argv[1:2] == ["serve"]:  # before the imports, which take seconds
            from substrate.core.locks import begin_starting

            begin_starting()
        if sys.argv[1:2] in (["serve"], ["compile"]):
            from substrate.core.authorities import keep_public_authorities

            keep_public_authorities()
        from substrate.cli import run

        run()
    except ModuleNotFoundError as error:
        sys.exit(f'error: the substrate command needs {error.name}; install the project with `pip install ".[server]"`')
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as in `substrate traces | head`
        os._exit(141)


if __name__ == "__main__":
    main()
