"""Turn-taking: when the assistant speaks, and when it stops."""

import asyncio
import time
from contextlib import suppress

from gateway.errors import ApiError
from gateway.realtime.context import CallContext
from gateway.realtime.conversation import Conversation, ItemReader
from gateway.realtime.items import Item, MessageItem, Turn
from gateway.realtime.listener import Listener
from gateway.realtime.prompts import Prompt, prefill_prompt, requested_prompt, turn_prompt
from gateway.realtime.responses import Response, SpeculativeResponse
from gateway.realtime.state import TRANSITIONS, State, Trigger
from gateway.realtime.writer import CancelReason, ResponseWriter
from gateway.wire import realtime as wire
from gateway.wire.common import Json

MAX_OUT_OF_BAND = 8

# A "yes" this near the end of a reply is an answer to it.
_REPLY_ENDING_S = 0.3


class TurnTaking:
    """Runs the state machine. At most one response is in the conversation, and those out of band change no state."""

    def __init__(self, context: CallContext, conversation: Conversation) -> None:
        self.state = State.IDLE
        self.latest_response_id = ""
        """That of the latest response in the conversation, even if it has ended."""
        self._context = context
        self._conversation = conversation
        self._listener = Listener(context, conversation)
        self._running: dict[str, tuple[Response, asyncio.Task[None]]] = {}
        self._prefill: SpeculativeResponse | None = None
        self._speculative: SpeculativeResponse | None = None
        """The answer to a turn that may not be over."""
        self._timer: asyncio.Task[None] | None = None
        self._quiet_since: float | None = None
        """When the latest response has finished playing."""

    def apply_session(self) -> None:
        self._listener.apply_session()

    async def take_input(self, event: wire.InputEvent) -> None:
        if isinstance(event, wire.Clear):
            self._listener.clear()
            return
        await self._conversation.wait_for_room()
        if isinstance(event, wire.Commit):
            self._listener.commit()
            return
        probabilities = await self._listener.append(event.pcm if isinstance(event, wire.Samples) else event.audio)
        pause = self._listener.pause
        for trigger in self._listener.detect(probabilities, over_reply=self._reply_is_playing()):
            self._react(trigger)
        self._listener.caption()
        if self._listener.pause is not pause:
            self.reconcile()

    async def create_response(self, request: Json) -> None:
        options = wire.convert_field("response", request, wire.ResponseOptions)
        session = await self._context.session.for_response(request).with_voice(self._context.request)
        self._context.sender.check_change(self._context.request, self._context.session, session)
        in_band = options.conversation == "auto"
        self._check_room(in_band)
        given = None
        if options.input is not None:
            given = await ItemReader(self._context).read_input(options.input, self._conversation)
            # Reading took time, in which a turn may have ended.
            self._check_room(in_band)
        own_instructions = session.instructions if request.get("instructions") else ""
        prompt = requested_prompt(session, self._conversation.items, given, own_instructions)
        turn = self._listener.take_turn() if in_band and given is None else None
        self._respond(self._generate(prompt), turn, options)

    def cancel_response(self, reason: CancelReason | None, response_id: str | None = None) -> bool:
        """The one in the conversation, unless another is named. False if it was not under way."""
        if (response_id := response_id or self.latest_response_id) not in self._running:
            return False
        response, task = self._running[response_id]
        task.cancel()
        response.cancel(reason)
        self._forget(response)
        return True

    def cancel_responses(self) -> None:
        for response_id in list(self._running):
            self.cancel_response(None, response_id)

    def stop_playback(self) -> bool:
        """Returns whether the server was playing a reply itself. Otherwise it is the client that stops."""
        self._quiet_since = self._quiet_since and min(self._quiet_since, time.monotonic())
        return self._conversation.stop_playback()

    def reconcile(self) -> None:
        """Brings the background work in line with the state of the call. Call it after any change."""
        if self.state in (State.LISTENING, State.OVERLAPPING) and not self._listener.speaking:
            self._move(Trigger.TURN_DROPPED)
        if self.state is State.ANSWER_DUE:
            self._answer_turn()
        self._speculate()
        self._restart_timer()

    def _move(self, trigger: Trigger) -> None:
        self.state = TRANSITIONS[self.state][trigger]

    def _react(self, trigger: Trigger) -> None:
        """To the start or the end of a turn. A response that began while the caller spoke gives way at its end."""
        if trigger is Trigger.SPEECH_STARTED:
            self._move(trigger)
            self._interrupt()
            self._start_prefill()
        elif self._context.session.answers_turns:
            self._interrupt()
            self._move(trigger)
        self.reconcile()

    def _interrupt(self) -> None:
        session = self._context.session
        if session.detection and session.detection.interrupt_response and not session.duplex:
            self.cancel_response("turn_detected")
            self.stop_playback()

    def _reply_is_playing(self) -> bool:
        running = self._running.get(self.latest_response_id)
        plays_until = running[0].plays_until if running else self._quiet_since or 0
        return plays_until > time.monotonic() + (0 if running else _REPLY_ENDING_S)

    def _check_room(self, in_band: bool) -> None:
        is_active = self.latest_response_id in self._running
        if in_band and is_active:
            message = (
                f"The conversation already has an active response, {self.latest_response_id}. Wait for it or cancel it."
            )
            raise ApiError(message, "conversation_already_has_active_response")
        if not in_band and len(self._running) - is_active >= MAX_OUT_OF_BAND:
            message = f"The call is at its limit of {MAX_OUT_OF_BAND} out-of-band responses at once."
            raise ApiError(message, "rate_limit_exceeded", status=429)

    def _answer_turn(self) -> None:
        try:
            prompt = self._turn_prompt(self._conversation.items)
        except ApiError as error:
            self._context.sink.send_error(error)
            prompt = None
        if prompt is None:
            self._move(Trigger.TURN_DROPPED)
            return
        if self._speculative and self._speculative.prompt == prompt:
            reply, self._speculative = self._speculative, None
        else:
            reply = self._generate(prompt, self._prefill)
        self._respond(reply, self._listener.take_turn(), wire.ResponseOptions())

    def _respond(self, reply: SpeculativeResponse, turn: Turn | None, options: wire.ResponseOptions) -> None:
        conversation = self._conversation if options.conversation == "auto" else None
        writer = ResponseWriter(self._context.sink, reply.prompt.session, conversation, options.metadata)
        response = Response(self._context, reply, writer, turn)
        response.begin()
        self._running[writer.id] = response, self._context.start(self._stream(response))
        if conversation:
            self.latest_response_id = writer.id
            self._move(Trigger.RESPONSE_STARTED)

    async def _stream(self, response: Response) -> None:
        await response.stream()
        self._forget(response)
        self.reconcile()

    def _forget(self, response: Response) -> None:
        self._running.pop(response.id)
        if response.id == self.latest_response_id:
            self._quiet_since = max(response.plays_until, time.monotonic())
            self._move(Trigger.RESPONSE_ENDED)

    def _generate(self, prompt: Prompt, after: SpeculativeResponse | None = None) -> SpeculativeResponse:
        reply = SpeculativeResponse(prompt)
        reply.start(self._context, after)
        return reply

    def _turn_prompt(self, items: list[Item]) -> Prompt | None:
        session = self._context.session
        return turn_prompt(session.for_response({}), items, automatic=True) if session.answers_turns else None

    def _start_prefill(self) -> None:
        session = self._context.session
        if self._prefill:
            self._prefill.discard()
        if self.state is State.LISTENING and session.answers_turns and not session.reads_only:
            with suppress(ApiError):
                if session.speculates:
                    self._prefill = self._generate(prefill_prompt(session, self._conversation.items))

    def _speculate(self) -> None:
        pause, prompt = self._listener.pause, None
        if pause and self.state is State.LISTENING:
            with suppress(ApiError):
                if self._context.session.speculates:
                    prompt = self._turn_prompt([*self._conversation.items, MessageItem("user", [pause.utterance])])
        if self._speculative and self._speculative.prompt != prompt:
            self._speculative.discard()
            self._speculative = None
        if prompt and not self._speculative:
            self._speculative = self._generate(prompt, self._prefill)

    def _restart_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        detection = self._context.session.detection
        is_idle = self.state is State.IDLE and not self._context.session.duplex
        if isinstance(detection, wire.SemanticVad) and self._listener.pause:
            self._timer = self._context.start(self._judge_pause())
        elif isinstance(detection, wire.ServerVad) and detection.idle_timeout_ms and is_idle and self._quiet_since:
            quiet_since = max(self._quiet_since, self._listener.spoke_at)
            self._timer = self._context.start(self._time_out(quiet_since, detection.idle_timeout_ms))

    async def _judge_pause(self) -> None:
        if not self._listener.tentative:
            await self._listener.wait_out_pause()
            self._react(self._listener.end_turn())
        elif await self._listener.is_backchannel() and self._reply_is_playing():
            self._listener.drop_turn()
            self.reconcile()
        else:
            self._react(self._listener.confirm_turn())

    async def _time_out(self, quiet_since: float, timeout_ms: int) -> None:
        await asyncio.sleep(quiet_since + timeout_ms / 1000 - time.monotonic())
        self._quiet_since = None
        self._listener.commit_silence(timeout_ms)
        if not self._context.session.reads_only:
            self._react(Trigger.TURN_ENDED)
