"""What the server's child processes inherit, and how they end."""

import os
import signal

NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}


def child_environment() -> dict[str, str]:
    """Without the server's keys, a BLAS thread for each core, or telemetry."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("SUBSTRATE_")}
    return inherited | {"OPENBLAS_NUM_THREADS": "1"} | NO_TELEMETRY


def describe_end(status: int) -> str:
    return f"was ended by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
