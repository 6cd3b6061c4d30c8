"""Takes the echo of a call's replies out of the caller's audio, with WebRTC's canceller (AEC3).

AEC3 finds delays of up to half a second, takes a second or more to do so, and until then muffles a caller who has no
echo at all. So it runs only once the echo has been found here, and is given the replies already lined up with it.
"""

import time
from collections import deque
from contextlib import suppress

import numpy as np
from pywebrtc_audio import AudioProcessor

from gateway.media.pcm import OUTPUT_RATE, Resampler, from_pcm16

_MAX_DELAY_S = 1.2
# How much of the latest input is looked for in the replies.
_WINDOW_S = 0.25
# How long a room rings after a reply.
_TAIL_S = 0.5
# This soon after a gap, it shows whether the input is making up for it.
_BURST_S = 0.06
# AEC3 is given each sound this long before its echo.
_LEAD_S = 0.004
# It first learns the room from this much of what has been heard, so that it works from its first frame.
_LESSON_S = 0.5
# How far the best delay must stand out from the others, in standard deviations.
_MIN_PEAK = 8.5
# Frequencies this much weaker than the strongest count for less, or a pure tone would match by its rounding errors.
_FLOOR = 1e-4
# An echo that is heard as speech is much of the input. A chance match, which would muffle the caller, is not.
_MIN_CORRELATION = 0.2
# What AEC3 lets through is its own failure, and not the caller, if it has less than this share of the input's power.
_RESIDUE_SHARE = 0.1
# Two minutes or more. A client that sends no audio has no echo.
_MAX_UNPLAYED_PIECES = 500
_HISTORY_S = _MAX_DELAY_S + _LESSON_S + _TAIL_S


class EchoCanceller:
    """Removes the echo of the replies from the caller's audio.

    It takes a reply to be played as soon as it is sent, and finds out from the input how much later it was.
    """

    def __init__(self, rate: int) -> None:
        self._is_residue = False
        self._powers = np.zeros(2)
        self._rate, self._frame = rate, rate // 100
        self._unplayed: deque[bytes | None] = deque(maxlen=_MAX_UNPLAYED_PIECES)
        self._resampler = Resampler(OUTPUT_RATE, rate)
        self._ahead = self._held = np.zeros(0, np.float32)
        self._heard, self._played = np.zeros((2, round(_HISTORY_S * rate)), np.float32)
        self._quiet_samples = len(self._played)
        self._is_found = False
        """Whether the reply that is playing has an echo. Each is judged afresh, as a caller may put on a headset."""
        self._aec: AudioProcessor | None = None
        self._delay, self._heard_at = 0, 0.0
        self._gap_s = self._made_up_s = self._resumed_at = 0.0
        self._samples_since_gap = self._position = 0
        self._ran_dry = False
        self._restarts: deque[int] = deque(maxlen=8)
        # Without it, the window's edges would match those of the replies.
        edge = np.hanning(2 * self._frame)[: self._frame]
        self._taper = np.concatenate(
            [edge, np.ones(round(_WINDOW_S * rate) - 2 * self._frame), edge[::-1]], dtype=np.float32
        )

    @property
    def is_playing(self) -> bool:
        """Whether the input may hold an echo now."""
        return bool(self._unplayed or len(self._ahead)) or self._quiet_samples < (_MAX_DELAY_S + _TAIL_S) * self._rate

    @property
    def is_residue(self) -> bool:
        """Whether the latest output may be only an echo: what is left of one, or the first input after a gap."""
        is_undecided = self._gap_s > 0 and self._made_up_s < _BURST_S
        return self._is_residue or (is_undecided and self._samples_since_gap <= _WINDOW_S * self._rate)

    def play(self, pcm: bytes) -> None:
        """Takes more of a reply. This and `stop` may be called from another thread than the rest."""
        if not self.is_playing:
            self._heard_at = time.monotonic()
        self._unplayed.append(pcm)

    def stop(self) -> None:
        """Drops what has not been played."""
        self._unplayed.clear()
        self._unplayed.append(None)

    def resume(self, pcm: bytes) -> None:
        """Takes all that is left to play, after a wait such as a hold."""
        self.stop()
        self._unplayed.append(pcm)
        self._heard_at, self._gap_s, self._made_up_s = time.monotonic(), 0.0, 0.0

    def catch_up(self, coming_s: float) -> None:
        """Skips what was played while the caller was muted. Call it before `coming_s` of input is pushed.

        A stall of the network or the server leaves a gap in the input too. It differs in that the input then makes up
        for it in a burst, and nothing must be skipped.
        """
        now = time.monotonic()
        late_s, self._heard_at = now - self._heard_at - coming_s, now
        if late_s > _TAIL_S and self.is_playing:
            self._gap_s, self._made_up_s, self._resumed_at = self._gap_s - self._made_up_s + late_s, 0.0, now
            self._samples_since_gap = 0
        elif self._gap_s:
            self._made_up_s -= late_s
            missed_s, since_s = self._gap_s - self._made_up_s, now - self._resumed_at
            if missed_s < _WINDOW_S:
                self._gap_s = self._made_up_s = 0.0
            elif since_s > _BURST_S and self._made_up_s < since_s / 2:
                skipped = self._take(round(min(missed_s, 300) * self._rate))
                self._remember(np.zeros_like(skipped), skipped)
                self._gap_s = self._made_up_s = 0.0

    def push(self, samples: np.ndarray) -> np.ndarray:
        """Takes a moment of input, and returns it without its echo. Less than 10 ms may be held back."""
        if not self.is_playing:
            self._is_found = self._ran_dry = False
            samples, self._held = np.concatenate([self._held, samples]), samples[:0]
            return samples
        self._remember(samples, self._take(len(samples)))
        self._samples_since_gap += len(samples)
        samples = np.concatenate([self._held, samples])
        is_needed = self._is_found and self._quiet_samples < self._delay + _TAIL_S * self._rate
        count = len(samples) - (len(samples) % self._frame if is_needed else 0)
        self._held = samples[count:]
        if not is_needed or not 0 < count <= _TAIL_S * self._rate:
            self._is_residue = False
            return samples[:count]
        cleaned = self._cancel(count)
        # Left alone, AEC3 would hide a new delay for a second while it followed it, and then be thrown by ours.
        if self._may_have_moved():
            self.find_echo()
        self._powers = self._powers * 0.5 ** (count / self._rate / 0.05) + [
            np.sum(each**2) for each in (cleaned, samples)
        ]
        self._is_residue = bool(self._powers[0] < _RESIDUE_SHARE * self._powers[1])
        return cleaned

    def find_echo(self) -> bool:
        """Looks for the latest input in the replies. Returns whether it is an echo that was not being cancelled."""
        window, span = round(_WINDOW_S * self._rate), round((_MAX_DELAY_S + _WINDOW_S) * self._rate)
        size = 3 << (span // 3).bit_length()
        heard, played = np.fft.rfft(self._heard[-window:] * self._taper, size), np.fft.rfft(self._played[-span:], size)
        # With only the phase kept, a voice's pitch makes no peaks of its own (GCC-PHAT). A phone line ends at 4 kHz.
        cross = (played * heard.conj())[: size * 4000 // self._rate]
        match = np.abs(
            np.fft.irfft(cross / (np.abs(cross) + _FLOOR * np.abs(cross).max() + 1e-12), size)[: span - window + 1]
        )[::-1]
        delay = self._frame + int(match[self._frame :].argmax())  # No echo comes back within 10 ms.
        nearby = match[max(0, delay - window // 4) : delay + window // 4]
        is_known = self._is_found and match[max(0, self._delay - 2) : self._delay + 3].max() > 0.6 * match[delay]
        if is_known or match[delay] <= _MIN_PEAK * np.sqrt(np.mean(nearby**2)):
            return False
        latest, source = self._heard[-window:], self._played[: len(self._played) - delay][-window:]
        if np.sum(latest * source) ** 2 < _MIN_CORRELATION**2 * np.sum(latest**2) * np.sum(source**2):
            return False
        self._is_found = True
        self._aec, self._delay = self._aec or AudioProcessor(self._rate, echo_cancellation=True), delay
        self._cancel(round(_LESSON_S * self._rate))
        return True

    def _may_have_moved(self) -> bool:
        """Whether the echo is that of a reply which has just gone on after running dry, and so has a new delay."""
        position = self._position - self._delay + self._rate // 20
        return any(0 <= position - restart < _TAIL_S * self._rate for restart in self._restarts)

    def _remember(self, heard: np.ndarray, played: np.ndarray) -> None:
        """Adds to the histories of what was heard and what was played."""
        self._position += len(played)
        self._quiet_samples = 0 if played.any() else self._quiet_samples + len(played)
        self._heard = np.concatenate([self._heard, heard])[len(heard) :]
        self._played = np.concatenate([self._played, played])[len(played) :]

    def _cancel(self, count: int) -> np.ndarray:
        """Runs AEC3 on the last `count` samples before those held back, and returns them without their echo."""
        assert self._aec
        end = len(self._heard) - len(self._held)
        played_end = end - max(0, self._delay - round(_LEAD_S * self._rate))
        return self._aec.process(self._heard[end - count : end], self._played[played_end - count : played_end])

    def _take(self, count: int) -> np.ndarray:
        """The next samples that the caller is played, filled out with silence."""
        with suppress(IndexError):
            while len(self._ahead) < count or self._unplayed[0] is None:
                pcm = self._unplayed.popleft()
                if pcm is None:
                    self._ahead, self._resampler = self._ahead[:0], Resampler(OUTPUT_RATE, self._rate)
                else:
                    self._ahead = np.concatenate([self._ahead, self._resampler.push(from_pcm16(pcm))])
        if len(self._ahead) < count and (len(self._ahead) or not self._ran_dry):
            self._ahead = np.concatenate([self._ahead, self._resampler.flush()])
        taken, self._ahead = self._ahead[:count], self._ahead[count:]
        if self._ran_dry and len(taken):
            self._restarts.append(self._position)
        self._ran_dry = len(taken) < count
        return np.concatenate([taken, np.zeros(count - len(taken), np.float32)])
