"""What the speech endpoints share: their settings as options, and the speech as a file and word times."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, closing
from typing import IO, NamedTuple

from gateway.broker.messages import Audio, Done
from gateway.errors import ApiError
from gateway.pipelines.audio import StreamEncoder
from gateway.pipelines.context import RequestContext
from gateway.pipelines.speech.captions import subtitles_of
from gateway.pipelines.speech.reading import SpeechOptions
from gateway.pipelines.speech.timing import WordTimes
from gateway.pipelines.speech.voices import resolve_voices
from gateway.wire.common import Json, VoiceId, voice_name
from gateway.wire.speech import SpeechSettings, timed_word


class Subtitles(NamedTuple):
    format: str
    text: str


def check_length(chars: int, max_chars: int, param: str) -> None:
    if chars > max_chars:
        raise ApiError(
            f"The input has {chars:,} characters; the limit is {max_chars:,}.", "limit_exceeded", param=param
        )


async def speech_options(
    context: RequestContext, settings: SpeechSettings, voices: Sequence[str | VoiceId] = ()
) -> SpeechOptions:
    """A speech request's settings, with its model and voices resolved."""
    model, names = context.services.registry.speech(settings.model), map(voice_name, voices or [settings.voice or ""])
    return SpeechOptions(
        await resolve_voices(context, model, list(names), settings.model),
        speed=settings.speed,
        instructions=settings.instructions,
        language=settings.language,
        seed=settings.seed,
        clean=settings.clean_text,
        guidance_scale=settings.guidance_scale,
        steps=settings.steps,
        lexicon=settings.lexicon,
    )


async def encoded(
    context: RequestContext,
    speech: AsyncGenerator[Audio | WordTimes | Done, None],
    settings: SpeechSettings,
    file: IO[bytes] | None = None,
) -> AsyncGenerator[bytes | WordTimes | Subtitles | Done, None]:
    """Encodes the audio of `speech` as a file's bytes, adds subtitles if asked, and passes the rest on.

    Given a `file`, the bytes go there.
    """
    times: list[WordTimes] = []
    with closing(StreamEncoder(context.services.streaming, settings.response_format, settings.rate(), file)) as encoder:
        async with aclosing(speech):
            async for event in speech:
                if isinstance(event, Audio):
                    if data := await encoder.push(event.pcm):
                        yield data
                    continue
                if isinstance(event, Done) and (data := await encoder.finish()):
                    yield data
                if settings.subtitles and isinstance(event, WordTimes):
                    times.append(event)
                elif settings.subtitles:
                    text = await context.services.decoding.run(subtitles_of, times, settings.subtitles)
                    yield Subtitles(settings.subtitles, text)
                yield event


def timed_words(text: str, times: WordTimes, skipped: Sequence[tuple[int, int]] = ()) -> list[Json]:
    """The words' times for the client, with offsets into its `text`, of which the `skipped` spans were never spoken."""

    def offset(spoken: int) -> int:
        """The offset in the client's text of an offset in what was spoken."""
        for start, end in skipped:
            if spoken < start:
                break
            spoken += end - start
        return spoken

    return [
        timed_word(text, (offset(start.text_offset), offset(end.text_offset - 1) + 1), start.audio_s, end.audio_s)
        for start, end in times.spans()
    ]
