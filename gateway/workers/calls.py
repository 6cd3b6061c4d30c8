"""Keeps a worker's duplex calls on their beat, and fits all other steps between the ticks."""

from collections import defaultdict
from collections.abc import Callable

from gateway.telemetry.metrics import WorkerMetrics
from gateway.workers.running_job import RunningJob
from gateway.workers.ticker import JitterBuffer, Metronome

# How quickly one long step stops counting against the next.
_STEP_TIME_DECAY = 0.8


class Calls:
    def __init__(self, metrics: WorkerMetrics, fail: Callable[[list[RunningJob], Exception], None]) -> None:
        self._metrics = metrics
        self._fail = fail
        self._heard: dict[RunningJob, JitterBuffer] = {}
        self._metronome: Metronome | None = None
        self._longest_step_s: defaultdict[str, float] = defaultdict(float)

    def hear(self, running: RunningJob, pcm: bytes, now: float) -> bool:
        """True for a call's first input, which starts its clock."""
        if is_first := running not in self._heard:
            self._heard[running] = JitterBuffer()
        self._heard[running].push(pcm)
        running.entry.heard_at = now
        return is_first

    def forget(self, running: RunningJob) -> None:
        self._heard.pop(running, None)

    def until_tick_s(self, now: float) -> float | None:
        return self._metronome.next_at - now if self._metronome else None

    def keep_time(self, now: float) -> None:
        """At each tick, gives one frame to every call that is waiting for one, so that they all share a step."""
        seated = {running: heard for running, heard in self._heard.items() if running.admitted}
        self._metronome = (self._metronome or Metronome(now)) if seated else None
        if self._metronome is None or not self._metronome.strike(now):
            return
        for running, heard in seated.items():
            if running.entry.credit > 0 and not running.model.can_step(running.slot):
                try:
                    running.model.feed(running.slot, heard.pop())
                    running.entry.ticking = True
                except Exception as error:
                    self._fail([running], error)
            if heard.dropped_frames:
                self._metrics.dropped_frames.labels(running.job.model).inc(heard.dropped_frames)
                heard.dropped_frames = 0

    def allow(self, batch: list[RunningJob], now: float) -> bool:
        """Whether the step is a tick, or will be over before the next. An empty one uses up a tick's free turn."""
        if self._metronome is None or (batch and batch[0].entry.ticking):
            return True
        return self._metronome.has_time(self._longest_step_s[batch[0].job.model] if batch else 0, now)

    def stepped(self, batch: list[RunningJob], taken_s: float, now: float) -> None:
        name = batch[0].job.model
        if self._metronome and batch[0].entry.ticking:
            self._metrics.tick_time.labels(name).observe(taken_s)
            self._metrics.missed_ticks.labels(name).inc(self._metronome.ticked(now))
        else:
            self._longest_step_s[name] = max(taken_s, _STEP_TIME_DECAY * self._longest_step_s[name])
