"""Turn-taking: when the assistant speaks, and when it stops."""

import asyncio
import time
from contextlib import suppress

from gateway.errors import ApiError
from gateway.realtime.conversation import Conversation
from gateway.realtime.draft import Draft
from gateway.realtime.items import Item, ItemReader
from gateway.realtime.listener import Listener
from gateway.realtime.outbox import Outbox
from gateway.realtime.plans import Plan, plan_rehearsal, plan_request, plan_turn
from gateway.realtime.responses import Responses
from gateway.realtime.scope import Scope
from gateway.realtime.session import Session
from gateway.wire import realtime as wire
from gateway.wire.common import Json

TurnEvent = wire.Append | wire.Commit | wire.Clear | wire.CreateResponse | wire.CancelResponse | wire.ClearOutput


class TurnTaking:
    """The half of a call that depends on the model taking turns: audio in, and responses out."""

    def __init__(self, scope: Scope, outbox: Outbox, conversation: Conversation, session: Session) -> None:
        self._scope = scope
        self._outbox = outbox
        self._conversation = conversation
        self._session = session
        self._listener = Listener(scope, outbox, conversation, session, self)
        self._responses = Responses(scope, outbox, conversation, self.settle)
        self._rehearsal: Draft | None = None
        self._early: Draft | None = None
        """The reply to a turn that may not be over."""
        self._owed = False
        """Whether a turn has ended that still needs its response."""
        self._timed_speech = 0.0
        self._idle_timer: asyncio.Task[None] | None = None

    def configure(self, session: Session) -> None:
        self._session = session
        self._listener.configure(session)

    async def handle(self, event: TurnEvent) -> None:
        match event:
            case wire.Append():
                await self._conversation.room()
                await self._listener.append(event.audio)
            case wire.Commit():
                await self._conversation.room()
                self._listener.commit()
            case wire.Clear():
                self._listener.clear()
            case wire.CreateResponse():
                await self._create_response(event.response)
            case wire.CancelResponse():
                if not self._responses.cancel("client_cancelled", event.response_id):
                    raise ApiError("Cancellation failed: no such response is active.", "response_cancel_not_active")
            case wire.ClearOutput():
                self._responses.cancel("client_cancelled")
                self._outbox.send("output_audio_buffer.cleared", response_id=self._responses.latest_id)

    def settle(self) -> None:
        """Brings the background work in line with the state of the call. Call it after any change."""
        if self._owed and not self._responses.active and not self._listener.speaking:
            self._owed = False
            if self._answers_turns:
                self._answer_turn()
        self._redraft()
        self._watch_for_idleness()

    def hang_up(self) -> None:
        self._responses.cancel_all()

    def close(self) -> None:
        """Its parts refer back to it, which would leave all their audio in memory until the next full collection."""
        del self._listener, self._responses

    def speech_started(self) -> None:
        self._interrupt()
        self._rehearse()
        self.settle()

    def guess_changed(self) -> None:
        self.settle()

    def turn_ended(self) -> None:
        if self._answers_turns:
            # The client may have asked for a response while the caller was speaking.
            self._interrupt()
            self._owed = True
        self.settle()

    @property
    def _detection(self) -> wire.Detection | None:
        return self._session.settings.audio.input.turn_detection

    @property
    def _answers_turns(self) -> bool:
        return bool(self._detection and self._detection.create_response) and not self._session.transcribes_only

    def _interrupt(self) -> None:
        if self._detection and self._detection.interrupt_response:
            self._responses.cancel("turn_detected")

    async def _create_response(self, request: Json) -> None:
        options = wire.convert_field("response", request, wire.ResponseOptions)
        session = await self._session.for_response(request).with_voice(self._scope.context)
        in_band = options.conversation == "auto"
        self._responses.check_room(in_band=in_band)
        given = None if options.input is None else await self._read_input(options.input)
        # Reading took time, in which a turn may have ended.
        self._responses.check_room(in_band=in_band)
        own_instructions = session.instructions if request.get("instructions") else ""
        draft = Draft(self._scope, plan_request(session, self._conversation.items, given, own_instructions))
        speech_ended = self._untimed_speech() if in_band and given is None else None
        self._responses.start(draft, in_band=in_band, metadata=options.metadata, speech_ended=speech_ended)

    async def _read_input(self, given: list[wire.NewItem | wire.Reference]) -> list[Item]:
        reader = ItemReader(self._scope, self._session)
        return [
            self._conversation.find(each.id, "item_not_found", f"response.input[{index}].id")
            if isinstance(each, wire.Reference)
            else await reader.read(each, f"response.input[{index}]")
            for index, each in enumerate(given)
        ]

    def _answer_turn(self) -> None:
        try:
            plan = self._plan(self._conversation.items)
        except ApiError as error:
            self._outbox.send_error(error)
            return
        if self._early and self._early.plan == plan:
            draft, self._early = self._early, None
        else:
            draft = Draft(self._scope, plan, self._rehearsal)
        self._responses.start(draft, in_band=True, speech_ended=self._untimed_speech())

    def _rehearse(self) -> None:
        if self._rehearsal:
            self._rehearsal.discard()
        if self._answers_turns and not self._session.reads_only and not self._responses.active:
            with suppress(ApiError):
                self._rehearsal = Draft(self._scope, plan_rehearsal(self._session, self._conversation.items))

    def _redraft(self) -> None:
        guess, plan = self._listener.guess, None
        if guess and self._answers_turns and not self._responses.active:
            with suppress(ApiError):
                plan = self._plan([*self._conversation.items, guess])
        if self._early and self._early.plan != plan:
            self._early.discard()
            self._early = None
        if plan and not self._early:
            self._early = Draft(self._scope, plan, self._rehearsal)

    def _plan(self, items: list[Item]) -> Plan:
        return plan_turn(self._session.for_response({}), items, unasked=True)

    def _untimed_speech(self) -> float | None:
        """When the caller last spoke, unless that turn's latency has been measured."""
        previous, self._timed_speech = self._timed_speech, self._listener.spoke_at
        return None if previous == self._timed_speech else self._timed_speech

    def _watch_for_idleness(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer = None
        detection, plays_until = self._detection, self._responses.plays_until
        if not isinstance(detection, wire.ServerVad) or not detection.idle_timeout_ms or plays_until is None:
            return
        if not self._responses.active and not self._listener.speaking:
            quiet_since = max(plays_until, self._listener.spoke_at)
            self._idle_timer = self._scope.start(self._time_out(quiet_since, detection.idle_timeout_ms))

    async def _time_out(self, quiet_since: float, timeout_ms: int) -> None:
        await asyncio.sleep(quiet_since + timeout_ms / 1000 - time.monotonic())
        self._idle_timer = self._responses.plays_until = None
        self._listener.commit_silence(timeout_ms)
        if not self._session.reads_only:
            self.turn_ended()
