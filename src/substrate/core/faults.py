"""Logs an unexpected exception without its message, which could quote a prompt or an answer."""

import logging
import traceback
from typing import TypeVar

from substrate.core.errors import SubstrateError

E = TypeVar("E", bound=BaseException)

log = logging.getLogger("substrate")


def log_to_standard_error() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")


def log_fault(what: str, error: BaseException) -> None:
    log.error("%s: %s at\n%s", what, type(error).__name__, "".join(traceback.format_tb(error.__traceback__)).rstrip())


def error_for_fault(what: str, fault: BaseException) -> SubstrateError:
    """Logs the fault, and gives what its caller may be told."""
    log_fault(what, fault)
    return SubstrateError("the server failed on this request; its log says where")


def without_frames(error: E) -> E:
    """For an error that is kept. Its frames would hold the prompt and the model, as a rule in a cycle."""
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return error


def as_error(fault: Exception) -> SubstrateError:
    error = fault if isinstance(fault, SubstrateError) else error_for_fault("a request failed", fault)
    without_frames(fault)
    return error
