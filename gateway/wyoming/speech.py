"""Text to speech: a whole `synthesize`, or text that comes in chunks, answered by audio events."""

import asyncio
from contextlib import aclosing

from msgspec import Struct, field
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.event import Event
from wyoming.tts import Synthesize, SynthesizeChunk, SynthesizeStop, SynthesizeStopped

from gateway.broker.messages import Audio
from gateway.errors import first_error
from gateway.http.listeners import ListenerRequest
from gateway.media.pcm import OUTPUT_RATE
from gateway.pipelines.context import RequestContext
from gateway.pipelines.speech.output import check_length
from gateway.pipelines.speech.passages import TextStream
from gateway.pipelines.speech.reading import SpeechOptions
from gateway.pipelines.speech.speak import speak
from gateway.pipelines.speech.voices import resolve_voices
from gateway.pipelines.waking import wake
from gateway.text.breaks import check_breaks
from gateway.text.script import ScriptLine
from gateway.wire.decoding import convert
from gateway.wyoming.connection import Connection
from gateway.wyoming.info import served, voice_id

_FORMAT = OUTPUT_RATE, 2, 1
# A satellite has little memory.
_CHUNK_BYTES = 4096


class _Voice(Struct):
    name: str = ""
    language: str = ""
    speaker: str = ""


class _Settings(Struct):
    voice: _Voice = field(default_factory=_Voice)
    text_format: str = ""


class _Text(Struct):
    text: str


async def answer_speech(connection: Connection, request: ListenerRequest, first: Event) -> None:
    """Answers one request for speech, whose text comes whole or in chunks."""
    context = request.context
    options = await _options(context, convert(first.data, _Settings))
    request.model = options.voices.model.name
    context.check_model(request.model)
    if Synthesize.is_type(first.type):
        text = convert(first.data, _Text).text
        check_length(len(text), connection.limits.speech_input_chars, "text")
        if options.cleans(context.services.config):
            check_breaks(text)
        return await _say(connection, context, [ScriptLine(0, text)], options)
    wake(context, [request.model])
    stream = TextStream()
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(_read_text(connection, stream))
            await _say(connection, context, stream, options)
    except ExceptionGroup as errors:
        raise first_error(errors) from None
    return await connection.send(SynthesizeStopped())


async def _options(context: RequestContext, settings: _Settings) -> SpeechOptions:
    """The request's voice and language as speech options.

    A voice goes by its name in `describe`, or by any name that the speech route takes.
    """
    models, name = served(context, "speech"), settings.voice.name or settings.voice.speaker
    listed = {voice_id(model.name, voice.name): (model, voice.name) for model in models for voice in model.info.voices}
    if name in listed:
        model, name = listed[name]
        voices = await resolve_voices(context, model, [name], model.name)
    else:
        model = models[0] if models else context.services.registry.speech("")
        voices = await resolve_voices(context, model, [name], "")
    return SpeechOptions(voices, language=settings.voice.language or None, clean=settings.text_format == "ssml" or None)


async def _read_text(connection: Connection, stream: TextStream) -> None:
    """Passes the client's text chunks to `stream`.

    Skips the `synthesize` that repeats the whole text for servers that do not stream.
    """
    chars = 0
    # The text's author may stop to think, or to call a tool.
    while not SynthesizeStop.is_type((event := await connection.receive(connection.limits.call_s)).type):
        if SynthesizeChunk.is_type(event.type) and (text := convert(event.data, _Text).text):
            check_length(chars := chars + len(text), connection.limits.speech_input_chars, "text")
            stream.put_nowait(text)
    stream.put_nowait(None)


async def _say(
    connection: Connection, context: RequestContext, text: list[ScriptLine] | TextStream, options: SpeechOptions
) -> None:
    """Speaks the text, and sends it as audio events."""
    has_started = False
    async with aclosing(speak(context, text, options)) as events:
        async for event in events:
            if not has_started:
                await connection.send(AudioStart(*_FORMAT))
                has_started = True
            if isinstance(event, Audio):
                for start in range(0, len(event.pcm), _CHUNK_BYTES):
                    await connection.send(AudioChunk(*_FORMAT, event.pcm[start : start + _CHUNK_BYTES]))
    await connection.send(AudioStop())
