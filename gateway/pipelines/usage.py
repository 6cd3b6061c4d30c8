"""What a key has used, for billing."""

from gateway.broker.messages import Audio, Converse, Done, Event, Speak, Task, Token, Transcribe
from gateway.media.pcm import OUTPUT_RATE
from gateway.pipelines.context import RequestContext

_TRANSCRIBED_RATE = 16_000
# Often enough that a long call shows while it lasts, and seldom enough to cost nothing for each chunk.
_REPORT_BYTES = 10 * 2 * OUTPUT_RATE


class UsageMeter:
    """Counts one task's tokens, audio and characters against its API key.

    Output is counted as it comes, so a cancelled task's counts too.
    """

    def __init__(self, context: RequestContext, model: str) -> None:
        self.task: Task | None = None
        self.model = model
        self._context = context
        self._tokens = self._reported_tokens = self._audio_bytes = 0

    def add(self, event: Event) -> None:
        if isinstance(self.task, Transcribe) and self.task.tentative:
            return  # A caption's pass hears the same audio again and again.
        if isinstance(event, Token):
            self._tokens += 1
        elif isinstance(event, Audio):
            self._audio_bytes += len(event.pcm)
            if self._audio_bytes >= _REPORT_BYTES:
                self.report()
        elif isinstance(event, Done):
            self._tokens = max(self._tokens, event.output_tokens)
            self._count("tokens", "input", event.input_tokens)
            if isinstance(self.task, Transcribe):
                self._count("audio_seconds", "input", len(self.task.pcm) / (2 * _TRANSCRIBED_RATE))
            elif isinstance(self.task, Speak):
                self._count("characters", "input", len(self.task.text))
            self.report()

    def report(self) -> None:
        """Adds to the key's totals the output that has come since the last report."""
        if self._tokens > self._reported_tokens:
            self._count("tokens", "output", self._tokens - self._reported_tokens)
        if self._audio_bytes:
            # A duplex model hears one frame for each that it says.
            for direction in ("input", "output") if isinstance(self.task, Converse) else ("output",):
                self._count("audio_seconds", direction, self._audio_bytes / (2 * OUTPUT_RATE))
        self._reported_tokens, self._audio_bytes = self._tokens, 0

    def _count(self, unit: str, direction: str, amount: float) -> None:
        """Adds to the key's usage. Speculative work counts only once its client gets it."""
        context = self._context

        def count() -> None:
            context.services.metrics.key_usage[unit].labels(context.key.name, self.model, direction).inc(amount)
            totals = context.usage.setdefault(self.model, {})
            totals[f"{direction}_{unit}"] = round(totals.get(f"{direction}_{unit}", 0) + amount, 6)

        context.once_released(count)
