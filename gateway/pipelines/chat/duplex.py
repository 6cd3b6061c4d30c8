"""Conversations with a model that listens while it speaks: a live call, or its answer to a recording."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import closing, suppress

from gateway.broker.dispatcher import Attempt
from gateway.broker.messages import MAX_BURST_FRAMES, Audio, Chat, Converse, Done, Failed, Media, Sample, Token
from gateway.errors import ApiError
from gateway.pipelines.audio import PlaybackClock
from gateway.pipelines.context import RequestContext
from gateway.pipelines.registry import ServedModel
from gateway.pipelines.retries import TaskStream, speech_lost

# A worker with a free slot claims a call within milliseconds, so one that stays in the queue has found none.
_CLAIM_S = 0.3
# The wait when there is reason to expect a slot, and the worker may only be slow.
_PATIENT_CLAIM_S = 1.5


class DuplexStream:
    """One live call's job on a duplex model.

    Nothing is retried, since the model's memory of the call is on its worker alone.
    """

    def __init__(self, context: RequestContext, model: str, task: Converse, *, had_slot: bool) -> None:
        self._dispatcher = context.services.dispatcher
        self._model = model
        self._had_slot = had_slot
        self._stream = TaskStream(context, model, lambda: task)
        self._attempt: Attempt | None = None
        self._unsent: list[bytes] = []

    def feed(self, frames: bytes) -> None:
        """Sends the caller's audio. The first feed, even an empty one, starts the call's clock."""
        if self._attempt:
            self._attempt.feed(frames)
        else:
            self._unsent = [*self._unsent[-MAX_BURST_FRAMES:], frames]

    async def events(self) -> AsyncGenerator[Token | Audio, None]:
        """The model's words and audio. It takes a slot, holds it until closed, and ends only by raising."""
        with closing(self._stream):
            attempt = self._attempt = await self._take_slot()
            while self._unsent:
                attempt.feed(self._unsent.pop(0))
            while isinstance(event := await self._stream.receive(), (Token, Audio)):
                yield event
        assert isinstance(event, Failed)
        if event.blame == "request":
            raise ApiError(event.message, event.code, param=event.param)
        if event.code == "rate_limit_exceeded":
            raise self._busy_error()
        raise ApiError(f"The call cannot go on. {event.message}", event.code, status=503, retry_after_s=2)

    async def _take_slot(self) -> Attempt:
        """Submits the job, and raises a 429 unless a worker claims it at once."""
        attempt = await self._stream.start()
        # What workers have announced is a second or two old, so it only says how long to wait.
        has_room = any(host.jobs < host.info.max_jobs for host in self._dispatcher.hosts(self._model).values())
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENT_CLAIM_S if has_room or self._had_slot else _CLAIM_S):
                await attempt.claimed.wait()
        if not attempt.worker:
            raise self._busy_error()
        return attempt

    def _busy_error(self) -> ApiError:
        message = f"Model {self._model!r} is holding as many calls as it can. Try again shortly."
        return ApiError(message, "rate_limit_exceeded", status=429, retry_after_s=2)


async def answer_recording(
    context: RequestContext, model: ServedModel, chat: Chat, voice: str | Sample | None
) -> AsyncGenerator[Token | Audio | Done, None]:
    """The model's side of a call in which it hears the recording, and then silence. Words only, without a `voice`."""
    task, playback = _as_task(model, chat, voice), PlaybackClock(context, model.name)
    delivered = has_words = False

    def attempt() -> Converse:
        """The task for each attempt. Raises once output has been delivered, since it cannot be resumed."""
        if delivered:
            raise speech_lost(model.name)
        return task

    with closing(TaskStream(context, model.name, attempt)) as run:
        async for event in run:
            if isinstance(event, Token):
                event.text = event.text if has_words else event.text.lstrip()
                has_words |= bool(event.text)
            elif isinstance(event, Audio) and voice:
                playback.add(event.pcm)
            elif not isinstance(event, Done):
                continue
            delivered = True
            yield event
    if playback.audio_s:
        context.record_real_time_factor(model.name, time.monotonic() - context.started, playback.audio_s)


def _as_task(model: ServedModel, chat: Chat, voice: str | Sample | None) -> Converse:
    """A chat request as a duplex model's task. Raises unless it is only a role and one recording."""
    role = [part for message in chat.messages if message.role == "system" for part in message.parts]
    heard = [part for message in chat.messages if message.role != "system" for part in message.parts]
    if len(heard) != 1 or not isinstance(heard[0], Media) or not all(isinstance(part, str) for part in role):
        message = (
            f"Model {model.name!r} reads no conversation. Send its role as a system message, and then one user "
            "message that holds only a recording."
        )
        raise ApiError(message, "unsupported_modality", param="messages")
    if chat.tool_choice == "required" or chat.json_schema is not None:
        param = "tool_choice" if chat.tool_choice == "required" else "response_format"
        raise ApiError(f"Model {model.name!r} can neither call tools nor write JSON.", "unsupported_model", param=param)
    sampling = chat.sampling
    voice = voice or model.voice(None).name
    return Converse(
        "\n".join(map(str, role)), voice, sampling.seed, sampling.temperature, heard[0], sampling.max_tokens
    )
