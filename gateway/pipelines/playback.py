"""Follows a listener who plays a reply's audio from the moment it first arrives."""

import time

from gateway.media.pcm import seconds_of
from gateway.pipelines.context import RequestContext

# What any player buffers anyway.
_SLACK_S = 0.08


class PlaybackClock:
    """Records time to first audio and underruns under the name of the model or cascade that was asked for."""

    def __init__(self, context: RequestContext, model: str) -> None:
        self.audio_s = 0.0
        self._context = context
        self._model = model
        self._runs_out: float | None = None

    @property
    def lead_s(self) -> float:
        """How much audio has yet to be played."""
        return max(0.0, (self._runs_out or 0.0) - time.monotonic())

    def add(self, pcm: bytes) -> None:
        now, metrics, timings = time.monotonic(), self._context.services.metrics, self._context.timings
        if self._runs_out is None:
            self._context.record_time(metrics.first_audio.labels(self._model))
            # So that the series exists, at zero, before anything goes wrong.
            metrics.underruns.labels(self._model)
        elif now > self._runs_out + _SLACK_S and (timings is None or timings.released):
            metrics.underruns.labels(self._model).inc()
        length_s = seconds_of(pcm)
        self.audio_s += length_s
        self._runs_out = max(now, self._runs_out or now) + length_s
