"""A reply from a model or cascade: transcribe what it cannot hear, pick who answers, and speak while it writes."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from msgspec.structs import replace

from gateway.broker.messages import Audio, Chat, Done, Media, Message, Token
from gateway.errors import ApiError
from gateway.pipelines.chat.duplex import answer_recording
from gateway.pipelines.chat.generate import chat
from gateway.pipelines.chat.merge import merge
from gateway.pipelines.context import RequestContext
from gateway.pipelines.registry import ModelRegistry, ServedModel
from gateway.pipelines.speech.passages import TextStream
from gateway.pipelines.speech.reading import SpeechOptions
from gateway.pipelines.speech.speak import speak
from gateway.pipelines.speech.timing import WordTimes
from gateway.pipelines.transcription.transcribe import open_recording, transcribe_whole

ReplyEvent = Token | Audio | WordTimes | Done

_REMEMBERED_TRANSCRIPTS = 256


def voice_model(registry: ModelRegistry, name: str) -> ServedModel:
    """The model that speaks for `name`: its chat model if that has voices, or else a cascade's speech model."""
    thinker = registry.require(name, "chat")
    found = thinker if thinker.info.voices else registry.find(name, "speech")
    if found is None:
        raise _unsupported(registry, name, "audio output", "modalities")
    return found


async def transcribe_recordings(context: RequestContext, name: str, task: Chat) -> Chat:
    """`task` with its recordings transcribed, unless the model that will answer hears them itself."""
    registry = context.services.registry
    if "audio" not in _media_kinds(task) or "audio" in _answering_model(registry, name, task).info.media:
        return task
    transcriber = registry.find(name, "transcriber")
    if transcriber is None:
        raise _unsupported(registry, name, "audio input", "messages")

    async def with_transcripts(message: Message) -> Message:
        return replace(message, parts=[await _transcribed(context, transcriber, part) for part in message.parts])

    return replace(task, messages=[await with_transcripts(message) for message in task.messages])


async def reply(
    context: RequestContext, name: str, task: Chat, options: SpeechOptions | None = None, said: str = ""
) -> AsyncGenerator[ReplyEvent, None]:
    """The reply of the model or cascade `name`, spoken too if there are `options`. `Done` comes last.

    If a cascade's reply starts with `said`, that much is left out.
    """
    registry = context.services.registry
    task = await transcribe_recordings(context, name, task)
    thinker = _answering_model(registry, name, task)
    if options:
        # Or the refusal would come after the first words.
        context.check_model(options.voices.model.name)
    voice = options.voices.speakers[0] if options else None

    events: AsyncGenerator[ReplyEvent, None]
    if thinker.info.task == "duplex":
        events = answer_recording(context, thinker, task, voice)
    elif options and options.voices.model.name != thinker.name:
        events = _spoken(context, name, _without_prefix(said, chat(context, thinker, task, name)), options)
    else:
        events = chat(context, thinker, replace(task, voice=voice), name, options.speed if options else 1.0)
    async with aclosing(events):
        async for event in events:
            yield event


async def _without_prefix(
    said: str, tokens: AsyncGenerator[Token | Audio | Done, None]
) -> AsyncGenerator[Token | Audio | Done, None]:
    """Passes the tokens on, less `said` if their text starts with it."""
    held = ""
    async with aclosing(tokens):
        async for event in tokens:
            if said and isinstance(event, Token):
                held += event.text
                if said.startswith(held) and not event.calls:
                    continue
                event, said = replace(event, text=held.removeprefix(said).lstrip()), ""
            yield event


async def _spoken(
    context: RequestContext, name: str, tokens: AsyncGenerator[Token | Audio | Done, None], options: SpeechOptions
) -> AsyncGenerator[ReplyEvent, None]:
    """Passes the tokens on, with their speech as they are written."""
    # Unbounded, so that the chat job ends and frees its slot without waiting for the slower speech.
    texts: TextStream = asyncio.Queue()

    async def writing() -> AsyncGenerator[ReplyEvent, None]:
        """Passes the tokens on, and gives their text to the speaker."""
        async with aclosing(tokens):
            async for event in tokens:
                yield event
                if isinstance(event, Token) and event.text:
                    texts.put_nowait(event.text)
        texts.put_nowait(None)

    usage = Done()
    async with aclosing(merge([writing(), speak(context, texts, options, cascade=name)])) as events:
        async for stream, event in events:
            if not isinstance(event, Done):
                yield event
            elif stream == 0:
                usage = event
    yield usage


def _answering_model(registry: ModelRegistry, name: str, task: Chat) -> ServedModel:
    """The chat model of `name`, or its vision model if the task has pictures that the first cannot see."""
    seen = _media_kinds(task) - {"audio"}
    model: ServedModel | None = registry.require(name, "chat")
    if model and not seen <= set(model.info.media):
        model = registry.find(name, "vision")
    if model is None or not seen <= set(model.info.media):
        raise _unsupported(registry, name, f"{' or '.join(sorted(seen))} input", "messages")
    return model


def _media_kinds(task: Chat) -> set[str]:
    return {part.kind for message in task.messages for part in message.parts if isinstance(part, Media)}


async def _transcribed(context: RequestContext, transcriber: ServedModel, part: str | Media) -> str | Media:
    """A recording's transcript, from the cache if it is there. Any other part passes unchanged."""
    if isinstance(part, str) or part.kind != "audio":
        return part
    transcripts, key = context.services.transcripts, (context.tenant, transcriber.name, part.digest)
    text = transcripts.pop(key, None)
    if text is None:
        text = (await transcribe_whole(context, transcriber, await open_recording(context, part.data))).text
    transcripts[key] = text
    if len(transcripts) > _REMEMBERED_TRANSCRIPTS:
        transcripts.popitem(last=False)
    return text


def _unsupported(registry: ModelRegistry, name: str, what: str, param: str) -> ApiError:
    others = [cascade for cascade in registry.cascades() if cascade != name]
    advice = f" A cascade can add it: try {others[0]!r}." if others else ""
    return ApiError(f"Model {name!r} does not support {what}.{advice}", "unsupported_modality", param=param)
