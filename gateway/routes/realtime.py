"""/v1/realtime, and the routes that issue client secrets for it."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from functools import partial
from urllib.parse import quote

from litestar import WebSocket, websocket
from litestar.exceptions import WebSocketDisconnect
from litestar.status_codes import WS_1000_NORMAL_CLOSURE, WS_1008_POLICY_VIOLATION, WS_1013_TRY_AGAIN_LATER

from gateway.errors import ApiError
from gateway.http.auth import authenticate_key_or_secret, bearer_key
from gateway.http.errors import explain
from gateway.http.exchange import Exchange, endpoint
from gateway.http.middleware import RequestRecord, record_of
from gateway.http.quotas import within_quota
from gateway.pipelines.context import RequestContext
from gateway.realtime import client_secrets
from gateway.realtime.call import Call
from gateway.realtime.session import Session
from gateway.realtime.sink import ClientStalled, MessageSink
from gateway.wire.common import Json
from gateway.wire.decoding import convert, unsupported
from gateway.wire.realtime import BetaSecretRequest, Expiry, SecretRequest
from gateway.wire.realtime_beta import downgrade_session, upgrade_settings

# Browsers cannot set headers on a WebSocket, so they offer these as subprotocols.
_KEY_PROTOCOL = "openai-insecure-api-key."
_BETA_PROTOCOL = "openai-beta.realtime-v1"
_CLOSE_S = 1


@websocket("/v1/realtime")
async def realtime(socket: WebSocket) -> None:
    offered = list(socket.scope["subprotocols"])
    beta = _BETA_PROTOCOL in offered or "realtime=v1" in socket.headers.get("openai-beta", "")
    protocol = "realtime" if "realtime" in offered else None
    keys = (name.removeprefix(_KEY_PROTOCOL) for name in offered if name.startswith(_KEY_PROTOCOL))
    record = record_of(socket.scope)
    async with AsyncExitStack() as stack:
        try:
            context, granted = await authenticate_key_or_secret(socket, bearer_key(socket) or next(keys, None))
            await stack.enter_async_context(within_quota(context, record.reply_headers))
            session = await _session(context, granted, _asked(socket))
        except Exception as error:
            # A browser cannot see why a handshake failed, and clients decide whether to retry by the error event.
            await socket.accept(protocol)
            await _refuse(socket, explain(socket, error), beta)
            return
        record.model = session.label
        await socket.accept(protocol, {"x-gateway-model": quote(record.model, safe="/:@+")})
        sink = MessageSink(partial(_send, record), context.services.config.limits.stalled_client_s, beta=beta)
        call = Call(context, session, sink)
        # In a task of its own, so that each message does not have to wake all the framework's layers.
        record.outcome = await asyncio.create_task(call.run(_messages(socket)))
    failure = call.context.failure
    await _close(socket, _close_code(failure) if failure else WS_1000_NORMAL_CLOSURE)


def _asked(socket: WebSocket) -> Json:
    """The settings in the URL."""
    query = socket.query_params
    if "call_id" in query:
        raise unsupported("call_id", "this server holds calls over WebSocket only")
    asked: Json = {"model": query["model"]} if "model" in query else {}
    if query.get("intent") == "transcription":
        asked = {"type": "transcription", "audio": {"input": {"transcription": asked}}}
    return asked


async def _session(context: RequestContext, *updates: Json) -> Session:
    services = context.services
    return await Session.open(services.registry, services.config.limits.call_s, *updates).with_voice(context)


async def _refuse(socket: WebSocket, error: ApiError, beta: bool) -> None:
    record = record_of(socket.scope)
    record.outcome = error.outcome
    socket.app.state.services.metrics.requests.labels("", "realtime", error.outcome).inc()
    sink = MessageSink(partial(_send, record), _CLOSE_S, beta=beta)
    sink.send_error(error)
    sink.close()
    with suppress(ClientStalled):
        await sink.deliver()
    await _close(socket, _close_code(error))


def _close_code(error: ApiError) -> int:
    return WS_1013_TRY_AGAIN_LATER if error.retry_after_s else WS_1008_POLICY_VIOLATION


async def _messages(socket: WebSocket) -> AsyncIterator[bytes]:
    while (message := await socket.receive())["type"] == "websocket.receive":
        yield message.get("bytes") or (message.get("text") or "").encode()


async def _send(record: RequestRecord, message: bytes) -> None:
    try:
        await record.send({"type": "websocket.send", "text": message.decode()})
    except (OSError, RuntimeError):
        return  # The client has gone, or the server has closed on a bad frame. The reader notices, and ends the call.


async def _close(socket: WebSocket, code: int) -> None:
    with suppress(WebSocketDisconnect, OSError, TimeoutError):
        async with asyncio.timeout(_CLOSE_S):
            await socket.close(code)


@endpoint("/v1/realtime/client_secrets", "client_secrets")
async def create_secret(exchange: Exchange, context: RequestContext) -> None:
    request = await exchange.json(SecretRequest)
    secret, session = await _issue(exchange, context, request.session, request.expires_after)
    await exchange.reply(secret | {"session": session})


@endpoint("/v1/realtime/sessions", "realtime_sessions")
async def create_beta_session(exchange: Exchange, context: RequestContext) -> None:
    await _issue_beta(exchange, context, "realtime")


@endpoint("/v1/realtime/transcription_sessions", "realtime_transcription_sessions")
async def create_beta_transcription_session(exchange: Exchange, context: RequestContext) -> None:
    await _issue_beta(exchange, context, "transcription")


async def _issue_beta(exchange: Exchange, context: RequestContext, kind: str) -> None:
    settings = await exchange.json(Json)
    wanted = convert(settings, BetaSecretRequest).client_secret
    secret, session = await _issue(
        exchange, context, settings | {"type": kind}, wanted.expires_after or wanted.expires_at
    )
    await exchange.reply(downgrade_session(session) | {"client_secret": secret})


async def _issue(exchange: Exchange, context: RequestContext, settings: Json, expiry: Expiry) -> tuple[Json, Json]:
    session = await _session(context, upgrade_settings(settings))
    exchange.model = session.label
    value = await client_secrets.issue(context, session, expiry.seconds)
    return {"value": value, "expires_at": int(time.time()) + expiry.seconds}, session.describe()


HANDLERS = [realtime, create_secret, create_beta_session, create_beta_transcription_session]
