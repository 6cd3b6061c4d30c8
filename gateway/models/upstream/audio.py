"""Speech and transcription tasks as requests to an upstream server."""

import io
import wave

import aiohttp
import msgspec

from gateway.broker.messages import Audio, Done, Failed, Partial, Segment, Speak, Transcribe, Transcript, Word
from gateway.media.pcm import OUTPUT_RATE
from gateway.media.vad import RATE
from gateway.models.upstream.client import Client, Deliver, Extend, json_body, read_up_to

# No passage takes five minutes to say.
_MAX_SPEECH_BYTES = 300 * 2 * OUTPUT_RATE
_MAX_TRANSCRIPT_BYTES = 1 << 22
_NOT_PCM = (b"RIFF", b"OggS", b"fLaC", b"ID3")


async def speak(client: Client, task: Speak, model: str, deliver: Deliver) -> Done | Failed:
    """Asks the server for raw PCM, and delivers it as it arrives."""
    optional = {"instructions": task.instructions, "speed": task.speed != 1 and task.speed}
    body = {key: value for key, value in optional.items() if value} | client.options.extra_body
    body |= {"model": model, "input": task.text, "voice": task.voice, "response_format": "pcm"}

    async def read(response: aiohttp.ClientResponse, extend: Extend) -> Done | Failed:
        """Delivers the response's PCM as it comes, in whole samples. Fails if it is another format."""
        size, half_sample = 0, b""
        async for data in response.content.iter_any():
            if not size and (
                data.startswith(_NOT_PCM) or not response.content_type.startswith(("audio/", "application/o"))
            ):
                return client.failures.of("did not answer with raw 24 kHz PCM", "upstream_error", 502)
            size, data = size + len(data), half_sample + data
            whole = len(data) // 2 * 2
            half_sample = data[whole:]
            deliver([Audio(data[:whole])])
            extend(client.options.stall_timeout_s)
            if size > _MAX_SPEECH_BYTES:
                return Done("length")
        return Done()

    return await client.post("/audio/speech", json_body(msgspec.json.encode(body)), read)


class _Span(msgspec.Struct):
    """A timed segment or word in the server's transcript."""

    start: float
    end: float
    text: str = ""
    word: str = ""


class _Language(msgspec.Struct):
    code: str


class _Transcription(msgspec.Struct):
    text: str
    language: str | None = None
    languages: list[_Language] | None = None
    segments: list[_Span] | None = None
    words: list[_Span] | None = None


async def transcribe(
    client: Client, task: Transcribe, model: str, languages: dict[str, str], deliver: Deliver
) -> Done | Failed:
    """Has the server transcribe or translate a clip.

    Asks for times only if the client did and the model has them. Without any, the clip is one segment.
    """
    # Of OpenAI's transcribers, only whisper-1 has times.
    timestamps = "none" if model.startswith("gpt-") else task.timestamps
    fields = {"model": model, "prompt": task.prompt, "temperature": task.temperature, **client.options.extra_body}
    fields["languages[]" if model.startswith("gpt-transcribe") else "language"] = not task.translate and task.language
    fields["response_format"] = "json" if timestamps == "none" else "verbose_json"

    def form() -> aiohttp.FormData:
        data = aiohttp.FormData({name: str(value) for name, value in fields.items() if value})
        for granularity in ("segment", "word") if timestamps == "word" else ():
            data.add_field("timestamp_granularities[]", granularity)
        data.add_field("file", _wav(task.pcm), filename="speech.wav", content_type="audio/wav")
        return data

    async def read(response: aiohttp.ClientResponse, extend: Extend) -> Done | Failed:
        """Parses the server's transcript, and delivers it."""
        heard = msgspec.json.decode(await read_up_to(response, _MAX_TRANSCRIPT_BYTES), type=_Transcription)
        named = (heard.languages[0].code if heard.languages else heard.language or "").casefold()
        code = next((code for code, name in languages.items() if named in (code, name.casefold())), "")
        segments = _segments(heard, len(task.pcm) / (2 * RATE))
        deliver([Partial(segment.text) for segment in segments if task.stream])
        deliver([Transcript(task.language or code, segments)])
        return Done()

    return await client.post("/audio/translations" if task.translate else "/audio/transcriptions", form, read)


def _segments(heard: _Transcription, length_s: float) -> list[Segment]:
    """The server's segments, each with the words that fall in it."""
    spans = [span for span in heard.segments or [_Span(0, length_s, heard.text)] if span.text.strip()]
    segments = [Segment(f" {span.text.strip()}", span.start, span.end) for span in spans]
    for word in (heard.words or []) if segments else ():
        owner = next((segment for segment in segments if (word.start + word.end) / 2 < segment.end_s), segments[-1])
        owner.words.append(Word(word.word.strip(), word.start, word.end))
    return segments


def _wav(pcm: bytes) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes(pcm)
    return file.getvalue()
