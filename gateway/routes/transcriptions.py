"""POST /v1/audio/transcriptions and /v1/audio/translations."""

from contextlib import aclosing
from typing import BinaryIO, Literal

from gateway.broker.messages import Partial, Transcribe
from gateway.errors import about
from gateway.http.exchange import Exchange, endpoint
from gateway.http.forms import read_form
from gateway.media.inline import decode_base64, decode_data_url
from gateway.pipelines.context import RequestContext
from gateway.pipelines.registry import ServedModel
from gateway.pipelines.transcribe import Transcription, language_code, open_recording, transcribe, with_keywords
from gateway.wire import transcription as wire
from gateway.wire.decoding import missing

Task = Literal["transcribe", "translate"]


@endpoint("/v1/audio/transcriptions", "transcriptions")
async def create_transcription(exchange: Exchange, context: RequestContext) -> None:
    await _read_and_answer(exchange, context, "transcribe")


@endpoint("/v1/audio/translations", "translations")
async def create_translation(exchange: Exchange, context: RequestContext) -> None:
    await _read_and_answer(exchange, context, "translate")


async def _read_and_answer(exchange: Exchange, context: RequestContext, task: Task) -> None:
    pool = context.services.decoding
    if exchange.request.content_type[0] == "application/json":
        request = await exchange.json(wire.TranscriptionRequest)
        if request.input_audio is None:
            raise missing("input_audio")
        data = request.input_audio.data
        with about("input_audio"):
            audio = await pool.run(decode_data_url if data[:5].lower() == "data:" else decode_base64, data)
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
    model = context.services.registry.transcriber(request.model)
    exchange.model = model.name
    context.check_model(model.name)
    request.check()
    job = _job(model, request, task)
    with about(audio_param):
        blocks = await open_recording(context, audio)
    async with aclosing(transcribe(context, model, blocks, job)) as events:
        async for event in events:
            if isinstance(event, Partial):
                await exchange.write_event(wire.text_delta(event.text))
            elif request.stream:
                await exchange.write_event(wire.text_done(request, event.text, event.transcript, event.usage))
            else:
                await exchange.reply(*await context.services.decoding.run(_body, request, event, model, task))


def _job(model: ServedModel, request: wire.TranscriptionRequest, task: Task) -> Transcribe:
    """Among several candidate languages the model chooses by ear."""
    languages = {language_code(model, language) for language in request.languages or [request.language or ""]}
    return Transcribe(
        pcm=b"",
        language=languages.pop() if len(languages) == 1 else None,
        prompt=with_keywords(request.prompt, request.keywords),
        translate=task == "translate",
        temperature=request.temperature,
        timestamps=request.timestamps,
        stream=request.stream,
    )


def _body(
    request: wire.TranscriptionRequest, result: Transcription, model: ServedModel, task: Task
) -> tuple[object, str]:
    transcript = result.transcript
    match request.response_format:
        case "text":
            return f"{result.text}\n".encode(), "text/plain; charset=utf-8"
        case "srt":
            return wire.srt(transcript.segments).encode(), "application/x-subrip; charset=utf-8"
        case "vtt":
            return wire.vtt(transcript.segments).encode(), "text/vtt; charset=utf-8"
        case "verbose_json":
            language = "english" if task == "translate" else model.info.languages.get(transcript.language, "").lower()
            reply = wire.verbose_json(request, result.text, transcript, result.duration_s, task, language)
        case _:
            reply = wire.plain_json(request, result.text, transcript, result.duration_s)
    return reply, "application/json"


HANDLERS = [create_transcription, create_translation]
