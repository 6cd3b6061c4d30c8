"""Turns the caller's audio into user items: by detecting turns, or when the client commits."""

import asyncio
import time
from dataclasses import dataclass
from typing import Protocol

from gateway.errors import ApiError
from gateway.realtime import endings
from gateway.realtime.buffer import InputBuffer, to_ms, to_samples
from gateway.realtime.conversation import Conversation
from gateway.realtime.detector import Change, TurnDetector
from gateway.realtime.items import Said
from gateway.realtime.outbox import Outbox
from gateway.realtime.scope import Scope
from gateway.realtime.session import Session
from gateway.realtime.utterance import Utterance
from gateway.wire.common import new_id
from gateway.wire.realtime import Detection, SemanticVad, ServerVad

# Work on a turn starts this far into a pause. Gaps between words are shorter.
_EARLY_MS = 96
# Each pause transcribes the whole turn again, which is only worth it while the turn is short.
_MAX_EARLY_TURN_MS = 30_000
_MIN_COMMIT_MS = 100
# How far behind the clock audio can be before the client is taken to have stopped sending.
_LATE_AUDIO_MS = 500
# How much of what precedes any speech a client can still commit by hand.
_KEPT_QUIET_MS = 30_000


class Audience(Protocol):
    def speech_started(self) -> None: ...

    def guess_changed(self) -> None:
        """`Listener.guess` has come or gone."""

    def turn_ended(self) -> None: ...


@dataclass
class _Pause:
    """A pause in which work has started, on the chance that it ends the turn."""

    speech: Utterance
    judge: asyncio.Task[None] | None = None
    wait_ms: int | None = None
    """How long it must last under `semantic_vad`, once the words are known."""


class Listener:
    def __init__(
        self, scope: Scope, outbox: Outbox, conversation: Conversation, session: Session, audience: Audience
    ) -> None:
        self.spoke_at = 0.0
        """When the caller's latest speech arrived, or was committed by hand."""
        self._scope = scope
        self._outbox = outbox
        self._conversation = conversation
        self._session = session
        self._audience = audience
        self._buffer = InputBuffer(scope.context.services)
        self._pause: _Pause | None = None
        self._restart()

    @property
    def speaking(self) -> bool:
        return self._detector.speech_start is not None

    @property
    def guess(self) -> Said | None:
        """The item that will be committed unless the caller goes on."""
        return Said("user", [self._pause.speech]) if self._pause else None

    @property
    def _detection(self) -> Detection | None:
        return self._session.settings.audio.input.turn_detection

    def configure(self, session: Session) -> None:
        before, self._session = self._session, session
        old, new = before.settings.audio.input, session.settings.audio.input
        if old.format != new.format or (old.turn_detection is None) != (new.turn_detection is None):
            self._stop_speech()
            self._restart()
        elif self._pause and (old != new or before.model != session.model):
            self._drop_pause()
            self._start_early()

    async def append(self, audio: str) -> None:
        detection = self._detection
        probabilities = await self._buffer.append(audio, detect=detection is not None)
        if detection is None:
            return
        levels = detection if isinstance(detection, ServerVad) else ServerVad()
        for probability in probabilities:
            change = self._detector.push(probability, levels.threshold)
            if change is Change.STARTED:
                self._start_speech(levels.prefix_padding_ms)
            elif change is Change.RESUMED:
                self._drop_pause()
            if self._detector.pause_start is None:
                self.spoke_at = time.monotonic() if self.speaking else self.spoke_at
            elif to_ms(self._detector.pause_samples) >= self._wait_ms(detection):
                self._end_turn()
        if not self.speaking:
            self._buffer.drop_before(self._buffer.end - to_samples(max(_KEPT_QUIET_MS, levels.prefix_padding_ms)))
        self._start_early()

    def commit(self) -> None:
        speech = self._pause.speech if self._pause else None
        if not self.speaking:
            self._restart()
        length_ms = to_ms(self._buffer.end - self._buffer.start)
        if length_ms < _MIN_COMMIT_MS and not self.speaking:
            message = f"The input buffer has {length_ms} ms of audio, and a commit needs {_MIN_COMMIT_MS} ms."
            raise ApiError(message, "input_audio_buffer_commit_empty")
        self.spoke_at = time.monotonic()
        self._stop_speech(keep=speech)
        self._restart()
        self._commit(self._buffer.end, speech)

    def commit_silence(self, length_ms: int) -> None:
        """For the idle timeout."""
        end = self._buffer.end
        self._buffer.drop_before(end - to_samples(length_ms))
        span = {"audio_start_ms": to_ms(self._buffer.start), "audio_end_ms": to_ms(end)}
        self._send("timeout_triggered", **span)
        self._commit(end, None, idle=True)

    def clear(self) -> None:
        self._stop_speech()
        self._restart()
        self._buffer.drop_before(self._buffer.end)
        self._conversation.next_turn_id = new_id("item_")
        self._outbox.send("input_audio_buffer.cleared")

    def _send(self, kind: str, **fields: int) -> None:
        self._outbox.send(f"input_audio_buffer.{kind}", item_id=self._conversation.next_turn_id, **fields)

    def _restart(self) -> None:
        self._buffer.restart(self._session.settings.audio.input.format)
        self._detector = TurnDetector(self._buffer.end)

    def _start_speech(self, padding_ms: int) -> None:
        self._buffer.drop_before((self._detector.speech_start or 0) - to_samples(padding_ms))
        start_ms = to_ms(self._buffer.start)
        self._send("speech_started", audio_start_ms=start_ms)
        self._audience.speech_started()

    def _stop_speech(self, keep: Utterance | None = None) -> None:
        if self.speaking:
            end_ms = to_ms(self._detector.position)
            self._send("speech_stopped", audio_end_ms=end_ms)
        self._detector.end()
        pause, self._pause = self._pause, None
        if pause:
            _let_go(pause, keep)

    def _wait_ms(self, detection: Detection) -> int:
        if isinstance(detection, ServerVad):
            return detection.silence_duration_ms
        if self._pause and self._pause.wait_ms:
            return self._pause.wait_ms
        return endings.longest_wait_ms(detection)

    def _start_early(self) -> None:
        detection, pause_ms = self._detection, to_ms(self._detector.pause_samples)
        if self._pause or pause_ms < _EARLY_MS:
            return
        is_short = to_ms(self._detector.position - self._buffer.start) <= _MAX_EARLY_TURN_MS
        if is_short or (isinstance(detection, SemanticVad) and pause_ms >= endings.shortest_wait_ms(detection)):
            self._pause = pause = _Pause(Utterance(self._scope, self._session, self._buffer.copy(self._buffer.end)))
            if isinstance(detection, SemanticVad):
                pause.judge = self._scope.start(self._judge(pause, detection))
            self._audience.guess_changed()

    async def _judge(self, pause: _Pause, detection: SemanticVad) -> None:
        """Also ends the turn by the clock, since a client may stop sending once it has sent an ordinary pause."""
        pause.wait_ms = endings.wait_ms(detection, await pause.speech.words())
        if (left_ms := pause.wait_ms - to_ms(self._detector.pause_samples)) > 0:
            await asyncio.sleep((left_ms + _LATE_AUDIO_MS) / 1000)
        pause.judge = None
        self._end_turn()

    def _drop_pause(self) -> None:
        pause, self._pause = self._pause, None
        if pause:
            self._audience.guess_changed()
            _let_go(pause, None)

    def _end_turn(self) -> None:
        speech = self._pause.speech if self._pause else None
        self._stop_speech(keep=speech)
        self._commit(self._detector.position, speech)
        self._audience.turn_ended()

    def _commit(self, end: int, speech: Utterance | None, *, idle: bool = False) -> None:
        speech = speech or Utterance(self._scope, self._session, self._buffer.copy(end))
        self._buffer.drop_before(end)
        self._conversation.commit(speech, self._session, idle=idle)


def _let_go(pause: _Pause, keep: Utterance | None) -> None:
    if pause.judge:
        pause.judge.cancel()
    if pause.speech is not keep:
        pause.speech.abandon()
