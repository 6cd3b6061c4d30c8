"""Divides the caller's audio into turns: where it detects their ends, or where the client commits.

Positions count 16 kHz samples from the start of the call, so a recording is divided as live speech would be.
"""

from functools import partial

from gateway.errors import ApiError
from gateway.ids import new_id
from gateway.media.pcm import from_pcm16
from gateway.media.smart_turn import HEARD_SAMPLES
from gateway.media.vad import FRAME_SAMPLES, RATE
from gateway.realtime.core import commands, events
from gateway.realtime.core.items import Turn, Utterance
from gateway.realtime.core.ports import TurnEnded
from gateway.realtime.core.session import Session, TurnDetection
from gateway.realtime.turns import endings
from gateway.realtime.turns.captions import Captions
from gateway.realtime.turns.recognizer import Recognizer

_SAMPLES_PER_MS = RATE // 1000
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
# Audio that is later than this has stopped, and counts as silence. In mid-word, a network's stall is likelier than a
# mute, so the wait is longer.
_LATE_IN_PAUSE_MS = 500
_LATE_IN_SPEECH_MS = 1000
# How much of what precedes any speech a client can still commit by hand.
_KEPT_QUIET_MS = 30_000


class TurnListener:
    """Buffers the caller's audio, and finds where each turn starts and ends.

    Like the core, it never waits: the recognizer does its slow work.
    """

    def __init__(self, session: Session, recognizer: Recognizer) -> None:
        self.item_id = new_id("item_")
        self.spoke_at = self._heard_at = self._now = 0.0
        self.paused: Utterance | None = None
        self._session, self._recognizer = session, recognizer
        self._speaking = False
        """Whether a turn is under way, its pauses included."""
        self._tentative = False
        """Whether that turn may be a mere "mm-hm" over a reply, so that nobody has been told of it yet."""
        self._judged: Utterance | None = None
        self._pcm = bytearray()
        """The audio that has not been committed, from `_start` on."""
        self._start = 0
        self._position = 0
        """Where the last frame that was judged ended."""
        self._speech_start = self._speech_frames = self._pause_frames = 0
        self._captions = Captions()
        self._events: list[events.Event | TurnEnded] = []

    @property
    def buffered_bytes(self) -> int:
        return len(self._pcm)

    @property
    def wake_at(self) -> float | None:
        """When the turn moves on if no more audio comes."""
        detection = self._session.detection
        if not (self._speaking and detection):
            return None
        late_ms = _LATE_IN_PAUSE_MS if self._pause_frames else _LATE_IN_SPEECH_MS
        left_ms = max(0, self._wait_ms(detection) - self._pause_ms) if self.paused else 0
        return self._heard_at + (late_ms + left_ms) / 1000

    def handle(self, command: commands.Command, now: float, *, over_reply: bool) -> list[events.Event | TurnEnded]:
        self._now, self._events = now, []
        match command:
            case commands.AppendAudio():
                self._append(command, over_reply)
            case commands.Commit():
                self._commit_by_hand()
            case commands.ClearInput() | commands.End():
                self._drop_turn()
                self._drop_before(self._end)
                self.item_id = new_id("item_")
                self._events += [events.InputCleared()] if isinstance(command, commands.ClearInput) else []
            case commands.Configure(session):
                self._configure(session)
            case commands.Tick() if (wake_at := self.wake_at) is not None and wake_at <= now:
                if not self.paused:
                    self.paused = self._recognizer.start(self._session, bytes(self._pcm), self._captions.sent)
                else:
                    self._end_turn()
        detection = self._session.detection
        if detection and detection.type == "semantic_vad" and self.paused and self.paused.done.is_set():
            self._judge_pause(self.paused, detection, over_reply)
        return self._events

    def time_out(self, length_ms: int, now: float) -> list[events.Event | TurnEnded]:
        self._now, self._events = now, []
        self._drop_turn()
        self._drop_before(self._end - length_ms * _SAMPLES_PER_MS)
        span_ms = self._start // _SAMPLES_PER_MS, self._end // _SAMPLES_PER_MS
        self._events.append(events.IdleTimedOut(self.item_id, *span_ms))
        self._commit(self._end, idle=True)
        return self._events

    @property
    def _end(self) -> int:
        """The position of the end of the buffered audio."""
        return self._start + len(self._pcm) // 2

    @property
    def _pause_ms(self) -> int:
        return self._pause_frames * FRAME_SAMPLES // _SAMPLES_PER_MS

    def _configure(self, session: Session) -> None:
        """Takes a new session, and drops the turn or the pause that its changes make stale."""
        old, new, self._session = self._session, session, session
        if (old.settings.input_format, not old.detection) != (new.settings.input_format, not new.detection):
            self._drop_turn()
        elif (old.detection, old.transcription, old.model) != (new.detection, new.transcription, new.model):
            self._drop_pause()
            self._speculate()

    def _append(self, audio: commands.AppendAudio, over_reply: bool) -> None:
        """Buffers more audio, follows the speech in it, and updates the captions."""
        self._pcm += audio.pcm
        self._heard_at, detection = self._now, self._session.detection
        if detection and audio.speech:
            self._position = self._end - audio.unjudged_samples - FRAME_SAMPLES * len(audio.speech)
            for probability in audio.speech:
                self._hear_frame(probability, detection, over_reply)
            if not self._speaking:
                self._drop_before(self._end - max(_KEPT_QUIET_MS, detection.prefix_padding_ms) * _SAMPLES_PER_MS)
            self._speculate()
        # Not in a pause, whose transcript has been started from the captions as they stand.
        is_heard = not detection or (self._speaking and not self._tentative and not self.paused)
        if self._session.transcription and is_heard:
            start_pass = partial(self._recognizer.caption, self._session)
            if text := self._captions.update(self._pcm, self._now, start_pass):
                self._events.append(events.TranscriptDelta(self.item_id, 0, text))

    def _hear_frame(self, probability: float, detection: TurnDetection, over_reply: bool) -> None:
        """Takes one frame's probability of speech, which may start a turn, lengthen a pause, or end the turn."""
        self._position += FRAME_SAMPLES
        threshold = detection.threshold
        if probability >= threshold:
            self._speech_frames, self._pause_frames = self._speech_frames + 1, 0
        else:
            self._speech_frames = 0
            if self._speaking and (self._pause_frames or probability < max(threshold - _HYSTERESIS, threshold / 2)):
                self._pause_frames += 1
        if not self._speaking and self._speech_frames >= _MIN_SPEECH_FRAMES:
            self._speaking = self._tentative = True
            self._speech_start = self._position - self._speech_frames * FRAME_SAMPLES
            self._drop_before(self._speech_start - detection.prefix_padding_ms * _SAMPLES_PER_MS)
        if self._tentative and not (over_reply and self._may_be_backchannel(detection)):
            self._confirm_turn()
        if self._speaking and not self._pause_frames:
            self.spoke_at = self._now
            self._drop_pause()
        elif self._speaking and self._pause_ms >= self._wait_ms(detection):
            self._end_turn()

    def _may_be_backchannel(self, detection: TurnDetection) -> bool:
        """Whether the speech so far is short enough to be a mere "mm-hm"."""
        speech_ms = (self._position - self._speech_start) // _SAMPLES_PER_MS - self._pause_ms
        is_short = speech_ms < _LONGEST_BACKCHANNEL_MS and self._pause_ms < self._wait_ms(detection)
        return is_short and detection.type == "semantic_vad"

    def _wait_ms(self, detection: TurnDetection) -> int:
        """How long the present pause must last to end the turn."""
        if detection.type == "server_vad":
            return detection.silence_duration_ms
        return (self.paused and self.paused.wait_ms) or endings.longest_wait_ms(detection)

    def _speculate(self) -> None:
        """Starts to transcribe the turn once it has paused, on the chance that the pause ends it."""
        detection = self._session.detection
        if self.paused or not detection or not self._pause_frames:
            return
        if self._pause_ms < _SPECULATE_AFTER_MS and not self._has_died_away():
            return
        is_short = self._position - self._start <= _MAX_SPECULATIVE_TURN_MS * _SAMPLES_PER_MS
        if is_short or (detection.type == "semantic_vad" and self._pause_ms >= endings.shortest_wait_ms(detection)):
            self.paused = self._recognizer.start(self._session, bytes(self._pcm), self._captions.sent)

    def _has_died_away(self) -> bool:
        """Whether the last frame is very quiet beside the last second."""
        levels = abs(from_pcm16(self._pcm[-2 * RATE :]))
        return bool(levels[-FRAME_SAMPLES:].max() <= _QUIET_SHARE * levels.max())

    def _judge_pause(self, said: Utterance, detection: TurnDetection, over_reply: bool) -> None:
        """Decides, from the turn's words, whether it is a mere backchannel, and whether it is over."""
        if self._tentative and over_reply and not said.error and endings.is_backchannel(said.transcript or ""):
            return self._drop_turn()
        if self._tentative:
            self._confirm_turn()
        if self._judged is not said:
            end = 2 * (self._position - self._start - max(0, self._pause_ms - _JUDGED_PAUSE_MS) * _SAMPLES_PER_MS)
            self._judged = said
            self._recognizer.judge(said, detection, bytes(self._pcm[max(0, end - 2 * HEARD_SAMPLES) : end]))
        elif self._pause_ms >= self._wait_ms(detection):
            self._end_turn()
        return None

    def _confirm_turn(self) -> None:
        """Announces that the caller has started to speak."""
        self._tentative = False
        self._events.append(events.SpeechStarted(self.item_id, self._start // _SAMPLES_PER_MS))

    def _end_turn(self, *, by_hand: bool = False) -> None:
        if self._tentative and not by_hand:
            self._confirm_turn()
        said, self.paused = self.paused, None
        self._drop_turn()
        self._commit(self._end if by_hand else self._position, said, by_hand=by_hand)

    def _drop_turn(self) -> None:
        """Stops following the turn under way, without committing it."""
        if self._speaking and not self._tentative:
            self._events.append(events.SpeechStopped(self.item_id, self._position // _SAMPLES_PER_MS))
        self._speaking = self._tentative = False
        self._speech_frames = self._pause_frames = 0
        self._drop_pause()

    def _drop_pause(self) -> None:
        """Cancels the transcription that a pause had started."""
        if self.paused:
            self._recognizer.cancel(self.paused)
        self.paused = self._judged = None

    def _commit_by_hand(self) -> None:
        length_ms = (self._end - self._start) // _SAMPLES_PER_MS
        if length_ms < _MIN_COMMIT_MS and not self._speaking and self._session.finds_turns:
            message = f"The input buffer has {length_ms} ms of audio, and a commit needs {_MIN_COMMIT_MS} ms."
            raise ApiError(message, "input_audio_buffer_commit_empty")
        self.spoke_at = self._now
        self._end_turn(by_hand=True)

    def _commit(self, end: int, said: Utterance | None = None, *, by_hand: bool = False, idle: bool = False) -> None:
        """Makes the audio up to `end` a turn, and starts to transcribe it unless that has been `said` already."""
        # The buffer itself is handed over, since it may be half of all that the call may hold.
        pcm, size_bytes = self._pcm, 2 * max(0, end - self._start)
        self._pcm, self._start = pcm[size_bytes:], max(end, self._start)
        del pcm[size_bytes:]
        said = said or self._recognizer.start(self._session, pcm, self._captions.sent)
        self._events.append(TurnEnded(self.item_id, Turn(said, self.spoke_at, self._now), by_hand, idle))
        self.item_id = new_id("item_")
        self._end_captions()

    def _drop_before(self, position: int) -> None:
        """Discards the buffered audio before that position."""
        if position > self._start:
            del self._pcm[: 2 * (position - self._start)]
            self._start = position
            if self._captions.sent.text:  # They were for audio that is now gone, so the next turn is another item.
                self.item_id = new_id("item_")
            self._end_captions()

    def _end_captions(self) -> None:
        self._captions.cancel()
        self._captions = Captions()
