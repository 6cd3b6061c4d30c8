"""Turns the caller's audio into user items: by detecting turns, or when the client commits.

Positions count 16 kHz samples from the start of the call, so a recording is divided as live speech would be.
"""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass

from gateway.errors import ApiError, about
from gateway.media.inline import decode_base64
from gateway.media.pcm import from_pcm16, to_pcm16
from gateway.media.smart_turn import HEARD_SAMPLES
from gateway.media.vad import FRAME_SAMPLES, RATE, VoiceDetector
from gateway.realtime import endings
from gateway.realtime.captions import Captions
from gateway.realtime.context import CallContext
from gateway.realtime.conversation import Conversation
from gateway.realtime.formats import InputDecoder
from gateway.realtime.items import Turn, Utterance
from gateway.realtime.session import Session
from gateway.realtime.state import Trigger
from gateway.wire.common import new_id
from gateway.wire.realtime import Detection, Pcm, SemanticVad, ServerVad

_SAMPLES_PER_MS = RATE // 1000
# A second or two of base64 audio. More is a recording, which must not hold up other calls' frames.
_LIVE_CHARS = 100_000
# Anything shorter is a click.
_MIN_SPEECH_FRAMES = 3
# Speech has to fall this far below the threshold to begin a pause.
_HYSTERESIS = 0.15
# Work on a turn starts this far into a pause. Gaps between words are shorter.
_SPECULATE_AFTER_MS = 96
# It starts at the pause's first frame if that is this quiet beside the last second, and so holds no word's soft end.
_QUIET_SHARE = 1 / 30
# Each pause transcribes the whole turn again, which is only worth it while the turn is short.
_MAX_SPECULATIVE_TURN_MS = 30_000
# The turn model was trained on turns that end with this much of the pause.
_JUDGED_PAUSE_MS = 224
# Speech over a reply that goes on for this long is an interruption, whatever its words.
_LONGEST_BACKCHANNEL_MS = 800
_MIN_COMMIT_MS = 100
# How far behind the clock audio can be before the client is taken to have stopped sending.
_LATE_AUDIO_MS = 500
# How much of what precedes any speech a client can still commit by hand.
_KEPT_QUIET_MS = 30_000


@dataclass
class Pause:
    """A pause in which transcription has started, on the chance that it ends the turn."""

    utterance: Utterance
    wait_ms: int | None = None
    """How long it must last under `semantic_vad`, once the words are known."""


class Listener:
    def __init__(self, context: CallContext, conversation: Conversation) -> None:
        self.speaking = False
        """Whether a turn is under way, its pauses included."""
        self.tentative = False
        """Whether that turn may be a mere "mm-hm" over a reply, so that nobody has been told of it yet."""
        self.pause: Pause | None = None
        self.spoke_at = 0.0
        """When the caller's latest speech arrived, or was committed by hand."""
        self._context = context
        self._conversation = conversation
        self._session = context.session
        self._pcm = bytearray()
        """The audio that has not been committed, from `_start` on."""
        self._start = 0
        self._decoder = InputDecoder(self._session.settings.audio.input.format, RATE)
        self._track = InputDecoder(Pcm(), RATE)
        self._vad = VoiceDetector()
        self._position = 0
        """Where the last frame that the VAD judged ended."""
        self._speech_start = self._speech_frames = self._pause_frames = 0
        self._unanswered: Turn | None = None
        self._captions = Captions(context)

    def apply_session(self) -> None:
        before, after = self._session, self._context.session
        if _mode(before) != _mode(after):
            self.drop_turn()
            self._session = after
            self._restart()
        elif self.pause and (before.settings.audio.input, before.model) != (after.settings.audio.input, after.model):
            self._drop_pause()
            self._session = after
            self._speculate()
        self._session = after

    async def append(self, audio: str | bytes) -> list[float]:
        """Takes base64, or 24 kHz PCM. Returns the probability of speech in each frame that it completes."""
        services = self._context.services
        if self._end - self._start > (limit_s := services.config.limits.call_s) * RATE:
            message = f"The input buffer holds more than the limit of {limit_s:g} s of audio. Commit or clear it."
            raise ApiError(message, "limit_exceeded", param="audio")
        probabilities: list[float] = []
        if isinstance(audio, str):
            with about("audio"):
                pool = services.streaming if len(audio) <= _LIVE_CHARS else services.decoding
                data, decoder = await pool.run(decode_base64, audio), self._decoder
        else:
            pool, data, decoder = services.streaming, audio, self._track
        await self._conversation.make_room(
            len(self._pcm) + len(data) * (2 if isinstance(decoder.format, Pcm) else 12) // 3
        )
        for start in range(0, len(data), _LIVE_CHARS):
            pcm, more = await pool.run(self._decode, decoder, data[start : start + _LIVE_CHARS])
            self._pcm += pcm
            probabilities += more
        return probabilities

    def detect(self, probabilities: list[float], *, over_reply: bool) -> Iterator[Trigger]:
        """Yields as each turn starts and ends."""
        if (detection := self._session.detection) is None:
            return
        levels = detection if isinstance(detection, ServerVad) else ServerVad()
        for probability in probabilities:
            self._count_frame(probability, levels.threshold)
            if not self.speaking and self._speech_frames >= _MIN_SPEECH_FRAMES:
                self._start_speech(levels.prefix_padding_ms)
            if self.tentative and not (over_reply and self._may_be_backchannel(detection)):
                yield self.confirm_turn()
            if self.speaking and not self._pause_frames:
                self.spoke_at = time.monotonic()
                self._drop_pause()
            elif self.speaking and self._pause_ms >= self._wait_ms(detection):
                yield self.end_turn()
        if not self.speaking:
            self._drop_before(self._end - max(_KEPT_QUIET_MS, levels.prefix_padding_ms) * _SAMPLES_PER_MS)
        self._speculate()

    def caption(self) -> None:
        """Not in a pause, whose transcript has been started from the captions as they stand."""
        is_heard = self._session.detection is None or (self.speaking and not self.tentative and not self.pause)
        if self._session.transcription and is_heard and (text := self._captions.update(self._pcm)):
            self._conversation.caption(text)

    async def wait_out_pause(self) -> None:
        """For `semantic_vad`. It goes by the clock, since a client may stop sending after an ordinary pause."""
        pause, detection = self.pause, self._session.detection
        assert pause and isinstance(detection, SemanticVad)
        if pause.wait_ms is None:
            words = await pause.utterance.text()
            is_in_doubt = endings.wait_ms(detection, words) < endings.longest_wait_ms(detection)
            pause.wait_ms = endings.wait_ms(detection, words, await self._sounds_finished() if is_in_doubt else None)
        if (left_ms := pause.wait_ms - self._pause_ms) > 0:
            await asyncio.sleep((left_ms + _LATE_AUDIO_MS) / 1000)

    def confirm_turn(self) -> Trigger:
        self.tentative = False
        self._send("speech_started", audio_start_ms=self._start)
        return Trigger.SPEECH_STARTED

    async def is_backchannel(self) -> bool:
        """For a tentative turn that has paused."""
        assert self.pause
        utterance = self.pause.utterance
        return endings.is_backchannel(await utterance.text()) and utterance.error is None

    def drop_turn(self) -> None:
        if self.speaking and not self.tentative:
            self._send("speech_stopped", audio_end_ms=self._position)
        self.speaking = self.tentative = False
        self._speech_frames = self._pause_frames = 0
        self._drop_pause()

    def end_turn(self) -> Trigger:
        pause, self.pause = self.pause, None
        self.drop_turn()
        self._commit(self._position, pause)
        return Trigger.TURN_ENDED

    def commit(self) -> None:
        if not self.speaking:
            self._restart()
            if (length_ms := (self._end - self._start) // _SAMPLES_PER_MS) < _MIN_COMMIT_MS:
                message = f"The input buffer has {length_ms} ms of audio, and a commit needs {_MIN_COMMIT_MS} ms."
                raise ApiError(message, "input_audio_buffer_commit_empty")
        self.spoke_at = time.monotonic()
        pause, self.pause = self.pause, None
        self.drop_turn()
        self._restart()
        self._commit(self._end, pause)

    def commit_silence(self, length_ms: int) -> None:
        """For the idle timeout."""
        self._drop_before(self._end - length_ms * _SAMPLES_PER_MS)
        self._send("timeout_triggered", audio_start_ms=self._start, audio_end_ms=self._end)
        self._commit(self._end, None, idle=True)

    def clear(self) -> None:
        self.drop_turn()
        self._restart()
        self._drop_before(self._end)
        self._conversation.next_turn_id = new_id("item_")
        self._context.sink.send("input_audio_buffer.cleared")

    def take_turn(self) -> Turn | None:
        """The latest turn, unless it has been taken already: its latency is measured once."""
        turn, self._unanswered = self._unanswered, None
        return turn

    @property
    def _end(self) -> int:
        return self._start + len(self._pcm) // 2

    @property
    def _pause_ms(self) -> int:
        return self._pause_frames * FRAME_SAMPLES // _SAMPLES_PER_MS

    def _decode(self, decoder: InputDecoder, data: bytes) -> tuple[bytes, list[float]]:
        samples = decoder.push(data)
        return to_pcm16(samples), self._vad.push(samples).tolist() if self._session.detection else []

    def _count_frame(self, probability: float, threshold: float) -> None:
        self._position += FRAME_SAMPLES
        if probability >= threshold:
            self._speech_frames, self._pause_frames = self._speech_frames + 1, 0
            return
        self._speech_frames = 0
        if self.speaking and (self._pause_frames or probability < max(threshold - _HYSTERESIS, threshold / 2)):
            self._pause_frames += 1

    def _start_speech(self, padding_ms: int) -> None:
        self.speaking = self.tentative = True
        self._speech_start = self._position - self._speech_frames * FRAME_SAMPLES
        self._drop_before(self._speech_start - padding_ms * _SAMPLES_PER_MS)

    def _may_be_backchannel(self, detection: Detection) -> bool:
        speech_ms = (self._position - self._speech_start) // _SAMPLES_PER_MS - self._pause_ms
        is_short = speech_ms < _LONGEST_BACKCHANNEL_MS and self._pause_ms < self._wait_ms(detection)
        return is_short and isinstance(detection, SemanticVad)

    async def _sounds_finished(self) -> bool | None:
        services = self._context.services
        if services.turn_model is None:
            return None
        end = 2 * (self._position - self._start - max(0, self._pause_ms - _JUDGED_PAUSE_MS) * _SAMPLES_PER_MS)
        pcm = bytes(self._pcm[max(0, end - 2 * HEARD_SAMPLES) : end])
        # It takes as long as many frames of voice detection, which must not wait behind it.
        return await services.decoding.run(services.turn_model.finished, pcm) > 0.5

    def _wait_ms(self, detection: Detection) -> int:
        if isinstance(detection, ServerVad):
            return detection.silence_duration_ms
        return (self.pause and self.pause.wait_ms) or endings.longest_wait_ms(detection)

    def _speculate(self) -> None:
        if self.pause or not self._pause_frames or (self._pause_ms < _SPECULATE_AFTER_MS and not self._has_died_away()):
            return
        detection = self._session.detection
        is_short = self._position - self._start <= _MAX_SPECULATIVE_TURN_MS * _SAMPLES_PER_MS
        if is_short or (isinstance(detection, SemanticVad) and self._pause_ms >= endings.shortest_wait_ms(detection)):
            self.pause = Pause(Utterance.start(self._context, bytes(self._pcm), self._captions.sent))

    def _has_died_away(self) -> bool:
        levels = abs(from_pcm16(bytes(self._pcm[-2 * RATE :])))
        return bool(levels[-FRAME_SAMPLES:].max() <= _QUIET_SHARE * levels.max())

    def _drop_pause(self) -> None:
        if self.pause:
            self.pause.utterance.cancel()
            self.pause = None

    def _commit(self, end: int, pause: Pause | None, *, idle: bool = False) -> None:
        pcm, size = self._pcm, 2 * (end - self._start)
        self._pcm, self._start = pcm[size:], end
        del pcm[size:]
        utterance = pause.utterance if pause else Utterance.start(self._context, pcm, self._captions.sent)
        self._end_captions()
        self._conversation.commit(utterance, idle=idle)
        self._unanswered = None if idle else Turn(utterance, self.spoke_at, time.monotonic())

    def _restart(self) -> None:
        """Takes in what the resampler still holds. Frames are then counted afresh, from the end of the buffer."""
        self._pcm += to_pcm16(self._decoder.flush())
        self._decoder = InputDecoder(self._session.settings.audio.input.format, RATE)
        self._vad = VoiceDetector()
        self._position, self._speech_frames = self._end, 0

    def _drop_before(self, position: int) -> None:
        if position > self._start:
            self._pcm[: 2 * (position - self._start)] = b""
            self._start = position
            if self._captions.sent.text:  # They were for audio that is now gone, so the next turn is another item.
                self._conversation.next_turn_id = new_id("item_")
            self._end_captions()

    def _end_captions(self) -> None:
        self._captions.cancel()
        self._captions = Captions(self._context)

    def _send(self, kind: str, **positions: int) -> None:
        """Clients stop their playback when the caller speaks, which a duplex model decides for itself."""
        if not self._session.duplex:
            times = {name: position // _SAMPLES_PER_MS for name, position in positions.items()}
            self._context.sink.send(f"input_audio_buffer.{kind}", item_id=self._conversation.next_turn_id, **times)


def _mode(session: Session) -> tuple[object, ...]:
    """The settings that cannot change in the middle of a turn."""
    duplex_mode = session.duplex and session.transcription is None
    return session.settings.audio.input.format, session.detection is None, duplex_mode
