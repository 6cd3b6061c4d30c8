"""POST /v1/audio/speech."""

from contextlib import aclosing
from tempfile import SpooledTemporaryFile

from gateway.broker.messages import Done
from gateway.errors import invalid
from gateway.http.exchange import Exchange, endpoint
from gateway.media.encode import CONTENT_TYPES
from gateway.pipelines.context import RequestContext
from gateway.pipelines.speech.output import Subtitles, check_length, encoded, speech_options, timed_words
from gateway.pipelines.speech.speak import speak
from gateway.pipelines.speech.timing import WordTimes
from gateway.text.breaks import check_breaks
from gateway.text.script import ScriptLine, label_spans, read_script
from gateway.wire.speech import SpeechRequest, audio_delta, audio_done, subtitles_done, words_delta

# A larger file waits on disk.
_MEMORY_BYTES = 1 << 22


@endpoint("/v1/audio/speech", "speech")
async def create_speech(exchange: Exchange, context: RequestContext) -> None:
    services = context.services
    request = await exchange.json(SpeechRequest)
    exchange.model = services.registry.speech(request.model).name
    _check(request, services.config.limits.speech_input_chars)
    options = await speech_options(context, request, request.voices)
    exchange.model = options.voices.model.name
    if options.cleans(services.config):
        check_breaks(request.input)
    script, labels = [ScriptLine(0, request.input)], []
    if request.voices or options.voices.model.info.max_speakers > 1:
        script = await services.streaming.run(read_script, request.input)
        labels = label_spans(request.input) if request.word_times else []
    speech = speak(context, script, options.with_speakers(1 + max(line.speaker for line in script)))

    content_type, as_events = CONTENT_TYPES[request.response_format], request.stream_format == "sse"
    if not (request.stream or as_events):
        with SpooledTemporaryFile(_MEMORY_BYTES) as file:
            async for _ in encoded(context, speech, request, file):
                pass
            await exchange.reply_with_file(file, content_type)
        return
    async with aclosing(encoded(context, speech, request)) as events:
        async for event in events:
            if isinstance(event, bytes):
                await (exchange.write_event(audio_delta(event)) if as_events else exchange.write(event, content_type))
            elif isinstance(event, WordTimes) and request.word_times:
                await exchange.write_event(words_delta(timed_words(request.input, event, labels)))
            elif isinstance(event, Subtitles):
                await exchange.write_event(subtitles_done(*event))
            elif isinstance(event, Done) and as_events:
                await exchange.write_event(audio_done(event))


def _check(request: SpeechRequest, max_chars: int) -> None:
    """Raises if the input is empty or too long, or asks for events in a reply that has none."""
    check_length(len(request.input), max_chars, "input")
    if not request.input:
        raise invalid("input", "it is empty")
    if (request.word_times or request.subtitles) and request.stream_format != "sse":
        raise invalid(
            "word_times" if request.word_times else "subtitles", 'they come as events, so set `stream_format` to "sse"'
        )


HANDLERS = [create_speech]
