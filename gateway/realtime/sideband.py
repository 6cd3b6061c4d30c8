"""Lets a backend join or end a call that any API process holds. All of it passes through the broker."""

import asyncio
import logging
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from gateway.broker.base import BrokerError
from gateway.errors import ApiError, quoted
from gateway.ids import new_id
from gateway.pipelines.context import RequestContext, Services
from gateway.pipelines.retries import broker_unavailable
from gateway.realtime.call import Call
from gateway.realtime.outbox import Transmit
from gateway.realtime.senders import Sender

MAX_SIDEBANDS = 8

Control = Callable[[str, bytes], Awaitable[None]]
"""Accepts, rejects or refers a SIP call, given that action and its JSON."""

_CONTROL_S = 10
_RENEWALS_PER_LEASE = 3
# Some minutes of a call's events and audio.
_MAX_UNSENT = 10_000

logger = logging.getLogger(__name__)


class CallRecord(msgspec.Struct):
    """Says where a call is. It lapses unless the process that holds the call renews it."""

    id: str
    api: str
    tenant: str
    model: str
    dialect: str


class _Envelope(msgspec.Struct):
    """A message between the API process that holds a call and one that has a sideband or a control request."""

    kind: Literal[
        "attach", "detach", "command", "hangup", "event", "full", "closed", "accept", "reject", "refer", "done"
    ]
    call: str
    sideband: str = ""
    api: str = ""
    data: bytes = b""
    models: list[str] | None = None
    """Those that the key of a command's sender may use."""


@dataclass(eq=False)
class _Attachment:
    """A sideband, as the process that holds its call sees it."""

    api: str
    seen_at: float
    unsent: asyncio.Queue[bytes | None] = field(default_factory=asyncio.Queue)

    def put(self, message: bytes) -> None:
        """Queues an event. A sideband that is too far behind is closed."""
        if (waiting := self.unsent.qsize()) <= _MAX_UNSENT:
            self.unsent.put_nowait(message if waiting < _MAX_UNSENT else None)


@dataclass(frozen=True)
class _Hosted:
    """A call that this process holds, with its sidebands."""

    record: CallRecord
    call: Call | None
    """None while it rings."""
    control: Control | None
    sidebands: dict[str, _Attachment] = field(default_factory=dict)

    def detach(self, name: str) -> None:
        if self.call and (attachment := self.sidebands.pop(name, None)):
            self.call.copies.discard(attachment.put)
            attachment.unsent.put_nowait(None)


class SidebandRouter:
    """Relays sidebands and control requests to and from the API process that holds each call.

    It reads one broker inbox, so that no call holds a Redis connection.
    """

    def __init__(self, services: Services) -> None:
        self.api = services.dispatcher.id
        self._broker = services.broker
        self._lease_s = services.config.queue.lease_s
        self._stalled_s = services.config.limits.stalled_client_s
        self._calls: dict[str, _Hosted] = {}
        self._joined: dict[str, asyncio.Queue[_Envelope]] = {}
        self._forwarding: set[asyncio.Task[None]] = set()
        self._reading: asyncio.Task[None] | None = None

    def hosting(self, call: Call, control: Control | None = None) -> AbstractAsyncContextManager[None]:
        """Lets backends find the call by its id, for as long as the block lasts."""
        record = CallRecord(call.id, self.api, call.context.request.tenant, call.session.models[0], call.dialect.name)
        return self._publishing(_Hosted(record, call, control))

    def ringing(
        self, request: RequestContext, id: str, dialect: str, control: Control
    ) -> AbstractAsyncContextManager[None]:
        """Lets backends accept or reject a SIP call, until it is hosted under the same id."""
        return self._publishing(_Hosted(CallRecord(id, self.api, request.tenant, "", dialect), None, control))

    @asynccontextmanager
    async def _publishing(self, hosted: _Hosted) -> AsyncIterator[None]:
        """Keeps a call's record in the broker, and takes its messages, while the block lasts."""
        await self._announce(hosted.record, self._lease_s)
        self._calls[hosted.record.id] = hosted
        renewing = asyncio.create_task(self._renew(hosted))
        try:
            with self._listening():
                try:
                    yield
                finally:
                    self._calls.pop(hosted.record.id, None)
        finally:
            renewing.cancel()
            for name in list(hosted.sidebands):
                hosted.detach(name)
            with suppress(BrokerError):
                await self._announce(hosted.record, 0.001)

    async def find(self, request: RequestContext, call_id: str, dialect: str) -> CallRecord:
        """The record of a call under way. Raises a 404 if there is none, or it is another tenant's."""
        stored = await self._broker.get(_key(call_id[:100]))
        record = msgspec.msgpack.decode(stored, type=CallRecord) if stored else None
        if record is None or (record.tenant, record.dialect) != (request.tenant, dialect):
            param = "call_id" if dialect == "realtime" else "session_id"
            message = f"No call with the id {quoted(call_id)} is under way."
            raise ApiError(message, "call_not_found", status=404, param=param)
        if record.model:
            request.check_model(record.model)
        return record

    async def hang_up(self, record: CallRecord) -> None:
        await self._send(record.api, _Envelope("hangup", record.id))

    async def control(self, record: CallRecord, action: Any, body: bytes) -> None:
        """Has the call's own process accept, reject or transfer a SIP call, and raises if it could not."""
        name = new_id("ask_")
        answers = self._joined[name] = asyncio.Queue()
        with self._listening():
            try:
                await self._send(record.api, _Envelope(action, record.id, name, self.api, body))
                answer = await asyncio.wait_for(answers.get(), _CONTROL_S)
            except TimeoutError:
                raise ApiError(
                    "The call has ended, or its process did not answer.", "call_not_found", status=404
                ) from None
            finally:
                self._joined.pop(name)
        if answer.data:
            message, code, status, param = msgspec.json.decode(answer.data)
            raise ApiError(message, code, status=status, param=param)

    async def join(
        self,
        record: CallRecord,
        request: RequestContext,
        commands: AsyncIterable[bytes],
        transmit: Transmit,
        refusal: Callable[[ApiError, bytes], bytes],
    ) -> None:
        """Relays both ways until the backend leaves or the call ends. `refusal` answers a command that is lost."""
        name = new_id("side_")
        if not record.model:
            raise ApiError("The call is still ringing. Accept it first.", "call_state_conflict", status=409)

        async def relay_commands() -> None:
            async for command in commands:
                try:
                    await self._send(record.api, _Envelope("command", record.id, name, "", command, request.key.models))
                except BrokerError:
                    await transmit(refusal(broker_unavailable(), command))

        self._joined[name] = asyncio.Queue()
        with self._listening():
            tasks: list[asyncio.Task[None]] = []
            try:
                await self._send(record.api, _Envelope("attach", record.id, name, self.api))
                work = self._relay_events(name, transmit), relay_commands()
                tasks = [asyncio.create_task(each) for each in (*work, self._stay_attached(record, name))]
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                done.pop().result()
            finally:
                self._joined.pop(name)
                for task in tasks:
                    task.cancel()
                with suppress(BrokerError):
                    await self._send(record.api, _Envelope("detach", record.id, name))

    async def _relay_events(self, name: str, transmit: Transmit) -> None:
        """Sends a sideband the call's events, until the call ends or the sideband falls too far behind."""
        envelopes = self._joined[name]
        with suppress(TimeoutError):
            while (envelope := await envelopes.get()).kind == "event" and envelopes.qsize() < _MAX_UNSENT:
                async with asyncio.timeout(self._stalled_s):
                    await transmit(envelope.data)
            if envelope.kind == "full":
                raise ApiError(f"The call is at its limit of {MAX_SIDEBANDS} sidebands.", "limit_exceeded")

    async def _stay_attached(self, record: CallRecord, name: str) -> None:
        """Keeps telling the call's process that this sideband is there.

        Returns once the call's record has been missing twice, since a Redis that restarts loses it for a moment.
        """
        misses = 0
        while misses < 2:
            await asyncio.sleep(self._lease_s / _RENEWALS_PER_LEASE)
            with suppress(BrokerError):
                misses = 0 if await self._broker.get(_key(record.id)) else misses + 1
                await self._send(record.api, _Envelope("attach", record.id, name, self.api))

    async def _renew(self, hosted: _Hosted) -> None:
        """Keeps a call's record from lapsing, and drops the sidebands that have gone quiet."""
        while True:
            await asyncio.sleep(self._lease_s / _RENEWALS_PER_LEASE)
            with suppress(BrokerError):
                await self._announce(self._calls.get(hosted.record.id, hosted).record, self._lease_s)
                for name, attachment in list(hosted.sidebands.items()):
                    if time.monotonic() - attachment.seen_at > 2 * self._lease_s:
                        hosted.detach(name)

    @contextmanager
    def _listening(self) -> Iterator[None]:
        """Reads this process's inbox for as long as any call or sideband needs it."""
        if self._reading is None:
            self._reading = asyncio.create_task(self._read())
        try:
            yield
        finally:
            if self._reading and not self._calls and not self._joined:
                self._reading.cancel()
                self._reading = None

    async def _read(self) -> None:
        while True:
            try:
                for message in await self._broker.receive(_inbox(self.api), 1):
                    self._dispatch(msgspec.msgpack.decode(message, type=_Envelope))
            except BrokerError:
                await asyncio.sleep(0.5)
            except Exception:
                logger.exception("A sideband's message could not be handled.")

    def _dispatch(self, envelope: _Envelope) -> None:
        """Passes a message from the inbox to the call or the sideband that it is for."""
        hosted = self._calls.get(envelope.call)
        call = hosted.call if hosted else None
        if envelope.kind in ("event", "full", "closed", "done"):
            if envelope.sideband in self._joined:
                self._joined[envelope.sideband].put_nowait(envelope)
        elif hosted and (envelope.kind in ("accept", "reject", "refer") or (envelope.kind == "hangup" and not call)):
            self._start(self._run_control(hosted, envelope))
        elif hosted and call and envelope.kind == "attach":
            self._attach(hosted, call, envelope.sideband, envelope.api)
        elif hosted and envelope.kind == "detach":
            hosted.detach(envelope.sideband)
        elif call and envelope.kind == "hangup":
            call.end("close_requested")
        elif hosted and call and envelope.sideband in hosted.sidebands:
            call.receive(envelope.data, Sender(models=envelope.models))

    async def _run_control(self, hosted: _Hosted, envelope: _Envelope) -> None:
        """Carries out a control request on a SIP call, and answers the process that sent it."""
        answer = _Envelope("done", "", envelope.sideband)
        try:
            if hosted.control is None:
                raise ApiError(f"Only a SIP call takes `{envelope.kind}`.", "unsupported_parameter")
            await hosted.control(envelope.kind, envelope.data)
        except ApiError as error:
            answer.data = msgspec.json.encode([error.message, error.code, error.status, error.param])
        if envelope.api:
            with suppress(BrokerError):
                await self._send(envelope.api, answer)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._forwarding.add(task := asyncio.create_task(work))
        task.add_done_callback(self._forwarding.discard)

    def _attach(self, hosted: _Hosted, call: Call, name: str, api: str) -> None:
        """Adds a sideband to a call if there is room, or notes that it is still there."""
        if name in hosted.sidebands:
            hosted.sidebands[name].seen_at = time.monotonic()
            return
        attachment, has_room = _Attachment(api, time.monotonic()), len(hosted.sidebands) < MAX_SIDEBANDS
        if has_room:
            hosted.sidebands[name] = attachment
            call.copies.add(attachment.put)
        attachment.unsent.put_nowait(call.outbox.encode(call.dialect.greeting()) if has_room else None)
        self._start(self._forward(attachment, _Envelope("closed" if has_room else "full", "", name)))

    async def _forward(self, attachment: _Attachment, last: _Envelope) -> None:
        """Sends a sideband's events to its process in batches, and `last` at the end.

        They are lost while the broker is away.
        """
        messages: list[bytes | None] = []
        while None not in messages:
            messages = [await attachment.unsent.get()]
            messages += [attachment.unsent.get_nowait() for _ in range(attachment.unsent.qsize())]
            batch = [last if data is None else _Envelope("event", "", last.sideband, data=data) for data in messages]
            with suppress(BrokerError):
                await self._send(attachment.api, *batch)

    async def _announce(self, record: CallRecord, ttl_s: float) -> None:
        await self._broker.put(_key(record.id), msgspec.msgpack.encode(record), ttl_s)

    async def _send(self, api: str, *envelopes: _Envelope) -> None:
        await self._broker.send(_inbox(api), *map(msgspec.msgpack.encode, envelopes))


def _key(call_id: str) -> str:
    return f"call:{call_id}"


def _inbox(api: str) -> str:
    return f"sidebands:{api}"
