"""OpenAI's error object, and the status that goes with each fault."""

from typing import Any, Self

from gaudi_serve.errors import InvalidRequestError
from gaudi_serve.frontend.resolve import ContextLengthError
from gaudi_serve.messages import Failed, Fault

_STATUSES = {Fault.OVERLOADED: 429, Fault.UNAVAILABLE: 503, Fault.INTERNAL: 500}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        field: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.field = field
        self.headers = headers or {}

    @classmethod
    def of_invalid(cls, error: InvalidRequestError) -> Self:
        code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
        return cls(400, str(error), code=code, field=error.field)

    @classmethod
    def of_failure(cls, failure: Failed) -> Self:
        may_retry = failure.fault is not Fault.INTERNAL
        # OpenAI's clients repeat a 500 unless they are told not to, and it may have killed workers.
        headers = {"x-should-retry": "false"}
        if may_retry:
            headers = {"retry-after": str(failure.retry_after_s or 1)}
        return cls(
            _STATUSES[failure.fault], failure.message, code=failure.fault.value, headers=headers
        )

    def as_json(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        if self.status == 429:
            kind = "rate_limit_error"
        return {
            "error": {"message": str(self), "type": kind, "param": self.field, "code": self.code}
        }
