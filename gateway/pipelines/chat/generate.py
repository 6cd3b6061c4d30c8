"""One chat model's reply. After a failure it goes on from the tokens that were already delivered."""

from collections.abc import AsyncGenerator
from contextlib import closing

from msgspec.structs import replace

from gateway.broker.inputs import text_size
from gateway.broker.messages import Audio, Chat, Done, Token
from gateway.errors import ApiError
from gateway.pipelines.audio import PlaybackClock, SpeedControl
from gateway.pipelines.context import RequestContext
from gateway.pipelines.registry import ServedModel
from gateway.pipelines.retries import TaskStream, speech_lost
from gateway.wire.decoding import MAX_TEXT_BYTES


async def chat(
    context: RequestContext, model: ServedModel, task: Chat, label: str, speed: float = 1.0
) -> AsyncGenerator[Token | Audio | Done, None]:
    """Streams one chat model's reply.

    `label` is the model or cascade that was asked for, which the metrics go under.
    """
    if text_size(task) > MAX_TEXT_BYTES:
        message = f"The messages and tools have more than {MAX_TEXT_BYTES:,} characters, which no model can read."
        raise ApiError(message, "context_length_exceeded", param="messages")
    metrics, playback = context.services.metrics, PlaybackClock(context, label)
    pace = SpeedControl(context.services.streaming, speed)
    delivered: list[int] = []
    first_wait_s = 0.0

    def attempt() -> Chat:
        """The task for each attempt, which goes on from the tokens already delivered."""
        if task.voice and delivered:
            raise speech_lost(model.name)
        return replace(task, resume=list(delivered))

    with closing(TaskStream(context, model.name, attempt, speed=speed)) as run:
        async for made in run:
            for event in await pace.apply(made):
                if isinstance(event, Token):
                    if not delivered:
                        first_wait_s = run.waited_s
                        context.record_time(metrics.first_token.labels(label))
                    delivered.append(event.id)
                elif isinstance(event, Audio):
                    playback.add(event.pcm)
                elif not isinstance(event, Done):
                    continue
                yield event
    if len(delivered) > 1:
        metrics.per_token.labels(model.name).observe((run.waited_s - first_wait_s) / (len(delivered) - 1))
    context.record_real_time_factor(model.name, run.waited_s, playback.audio_s)
