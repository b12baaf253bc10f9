"""Logs an unexpected exception without its message, which could quote a prompt or an answer."""

import logging
import traceback

from substrate.core.errors import SubstrateError

log = logging.getLogger("substrate")


def log_fault(what: str, error: BaseException) -> None:
    log.error("%s: %s at\n%s", what, type(error).__name__, "".join(traceback.format_tb(error.__traceback__)).rstrip())


def error_for_fault(what: str, fault: BaseException) -> SubstrateError:
    """Logs the fault, and gives what its caller may be told."""
    log_fault(what, fault)
    return SubstrateError("the server failed on this request; its log says where")
