"""What the Realtime and Live routes share: holding a call on a connection, joining one, and hanging one up."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import msgspec

from gateway.errors import ApiError
from gateway.http.auth import authenticate_key
from gateway.http.exchange import Exchange
from gateway.http.middleware import record_of
from gateway.http.websockets import ErrorEvent, Socket
from gateway.ids import new_id
from gateway.pipelines.context import RequestContext
from gateway.realtime.call import Call, Dialect
from gateway.realtime.core.session import Session
from gateway.realtime.sideband import SidebandRouter
from gateway.realtime.transports.webrtc import WebRtcTransport
from gateway.wire.realtime import event_id


async def hold(socket: Socket, call: Call) -> None:
    """Runs a call on its WebSocket."""
    socket.record.model = call.session.model
    await socket.accept()
    with socket.connections.watch(call.context.request, call.fail):
        socket.record.outcome = await call.run()


@asynccontextmanager
async def answering(
    exchange: Exchange,
    context: RequestContext,
    session: Session,
    dialect: Callable[[Call], Dialect],
    offer: str,
    call_id: str,
) -> AsyncIterator[str]:
    """Gives the answer to a WebRTC offer, for the block to send, and then holds the call.

    The handler thus goes on after its reply, so that the call counts against its key's quota while it lasts.
    """
    state, server = exchange.request.app.state, exchange.request.scope["server"]
    exchange.model, transport = session.model, WebRtcTransport(context.services.config.webrtc, exchange.grant)
    try:
        answer = await transport.answer(offer, server[0] if server else "127.0.0.1")
        call = Call(context, session, transport, dialect)
        # Or a backend that keeps its connection would put all its calls on one API process.
        call.id, record_of(exchange.request.scope).reply_headers["connection"] = call_id, "close"
        async with state.sidebands.hosting(call):
            yield answer
            with state.connections.watch(context, call.fail):
                exchange.outcome = await call.run()
    finally:
        await transport.close()


async def join(socket: Socket, call_id: str, dialect: str, error_event: ErrorEvent) -> None:
    """Makes the socket a sideband of a call. It takes an API key, never a client secret, and none of its quota."""
    router: SidebandRouter = socket.connection.app.state.sidebands

    def refusal(error: ApiError, command: bytes) -> bytes:
        """The error event for a sideband's command that was refused."""
        return msgspec.json.encode(error_event(error, event_id(command)) | {"event_id": new_id("event_")})

    try:
        request = authenticate_key(socket.connection, socket.key)
        record = await router.find(request, call_id, dialect)
        socket.record.model = record.model
        await socket.accept()
        async with socket.connections.guard(request):
            await router.join(record, request, socket.messages(), socket.transmit, refusal)
    except Exception as error:
        await socket.refuse(error, "sideband", error_event)
    else:
        socket.record.outcome = "ok"
        socket.connection.app.state.services.metrics.requests.labels(record.model, "sideband", "ok").inc()
        await socket.close()
