"""POST /v1/audio/transcriptions and /v1/audio/translations."""

from collections.abc import Iterator
from contextlib import aclosing
from typing import BinaryIO, Literal

import numpy as np

from gateway.broker.messages import Partial, Segment, Transcribe
from gateway.errors import about, invalid
from gateway.http.exchange import Exchange, endpoint
from gateway.http.forms import read_form
from gateway.media.inline import decode_base64, decode_data_url
from gateway.pipelines.context import RequestContext
from gateway.pipelines.registry import ServedModel
from gateway.pipelines.transcription.clustering import Speakers
from gateway.pipelines.transcription.speakers import SpokenSegment, diarize, known_speaker
from gateway.pipelines.transcription.transcribe import Transcription, open_recording, transcribe, with_keywords
from gateway.text import subtitles
from gateway.wire import transcription as wire
from gateway.wire.common import Json
from gateway.wire.decoding import missing

Task = Literal["transcribe", "translate"]


@endpoint("/v1/audio/transcriptions", "transcriptions")
async def create_transcription(exchange: Exchange, context: RequestContext) -> None:
    await _read_and_answer(exchange, context, "transcribe")


@endpoint("/v1/audio/translations", "translations")
async def create_translation(exchange: Exchange, context: RequestContext) -> None:
    await _read_and_answer(exchange, context, "translate")


async def _read_and_answer(exchange: Exchange, context: RequestContext, task: Task) -> None:
    """Reads a request as JSON or as a form, and answers it."""
    pool = context.services.decoding
    if exchange.request.content_type[0] == "application/json":
        request = await exchange.json(wire.TranscriptionRequest)
        if request.input_audio is None:
            raise missing("input_audio")
        with about("input_audio"):
            audio = await _inline_audio(context, request.input_audio.data)
        await _answer(exchange, context, task, request, audio, "input_audio")
        return
    async with read_form(exchange, "file", pool) as form:
        if form.file is None:
            raise missing("file")
        await _answer(
            exchange, context, task, form.read(wire.TranscriptionRequest, wire.LIST_FIELDS), form.file, "file"
        )


async def _answer(
    exchange: Exchange,
    context: RequestContext,
    task: Task,
    request: wire.TranscriptionRequest,
    audio: bytes | BinaryIO,
    audio_param: str,
) -> None:
    """Transcribes or translates the recording, and sends the reply or its events."""
    model = context.services.registry.transcriber(request.model)
    exchange.model = model.name
    context.check_model(model.name)
    request.check()
    job = _transcribe_task(context, model, request, task)
    with about(audio_param):
        blocks = await open_recording(context, audio, language=job.language)
    if request.names_speakers:
        await _answer_with_speakers(exchange, context, model, request, job, blocks)
        return
    async with aclosing(transcribe(context, model, blocks, job)) as events:
        async for event in events:
            if isinstance(event, Partial):
                await exchange.write_event(wire.text_delta(event.text))
            elif isinstance(event, Transcription) and request.stream:
                await exchange.write_event(_done_event(request, event))
            elif isinstance(event, Transcription):
                await exchange.reply(*await context.services.decoding.run(_body, request, event, model, task))


async def _answer_with_speakers(
    exchange: Exchange,
    context: RequestContext,
    model: ServedModel,
    request: wire.TranscriptionRequest,
    job: Transcribe,
    blocks: Iterator[np.ndarray],
) -> None:
    """Transcribes the recording with a speaker for each segment, and sends the reply or its events."""
    known, segments = [], []
    for name, reference in zip(request.known_speaker_names, request.known_speaker_references, strict=True):
        with about("known_speaker_references"):
            samples = await open_recording(context, await _inline_audio(context, reference), wire.MAX_REFERENCE_S)
            known.append(await known_speaker(context, model, name, samples))
    async with aclosing(diarize(context, model, blocks, job, Speakers(known, request.num_speakers))) as events:
        async for event in events:
            if isinstance(event, SpokenSegment):
                segments.append(event)
                if request.stream:
                    whole = wire.diarized_segment(*event)
                    text = event.segment.text if event.number else event.segment.text.lstrip()
                    await exchange.write_event(wire.text_delta(text, segment_id=whole["id"]))
                    await exchange.write_event(whole)
            elif request.stream:
                await exchange.write_event(_done_event(request, event))
            else:
                await exchange.reply(
                    *await context.services.decoding.run(_body_with_speakers, request, event, segments)
                )


def _body_with_speakers(
    request: wire.TranscriptionRequest, result: Transcription, spoken: list[SpokenSegment]
) -> tuple[object, str]:
    """The body and content type of a reply that names speakers."""
    if request.response_format != "diarized_json":
        return _subtitles(request, [each.segment for each in spoken], [each.speaker for each in spoken])
    segments = [wire.diarized_segment(*each) for each in spoken]
    return wire.diarized_json(result.text, segments, result.duration_s), "application/json"


def _subtitles(request: wire.TranscriptionRequest, segments: list[Segment], speakers: list[str]) -> tuple[bytes, str]:
    if request.response_format == "srt":
        return subtitles.srt(segments, speakers).encode(), "application/x-subrip; charset=utf-8"
    return subtitles.vtt(segments, speakers).encode(), "text/vtt; charset=utf-8"


async def _inline_audio(context: RequestContext, data: str) -> bytes:
    """The bytes of a recording that is given as a data URL or in base64."""
    return await context.services.decoding.run(decode_data_url if data[:5].lower() == "data:" else decode_base64, data)


def _transcribe_task(
    context: RequestContext, model: ServedModel, request: wire.TranscriptionRequest, task: Task
) -> Transcribe:
    """The request as a task with no audio yet. Among several candidate languages the model chooses by ear."""
    registry = context.services.registry
    if task == "translate":
        registry.check_translates(model)
    if request.names_speakers and task == "translate":
        raise invalid("response_format", "speakers are named only in transcriptions")
    if request.names_speakers and not model.info.voiceprints:
        raise invalid("response_format", f"the worker of model {model.name!r} has no speaker encoder")
    if request.include and not model.info.logprobs:
        raise invalid("include", f"model {model.name!r} gives no log-probabilities")
    languages = {registry.language_code(model, language) for language in request.languages or [request.language or ""]}
    return Transcribe(
        pcm=b"",
        language=next(iter(languages)) if len(languages) == 1 else None,
        languages=sorted(filter(None, languages)),
        prompt=with_keywords(request.prompt, request.keywords),
        translate=task == "translate",
        temperature=request.temperature,
        timestamps=request.timestamps,
        stream=request.stream,
        keywords=request.keywords,
    )


def _done_event(request: wire.TranscriptionRequest, result: Transcription) -> Json:
    return wire.text_done(result.text, wire.findings(request, result.transcript, result.languages), result.usage)


def _body(
    request: wire.TranscriptionRequest, result: Transcription, model: ServedModel, task: Task
) -> tuple[object, str]:
    """The reply's body and content type, in the format that was asked for."""
    transcript = result.transcript
    match request.response_format:
        case "text":
            return f"{result.text}\n".encode(), "text/plain; charset=utf-8"
        case "srt" | "vtt":
            return _subtitles(request, transcript.segments, [])
        case "verbose_json":
            heard = model.info.languages.get(next(iter(result.languages), ""), "").lower()
            language = "english" if task == "translate" else heard
            reply = wire.verbose_json(request, result.text, transcript, result.duration_s, task, language)
        case _:
            findings = wire.findings(request, transcript, result.languages)
            reply = wire.plain_json(result.text, findings, result.duration_s)
    return reply, "application/json"


HANDLERS = [create_transcription, create_translation]
