"""/v1/responses over a WebSocket. Each `response.create` counts as a request of its own."""

import asyncio
import itertools
import time
from contextlib import aclosing
from dataclasses import replace

import msgspec
from litestar import WebSocket, websocket

from gateway.errors import ApiError, invalid
from gateway.http.auth import authenticate_key
from gateway.http.errors import explain
from gateway.http.quotas import within_quota
from gateway.http.websockets import Socket
from gateway.pipelines.chat.responses import ResponseRun
from gateway.pipelines.context import RequestContext
from gateway.realtime.outbox import ClientStalled
from gateway.wire.common import Json
from gateway.wire.decoding import convert, decode
from gateway.wire.responses import ResponsesRequest

_MAX_UNFINISHED = 16
# What the connection remembers of responses that are not stored.
_RECENT = 8


# LiveKit opens its socket at the base URL itself.
@websocket(["/v1/responses", "/v1"])
async def connect(socket: WebSocket) -> None:
    """Serves the Responses API on a WebSocket."""
    client = Socket(socket)
    try:
        context = authenticate_key(socket, client.key)
    except ApiError as error:
        await client.refuse(error, "responses")
        return
    await client.accept()
    await client.close(await _Connection(client).run(context))


class _Connection:
    """One WebSocket on which a client creates responses, several at once if it likes."""

    def __init__(self, client: Socket) -> None:
        self._client = client
        self._limits = client.connection.app.state.services.config.limits
        self._numbers = itertools.count()
        self._recent: dict[str, bytes] = {}
        self._unfinished: dict[asyncio.Task[None], str | None] = {}
        """With the `stream_id` of each. Those that share one run in turn."""

    async def run(self, context: RequestContext) -> ApiError | None:
        """Serves the connection to its end. Returns why the server ended it, if it did."""
        failure = None
        try:
            async with asyncio.TaskGroup() as tasks:
                try:
                    async with self._client.connections.guard(context):
                        await asyncio.wait_for(self._listen(tasks), self._limits.call_s)
                except ApiError as error:
                    failure, self._client.record.outcome = error, error.outcome
                    await self._send_error(error, None)
                except TimeoutError:
                    message = f"The connection has reached its limit of {self._limits.call_s:g} s. Open another."
                    await self._send_error(ApiError(message, "websocket_connection_limit_reached"), None)
                finally:
                    for task in self._unfinished:
                        task.cancel()
        except* ClientStalled:
            self._client.record.code = "stalled"
        return failure

    async def _listen(self, tasks: asyncio.TaskGroup) -> None:
        """Starts a response for each `response.create`, and answers anything else with an error."""
        async for message in self._client.messages():
            stream_id = None
            try:
                # Again for each, so that it gets the latest configuration.
                context = authenticate_key(self._client.connection, self._client.key)
                event = await context.services.decoding.run(decode, message, Json, self._limits.json_depth)
                stream_id = event["stream_id"] if isinstance(event.get("stream_id"), str) else None
                if event.get("type") != "response.create":
                    raise invalid("type", "the only event that this server takes is `response.create`")
                if len(self._unfinished) >= _MAX_UNFINISHED:
                    reason = f"The connection is at its limit of {_MAX_UNFINISHED} unfinished responses."
                    raise ApiError(reason, "rate_limit_exceeded", status=429)
                request = await context.services.decoding.run(convert, event, ResponsesRequest)
            except Exception as error:
                await self._send_error(explain(self._client.connection, error), stream_id)
                continue
            earlier = [task for task, other in self._unfinished.items() if other == stream_id]
            task = tasks.create_task(self._respond(context, request, stream_id, earlier))
            self._unfinished[task] = stream_id
            task.add_done_callback(self._unfinished.pop)

    async def _respond(
        self,
        context: RequestContext,
        request: ResponsesRequest,
        stream_id: str | None,
        earlier: list[asyncio.Task[None]],
    ) -> None:
        """Streams one response, once the `earlier` ones of its stream have ended."""
        if earlier:
            await asyncio.wait(earlier)
        context = replace(context, request_id=f"{context.request_id}.r{next(self._numbers)}", started=time.monotonic())
        model, outcome, begun = "", "cancelled", None
        try:
            run = ResponseRun(context, request, self._recent)
            model = self._client.record.model = run.model
            async with within_quota(context, {}), aclosing(run.events()) as events:
                async for event in events:
                    begun = run.builder
                    await self._send(event, stream_id)
            outcome = "ok"
        except ClientStalled:
            outcome = "stalled"
            raise
        except Exception as error:
            failure = explain(self._client.connection, error)
            outcome = failure.outcome
            # One ending only, since clients would take a second for that of their next response.
            await (self._send(begun.fail(failure)[0], stream_id) if begun else self._send_error(failure, stream_id))
        finally:
            context.services.metrics.requests.labels(model, "responses", outcome).inc()
            context.services.metrics.key_requests.labels(context.key.name, outcome).inc()
            for id in list(self._recent)[:-_RECENT]:
                del self._recent[id]

    async def _send_error(self, error: ApiError, stream_id: str | None) -> None:
        await self._send({"type": "error", "status": error.status, **error.envelope()}, stream_id)

    async def _send(self, event: Json, stream_id: str | None) -> None:
        message = msgspec.json.encode(event if stream_id is None else event | {"stream_id": stream_id})
        try:
            async with asyncio.timeout(self._client.stalled_s):
                await self._client.transmit(message)
        except TimeoutError:
            raise ClientStalled from None


HANDLERS = [connect]
