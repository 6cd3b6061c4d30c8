"""/v1/live/sessions: the Live API, over WebSocket and WebRTC."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack

from litestar import Request, WebSocket, get, post, websocket

from gateway.errors import ApiError
from gateway.http import calls
from gateway.http.auth import authenticate, authenticate_key
from gateway.http.exchange import Exchange, endpoint
from gateway.http.quotas import within_quota
from gateway.http.websockets import Socket
from gateway.pipelines.context import RequestContext
from gateway.realtime.formats import OutputEncoder
from gateway.realtime.inbox import Command, Inbox
from gateway.realtime.live.session import LiveSession
from gateway.realtime.live.settings import open_session
from gateway.realtime.live.sink import LiveSink
from gateway.realtime.sideband import SidebandRouter
from gateway.realtime.webrtc import Peer
from gateway.wire import live
from gateway.wire.decoding import invalid
from gateway.wire.realtime import Pcm, event_id

_SESSION = "/v1/live/sessions/{session_id:str}"


@websocket("/v1/live/sessions")
async def connect(socket: WebSocket) -> None:
    client, inbox = Socket(socket), Inbox()
    sink, messages, first = LiveSink(client.transmit, client.stalled_s, inbox), client.messages(), b""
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
            live_session = LiveSession(context, start.session, session, sink, inbox, over_websocket=True)
            await stack.enter_async_context(_hosting(socket.app.state.sidebands, live_session, inbox, sink))
        except Exception as error:
            sink.session = {}
            await client.refuse(error, sink, "live", event_id(first))
            return
        client.record.model, sink.client_event_id = session.label, start.event_id
        live_session.call.watch = client.connections.watch
        encoder = OutputEncoder(start.session.audio.format or Pcm())
        async with calls.beside(_receive(messages, inbox), sink.stream_audio(encoder)):
            client.record.outcome = await live_session.run()
    await client.close(live_session.call.context.failure)


async def _first_message(messages: AsyncIterator[bytes], timeout_s: float) -> bytes:
    try:
        async with asyncio.timeout(timeout_s):
            return await anext(messages)
    except (TimeoutError, StopAsyncIteration):
        raise ApiError(f"No `session.start` came within {timeout_s:g} s.", "request_timeout", status=408) from None


async def _receive(messages: AsyncIterator[bytes], inbox: Inbox) -> None:
    async for message in messages:
        inbox.put(Command(message))
        await inbox.drain()
    inbox.end("remote_hangup")


def _hosting(
    router: SidebandRouter, live_session: LiveSession, inbox: Inbox, sink: LiveSink
) -> AbstractAsyncContextManager[None]:
    context = live_session.call.context
    greeting = {"type": "session.started", "session": sink.session}
    return calls.hosting(router, context, context.session.id, "live", inbox, sink, lambda: greeting)


@endpoint("/v1/live/sessions", "live_sessions")
async def create(exchange: Exchange, context: RequestContext) -> None:
    request, config, inbox = await exchange.json(live.CreateRequest), context.services.config, Inbox()
    if request.session.audio.format:
        raise invalid("session.audio.format", "WebRTC negotiates its own format")
    session = await open_session(context, request.session)
    exchange.model, peer = session.label, Peer(config.webrtc, inbox)
    sink = LiveSink(peer.transmit, config.limits.stalled_client_s, inbox)
    live_session = LiveSession(context, request.session, session, sink, inbox, over_websocket=False)
    live_session.call.watch = exchange.request.app.state.connections.watch
    async with (
        calls.answering(exchange, peer, request.transport.sdp, sink) as answer,
        _hosting(exchange.request.app.state.sidebands, live_session, inbox, sink),
    ):
        reply = {"session": {"id": session.id}, "transport": {"type": "webrtc", "sdp": answer}}
        await exchange.reply(reply, status=201)
        exchange.outcome = await live_session.run()


@websocket(f"{_SESSION}/attach")
async def attach(socket: WebSocket, session_id: str) -> None:
    client = Socket(socket)
    await calls.join(client, session_id, "live", LiveSink(client.transmit, client.stalled_s, Inbox()))


@post(f"{_SESSION}/hangup", status_code=200)
async def hang_up(request: Request, session_id: str) -> None:
    await calls.hang_up(request, session_id, "live")


@websocket(f"{_SESSION}/fork")
async def connect_fork(socket: WebSocket) -> None:
    client = Socket(socket)
    await client.refuse(live.not_served("fork", "forks"), LiveSink(client.transmit, client.stalled_s, Inbox()), "live")


@post([f"{_SESSION}/{action}" for action in ("fork", "accept", "reject", "refer")], include_in_schema=False)
async def refuse_action(request: Request) -> None:
    authenticate(request)
    action = request.url.path.rstrip("/").rpartition("/")[2]
    raise live.not_served(action, "forks" if action == "fork" else "SIP calls")


@get(f"{_SESSION}/content", include_in_schema=False)
async def refuse_recording(request: Request) -> None:
    authenticate(request)
    raise live.not_served("content", "recordings of sessions")


HANDLERS = [connect, create, attach, hang_up, connect_fork, refuse_action, refuse_recording]
