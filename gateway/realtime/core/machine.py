"""The state machine of a call. Every change of state is a command given to `Machine.handle`."""

from collections import deque
from collections.abc import Callable
from typing import cast

from gateway.errors import ApiError
from gateway.media.pcm import seconds_of
from gateway.realtime.core import commands, events
from gateway.realtime.core.conversation import Conversation
from gateway.realtime.core.items import MessageItem, Turn, Utterance
from gateway.realtime.core.playback import BYTES_PER_MS, Playback
from gateway.realtime.core.ports import Listener, Responder, TurnEnded
from gateway.realtime.core.response import CancelReason, Response
from gateway.realtime.core.session import Session

MAX_OUT_OF_BAND = 8

_MAX_QUEUED = 1000
# Keys are entered by "#", or by a pause this long.
_KEY_PAUSE_S = 2
_MAX_KEYS = 64
# A "yes" this near the end of a reply is an answer to it.
_REPLY_ENDING_S = 0.3
# These come many times a second, and do not change what a reply would be made from.
_STREAMED = (commands.AppendAudio, commands.Write, commands.Play, commands.Recognized, commands.Tick)


class Machine:
    """Decides when the assistant speaks and stops. At most one response is in the conversation at a time."""

    def __init__(
        self,
        session: Session,
        listener: Listener,
        responder_for: Callable[[Session], Responder],
        emit: events.Emit,
        *,
        plays: bool,
    ) -> None:
        """`plays` says whether the server plays the replies. If not, the client does."""
        self.session, self.listener = session, listener
        self.conversation = Conversation(emit)
        self.playback = Playback(emit) if plays else None
        self._responder_for, self.responder, self._emit = responder_for, responder_for(session), emit
        self._responses: dict[str, Response] = {}
        self._latest: Response | None = None
        """The latest response in the conversation, even if it has ended."""
        self._latest_was_queued = False
        self._queued: deque[commands.Respond] = deque(maxlen=_MAX_QUEUED)
        self._keys, self._keys_at = "", cast(float | None, None)
        """The keys pressed so far, and when they count as entered."""
        self._unanswered: Turn | None = None
        self._caller_speaks = self._answer_is_due = self._awaits_caller = False
        self._now = self._plays_until = self._idle_from = 0.0

    @property
    def wake_at(self) -> float | None:
        """When it next needs a `Tick`."""
        return min((at for at in (self.listener.wake_at, self._idle_at, self._keys_at) if at is not None), default=None)

    def handle(self, command: commands.Command, now: float) -> None:
        """Applies one command, and starts whatever that makes due.

        Raises an `ApiError`, having changed nothing, if the command is refused.
        """
        self._now, paused = now, self.listener.paused
        self._apply(command)
        if not isinstance(command, commands.WrapUp | commands.End):
            for said in self.conversation.report_transcripts():
                self._review_queue(said)
            self._start_what_is_due()
            if self.listener.paused is not paused or not isinstance(command, _STREAMED):
                self._speculate()

    def check_room(self, request: commands.Respond) -> None:
        """Raises if no such response can be started now."""
        if request.in_band and self._active and not self.responder.hand_over():
            message = f"The conversation already has an active response, {self._latest_id}. Wait for it or cancel it."
            raise ApiError(message, "conversation_already_has_active_response")
        if not request.in_band and len(self._responses) - bool(self._active) >= MAX_OUT_OF_BAND:
            message = f"The call is at its limit of {MAX_OUT_OF_BAND} out-of-band responses at once."
            raise ApiError(message, "rate_limit_exceeded", status=429)

    def _apply(self, command: commands.Command) -> None:
        """Makes the change that one command asks for."""
        conversation = self.conversation
        match command:
            case commands.Play(size_bytes) if self.playback:
                self.playback.play(size_bytes)
            case commands.AppendAudio():
                self.responder.hear(command.wideband)
                self._listen(command)
                conversation.make_room(self.listener.buffered_bytes)
            case commands.Write(response_id) if response := self._responses.get(response_id):
                response.write(command)
                if command.pcm and response is self._active:
                    self._plays_until = max(self._plays_until, self._now) + seconds_of(command.pcm)
            case commands.Finish(response_id, result) if response := self._responses.get(response_id):
                response.finish(result)
                self._forget(response)
            case commands.Commit():
                self.responder.hear(b"", is_last=True)
                self._listen(command)
            case commands.ClearInput() | commands.Recognized():
                self._listen(command)
            case commands.PressKey(key):
                self._emit(events.KeyPressed(key))
                self._keys, self._keys_at = self._keys + key, self._now + _KEY_PAUSE_S
                if self.session.interrupts:
                    self._stop_speaking("turn_detected")
                if key == "#" or len(self._keys) >= _MAX_KEYS:
                    self._enter_keys()
            case commands.Tick():
                self._listen(command)
                if self._keys_at is not None and self._keys_at <= self._now:
                    self._enter_keys()
                if (idle_at := self._idle_at) is not None and idle_at <= self._now:
                    self._awaits_caller = False
                    self._react(self.listener.time_out(self.session.idle_timeout_ms or 0, self._now))
            case commands.Configure(session):
                self._configure(session)
            case commands.AddItem(item, previous_id):
                index = conversation.insertion_index(item.id, previous_id, self.listener.item_id)
                conversation.add(item, index, self.session)
            case commands.RetrieveItem(item_id):
                self._emit(events.ItemRetrieved(conversation.find(item_id, "item_retrieve_invalid_item_id")))
            case commands.DeleteItem(item_id):
                conversation.delete(item_id)
            case commands.Truncate(item_id, audio_end_ms):
                conversation.truncate(item_id, audio_end_ms)
            case commands.Respond(when_idle=True):
                self._queued.append(command)
            case commands.Respond():
                self._respond(command)
            case commands.Cancel(response_id):
                if not (response := self._responses.get(response_id or self._latest_id)):
                    raise ApiError("Cancellation failed: no such response is active.", "response_cancel_not_active")
                self._cancel(response, "client_cancelled")
            case commands.ClearOutput():
                if not self._stop_speaking("client_cancelled"):
                    self._emit(events.PlaybackChanged(self._latest_id, "cleared"))
            case commands.WrapUp():
                self._stop_speaking(None)
                if self._caller_speaks:
                    self._listen(commands.Commit())
                if self._keys:
                    self._enter_keys()
            case commands.End(reason, error):
                self._close_responder()
                self._listen(command)
                self._emit(events.Ended(reason, error))
                self._latest = self._unanswered = None
                conversation.items.clear()
                conversation.transcribing.clear()

    @property
    def _latest_id(self) -> str:
        return self._latest.id if self._latest else ""

    @property
    def _active(self) -> Response | None:
        """The response in the conversation that is still being made, if any."""
        return self._responses.get(self._latest_id)

    @property
    def _idle_at(self) -> float | None:
        """When the idle timeout falls due, or None if it is not running."""
        timeout_ms = self.session.idle_timeout_ms
        if timeout_ms is None or not self._awaits_caller or self._active or self._caller_speaks or self._keys:
            return None
        return max(self._plays_until, self.listener.spoke_at, self._idle_from) + timeout_ms / 1000

    def _configure(self, session: Session) -> None:
        """Takes a new session, and changes the responder if its kind has changed."""
        before, self.session = self.session, session
        if before.idle_timeout_ms is None:
            self._idle_from = self._now
        self._emit(events.Configured(session))
        self._listen(commands.Configure(session))
        if session.kind == before.kind:
            self.responder.configure(session)
        else:
            self._close_responder()
            self.responder = self._responder_for(session)

    def _close_responder(self) -> None:
        for response in list(self._responses.values()):
            self._cancel(response, None)
        self.responder.close()

    def _listen(self, command: commands.Command) -> None:
        """Gives the listener a command, and acts on what it heard."""
        over_reply = self._plays_until > self._now + (0 if self._active else _REPLY_ENDING_S)
        self._react(self.listener.handle(command, self._now, over_reply=over_reply))

    def _react(self, heard: list[events.Event | TurnEnded]) -> None:
        """Acts on the listener's events: the caller's speech interrupts a reply, and a turn's end may start one."""
        for event in heard:
            if isinstance(event, TurnEnded):
                self._end_turn(event)
                continue
            # Clients stop their playback when they are told of speech.
            if self.session.takes_turns or not isinstance(event, events.SpeechStarted | events.SpeechStopped):
                self._emit(event)
            if isinstance(event, events.SpeechStopped):
                self._caller_speaks = False
            elif isinstance(event, events.SpeechStarted):
                self._caller_speaks, self._answer_is_due = True, False
                if self.session.interrupts:
                    self._stop_speaking("turn_detected")
                if self.session.answers_turns and not self._active:
                    self.responder.prefill(self.session, self.conversation.items)

    def _end_turn(self, ended: TurnEnded) -> None:
        """Adds the caller's finished turn to the conversation, and answers it if the session does."""
        items = self.conversation.items
        self._emit(events.InputCommitted(ended.item_id, items[-1].id if items else None))
        item = MessageItem("user", [ended.turn.utterance], ended.item_id, idle=ended.idle)
        self.conversation.add(item, len(items), self.session)
        self._unanswered = None if ended.idle else ended.turn
        if self.session.answers_turns and not ended.by_hand and not (ended.idle and self.session.kind == "reading"):
            # A response that began while the caller spoke gives way now.
            if self.session.interrupts:
                self._stop_speaking("turn_detected")
            self._answer_is_due = True
            self._start_what_is_due()

    def _enter_keys(self) -> None:
        """Adds the keys that were pressed to the conversation, as a message from the caller."""
        text, self._keys, self._keys_at = f"I pressed these keys: {' '.join(self._keys)}", "", None
        self.conversation.add(MessageItem("user", [text]), len(self.conversation.items), self.session)
        self._emit(events.KeysEntered(text))
        self._answer_is_due |= self.session.answers_turns

    def _review_queue(self, said: Utterance) -> None:
        """Lets the queue give way to the caller's words. If there were none, what they cut off goes on."""
        if said.has_words:
            self._queued = deque((each for each in self._queued if not each.gives_way), _MAX_QUEUED)
        elif self._latest and self._latest.text.interrupted_s is not None and self._latest_was_queued:
            self._latest_was_queued = False
            self._queued.appendleft(commands.Resume(when_idle=True, gives_way=True))

    def _start_what_is_due(self) -> None:
        """Starts the answer to the last turn, or else the next queued response, once nobody is speaking."""
        while not (self._active or self._caller_speaks or self._keys):
            if not self._answer_is_due and (not self._queued or self.conversation.transcribing):
                return
            request = None if self._answer_is_due else self._queued.popleft()
            self._answer_is_due = False
            try:
                if request or self.session.answers_turns:
                    self._respond(request)
            except ApiError as error:
                self._emit(events.Refused(error))

    def _speculate(self) -> None:
        """Has the responder begin its answer during a pause that may end the turn, or drop one that it began."""
        paused, items = self.listener.paused, None
        if paused and self._caller_speaks and self.session.answers_turns and not self._active:
            items = [*self.conversation.items, MessageItem("user", [paused])]
        self.responder.speculate(self.session, items)

    def _respond(self, request: commands.Respond | None) -> None:
        """Starts a response. With no `request`, it answers the turn that has just ended."""
        asked = request or commands.Respond()
        session, turn = asked.session or self.session, None
        session.check_can_respond()
        self.check_room(asked)
        if asked.in_band and (active := self._active) and (done := self.responder.hand_over()):
            self._apply(commands.Finish(active.id, done))
        # Half a second is far below any client's limit on messages. Words are played a tenth of a second at a time.
        piece_bytes = (100 if self.playback else 500) * BYTES_PER_MS
        conversation = self.conversation if asked.in_band else None
        response = Response(self._output, session, conversation, asked.metadata, piece_bytes)
        self._responses[response.id] = response
        if asked.in_band:
            self._latest, self._latest_was_queued = response, asked.when_idle
        if asked.in_band and asked.items is None:
            turn, self._unanswered = self._unanswered, None
        self._emit(events.ResponseStarted(response))
        self.responder.respond(response, request, self.conversation.items if asked.items is None else asked.items, turn)

    def _output(self, event: events.Event) -> None:
        """Passes on a response's event, and gives its audio to the playback if the server plays it."""
        if self.playback and isinstance(event, events.OutputDone):
            self.playback.complete(event.item.id)
        self._emit(event)
        is_speech = isinstance(event, events.OutputDelta) and isinstance(event.item, MessageItem)
        if self.playback and is_speech and isinstance(event, events.OutputDelta) and event.response.is_spoken:
            self.playback.add(event.response.id, event.item.id, event.delta)

    def _stop_speaking(self, reason: CancelReason | None) -> bool:
        """Cancels the reply, and keeps only the words that the server had played. Returns whether it was playing."""
        if (latest := self._latest) and reason == "turn_detected" and (self._active or self._plays_until > self._now):
            latest.text.interrupted_s = latest.text.audio_s - max(0.0, self._plays_until - self._now)
        self._emit(events.Interrupted())
        if self._active:
            self._cancel(self._active, reason)
        self._plays_until = min(self._plays_until, self._now)
        heard_ms = self.playback.clear() if self.playback else {}
        for item in self.conversation.items if heard_ms else ():
            if item.id in heard_ms:
                self.conversation.truncate(item.id, heard_ms[item.id])
        return bool(heard_ms)

    def _cancel(self, response: Response, reason: CancelReason | None) -> None:
        if response is self._active:
            self._plays_until = self._now
        self.responder.cancel(response)
        response.cancel(reason)
        self._forget(response)

    def _forget(self, response: Response) -> None:
        """Drops a response that has ended. After the conversation's own, the call waits for the caller."""
        if response is self._active:
            self._plays_until, self._awaits_caller = max(self._plays_until, self._now), True
        del self._responses[response.id]
