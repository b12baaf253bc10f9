"""Every error that Substrate means to raise. The server sends them, and the SDK raises them again."""

from dataclasses import dataclass

from substrate.core.traces import Cause, Estimate

SUPERSEDED = "superseded"  # the code for a request that a newer one has replaced, which is nobody's mistake
SCHEMA_MISMATCH = "schema_mismatch"  # for a sound request whose answer does not fit its schema
UNKNOWN_FIELD = (
    "a field is unknown or unreadable"  # the fault whose `param` is in the caller's words, so no trace has it
)


class SubstrateError(Exception):
    """`status` and `code` are those of the HTTP API; `param` names the request's field that is at fault.

    A message may quote the request, so a trace has `cause` and `fault` instead, which never do."""

    status = 500
    code = "internal_error"
    cause: Cause | None = None

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        code: str | None = None,
        param: str | None = None,
        cause: Cause | None = None,
        fault: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status or self.status
        self.code = code or self.code
        self.param = param
        self.cause, self.fault = cause or self.cause, fault


class RequestError(SubstrateError):
    """A mistake of the caller's, such as a wrong key, model or parameter. Sending it again will not help."""

    status = 400
    code = "invalid_request"


class UnavailableError(SubstrateError):
    """The service cannot be reached, or cannot take the request now."""

    status = 503
    code = "unavailable"


class LimitError(UnavailableError):
    """The key has used what it is allowed."""

    status = 429
    code = "rate_limit_exceeded"
    cause: Cause | None = "limit"
    retry_after_s: float | None = None  # None if waiting will not help


class BudgetError(SubstrateError):
    """No answer comes within the request's budget."""

    status = 504
    code = "budget_exceeded"
    predicted_ms: float | None = None  # of a refusal: a budget that would have been accepted, if one is known
    estimate: Estimate | None = None  # likewise, if it was weighed


class SetupError(SubstrateError):
    """The operator must change something: a checkpoint, an option, or the machine."""

    code = "setup_failed"


def mismatch(what: str, reason: str) -> SubstrateError:
    """The request was sound and the model failed it, so this is no RequestError. It never quotes the answer."""
    return SubstrateError(f"{what} does not fit its schema: {reason}", code=SCHEMA_MISMATCH)


def superseded() -> SubstrateError:
    return SubstrateError(
        "a newer request from the same robot or camera has replaced this one", status=409, code=SUPERSEDED
    )


# An error of a class that another module defines crosses to another process as the nearest of these.
_KINDS = {x.__name__: x for x in (SubstrateError, RequestError, UnavailableError, LimitError, BudgetError, SetupError)}


@dataclass(frozen=True, slots=True)
class Failure:
    """An error on its way to another process or node."""

    kind: str
    message: str
    status: int
    code: str
    param: str | None
    predicted_ms: float | None
    cause: Cause | None = None
    fault: str | None = None
    estimate: Estimate | None = None

    @staticmethod
    def of(error: SubstrateError) -> "Failure":
        predicted_ms, estimate = getattr(error, "predicted_ms", None), getattr(error, "estimate", None)
        message = error.message.encode(errors="backslashreplace").decode()  # a path may be any bytes
        kind = next(each.__name__ for each in type(error).__mro__ if each in _KINDS.values())
        said = kind, message, error.status, error.code, error.param
        return Failure(*said, predicted_ms, error.cause, error.fault, estimate)

    def as_error(self) -> SubstrateError:
        error = _KINDS.get(self.kind, SubstrateError)(
            self.message, status=self.status, code=self.code, param=self.param, cause=self.cause, fault=self.fault
        )
        if isinstance(error, BudgetError):
            error.predicted_ms, error.estimate = self.predicted_ms, self.estimate
        return error
