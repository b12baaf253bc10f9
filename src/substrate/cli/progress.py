"""Shows slow work on standard error: as a bar on a terminal, and as a line for each fifth in a log."""

import logging
import sys

import huggingface_hub.utils
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from substrate.cli.output import remark
from substrate.core.faults import log_to_standard_error


class ProgressDisplay:
    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._bar: Progress | None = None
        self._last_line = ""

    def __call__(self, activity: str, fraction: float) -> None:
        label = f"{self._subject}: {activity}"
        if not sys.stderr.isatty():
            if (line := f"{label} {int(fraction * 5) * 20}%") != self._last_line:
                remark(line)
            self._last_line = line
            return
        if label != self._last_line:
            self.close()
            columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
            self._bar = Progress(*columns, TimeElapsedColumn(), console=Console(stderr=True))
            self._bar.add_task(label, total=None)
            self._bar.start()
            self._bar.console.show_cursor()  # an error may end the process before the bar ends
            self._last_line = label
        if self._bar and fraction:
            self._bar.update(self._bar.task_ids[0], total=1, completed=fraction)
            if fraction >= 1:
                self.close()

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


def configure_logging() -> None:
    log_to_standard_error()
    logging.getLogger("substrate").setLevel(logging.INFO)
    huggingface_hub.utils.logging.get_logger().propagate = False
