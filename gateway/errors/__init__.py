"""Errors that are shown to someone: a client of the API, or whoever starts the server."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class MediaError(Exception):
    """Input that cannot be used. `message` names the cause and is fit to show to whoever sent it."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message, code)
        self.message = message
        self.code = code

    def __str__(self) -> str:
        return self.message


class SetupError(Exception):
    """A command cannot start. The message says what to change, and is printed without a traceback."""


class ApiError(Exception):
    """A request's failure, which reaches the client in OpenAI's error envelope."""

    def __init__(
        self,
        message: str,
        code: str | None = None,
        *,
        status: int = 400,
        param: str | None = None,
        retry_after_s: float | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.status = status
        self.param = param
        self.retry_after_s = retry_after_s

    @classmethod
    def from_broker(cls, problem: str) -> "ApiError":
        return cls(f"The server's Redis {problem}.", "broker_unavailable", status=503, retry_after_s=2)

    @classmethod
    def from_media(cls, error: MediaError, param: str | None = None) -> "ApiError":
        return cls(error.message, error.code, param=param)

    @property
    def type(self) -> str:
        if self.status == 429:
            return "rate_limit_error"
        return "server_error" if self.status >= 500 else "invalid_request_error"

    @property
    def outcome(self) -> str:
        """Its label in the metrics."""
        return "error" if self.status >= 500 else "rejected" if self.status == 429 else "invalid"

    def envelope(self) -> dict[str, Any]:
        return {"error": {"message": self.message, "type": self.type, "param": self.param, "code": self.code}}


def invalid(param: str, problem: str) -> ApiError:
    """The refusal of a parameter's value, or of the whole request if `param` is empty."""
    subject = f"value for `{param}`" if param else "request"
    return ApiError(f"Invalid {subject}: {problem}.", "invalid_value", param=param or None)


@contextmanager
def about(param: str) -> Iterator[None]:
    """Names the parameter at fault, for a refusal or bad media in the block."""
    try:
        yield
    except MediaError as error:
        raise ApiError.from_media(error, param) from None
    except ApiError as error:
        error.param = param
        raise


def quoted(text: str) -> str:
    """A client's text, short and escaped enough to repeat in a message."""
    return repr(text if len(text) <= 80 else text[:77] + "...")


def first_error(error: BaseException) -> BaseException:
    """The error itself, or the first inside an exception group."""
    return first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
