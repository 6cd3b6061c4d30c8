"""Ticks a worker's duplex calls together, and fits all other steps between the ticks. It is told the time."""

from collections import defaultdict, deque
from collections.abc import Callable

from gateway.broker.messages import FRAME_BYTES, FRAME_S, MAX_BURST_FRAMES
from gateway.media.pcm import is_quiet
from gateway.telemetry.metrics import WorkerMetrics
from gateway.workers.running_job import RunningJob

# Ticks that are later than this are skipped, not made up for.
MAX_LAG_S = 5 * FRAME_S
# A frame that has been spare for this many ticks is delay, not a burst, and goes if it is quiet.
PATIENT_TICKS = MAX_BURST_FRAMES + 1
# After this many it goes in any case.
MOST_PATIENT_TICKS = 3 * PATIENT_TICKS

# How quickly one long step stops counting against the next.
_STEP_TIME_DECAY = 0.8
_SILENCE = bytes(FRAME_BYTES)


class JitterBuffer:
    """Holds a duplex call's input, and gives one frame a tick, however its caller sends them."""

    def __init__(self) -> None:
        self.dropped_frames = 0
        self._frames: deque[bytes] = deque()
        self._spare = [0] * MOST_PATIENT_TICKS
        """How many frames were left after each of the latest ticks."""

    def push(self, pcm: bytes) -> None:
        self._frames.extend(pcm[start : start + FRAME_BYTES] for start in range(0, len(pcm), FRAME_BYTES))
        while len(self._frames) > MAX_BURST_FRAMES:
            self._drop()

    def pop(self) -> bytes:
        """The next frame, or silence. It skips one if input has stayed ahead of the clock."""
        self._spare = [*self._spare[1:], len(self._frames) - 1]
        if min(self._spare) > 0 or (min(self._spare[-PATIENT_TICKS:]) > 0 and is_quiet(self._frames[0])):
            self._drop()
            self._spare = [count - 1 for count in self._spare]
        return self._frames.popleft() if self._frames else _SILENCE

    def _drop(self) -> None:
        self._frames.popleft()
        self.dropped_frames += 1


class TickClock:
    """Says when a tick is due, and whether there is time for another step before it."""

    def __init__(self, now: float) -> None:
        self.next_at = now
        self._just_ticked = False

    def begin_tick(self, now: float) -> bool:
        """Whether a tick is due. If so, the clock moves on to the next."""
        if now < self.next_at:
            return False
        self.next_at += FRAME_S
        self._just_ticked = True
        return True

    def end_tick(self, now: float) -> int:
        """Notes the end of a tick. Returns how many were missed: this one if it overran, and any that are skipped."""
        lag_s = now - self.next_at
        skipped = 1 + int(lag_s / FRAME_S) if lag_s > MAX_LAG_S else 0
        self.next_at += skipped * FRAME_S
        return skipped + (lag_s > 0)

    def has_time(self, step_s: float, now: float) -> bool:
        """Whether a step of `step_s` would end before the next tick.

        The step straight after a tick may be of any length, or long ones would never run.
        """
        first, self._just_ticked = self._just_ticked, False
        return first or now + step_s <= self.next_at


class Ticker:
    """Feeds all duplex calls one frame at each tick, and keeps other steps from making a tick late."""

    def __init__(self, metrics: WorkerMetrics, fail: Callable[[list[RunningJob], Exception], None]) -> None:
        self._metrics = metrics
        self._fail = fail
        self._buffers: dict[RunningJob, JitterBuffer] = {}
        self._clock: TickClock | None = None
        self._longest_step_s: defaultdict[str, float] = defaultdict(float)

    def feed(self, running: RunningJob, pcm: bytes, now: float) -> bool:
        """Buffers a call's input. True for its first, which starts its clock."""
        if is_first := running not in self._buffers:
            self._buffers[running] = JitterBuffer()
        self._buffers[running].push(pcm)
        running.heard_at = now
        return is_first

    def forget(self, running: RunningJob) -> None:
        self._buffers.pop(running, None)

    def until_tick_s(self, now: float) -> float | None:
        return self._clock.next_at - now if self._clock else None

    def tick_if_due(self, now: float) -> None:
        """At each tick, gives one frame to every call that is waiting for one, so that they all share a step."""
        admitted = {running: buffer for running, buffer in self._buffers.items() if running.admitted}
        self._clock = (self._clock or TickClock(now)) if admitted else None
        if self._clock is None or not self._clock.begin_tick(now):
            return
        for running, buffer in admitted.items():
            if running.credit > 0 and not running.runner.can_step(running.slot):
                try:
                    running.runner.feed(running.slot, buffer.pop())
                    running.ticking = True
                except Exception as error:
                    self._fail([running], error)
            if buffer.dropped_frames:
                self._metrics.dropped_frames.labels(running.model).inc(buffer.dropped_frames)
                buffer.dropped_frames = 0

    def allows_step(self, batch: list[RunningJob], now: float) -> bool:
        """Whether the step is a tick, or will be over before the next. An empty one uses up a tick's free turn."""
        if self._clock is None or (batch and batch[0].ticking):
            return True
        return self._clock.has_time(self._longest_step_s[batch[0].model] if batch else 0, now)

    def record_step(self, batch: list[RunningJob], taken_s: float, now: float) -> None:
        """Notes how long a step took: a tick's for the metrics, and any other's to foresee the next."""
        name = batch[0].model
        if self._clock and batch[0].ticking:
            self._metrics.tick_time.labels(name).observe(taken_s)
            self._metrics.missed_ticks.labels(name).inc(self._clock.end_tick(now))
        else:
            self._longest_step_s[name] = max(taken_s, _STEP_TIME_DECAY * self._longest_step_s[name])
