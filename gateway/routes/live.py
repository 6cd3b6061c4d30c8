"""/v1/live/sessions: the Live API, over WebSocket and WebRTC."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from functools import partial

from litestar import Request, WebSocket, get, post, websocket

from gateway.errors import ApiError, invalid
from gateway.http import calls
from gateway.http.auth import authenticate, authenticate_key
from gateway.http.exchange import Exchange, endpoint
from gateway.http.quotas import within_quota
from gateway.http.websockets import Socket
from gateway.pipelines.context import RequestContext
from gateway.realtime.call import Call
from gateway.realtime.dialects.live.dialect import Live, error_event
from gateway.realtime.dialects.live.settings import open_session
from gateway.realtime.senders import Sender
from gateway.realtime.transports.websocket import WebSocketTransport
from gateway.wire import live
from gateway.wire.realtime import event_id

_SESSION = "/v1/live/sessions/{session_id:str}"


@websocket("/v1/live/sessions")
async def connect(socket: WebSocket) -> None:
    """Holds a Live session on a WebSocket, once its first event has started one."""
    client = Socket(socket)
    messages, first = client.messages(), b""
    async with AsyncExitStack() as stack:
        try:
            context = authenticate_key(socket, client.key)
            await stack.enter_async_context(within_quota(context, client.record.reply_headers))
            await client.accept()
            first = await _first_message(messages, client.stalled_s)
            start = await context.services.decoding.run(live.parse_event, first, context.services.config.limits)
            if not isinstance(start, live.Start):
                raise ApiError("Send `session.start` before any other event.", "session_not_started", param="type")
            session = await open_session(context, start.session)
            transport = WebSocketTransport(messages, client.transmit, Sender())
            call = Call(context, session, transport, partial(Live, start.session, start.event_id))
            await stack.enter_async_context(socket.app.state.sidebands.hosting(call))
        except Exception as error:
            await client.refuse(error, "live", error_event, event_id(first))
            return
        await calls.hold(client, call)
    await client.close(call.failure)


async def _first_message(messages: AsyncIterator[bytes], timeout_s: float) -> bytes:
    try:
        async with asyncio.timeout(timeout_s):
            return await anext(messages)
    except (TimeoutError, StopAsyncIteration):
        raise ApiError(f"No `session.start` came within {timeout_s:g} s.", "request_timeout", status=408) from None


@endpoint("/v1/live/sessions", "live_sessions")
async def create(exchange: Exchange, context: RequestContext) -> None:
    """Starts a Live session from a WebRTC offer."""
    request = await exchange.json(live.CreateRequest)
    if request.session.audio.format:
        raise invalid("session.audio.format", "WebRTC negotiates its own format")
    session, dialect = await open_session(context, request.session), partial(Live, request.session, None)
    async with calls.answering(exchange, context, session, dialect, request.transport.sdp, session.id) as answer:
        reply = {"session": {"id": session.id}, "transport": {"type": "webrtc", "sdp": answer}}
        await exchange.reply(reply, status=201)


@websocket(f"{_SESSION}/attach")
async def attach(socket: WebSocket, session_id: str) -> None:
    """Joins a Live session that is under way, as a sideband."""
    await calls.join(Socket(socket), session_id, Live.name, error_event)


@websocket(f"{_SESSION}/fork")
async def connect_fork(socket: WebSocket) -> None:
    """Refuses to fork a session, which this server does not do."""
    await Socket(socket).refuse(live.not_served("fork", "forks"), "live", error_event)


@post(f"{_SESSION}/fork", include_in_schema=False)
async def refuse_fork(request: Request) -> None:
    authenticate(request)
    raise live.not_served("fork", "forks")


@get(f"{_SESSION}/content", include_in_schema=False)
async def refuse_recording(request: Request) -> None:
    authenticate(request)
    raise live.not_served("content", "recordings of sessions")


HANDLERS = [connect, create, attach, connect_fork, refuse_fork, refuse_recording]
