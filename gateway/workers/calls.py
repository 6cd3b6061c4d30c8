"""Keeps a worker's duplex calls on their beat, and fits all other steps between the ticks."""

from collections import defaultdict
from collections.abc import Callable

from gateway.telemetry.metrics import WorkerMetrics
from gateway.workers.held import Held
from gateway.workers.ticker import JitterBuffer, Metronome

# How quickly one long step stops counting against the next.
_STEP_TIME_DECAY = 0.8


class Calls:
    def __init__(self, metrics: WorkerMetrics, fail: Callable[[list[Held], Exception], None]) -> None:
        self._metrics = metrics
        self._fail = fail
        self._heard: dict[Held, JitterBuffer] = {}
        self._metronome: Metronome | None = None
        self._longest_step_s: defaultdict[str, float] = defaultdict(float)

    def hear(self, held: Held, pcm: bytes, now: float) -> bool:
        """True for a call's first input, which starts its clock."""
        if is_first := held not in self._heard:
            self._heard[held] = JitterBuffer()
        self._heard[held].push(pcm)
        held.ticket.heard_at = now
        return is_first

    def forget(self, held: Held) -> None:
        self._heard.pop(held, None)

    def until_tick_s(self, now: float) -> float | None:
        return self._metronome.next_at - now if self._metronome else None

    def keep_time(self, now: float) -> None:
        """At each tick, gives one frame to every call that is waiting for one, so that they all share a step."""
        seated = {held: heard for held, heard in self._heard.items() if held.admitted}
        self._metronome = (self._metronome or Metronome(now)) if seated else None
        if self._metronome is None or not self._metronome.strike(now):
            return
        for held, heard in seated.items():
            if held.ticket.credit > 0 and not held.model.can_step(held.slot):
                try:
                    held.model.feed(held.slot, heard.pop())
                    held.ticket.ticking = True
                except Exception as error:
                    self._fail([held], error)
            if heard.dropped_frames:
                self._metrics.dropped_frames.labels(held.job.model).inc(heard.dropped_frames)
                heard.dropped_frames = 0

    def allow(self, batch: list[Held], now: float) -> bool:
        """Whether the step is a tick, or will be over before the next. An empty one uses up a tick's free turn."""
        if self._metronome is None or (batch and batch[0].ticket.ticking):
            return True
        return self._metronome.has_time(self._longest_step_s[batch[0].job.model] if batch else 0, now)

    def stepped(self, batch: list[Held], taken_s: float, now: float) -> None:
        name = batch[0].job.model
        if self._metronome and batch[0].ticket.ticking:
            self._metrics.tick_time.labels(name).observe(taken_s)
            self._metrics.missed_ticks.labels(name).inc(self._metronome.ticked(now))
        else:
            self._longest_step_s[name] = max(taken_s, _STEP_TIME_DECAY * self._longest_step_s[name])
