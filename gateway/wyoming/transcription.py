"""Speech to text: `transcribe`, then audio events, answered by the transcript's."""

import wave
from contextlib import aclosing, suppress
from tempfile import SpooledTemporaryFile
from typing import Annotated, Any, BinaryIO, cast

from msgspec import Meta, Struct
from wyoming import asr
from wyoming.audio import AudioChunk, AudioStop
from wyoming.event import Event

from gateway.broker.messages import Partial, Transcribe
from gateway.errors import ApiError
from gateway.http.listeners import ListenerRequest
from gateway.pipelines.context import RequestContext
from gateway.pipelines.registry import ServedModel
from gateway.pipelines.transcription.transcribe import Transcription, open_recording, transcribe, with_keywords
from gateway.pipelines.waking import wake
from gateway.wire.decoding import convert
from gateway.wyoming.connection import Connection
from gateway.wyoming.info import served

# A longer recording waits on disk.
_MEMORY_BYTES = 1 << 22
# A chunk repeats the whole text so far, so a long transcript must grow by this share before another is sent.
_GROWTH = 1.01


class _Settings(Struct):
    name: str = ""
    language: str = ""
    transcript_names: list[str] = []
    transcript_terms: list[str] = []


class _Format(Struct):
    rate: Annotated[int, Meta(ge=4000, le=384_000)]
    width: Annotated[int, Meta(ge=1, le=4)]
    channels: Annotated[int, Meta(ge=1, le=8)]


async def answer_transcription(connection: Connection, request: ListenerRequest, first: Event) -> None:
    """Takes one recording from the client, and sends its transcript."""
    context = request.context
    settings = convert(first.data, _Settings) if asr.Transcribe.is_type(first.type) else _Settings()
    model = _choose_model(context, settings)
    request.model = model.name
    context.check_model(model.name)
    language = context.services.registry.language_code(model, settings.language)
    keywords = [*settings.transcript_terms, *settings.transcript_names] if model.info.prompts else []
    task = Transcribe(b"", language, with_keywords("", keywords), stream=True, keywords=keywords)
    wake(context, [model.name])
    with SpooledTemporaryFile(_MEMORY_BYTES) as spooled:
        file = cast(BinaryIO, spooled)
        blocks = await open_recording(context, file) if await _record(connection, first, file) else iter(())
        await connection.send(asr.TranscriptStart(language=language))
        text, sent_chars = "", 0
        async with aclosing(transcribe(context, model, blocks, task)) as events:
            async for event in events:
                if isinstance(event, Partial) and len(text := text + event.text) > _GROWTH * sent_chars:
                    await connection.send(asr.TranscriptChunk(text))
                    sent_chars = len(text)
                elif isinstance(event, Transcription):
                    result = asr.Transcript(event.text, language=next(iter(event.languages), None))
    await connection.send(result)
    with suppress(ConnectionError):  # Home Assistant hangs up as soon as it has the transcript.
        await connection.send(asr.TranscriptStop())


def _choose_model(context: RequestContext, settings: _Settings) -> ServedModel:
    """The transcriber that was named, or else the first that knows the language. Home Assistant names none."""
    able = [
        each for each in served(context, "transcription") if not settings.language or each.language(settings.language)
    ]
    return able[0] if able and not settings.name else context.services.registry.transcriber(settings.name)


async def _record(connection: Connection, event: Event, file: BinaryIO) -> bool:
    """Writes the client's audio events to a WAV file. Returns whether there was any audio."""
    limits, size_bytes = connection.limits, 0
    wav: Any = None
    shape: _Format | None = None
    try:
        while not AudioStop.is_type(event.type):
            if AudioChunk.is_type(event.type) and event.payload:
                given = convert(event.data, _Format)
                if shape is None:
                    shape, wav = given, wave.Wave_write(file)
                    wav.setparams((shape.channels, shape.width, shape.rate, 0, "NONE", ""))
                if given != shape:
                    raise ApiError("The audio's rate, width or channels changed in mid-stream.", "invalid_audio")
                size_bytes += len(event.payload)
                if size_bytes > limits.recording_s * shape.rate * shape.width * shape.channels:
                    raise ApiError(f"The audio is longer than the limit of {limits.recording_s:g} s.", "limit_exceeded")
                if size_bytes > limits.request_body_mb * 1e6:
                    message = f"The audio is larger than the limit of {limits.request_body_mb:g} MB."
                    raise ApiError(message, "request_too_large")
                wav.writeframesraw(event.payload)
            event = await connection.receive(limits.stalled_client_s)
    finally:
        if wav:
            wav.close()
    file.seek(0)
    return bool(wav)
