"""One call, from its first event to its last. It knows nothing of sockets."""

import asyncio
from collections.abc import AsyncIterable
from contextlib import suppress
from typing import Any, cast

import msgspec

from gateway.errors import ApiError
from gateway.pipelines.context import RequestContext
from gateway.realtime.conversation import Conversation
from gateway.realtime.duplex import Duplex
from gateway.realtime.items import ItemReader
from gateway.realtime.outbox import Outbox, Send, Stalled, WriteNow
from gateway.realtime.scope import Scope
from gateway.realtime.session import Session
from gateway.realtime.turns import TurnTaking
from gateway.wire import realtime as wire
from gateway.wire.common import Json
from gateway.wire.decoding import convert, decode, missing
from gateway.wire.realtime_beta import upgrade

# Little enough to parse on the event loop.
_SMALL_MESSAGE_BYTES = 1 << 15
# Responses pause far below this, so only a client that asks for much and reads nothing is made to wait.
_MAX_WAITING_BYTES = 4_000_000
_STRICTLY = msgspec.json.Decoder(wire.Append | wire.Commit)


class _Labelled(msgspec.Struct):
    event_id: str | None = None


class Call:
    def __init__(
        self, context: RequestContext, session: Session, *, beta: bool, write_now: WriteNow | None = None
    ) -> None:
        self._services = context.services
        self._limits = context.services.config.limits
        self._session = session
        self._scope = Scope(context)
        self._outbox = Outbox(beta=beta, write_now=write_now)
        self._conversation = Conversation(self._scope, self._outbox)
        self.failure: ApiError | None = None
        """Why the server ended the call before its time, if it did."""

    async def run(self, messages: AsyncIterable[bytes], send: Send) -> str:
        """Returns its outcome when the messages end, the client stops reading, or it reaches its length limit."""
        metrics, result = self._services.metrics, "error"
        metrics.calls.inc()
        try:
            async with asyncio.TaskGroup() as group:
                watching = group.create_task(self._outbox.watch(self._limits.stalled_client_s))
                group.create_task(self._outbox.deliver(send)).add_done_callback(lambda _: watching.cancel())
                await self._converse(messages)
            result = self.failure.outcome if self.failure else "ok"
        except* Stalled:
            result = "stalled"
        finally:
            metrics.calls.dec()
            metrics.requests.labels(self._session.label, "realtime", result).inc()
        return result

    async def _converse(self, messages: AsyncIterable[bytes]) -> None:
        self._outbox.send("session.created", session=self._session.describe())
        self._turns = self._new_turns()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._limits.call_s) as self._limit:
                    async for message in messages:
                        await self._receive(message)
                        await self._outbox.room(_MAX_WAITING_BYTES)
        finally:
            self._turns.hang_up()
            await self._scope.close()
            self._turns.close()
        if self._limit.expired():
            reason = f"The call has reached the length limit of {self._limits.call_s:g} s."
            self._outbox.send_error(self.failure or ApiError(reason, "session_expired"))
        self._outbox.close()

    def _new_turns(self) -> TurnTaking | Duplex:
        parts = self._scope, self._outbox, self._conversation, self._session
        return Duplex(*parts, self._fail) if self._session.duplex else TurnTaking(*parts)

    def _fail(self, error: ApiError) -> None:
        if not self._limit.expired():
            self.failure = error
            self._limit.reschedule(0)

    async def _update(self, changes: Json) -> None:
        before, wanted = self._session, self._session.updated(changes)
        wanted = await wanted.with_voice(self._scope.context)
        self._session = self._turns.restrict(wanted) if isinstance(self._turns, Duplex) else wanted
        self._outbox.send("session.updated", session=self._session.describe())
        if bool(self._session.duplex) == isinstance(self._turns, Duplex):
            self._turns.configure(self._session)
            return
        # Without detection, the old half lets go of any turn that it was working on.
        self._turns.configure(before.updated({"audio": {"input": {"turn_detection": None}}}))
        self._turns.hang_up()
        self._turns.settle()
        self._turns = self._new_turns()

    async def _receive(self, message: bytes) -> None:
        event = None
        try:
            if len(message) <= _SMALL_MESSAGE_BYTES:
                event = self._parse(message)
            else:
                event = await self._services.decoding.run(self._parse, message)
            await self._handle(event)
        except Exception as error:
            self._outbox.send_error(self._scope.explain(error), _event_id(message))
        # Audio reports its own changes, and comes too often to look for them.
        if not isinstance(event, wire.Append):
            self._turns.settle()
            # Answers are written at once, so a flood of requests would otherwise keep other calls waiting.
            await asyncio.sleep(0)

    def _parse(self, message: bytes) -> wire.ClientEvent:
        if len(message) > self._limits.realtime_message_mib * 2**20:
            reason = f"The message is larger than the limit of {self._limits.realtime_message_mib:g} MiB."
            raise ApiError(reason, "limit_exceeded")
        # Nearly every message is audio. A small, flat one is within the limits, and needs no mending unless this fails.
        if len(message) <= _SMALL_MESSAGE_BYTES and b"[" not in message and message.rfind(b"{") == 0:
            with suppress(ValueError, msgspec.MsgspecError):
                if isinstance(audio := _STRICTLY.decode(message), wire.Append):
                    return audio
        event = decode(message, Json, self._limits.json_depth)
        if not event.get("type"):
            raise missing("type")
        return convert(upgrade(event), cast(Any, wire.ClientEvent))

    async def _handle(self, event: wire.ClientEvent) -> None:
        match event:
            case wire.UpdateSession():
                await self._update(event.session)
            case wire.CreateItem():
                await self._conversation.room()
                # Checked first, so that nothing is fetched or transcribed for an item that will be refused.
                self._conversation.place(event.item.id, event.previous_item_id)
                item = await ItemReader(self._scope, self._session).read(event.item, "item")
                self._conversation.create(item, self._session, event.previous_item_id)
            case wire.RetrieveItem():
                self._conversation.retrieve(event.item_id)
            case wire.DeleteItem():
                self._conversation.delete(event.item_id)
            case wire.TruncateItem():
                self._conversation.truncate(event.item_id, event.audio_end_ms)
            case _:
                await self._turns.handle(event)


def _event_id(message: bytes) -> str | None:
    """Skips over everything else, so it is quick even for a message that was refused for its size."""
    try:
        return msgspec.json.decode(message, type=_Labelled).event_id
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return None
