"""Counts what a task uses, under its caller's key. Output is counted as it comes, so a cancelled task's counts too."""

from gateway.broker.messages import Audio, Converse, Done, Event, Task, Token, Transcribe
from gateway.media.pcm import OUTPUT_RATE
from gateway.pipelines.context import RequestContext

_TRANSCRIBED_RATE = 16_000
# Often enough that a long call shows while it lasts, and seldom enough to cost nothing for each chunk.
_REPORT_BYTES = 10 * 2 * OUTPUT_RATE


class UsageMeter:
    def __init__(self, context: RequestContext, model: str) -> None:
        self.task: Task | None = None
        self._metrics = context.services.metrics
        self._labels = context.key.name, model
        self._tokens = self._reported_tokens = self._audio_bytes = 0

    def add(self, event: Event) -> None:
        if isinstance(event, Token):
            self._tokens += 1
        elif isinstance(event, Audio):
            self._audio_bytes += len(event.pcm)
            if self._audio_bytes >= _REPORT_BYTES:
                self.report()
        elif isinstance(event, Done):
            self._tokens = max(self._tokens, event.output_tokens)
            self._metrics.key_tokens.labels(*self._labels, "input").inc(event.input_tokens)
            if isinstance(self.task, Transcribe):
                self._add_audio("input", len(self.task.pcm) / (2 * _TRANSCRIBED_RATE))
            self.report()

    def report(self) -> None:
        if self._tokens > self._reported_tokens:
            self._metrics.key_tokens.labels(*self._labels, "output").inc(self._tokens - self._reported_tokens)
        if self._audio_bytes:
            # A duplex model hears one frame for each that it says.
            for direction in ("input", "output") if isinstance(self.task, Converse) else ("output",):
                self._add_audio(direction, self._audio_bytes / (2 * OUTPUT_RATE))
        self._reported_tokens, self._audio_bytes = self._tokens, 0

    def _add_audio(self, direction: str, seconds: float) -> None:
        self._metrics.key_audio.labels(*self._labels, direction).inc(seconds)
