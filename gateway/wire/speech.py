"""The speech endpoints' requests and events."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from gateway.broker.messages import Done
from gateway.media.encode import AudioFormat
from gateway.media.pcm import OUTPUT_RATE
from gateway.wire.common import Json, VoiceId, token_usage
from gateway.wire.decoding import convert, decode, invalid, missing

_RATES = (8000, 16000, 22050, 24000, 32000, 44100, 48000)
_OPUS_RATES = (8000, 16000, 24000, 48000)


class SpeechSettings(Struct, kw_only=True):
    model: str = ""
    voice: str | VoiceId | None = None
    response_format: AudioFormat = "mp3"
    sample_rate: int | None = None
    speed: Annotated[float, Meta(ge=0.25, le=4)] = 1.0
    instructions: Annotated[str, Meta(max_length=100_000)] | None = None
    seed: int | None = None
    language: Annotated[str, Meta(max_length=64)] | None = None
    clean_text: bool | None = None
    lexicon: dict[str, str] = {}
    word_times: bool = False
    subtitles: Literal["srt", "vtt"] | None = None
    guidance_scale: Annotated[float, Meta(ge=0, le=10)] | None = None
    steps: Annotated[int, Meta(ge=1, le=50)] | None = None

    def rate(self) -> int:
        usual = 8000 if self.response_format in ("ulaw", "alaw") else OUTPUT_RATE
        rates = _OPUS_RATES if self.response_format == "opus" else _RATES
        if self.sample_rate not in (None, *rates):
            raise invalid("sample_rate", f"{self.response_format} takes one of {', '.join(map(str, rates))}")
        return self.sample_rate or usual


class SpeechRequest(SpeechSettings):
    input: str
    stream: bool = True
    stream_format: Literal["audio", "sse"] = "audio"
    voices: Annotated[list[str | VoiceId], Meta(max_length=4)] = []


class SocketSettings(SpeechSettings):
    response_format: AudioFormat = "pcm"


class AppendText(Struct, tag="text.append"):
    text: str


class FlushText(Struct, tag="text.flush"):
    pass


class CancelSpeech(Struct, tag="speech.cancel"):
    pass


class UpdateSettings(Struct, tag="session.update"):
    session: SocketSettings = field(default_factory=SocketSettings)


SocketEvent = AppendText | FlushText | CancelSpeech | UpdateSettings


def parse_event(message: bytes, max_depth: int) -> SocketEvent:
    event = decode(message, Json, max_depth)
    if not event.get("type"):
        raise missing("type")
    return convert(event, SocketEvent)  # type: ignore[arg-type]


def audio_delta(audio: bytes) -> Json:
    """msgspec writes bytes as base64."""
    return {"type": "speech.audio.delta", "audio": audio}


def timed_word(text: str, span: tuple[int, int], start_s: float, end_s: float) -> Json:
    times = {"start": round(start_s, 3), "end": round(end_s, 3)}
    return {"word": text[slice(*span)], **times, "text_start": span[0], "text_end": span[1]}


def words_delta(words: list[Json]) -> Json:
    return {"type": "speech.words.delta", "words": words}


def subtitles_done(form: str, text: str) -> Json:
    return {"type": "speech.subtitles.done", "format": form, "text": text}


def audio_done(usage: Done) -> Json:
    return {"type": "speech.audio.done", "usage": token_usage(usage)}
