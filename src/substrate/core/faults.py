"""Logs an unexpected exception without its message, which could quote a prompt or an answer."""

import logging
import traceback

log = logging.getLogger("substrate")


def log_fault(what: str, error: BaseException) -> None:
    log.error("%s: %s at\n%s", what, type(error).__name__, "".join(traceback.format_tb(error.__traceback__)).rstrip())
