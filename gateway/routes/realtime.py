"""/v1/realtime over WebSocket and WebRTC, and the routes that issue client secrets for it."""

import asyncio
import time
from contextlib import AsyncExitStack, aclosing

from litestar import Request, WebSocket, post, websocket
from litestar.connection import ASGIConnection

from gateway.http import calls
from gateway.http.auth import authenticate, authenticate_key_or_secret
from gateway.http.exchange import Exchange, endpoint
from gateway.http.forms import read_form
from gateway.http.middleware import record_of
from gateway.http.quotas import within_quota
from gateway.http.websockets import Socket
from gateway.pipelines.context import RequestContext
from gateway.realtime import client_secrets
from gateway.realtime.call import Call
from gateway.realtime.inbox import Command, Inbox
from gateway.realtime.playback import PacedSink
from gateway.realtime.senders import Sender
from gateway.realtime.session import Session
from gateway.realtime.sink import MessageSink
from gateway.realtime.webrtc import MAX_OFFER_BYTES, Peer
from gateway.wire.common import Json, new_id
from gateway.wire.decoding import convert, decode, missing, unsupported
from gateway.wire.realtime import BetaSecretRequest, SecretRequest
from gateway.wire.realtime_beta import downgrade_session, upgrade_settings

_BETA_PROTOCOL = "openai-beta.realtime-v1"
_CALL = "/v1/realtime/calls/{call_id:str}"


@websocket("/v1/realtime")
async def realtime(socket: WebSocket) -> None:
    client = Socket(socket)
    beta = _BETA_PROTOCOL in client.subprotocols or "realtime=v1" in socket.headers.get("openai-beta", "")
    sink = MessageSink(client.transmit, client.stalled_s, beta=beta)
    if "call_id" in socket.query_params:
        await calls.join(client, socket.query_params["call_id"], "realtime", sink)
        return
    async with AsyncExitStack() as stack:
        try:
            context, grant = await authenticate_key_or_secret(socket, client.key)
            await stack.enter_async_context(within_quota(context, client.record.reply_headers))
            session = await _granted_session(context, grant, _asked(socket))
        except Exception as error:
            await client.refuse(error, sink, "realtime")
            return
        client.record.model, call = session.label, Call(context, session, sink)
        call.watch = client.connections.watch
        await client.accept()
        # In a task of its own, so that each message does not have to wake all the framework's layers.
        client.record.outcome = await asyncio.create_task(
            call.run(Command(each, Sender(grant)) async for each in client.messages())
        )
    await client.close(call.context.failure)


@endpoint("/v1/realtime/calls", "realtime_calls", takes_secrets=True)
async def create_call(exchange: Exchange, context: RequestContext) -> None:
    offer, settings = await _read_offer(exchange, context)
    session = await _granted_session(context, exchange.grant, _asked(exchange.request), upgrade_settings(settings))
    config, inbox, call_id = context.services.config, Inbox(), new_id("rtc_")
    exchange.model, peer = session.label, Peer(config.webrtc, inbox, exchange.grant)
    sink = PacedSink(peer.transmit, config.limits.stalled_client_s)
    call, router = Call(context, session, sink), exchange.request.app.state.sidebands
    call.watch = exchange.request.app.state.connections.watch

    def greeting() -> Json:
        return {"type": "session.created", "session": call.context.session.describe()}

    async with (
        calls.answering(exchange, peer, offer, sink) as answer,
        calls.hosting(router, call.context, call_id, "realtime", inbox, sink, greeting),
    ):
        record_of(exchange.request.scope).reply_headers["location"] = f"/v1/realtime/calls/{call_id}"
        await exchange.reply(answer.encode(), "application/sdp", status=201)
        exchange.outcome = await call.run(inbox.realtime_events())


async def _read_offer(exchange: Exchange, context: RequestContext) -> tuple[str, Json]:
    """The SDP, alone or in a form with a session's settings. No more is read than shows that it is too long."""
    services, offer, settings = context.services, b"", {}
    if exchange.request.content_type[0].lower() == "multipart/form-data":
        async with read_form(exchange, "sdp", services.decoding) as form:
            if form.file:
                form.file.seek(0)
                offer = form.file.read(MAX_OFFER_BYTES + 1)
            if given := b"".join(form.fields["session"][-1:]):
                settings = await services.decoding.run(decode, given, Json, services.config.limits.json_depth)
    else:
        async with aclosing(exchange.body()) as pieces:
            async for piece in pieces:
                if len(offer := offer + piece) > MAX_OFFER_BYTES:
                    break
    if not offer.strip():
        raise missing("sdp")
    return offer.decode(errors="replace"), settings


@post(f"{_CALL}/hangup", status_code=200)
async def hang_up(request: Request, call_id: str) -> None:
    await calls.hang_up(request, call_id, "realtime")


@post([f"{_CALL}/{action}" for action in ("accept", "reject", "refer")], include_in_schema=False)
async def refuse_sip(request: Request) -> None:
    authenticate(request)
    raise unsupported(request.url.path.rstrip("/").rpartition("/")[2], "this server does not serve SIP calls")


def _asked(connection: ASGIConnection) -> Json:
    """The settings in the URL."""
    query = connection.query_params
    asked: Json = {"model": query["model"]} if "model" in query else {}
    if query.get("intent") == "transcription":
        asked = {"type": "transcription", "audio": {"input": {"transcription": asked}}}
    return asked


async def _session(context: RequestContext, *updates: Json) -> Session:
    services = context.services
    return await Session.open(services.registry, services.config.limits.call_s, *updates).with_voice(context)


async def _granted_session(context: RequestContext, grant: client_secrets.Grant | None, *updates: Json) -> Session:
    if grant is None:
        return await _session(context, *updates)
    session = await _session(context, grant.settings, *updates)
    grant.check_change(await _session(context, grant.settings), session)
    await grant.count_call(context)
    return session


@endpoint("/v1/realtime/client_secrets", "client_secrets")
async def create_secret(exchange: Exchange, context: RequestContext) -> None:
    request = await exchange.json(SecretRequest)
    secret, session = await _issue(exchange, context, request)
    await exchange.reply(secret | {"session": session})


@endpoint("/v1/realtime/sessions", "realtime_sessions")
async def create_beta_session(exchange: Exchange, context: RequestContext) -> None:
    await _issue_beta(exchange, context, "realtime")


@endpoint("/v1/realtime/transcription_sessions", "realtime_transcription_sessions")
async def create_beta_transcription_session(exchange: Exchange, context: RequestContext) -> None:
    await _issue_beta(exchange, context, "transcription")


async def _issue_beta(exchange: Exchange, context: RequestContext, kind: str) -> None:
    settings = await exchange.json(Json)
    wanted = convert(settings, BetaSecretRequest)
    expiry = wanted.client_secret.expires_after or wanted.client_secret.expires_at
    request = SecretRequest(expiry, settings | {"type": kind}, wanted.lock, wanted.max_calls)
    secret, session = await _issue(exchange, context, request)
    await exchange.reply(downgrade_session(session) | {"client_secret": secret})


async def _issue(exchange: Exchange, context: RequestContext, request: SecretRequest) -> tuple[Json, Json]:
    session = await _session(context, upgrade_settings(request.session))
    exchange.model = session.label
    value = await client_secrets.issue(context, session, request)
    return {"value": value, "expires_at": int(time.time()) + request.expires_after.seconds}, session.describe()


HANDLERS = [
    realtime,
    create_call,
    hang_up,
    refuse_sip,
    create_secret,
    create_beta_session,
    create_beta_transcription_session,
]
