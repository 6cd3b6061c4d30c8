"""Ends the requests, sockets and calls under way when their key is revoked, or the server shuts down."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from gateway.config.keys import ANONYMOUS, ApiKey
from gateway.errors import ApiError
from gateway.pipelines.context import RequestContext

Stop = Callable[[ApiError], None]
"""Ends one connection, and tells its client the error."""


class Connections:
    """Tracks the requests and calls under way, to end those that a revoked key or a shutdown no longer allows."""

    def __init__(self) -> None:
        self._keys: dict[str, ApiKey] = {}
        self._is_closing = False
        self._open: dict[Stop, RequestContext] = {}

    def use_keys(self, keys: dict[str, ApiKey]) -> None:
        """Takes the keys that hold from now on, by digest, and ends what they no longer allow."""
        self._keys = keys or {ANONYMOUS.sha256: ANONYMOUS}
        self._stop_disallowed(*self._open)

    def close(self) -> None:
        """Ends every connection, and any that opens later, because the server is shutting down."""
        self._is_closing = True
        self._stop_disallowed(*self._open)

    @contextmanager
    def watch(self, context: RequestContext, stop: Stop) -> Iterator[None]:
        """Calls `stop` if the key is revoked or the server shuts down during the block."""
        self._open[stop] = context
        try:
            # The key may have been revoked since it was checked.
            self._stop_disallowed(stop)
            yield
        finally:
            self._open.pop(stop, None)

    @asynccontextmanager
    async def guard(self, context: RequestContext, unless: Callable[[], bool] = bool) -> AsyncIterator[None]:
        """Cancels the block if the key is revoked or the server shuts down, and raises the reason."""
        reasons: list[ApiError] = []

        def stop(error: ApiError) -> None:
            if not unless():
                reasons.append(error)
                limit.reschedule(0)

        try:
            async with asyncio.timeout(None) as limit:
                with self.watch(context, stop):
                    yield
        except TimeoutError as error:
            raise (reasons[0] if reasons else error) from None

    def _stop_disallowed(self, *stops: Stop) -> None:
        for stop in stops:
            if error := self._reason_to_stop(self._open[stop]):
                del self._open[stop]
                stop(error)

    def _reason_to_stop(self, context: RequestContext) -> ApiError | None:
        """The error with which a connection must now end, if it must."""
        if self._is_closing:
            return ApiError("The server is shutting down.", "server_shutting_down", status=503, retry_after_s=1)
        old, new = context.key, self._keys.get(context.key.sha256)
        if new is None or new.tenant != old.tenant:
            problem = "This server now needs an API key" if old is ANONYMOUS else "The API key has been revoked"
            return ApiError(f"{problem}.", "invalid_api_key", status=401)
        if new.models is None or new.models == old.models:
            return None
        expand = context.services.registry.expand
        if old.models is None or expand(old.models) - expand(new.models):
            message = f"The API key's models have been narrowed to: {', '.join(new.models) or 'none'}. Connect again."
            return ApiError(message, "model_not_allowed", status=403)
        return None
