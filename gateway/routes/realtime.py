"""/v1/realtime over WebSocket and WebRTC, and the routes that issue client secrets for it."""

import time
from contextlib import AsyncExitStack, aclosing

from litestar import WebSocket, websocket
from litestar.connection import ASGIConnection
from msgspec import structs

from gateway.http import calls
from gateway.http.auth import authenticate_key_or_secret
from gateway.http.exchange import Exchange, endpoint
from gateway.http.forms import read_form
from gateway.http.middleware import record_of
from gateway.http.quotas import within_quota
from gateway.http.websockets import Socket
from gateway.ids import new_id
from gateway.pipelines.context import RequestContext
from gateway.realtime import client_secrets
from gateway.realtime.call import Call
from gateway.realtime.core.session import Session, Settings
from gateway.realtime.dialects.beta import Beta
from gateway.realtime.dialects.ga import Ga
from gateway.realtime.dialects.shapes import describe_session, updated
from gateway.realtime.outbox import error_event
from gateway.realtime.senders import Sender
from gateway.realtime.sessions import resolve
from gateway.realtime.transports.webrtc import MAX_OFFER_BYTES
from gateway.realtime.transports.websocket import WebSocketTransport
from gateway.wire.common import Json
from gateway.wire.decoding import convert, decode, missing
from gateway.wire.realtime import BetaSecretRequest, SecretRequest
from gateway.wire.realtime_beta import downgrade_session, upgrade_settings

_BETA_PROTOCOL = "openai-beta.realtime-v1"


@websocket("/v1/realtime")
async def realtime(socket: WebSocket) -> None:
    """Holds a call on a WebSocket, or joins one as a sideband if the URL has `call_id`."""
    client = Socket(socket)
    beta = _BETA_PROTOCOL in client.subprotocols or "realtime=v1" in socket.headers.get("openai-beta", "")
    if "call_id" in socket.query_params:
        await calls.join(client, socket.query_params["call_id"], Ga.name, error_event)
        return
    async with AsyncExitStack() as stack:
        try:
            context, grant = await authenticate_key_or_secret(socket, client.key)
            await stack.enter_async_context(within_quota(context, client.record.reply_headers))
            session = await _session(context, grant, _settings_in_url(socket))
        except Exception as error:
            await client.refuse(error, "realtime")
            return
        transport = WebSocketTransport(client.messages(), client.transmit, Sender(grant))
        await calls.hold(client, call := Call(context, session, transport, Beta if beta else Ga))
    await client.close(call.failure)


@endpoint("/v1/realtime/calls", "realtime_calls", takes_secrets=True)
async def create_call(exchange: Exchange, context: RequestContext) -> None:
    """Answers a WebRTC offer, and holds the call."""
    (offer, settings), call_id = await _read_offer(exchange, context), new_id("rtc_")
    session = await _session(context, exchange.grant, _settings_in_url(exchange.request), upgrade_settings(settings))
    async with calls.answering(exchange, context, session, Ga, offer, call_id) as answer:
        record_of(exchange.request.scope).reply_headers["location"] = f"/v1/realtime/calls/{call_id}"
        await exchange.reply(answer.encode(), "application/sdp", status=201)


async def _read_offer(exchange: Exchange, context: RequestContext) -> tuple[str, Json]:
    """Reads the SDP offer, alone or in a form with a session's settings.

    No more is read than shows that it is too long.
    """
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


def _settings_in_url(connection: ASGIConnection) -> Json:
    """The session settings that `model` and `intent` in the query ask for."""
    query = connection.query_params
    asked: Json = {"model": query["model"]} if "model" in query else {}
    if query.get("intent") == "transcription":
        asked = {"type": "transcription", "audio": {"input": {"transcription": asked}}}
    return asked


async def _session(context: RequestContext, grant: client_secrets.Grant | None, *updates: Json) -> Session:
    """The session that a new call has, once the updates are applied to its secret's settings, or to the defaults."""
    settings, means_default = grant.settings if grant else Settings(), context.services.registry.means_default
    for update in updates:
        named, settings = settings.model, updated(settings, update)
        if means_default(settings.model) and not means_default(named):
            settings = structs.replace(settings, model=named)
    session = await resolve(context, settings)
    if grant:
        grant.check_change(await resolve(context, grant.settings), session)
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
    """Issues a client secret, with the request and the reply in the beta shapes."""
    settings = await exchange.json(Json)
    wanted = convert(settings, BetaSecretRequest)
    expiry = wanted.client_secret.expires_after or wanted.client_secret.expires_at
    request = SecretRequest(expiry, settings | {"type": kind}, wanted.lock, wanted.max_calls)
    secret, session = await _issue(exchange, context, request)
    await exchange.reply(downgrade_session(session) | {"client_secret": secret})


async def _issue(exchange: Exchange, context: RequestContext, request: SecretRequest) -> tuple[Json, Json]:
    """Issues a client secret. Returns it, and the session that it starts."""
    session = await _session(context, None, upgrade_settings(request.session))
    exchange.model = session.model
    value = await client_secrets.issue(context, session, request)
    return {"value": value, "expires_at": int(time.time()) + request.expires_after.seconds}, describe_session(session)


HANDLERS = [
    realtime,
    create_call,
    create_secret,
    create_beta_session,
    create_beta_transcription_session,
]
