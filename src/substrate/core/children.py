"""What the server's child processes inherit."""

import os


def child_environment() -> dict[str, str]:
    """Without the server's keys, and without a BLAS thread for each core."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("SUBSTRATE_")}
    return inherited | {"OPENBLAS_NUM_THREADS": "1"}
