"""POST /v1/audio/speech."""

from contextlib import aclosing, closing

from gateway.broker.messages import Audio, Done
from gateway.errors import ApiError
from gateway.http.exchange import Exchange, endpoint
from gateway.media.encode import CONTENT_TYPES
from gateway.pipelines.audio import StreamEncoder
from gateway.pipelines.context import RequestContext
from gateway.pipelines.speak import SpeechOptions, speak
from gateway.pipelines.voices import resolve_voices
from gateway.text import ScriptLine, read_script
from gateway.wire.common import voice_name
from gateway.wire.decoding import invalid
from gateway.wire.speech import SpeechRequest, audio_delta, audio_done


@endpoint("/v1/audio/speech", "speech")
async def create_speech(exchange: Exchange, context: RequestContext) -> None:
    services = context.services
    request = await exchange.json(SpeechRequest)
    model = services.registry.speech(request.model)
    exchange.model = model.name
    _check_input(request.input, services.config.limits.speech_input_chars)
    names = [*map(voice_name, request.voices)] or [voice_name(request.voice)]
    voices = await resolve_voices(context, model, names, request.model)
    exchange.model = voices.model.name
    turns = [ScriptLine(0, request.input)]
    if request.voices or voices.model.info.max_speakers > 1:
        turns = await services.streaming.run(read_script, request.input)
    options = SpeechOptions(
        voices.extended(1 + max(turn.speaker for turn in turns)),
        speed=request.speed,
        instructions=request.instructions,
        language=request.language,
        seed=request.seed,
        clean=request.clean_text,
        guidance_scale=request.guidance_scale,
        steps=request.steps,
    )

    async def write(audio: bytes) -> None:
        if audio and request.stream_format == "sse":
            await exchange.write_event(audio_delta(audio))
        elif audio:
            await exchange.write(audio, CONTENT_TYPES[request.response_format])

    with closing(StreamEncoder(services.streaming, request.response_format)) as encoder:
        async with aclosing(speak(context, turns, options)) as events:
            async for event in events:
                if isinstance(event, Audio):
                    await write(await encoder.push(event.pcm))
                elif isinstance(event, Done):
                    await write(await encoder.finish())
                    if request.stream_format == "sse":
                        await exchange.write_event(audio_done(event))


def _check_input(text: str, max_chars: int) -> None:
    if len(text) > max_chars:
        message = f"The input has {len(text):,} characters; the limit is {max_chars:,}."
        raise ApiError(message, "limit_exceeded", param="input")
    if not text:
        raise invalid("input", "it is empty")


HANDLERS = [create_speech]
