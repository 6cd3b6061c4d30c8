"""One call, from its first event to its last. Events come in through an iterator, and leave through a sink."""

import asyncio
from collections.abc import AsyncIterable
from contextlib import nullcontext, suppress
from typing import Any

from gateway.errors import ApiError
from gateway.pipelines.context import RequestContext
from gateway.realtime.context import CallContext
from gateway.realtime.conversation import Conversation, ItemReader
from gateway.realtime.duplex import Duplex
from gateway.realtime.inbox import Command
from gateway.realtime.senders import Sender
from gateway.realtime.session import Session
from gateway.realtime.sink import ClientStalled, Sink
from gateway.realtime.state import State
from gateway.realtime.turns import TurnTaking
from gateway.wire import realtime as wire
from gateway.wire.common import Json

Input = bytes | Command | wire.ClientEvent | wire.Samples
"""An event as JSON or already parsed, or audio from a media track."""

# Responses pause far below this, so only a client that asks for much and reads nothing is made to wait.
_MAX_WAITING_BYTES = 4_000_000


class Call:
    def __init__(self, request: RequestContext, session: Session, sink: Sink, endpoint: str = "realtime") -> None:
        """`endpoint` is its label in the metrics."""
        self.context = CallContext(request, session, sink)
        self._limits = request.services.config.limits
        self._sink = sink
        self._endpoint = endpoint
        self._conversation = Conversation(self.context)
        self._turns = TurnTaking(self.context, self._conversation)
        self._duplex: Duplex | None = None
        self.watch: Any = lambda *_: nullcontext()

    @property
    def state(self) -> State:
        return self._turns.state

    async def run(self, messages: AsyncIterable[Input]) -> str:
        """Returns its outcome when the messages end, the client stops reading, or it reaches its length limit."""
        metrics, outcome = self.context.services.metrics, "error"
        metrics.calls.inc()
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._sink.deliver())
                await self._converse(messages)
            outcome = self.context.outcome
        except* ClientStalled:
            outcome = "stalled"
        finally:
            metrics.calls.dec()
            metrics.requests.labels(self.context.session.label, self._endpoint, outcome).inc()
        return outcome

    async def _converse(self, messages: AsyncIterable[Input]) -> None:
        self._sink.send("session.created", session=self.context.session.describe())
        try:
            with suppress(TimeoutError):
                async with self.context.deadline as deadline:
                    deadline.reschedule(asyncio.get_running_loop().time() + self._limits.call_s)
                    self._apply_session()
                    with self.watch(self.context.request, self.context.fail):
                        async for message in messages:
                            await self._receive(message)
                            await self._sink.drain(_MAX_WAITING_BYTES)
        finally:
            self._turns.cancel_responses()
            if self._duplex:
                self._duplex.stop()
            await self.context.cancel_tasks()
        if deadline.expired():
            reason = f"The call has reached the length limit of {self._limits.call_s:g} s."
            self._sink.send_error(self.context.failure or ApiError(reason, "session_expired"))
        self._sink.close()

    async def _receive(self, message: Input) -> None:
        event, sender = None, Sender()
        if isinstance(message, Command):
            sender, message = message.sender, message.data
        self.context.sender = sender
        try:
            if sender.models is not None:
                sender.check_models(self.context.request, *self.context.session.models)
            if not isinstance(message, bytes):
                event = message
            elif len(message) <= wire.SMALL_MESSAGE_BYTES:
                event = wire.parse_event(message, self._limits)
            else:
                event = await self.context.services.decoding.run(wire.parse_event, message, self._limits)
            await self._handle(event)
        except Exception as error:
            event_id = wire.event_id(message) if isinstance(message, bytes) else None
            self._sink.send_error(self.context.explain(error), event_id)
        # Audio reports its own changes, and comes too often to look for them.
        if not isinstance(event, wire.Append | wire.Samples):
            self._turns.reconcile()
            # A flood of requests would otherwise keep other calls waiting.
            await asyncio.sleep(0)

    async def _handle(self, event: wire.ClientEvent | wire.Samples) -> None:
        match event:
            case wire.UpdateSession():
                await self._update(event.session)
            case wire.CreateItem():
                await self._conversation.wait_for_room()
                # Checked first, so that nothing is fetched or transcribed for an item that will be refused.
                self._conversation.place(event.item.id, event.previous_item_id)
                item = await ItemReader(self.context).read(event.item, "item")
                self._conversation.create(item, event.previous_item_id)
            case wire.RetrieveItem():
                self._conversation.retrieve(event.item_id)
            case wire.DeleteItem():
                self._conversation.delete(event.item_id)
            case wire.TruncateItem():
                self._conversation.truncate(event.item_id, event.audio_end_ms)
            case wire.Append() | wire.Samples() | wire.Commit() | wire.Clear():
                if self._duplex is None or await self._duplex.take_input(event):
                    await self._turns.take_input(event)
            case wire.CreateResponse():
                await (self._duplex or self._turns).create_response(event.response)
            case wire.CancelResponse():
                if not (self._duplex or self._turns).cancel_response("client_cancelled", event.response_id):
                    raise ApiError("Cancellation failed: no such response is active.", "response_cancel_not_active")
            case wire.ClearOutput():
                responder = self._duplex or self._turns
                responder.cancel_response("client_cancelled")
                if not self._turns.stop_playback():
                    self._sink.send("output_audio_buffer.cleared", response_id=responder.latest_response_id)

    async def _update(self, changes: Json) -> None:
        wanted = await self.context.session.updated(changes).with_voice(self.context.request)
        self.context.sender.check_change(self.context.request, self.context.session, wanted)
        self.context.session = self._duplex.restrict(wanted) if self._duplex else wanted
        self._sink.send("session.updated", session=self.context.session.describe())
        self._apply_session()

    def _apply_session(self) -> None:
        """Beside a duplex model, turn-taking makes no responses, and only transcribes the caller."""
        self._turns.apply_session()
        if self.context.session.duplex:
            self._turns.cancel_responses()
            self._duplex = self._duplex or Duplex(self.context, self._conversation)
            self._duplex.apply_session()
        elif self._duplex:
            self._duplex.stop()
            self._duplex = None
