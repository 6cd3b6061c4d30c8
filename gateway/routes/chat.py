"""POST /v1/chat/completions."""

import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing, closing

from msgspec.structs import replace

from gateway.broker.inputs import input_size
from gateway.broker.messages import Audio, Chat, Done, Token
from gateway.errors import ApiError
from gateway.http.exchange import Exchange, endpoint
from gateway.media.encode import encode_whole
from gateway.pipelines.audio import StreamEncoder
from gateway.pipelines.chat.cascade import ReplyEvent, reply, transcribe_recordings, voice_model
from gateway.pipelines.chat.merge import merge
from gateway.pipelines.chat.messages import AUDIO_LIFETIME_S, load_messages, remember_audio
from gateway.pipelines.context import RequestContext
from gateway.pipelines.speech.reading import SpeechOptions
from gateway.pipelines.speech.voices import resolve_voices
from gateway.wire.chat import ChatRequest
from gateway.wire.common import Json, voice_name
from gateway.wire.completion import Choice, Completion

Events = AsyncGenerator[tuple[int, ReplyEvent], None]


@endpoint("/v1/chat/completions", "chat")
async def create_chat_completion(exchange: Exchange, context: RequestContext) -> None:
    registry = context.services.registry
    request = await exchange.json(ChatRequest)
    name = exchange.model = registry.name(request.model, "chat")
    task, options = request.task(), None
    registry.require(name, "chat")
    if "audio" in request.modalities:
        voices = await resolve_voices(
            context, voice_model(registry, name), [voice_name(request.audio.voice)], request.model
        )
        options = SpeechOptions(voices, seed=request.seed)
    task.messages = await load_messages(context, request.turns(), "messages")
    task = await transcribe_recordings(context, name, task)
    _check_copies(task, request.n, context.services.config.limits.request_body_mb)

    choices = [Choice(index, spoken=bool(options), logprobs=request.logprobs) for index in range(request.n)]
    replies = [reply(context, name, _reseeded(task, index), options) for index in range(request.n)]
    async with aclosing(merge(replies)) as events:
        await (_stream if request.stream else _gather)(exchange, context, request, Completion(name, choices), events)


async def _stream(
    exchange: Exchange, context: RequestContext, request: ChatRequest, completion: Completion, events: Events
) -> None:
    """Sends the reply as server-sent events while it is made."""

    async def write(part: Json | None) -> None:
        if part:
            await exchange.write_event(completion.chunk(part))

    with ExitStack() as stack:
        encoders = [
            stack.enter_context(closing(StreamEncoder(context.services.streaming, request.audio.encoding)))
            for _ in completion.choices
        ]
        async for index, event in events:
            if not exchange.started:
                for choice in completion.choices:
                    await write(choice.opening())
            choice = completion.choices[index]
            if isinstance(event, Token):
                await write(choice.add_token(event))
            elif isinstance(event, Audio):
                await write(choice.add_audio(await encoders[index].push(event.pcm)))
            elif isinstance(event, Done):
                choice.usage = event
                if choice.has_audio:
                    await write(choice.add_audio(await encoders[index].finish(), last=True))
                    await remember_audio(context, choice.audio_id, choice.text)
                    await write(choice.audio_expiry(_expiry()))
                await write(choice.closing())
    if request.stream_options.include_usage:
        await exchange.write_event(completion.usage_chunk())
    await exchange.write_event(b"[DONE]")


async def _gather(
    exchange: Exchange, context: RequestContext, request: ChatRequest, completion: Completion, events: Events
) -> None:
    """Waits for the whole reply, and sends it as one object."""
    sounds: list[list[bytes]] = [[] for _ in completion.choices]
    async for index, event in events:
        if isinstance(event, Token):
            completion.choices[index].add_token(event)
        elif isinstance(event, Audio):
            sounds[index].append(event.pcm)
        elif isinstance(event, Done):
            completion.choices[index].usage = event
    finished = []
    for choice, sound in zip(completion.choices, sounds, strict=True):
        audio = None
        if sound or choice.has_audio:
            audio = await context.services.decoding.run(encode_whole, b"".join(sound), request.audio.encoding)
            await remember_audio(context, choice.audio_id, choice.text)
        finished.append(choice.whole(audio, _expiry()))
    await exchange.reply(completion.whole(finished))


def _check_copies(task: Chat, n: int, limit_mb: float) -> None:
    """Raises if `n` copies of the conversation are too large.

    It is sent once, but a worker reads it for each choice.
    """
    if n > 1 and n * input_size(task) > limit_mb * 1e6:
        raise ApiError(
            f"{n} copies of the messages and tools exceed the limit of {limit_mb:g} MB.", "limit_exceeded", param="n"
        )


def _reseeded(task: Chat, index: int) -> Chat:
    """The task with a seed of its own for choice number `index`."""
    return replace(task, sampling=replace(task.sampling, seed=(task.sampling.seed + index) % 2**64))


def _expiry() -> int:
    """The Unix time at which a spoken reply's id stops working."""
    return int(time.time()) + AUDIO_LIFETIME_S


HANDLERS = [create_chat_completion]
