"""Answers the telephone: the SIP listener, which gives each call to the configured session or to an app's webhook."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import replace
from functools import partial

import msgspec

from gateway.config.phone import Sip
from gateway.errors import ApiError, SetupError
from gateway.http.listeners import ListenerHost, ListenerRequest
from gateway.ids import new_id
from gateway.realtime import webhooks
from gateway.realtime.call import Call, Dialect
from gateway.realtime.core.session import Session, Settings
from gateway.realtime.dialects.ga import Ga
from gateway.realtime.dialects.live.dialect import Live
from gateway.realtime.dialects.live.settings import open_session
from gateway.realtime.dialects.shapes import updated
from gateway.realtime.receptionist import Receptionist, Script
from gateway.realtime.sessions import resolve
from gateway.realtime.transports.sip.media import SipTransport
from gateway.realtime.transports.sip.network import host_port, listening
from gateway.realtime.transports.sip.signalling import Leg, UserAgent
from gateway.tasks import beside
from gateway.wire import live
from gateway.wire import realtime as wire
from gateway.wire.decoding import convert

# SIP's status for each of ours. Any other failure is a 503, on which a trunk tries its next server.
_STATUSES = {429: 486, 415: 488, 408: 480}
_BYE_S = 4

logger = logging.getLogger(__name__)


@asynccontextmanager
async def serve_sip(host: ListenerHost) -> AsyncIterator[None]:
    """Answers SIP calls while the block lasts."""
    settings: Sip = host.settings
    read_session(settings)
    tasks: set[asyncio.Task[None]] = set()

    def take(leg: Leg) -> None:
        """Starts to handle an incoming call, or rejects it if the server is draining."""
        if host.draining:
            return leg.reject(503)
        tasks.add(task := asyncio.create_task(_PhoneCall(host, leg).run()))
        return task.add_done_callback(tasks.discard)

    def admits(peer: str) -> bool:
        # While the server drains, its calls still need their messages.
        return host.settings.admits(peer) or host.admits(peer)

    async with listening(settings.address, settings.public_address, admits, UserAgent(take).transactions) as port:
        logger.info("Answering SIP calls on %s, over UDP and TCP.", host_port(settings.address[0], port))
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


def read_session(settings: Sip) -> tuple[Settings, Script]:
    """Parses `sip.session`. Raises a `SetupError` that names what is wrong with it."""
    if unknown := settings.session.keys() - {*wire.Settings.__struct_fields__, *Script.__struct_fields__}:
        raise SetupError(f"`sip.session` has no setting `{min(unknown)}`.")
    try:
        script = wire.convert_field("session", settings.session, Script)
        given = updated(Settings(), settings.session)
    except ApiError as error:
        raise SetupError(f"In `[sip]`: {error.message}") from None
    return msgspec.structs.replace(given, tools=[*given.tools, *script.tools()]), script


class _PhoneCall:
    """One incoming SIP call, from ringing to hanging up."""

    def __init__(self, host: ListenerHost, leg: Leg) -> None:
        self._host, self._leg, self._settings = host, leg, host.settings
        self._transport = SipTransport(leg, self._settings)
        self._ids = {Ga.name: new_id("rtc_"), Live.name: new_id("live_")}
        self._stack = AsyncExitStack()
        self._call: Call | None = None
        self._deciding, self._decided = asyncio.Lock(), asyncio.Event()

    async def run(self) -> None:
        """Handles the call, and makes sure that it is rejected or hung up in the end."""
        status = 503
        try:
            with closing(self._transport):
                async with self._host.request("sip") as request, self._stack:
                    await self._answer_and_run(request)
        except (ApiError, SetupError) as error:
            status = _STATUSES.get(getattr(error, "status", 0), 503)
            logger.warning("A SIP call was refused with %d. %s", status, error)
        finally:
            self._leg.reject(status)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._leg.hang_up(), _BYE_S)

    async def _answer_and_run(self, request: ListenerRequest) -> None:
        """Negotiates the audio, has the call answered by the app or the configured session, and runs it."""
        self._request = request
        await self._transport.bind()
        try:
            self._sdp = self._transport.describe(self._leg.offer)
        except ValueError as error:
            raise ApiError(f"{error}"[:200], "unsupported_format", status=415) from None
        async with self._host.connections.guard(request.context):
            if self._settings.webhook_url:
                await self._ring(self._settings.webhook_url)
            else:
                settings, script = read_session(self._settings)
                call = await self._answer(await resolve(request.context, settings), Ga)
                call.observers.append(Receptionist(call, script, self._transfer).observe)
        if call_ := self._call:
            with self._host.connections.watch(request.context, call_.fail):
                request.outcome = await call_.run()

    async def _ring(self, url: str) -> None:
        """Tells the app of the call, and waits until it accepts or rejects it, or the caller gives up."""
        headers = [
            {"name": name, "value": value} for name, value in self._leg.headers if "authorization" not in name.lower()
        ]
        common = {"sip_headers": headers, "sip_media_security": "rtp"}
        data = {
            "realtime.call.incoming": {"call_id": self._ids[Ga.name], **common},
            "live.transport.incoming": {"session_id": self._ids[Live.name], "type": "sip", **common},
        }
        kinds = self._settings.webhook_events or ["realtime.call.incoming"]

        async def tell() -> None:
            """Sends the webhooks, and ends the wait if none got through."""
            if not any(await asyncio.gather(*(webhooks.send(url, webhooks.event(kind, data[kind])) for kind in kinds))):
                self._decided.set()

        for dialect, call_id in self._ids.items():
            control = partial(self._control, dialect)
            await self._stack.enter_async_context(
                self._host.sidebands.ringing(self._request.context, call_id, dialect, control)
            )
        self._leg.ring()
        self._leg.ended.add_done_callback(lambda _: self._decided.set())
        # An app may accept from inside its handler, whose request must not be cut off then.
        await self._stack.enter_async_context(beside(tell()))
        with suppress(TimeoutError):
            await asyncio.wait_for(self._decided.wait(), self._settings.ring_s)
        async with self._deciding:
            is_undecided = not self._call and not self._leg.ended.done()
            if is_undecided and self._decided.is_set():
                raise ApiError("The webhook failed.", "webhook_failed", status=502)
            self._decided.set()
            if is_undecided:
                raise ApiError("The app neither accepted nor rejected it in time.", "request_timeout", status=408)

    async def _control(self, dialect: str, action: str, body: bytes) -> None:
        """Does what the app asks through the call API, on whichever API process."""
        context = self._request.context
        async with self._deciding:
            if action == "refer" and self._call:
                self._call.context.start(self._transfer(msgspec.json.decode(body, type=wire.ReferRequest).target_uri))
            elif action == "refer" or self._decided.is_set():
                problem = "has not been accepted" if action == "refer" else "is no longer ringing"
                raise ApiError(f"The call {problem}.", "call_state_conflict", status=409)
            elif action != "accept":
                self._leg.reject(msgspec.json.decode(body or b"{}", type=wire.RejectRequest).status_code)
            elif dialect == Ga.name:
                await self._answer(await resolve(context, msgspec.json.decode(body, type=Settings)), Ga)
            else:
                settings = convert(msgspec.json.decode(body), live.LiveSettings)
                session = replace(await open_session(context, settings), id=self._ids[dialect])
                await self._answer(session, partial(Live, settings, None))

    async def _answer(self, session: Session, dialect: Callable[[Call], Dialect]) -> Call:
        """Accepts the call with that session, and lets sidebands find it."""
        call = Call(self._request.context, session, self._transport, dialect)
        call.id, self._request.model = self._ids[call.dialect.name], session.model
        control = partial(self._control, call.dialect.name)
        await self._stack.enter_async_context(self._host.sidebands.hosting(call, control))
        if not self._leg.ended.done():
            self._leg.accept(self._sdp)
        self._call = call
        self._decided.set()
        return call

    async def _transfer(self, target: str) -> bool:
        """Transfers the caller to `target`. Returns whether that worked; if not, the call goes on."""
        assert self._call
        if has_gone := await self._leg.transfer(target):
            self._call.end("transferred")
        else:
            self._call.refuse(ApiError("The call could not be transferred, and goes on.", "transfer_failed"))
        return has_gone
