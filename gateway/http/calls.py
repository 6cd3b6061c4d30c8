"""What the Realtime and Live routes share for calls that a backend can join: hosting, joining and hanging up."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import msgspec
from litestar import Request

from gateway.errors import ApiError
from gateway.http.auth import authenticate, authenticate_key
from gateway.http.exchange import Exchange
from gateway.http.websockets import Socket
from gateway.realtime.context import CallContext
from gateway.realtime.inbox import Inbox
from gateway.realtime.playback import PacedSink
from gateway.realtime.sideband import CallRecord, Dialect, HostedCall, SidebandRouter
from gateway.realtime.sink import Sink
from gateway.realtime.webrtc import Peer
from gateway.wire.common import Json, new_id
from gateway.wire.realtime import event_id


def hosting(
    router: SidebandRouter,
    context: CallContext,
    call_id: str,
    dialect: Dialect,
    inbox: Inbox,
    sink: PacedSink,
    greeting: Callable[[], Json],
) -> AbstractAsyncContextManager[None]:
    record = CallRecord(call_id, router.api, context.request.tenant, context.session.main_model, dialect)

    def greet() -> bytes:
        return msgspec.json.encode(greeting() | {"event_id": new_id("event_")})

    return router.hosting(HostedCall(record, inbox, sink.sidebands, greet))


@asynccontextmanager
async def answering(exchange: Exchange, peer: Peer, offer: str, sink: PacedSink) -> AsyncIterator[str]:
    """Gives the SDP answer. The handler goes on after its reply, so the call holds its key's quota while it lasts."""
    try:
        server = exchange.request.scope["server"]
        answer = await peer.answer(offer, server[0] if server else "127.0.0.1", sink.read)
        async with beside(peer.watch()):
            yield answer
    finally:
        await peer.close()


@asynccontextmanager
async def beside(*work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    tasks = [asyncio.create_task(each) for each in work]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()


async def join(socket: Socket, call_id: str, dialect: Dialect, refusals: Sink) -> None:
    """Takes an API key, never a client secret. The call holds a place in the quota already, so this takes none."""
    router: SidebandRouter = socket.connection.app.state.sidebands

    def refusal(error: ApiError, command: bytes) -> bytes:
        cause = {"event_id" if dialect == "realtime" else "client_event_id": event_id(command)}
        return msgspec.json.encode(
            {"type": "error", "event_id": new_id("event_"), "error": error.envelope()["error"] | cause}
        )

    try:
        request = authenticate_key(socket.connection, socket.key)
        record = await router.find(request, call_id, dialect)
        socket.record.model = record.model
        await socket.accept()
        async with socket.connections.guard(request):
            await router.join(record, request, socket.messages(), socket.transmit, refusal)
    except Exception as error:
        await socket.refuse(error, refusals, "sideband")
    else:
        socket.record.outcome = "ok"
        socket.connection.app.state.services.metrics.requests.labels(record.model, "sideband", "ok").inc()
        await socket.close()


async def hang_up(request: Request, call_id: str, dialect: Dialect) -> None:
    """Outside the key's quota, since this is how a key at its limit makes room."""
    router: SidebandRouter = request.app.state.sidebands
    await router.hang_up(await router.find(authenticate(request), call_id, dialect))
