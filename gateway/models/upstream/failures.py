"""What a client is told when an upstream server fails. It never includes the server's key."""

import logging
import re
from contextlib import suppress

import msgspec

from gateway.broker.messages import Failed

CONTEXT_EXCEEDED = "context_length_exceeded"

# Many servers have no code for it, so their words are all there is to go by.
_CONTEXT_WORDS = re.compile(r"context[ _](length|size|window)|max(imum)?[ _-]model[ _-]len", re.IGNORECASE)
_CONTEXT_CODE = re.compile(rb'"(code|type)"\s*:\s*"(context_length_exceeded|exceed_context_size_error)"')
_LONGEST_REASON = 500

logger = logging.getLogger(__name__)


class Failures:
    """Builds the `Failed` events of one upstream model."""

    def __init__(self, model: str, key: str | None) -> None:
        self._model = model
        self._key = key

    def of(self, what: str, code: str, status: int, retry_after_s: float | None = None, reason: str = "") -> Failed:
        """A failure that says `what` the server did.

        The server's own `reason` may quote the prompt, so it stays out of the log.
        """
        message = f"The upstream server of model {self._model!r} {what}"
        if status >= 500:
            logger.warning("%s.", message)
        message += f": {reason}" if reason else "."
        return Failed(message, code, "request", status=status, retry_after_s=retry_after_s)

    def disconnected(self) -> Failed:
        return self.of("closed the connection before its reply was whole", "upstream_disconnected", 502)

    def of_status(self, status: int, body: bytes, retry_after: str) -> Failed:
        """The failure to give a client for the server's error response."""
        if status in (401, 403):
            # These replies tend to quote part of the key.
            return self.of(f"refused the gateway's key with status {status}", "upstream_error", 502)
        reason = self._reason(body)
        wait_s = int(retry_after) if re.fullmatch(r"[0-9]{1,6}", retry_after) else 1
        if status == 429:
            return self.of("is busy", "rate_limit_exceeded", 429, wait_s, reason)
        if status == 503:
            return self.of("is unavailable", "upstream_unavailable", 503, wait_s, reason)
        if status in (400, 413, 422):
            code = CONTEXT_EXCEEDED if self._is_too_long(body) else "upstream_refused"
            return self.of("refused the request", code, 400, reason=reason)
        return self.of(f"answered with status {status}", "upstream_error", 502, reason=reason)

    def of_stream(self, chunk: bytes) -> Failed:
        """The failure for an error inside a stream. Some servers check the prompt's length only after their 200."""
        if self._is_too_long(chunk):
            return self.of_status(400, chunk, "")
        return self.of("failed while replying", "upstream_error", 502, reason=self._reason(chunk))

    def _is_too_long(self, body: bytes) -> bool:
        """Whether the server's error says that the prompt exceeds its context."""
        return bool(_CONTEXT_CODE.search(body) or _CONTEXT_WORDS.search(self._reason(body)))

    def _reason(self, body: bytes) -> str:
        """The message in any of the usual envelopes. Anything else, such as a proxy's page, says nothing."""
        found = None
        with suppress(ValueError, RecursionError):
            found = msgspec.json.decode(body)
        while isinstance(found, dict):
            found = found.get("error") or found.get("message") or found.get("detail")
        if not isinstance(found, str):
            return ""
        return (found.replace(self._key, "[key]") if self._key else found)[:_LONGEST_REASON]
