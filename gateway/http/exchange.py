"""One HTTP request that makes models work, from its body to the last byte of its reply.

Litestar's own responses send their headers before the first chunk exists, and leave a handler running after its
client has gone. Here headers wait for the first write, and a client that hangs up or stalls cancels the handler.
"""

import asyncio
import logging
import os
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from typing import IO, Any, TypeVar
from urllib.parse import quote

import msgspec
from litestar import Request, post
from litestar.handlers import HTTPRouteHandler
from litestar.types import ASGIApp, Receive, Scope, Send

from gateway.errors import ApiError
from gateway.http.auth import authenticate, authenticate_key_or_secret, bearer_key
from gateway.http.errors import error_headers, explain
from gateway.http.middleware import record_of
from gateway.http.quotas import within_quota
from gateway.http.uvicorn_internals import abandon_reply
from gateway.pipelines.context import RequestContext, Services
from gateway.realtime.client_secrets import Grant
from gateway.wire.common import Json
from gateway.wire.decoding import decode

T = TypeVar("T")
Handler = Callable[["Exchange", RequestContext], Awaitable[None]]

_JSON = "application/json"
_EVENT_STREAM = "text/event-stream; charset=utf-8"
# Proxies such as nginx hold a reply back unless told not to.
_UNBUFFERED = {"cache-control": "no-cache", "x-accel-buffering": "no"}
# Little enough to parse on the event loop.
_SMALL_BODY_BYTES = 1 << 15
_FILE_BLOCK_BYTES = 1 << 16

logger = logging.getLogger(__name__)


def endpoint(path: str, name: str, *, takes_secrets: bool = False) -> Callable[[Handler], HTTPRouteHandler]:
    """Makes a POST route of a handler. `name` is its label in the metrics."""

    def route(handler: Handler) -> HTTPRouteHandler:
        async def start(request: Request) -> ASGIApp:
            async def run(scope: Scope, receive: Receive, send: Send) -> None:
                await Exchange(request, takes_secrets=takes_secrets).run(handler, name)

            return run

        return post(path, name=name)(start)

    return route


class Exchange:
    """One HTTP request and its reply.

    A handler reads the body, then either calls `reply` once or streams with `write` or `write_event`.
    """

    def __init__(self, request: Request, *, takes_secrets: bool = False) -> None:
        self.request = request
        self.grant: Grant | None = None
        """That of the client secret that was given in place of a key."""
        self.outcome = "ok"
        """What is recorded if the handler returns."""
        self._takes_secrets = takes_secrets
        self.model = ""
        """The served name that answers, once it is known. Never a client's own text, since it labels metrics."""
        self.started = False
        """Whether the status and headers have gone out."""
        self.failure_events: Callable[[ApiError], list[Json]] = lambda error: [error.envelope()]
        """What ends an event stream that fails."""
        self._services: Services = request.app.state.services
        self._record = record_of(request.scope)
        self._limits = self._services.config.limits
        self._content_type = ""
        self._ended = False
        self._outcome = "cancelled"
        self._sending_since: float | None = None
        self._cancel_scope = asyncio.timeout(None)
        self._watcher: asyncio.Task[None] | None = None

    async def body(self) -> AsyncGenerator[bytes, None]:
        """The body as it arrives, within the size limit."""
        self._check_size(self.request.content_length or 0)
        size, more = 0, True
        while more:
            try:
                async with asyncio.timeout(self._limits.stalled_client_s):
                    message = await self.request.receive()
            except TimeoutError:
                reason = f"The request's body stalled for longer than the limit of {self._limits.stalled_client_s:g} s."
                raise ApiError(reason, "request_timeout", status=408) from None
            if message["type"] != "http.request":
                raise _HungUp
            piece, more = message.get("body", b""), message.get("more_body", False)
            size += len(piece)
            self._check_size(size)
            if not more:
                self._watcher = asyncio.create_task(self._watch())
            yield piece

    async def json(self, shape: type[T]) -> T:
        raw = bytearray()
        async for piece in self.body():
            raw += piece
        if len(raw) <= _SMALL_BODY_BYTES:
            return decode(raw, shape, self._limits.json_depth)
        return await self._services.decoding.run(decode, raw, shape, self._limits.json_depth)

    async def reply(self, content: Any, content_type: str = _JSON, *, status: int = 200) -> None:
        """Sends a whole reply: bytes as they are, and anything else as JSON."""
        body = content if isinstance(content, bytes) else msgspec.json.encode(content)
        await self._send_headers(status, content_type, {"content-length": str(len(body))})
        await self._send(body, more=False)

    async def reply_with_file(self, file: IO[bytes], content_type: str) -> None:
        await self._send_headers(200, content_type, {"content-length": str(file.seek(0, os.SEEK_END))})
        file.seek(0)
        while block := await self._services.streaming.run(file.read, _FILE_BLOCK_BYTES):
            await self._send(block, more=True)

    async def write(self, data: bytes, content_type: str) -> None:
        if not self.started:
            await self._send_headers(200, content_type, _UNBUFFERED)
        await self._send(data, more=True)

    async def write_event(self, event: Json | bytes, *, named: bool = False) -> None:
        """Sends one server-sent event. `named` also puts its type on an `event:` line."""
        if isinstance(event, bytes):
            return await self.write(b"data: %b\n\n" % event, _EVENT_STREAM)
        name = f"event: {event['type']}\n".encode() if named else b""
        return await self.write(b"%bdata: %b\n\n" % (name, msgspec.json.encode(event)), _EVENT_STREAM)

    async def run(self, handler: Handler, endpoint_name: str) -> None:
        """Runs the handler until it returns or its client goes, and records the outcome."""
        try:
            with suppress(TimeoutError, _HungUp):
                async with self._cancel_scope:
                    # In a task of its own, so that each chunk does not have to wake all the framework's layers.
                    await asyncio.create_task(self._answer(handler))
        finally:
            if self._watcher:
                self._watcher.cancel()
            if not self._ended:
                abandon_reply(self.request.scope)
            self._record.model, self._record.outcome = self.model, self._outcome
            self._services.metrics.requests.labels(self.model, endpoint_name, self._outcome).inc()
            if self._outcome == "ok":
                taken_s = time.monotonic() - self._record.started
                self._services.metrics.duration.labels(self.model, endpoint_name).observe(taken_s)

    async def _answer(self, handler: Handler) -> None:
        """Authenticates, runs the handler within the key's quota, and reports any failure to the client."""
        try:
            if self._takes_secrets:
                context, self.grant = await authenticate_key_or_secret(self.request, bearer_key(self.request))
            else:
                context = authenticate(self.request)
            # A handler that has ended its reply is hosting a call, which tells its client by itself.
            guard = self.request.app.state.connections.guard(context, unless=lambda: self._ended)
            async with within_quota(context, self._record.reply_headers), guard:
                await handler(self, context)
            if not self._ended:
                await self._send(b"", more=False)
            self._outcome = self.outcome
        except _HungUp:
            raise
        except Exception as error:
            await self._fail(explain(self.request, error))

    async def _fail(self, error: ApiError) -> None:
        """Tells the client of an error, as the reply or as its last events.

        Once plain audio has begun, the only way to report a failure is to leave the body unfinished.
        """
        self._outcome = error.outcome
        if not self.started:
            body = msgspec.json.encode(error.envelope())
            await self._send_headers(error.status, _JSON, {"content-length": str(len(body)), **error_headers(error)})
            await self._send(body, more=False)
        elif self._content_type == _EVENT_STREAM:
            for event in self.failure_events(error):
                await self.write_event(event, named="type" in event)
            await self._send(b"", more=False)
        else:
            # The message may quote the request.
            logger.warning("The reply to request %s ended early: %s", self._record.id, error.code)

    async def _send_headers(self, status: int, content_type: str, extra: dict[str, str]) -> None:
        self.started, self._content_type = True, content_type
        headers = {"content-type": content_type, **extra}
        if self.model:
            headers["x-gateway-model"] = quote(self.model, safe="/:@+")
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self.request.send({"type": "http.response.start", "status": status, "headers": encoded})

    async def _send(self, data: bytes, *, more: bool) -> None:
        self._sending_since = time.monotonic()
        await self._record.send({"type": "http.response.body", "body": data, "more_body": more})
        self._sending_since, self._ended = None, not more

    async def _watch(self) -> None:
        """Cancels the handler when the client goes or stops reading. One timer serves every chunk."""
        while (left_s := self._limits.stalled_client_s - self._blocked_s()) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(left_s):
                    if (await self.request.receive())["type"] == "http.disconnect":
                        break
        else:
            self._outcome = "stalled"
        if not self._ended:
            self._cancel_scope.reschedule(0)

    def _blocked_s(self) -> float:
        """How long the present write has been waiting for the client to read."""
        return 0.0 if self._sending_since is None else time.monotonic() - self._sending_since

    def _check_size(self, size: int) -> None:
        if size > self._limits.request_body_mb * 1e6:
            message = f"The request's body is larger than the limit of {self._limits.request_body_mb:g} MB."
            raise ApiError(message, "request_too_large", status=413)


class _HungUp(Exception):
    """The client went before it had sent its whole request."""
