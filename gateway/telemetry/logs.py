"""The log: JSON lines or plain text on stderr, with nothing in it that a client sent."""

import logging
import os
import re
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import msgspec

from gateway.errors import SetupError

current_request: ContextVar[str | None] = ContextVar("current_request", default=None)

_NOT_PRIVATE = "No request was involved."
# Any other error's message may quote a prompt, as KeyError and ValueError do. By name, so that torch is not imported.
_SAFE_ERRORS = frozenset(
    {"AcceleratorError", "BrokerError", "ImportError", "ModuleNotFoundError", "NameError", "OutOfMemoryError"}
    | {"SetupError", "TimeoutError", "UnboundLocalError"}
)
_URL_PASSWORD = re.compile(r"(?<=://)[^\s/@]+(?=@)|(?<=[?&]password=)[^\s&]+")


def set_up_logging() -> None:
    form = _setting("GATEWAY_LOG_FORMAT", ("json", "text"), "text" if sys.stderr.isatty() else "json")
    level = _setting("GATEWAY_LOG_LEVEL", ("debug", "info", "warning", "error"), "info")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json=form == "json", all_messages=level == "debug"))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("gateway").setLevel(level.upper())
    if (form, level) == ("text", "info"):
        # A line for each sentence spoken would bury the rest.
        logging.getLogger("gateway.jobs").setLevel(logging.WARNING)


def fields(**values: object) -> dict[str, object]:
    """The `extra` of a record. Values come from the configuration and the code, never from a client."""
    return {"fields": values}


@contextmanager
def nothing_private() -> Iterator[None]:
    """Lets errors in the block be logged with their messages, for work that touches no request."""
    try:
        yield
    except Exception as error:
        error.add_note(_NOT_PRIVATE)
        raise


class _Formatter(logging.Formatter):
    """Writes a log record as JSON or text, without passwords or clients' data."""

    def __init__(self, *, as_json: bool, all_messages: bool) -> None:
        super().__init__()
        self._as_json = as_json
        self._all_messages = all_messages

    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage()
        if record.name == "asyncio":
            # It goes on to show a task's result or a callback's arguments.
            message = re.split(r"[(\n]", message, maxsplit=1)[0]
        given: dict[str, Any] = {"request_id": current_request.get(), **getattr(record, "fields", {})}
        details = {name: value for name, value in given.items() if value not in (None, "")}
        error = record.exc_info and record.exc_info[1]
        trace = _cleaned("".join(_trace(error, set(), self._all_messages)).rstrip()) if error else ""
        if not self._as_json:
            clock = time.strftime("%H:%M:%S", time.localtime(record.created))
            words = [clock, record.levelname, _cleaned(message), *(f"{key}={value}" for key, value in details.items())]
            return f"{' '.join(words)}\n{trace}".rstrip()
        line = {
            "time": f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(record.created))}.{int(record.msecs):03}Z",
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": _cleaned(message),
            **details,
        }
        return msgspec.json.encode(line | {"traceback": trace} if trace else line).decode()


def _trace(error: BaseException, seen: set[int], all_messages: bool) -> Iterator[str]:
    """A traceback in Python's own layout, causes first, but with only the messages that cannot hold a client's data."""
    seen.add(id(error))
    all_messages |= _NOT_PRIVATE in getattr(error, "__notes__", ())
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    for earlier in (cause, *(error.exceptions if isinstance(error, BaseExceptionGroup) else ())):
        if earlier is not None and id(earlier) not in seen:
            yield from _trace(earlier, seen, all_messages)
            yield "\nThat led to:\n\n"
    yield "Traceback (most recent call last):\n"
    yield from traceback.format_tb(error.__traceback__)
    name = type(error).__name__
    if all_messages or name in _SAFE_ERRORS:
        yield f"{name}: {error}\n"
    elif isinstance(error, OSError) and isinstance(error.errno, int):
        yield f"{name}: {os.strerror(error.errno)}\n"
    else:
        yield f"{name} (GATEWAY_LOG_LEVEL=debug shows its message)\n"


def _cleaned(text: str) -> str:
    """The text without the passwords in URLs, or the lone surrogates that a path may hold and JSON may not."""
    text = _URL_PASSWORD.sub("***", text) if "://" in text else text
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _setting(variable: str, choices: tuple[str, ...], default: str) -> str:
    """An environment variable's value, which must be one of `choices`."""
    value = os.environ.get(variable, "").strip().lower() or default
    if value not in choices:
        raise SetupError(f"{variable} is {value!r}, which is not one of {', '.join(choices)}.")
    return value
