"""The speech endpoints' requests and events."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from gateway.broker.messages import Done
from gateway.errors import invalid
from gateway.media.encode import AudioFormat
from gateway.media.pcm import OUTPUT_RATE
from gateway.wire.common import Json, VoiceId, token_usage
from gateway.wire.decoding import convert, decode, missing

_RATES = (8000, 16000, 22050, 24000, 32000, 44100, 48000)
_OPUS_RATES = (8000, 16000, 24000, 48000)


class SpeechSettings(Struct, kw_only=True):
    model: str = ""
    """A speech model. One of OpenAI's names, or none, means the default."""
    voice: str | VoiceId | None = None
    """One of the model's voices, one of OpenAI's, or a custom voice."""
    response_format: AudioFormat = "mp3"
    """How the audio is encoded. `pcm` is raw 16-bit little-endian mono."""
    sample_rate: Annotated[int, Meta(extra_json_schema={"enum": _RATES})] | None = None
    """In Hz. The default is 24000, or 8000 for `ulaw` and `alaw`. `opus` takes 8000, 16000, 24000 or 48000."""
    speed: Annotated[float, Meta(ge=0.25, le=4)] = 1.0
    """How fast to speak. The pitch does not change."""
    instructions: Annotated[str, Meta(max_length=100_000)] | None = None
    """Describes the voice or its manner, for a model that uses this."""
    seed: int | None = None
    """Repeats an earlier delivery."""
    language: Annotated[str, Meta(max_length=64)] | None = None
    """The text's language, such as `fr` or `en-GB`. Without it, the server tells from the text."""
    clean_text: bool | None = None
    """Whether markup is removed, and numbers and symbols are written out. The default is the server's."""
    lexicon: dict[str, str] = {}
    """By word, a respelling, or IPA between slashes."""
    word_times: bool = False
    """Whether `speech.words.delta` events say when each word is spoken. It needs a reply in events."""
    subtitles: Literal["srt", "vtt"] | None = None
    """Adds a `speech.subtitles.done` event with a whole file in this format. It needs a reply in events."""
    guidance_scale: Annotated[float, Meta(ge=0, le=10)] | None = None
    """For VibeVoice, how strongly speech is steered towards the text and the voice."""
    steps: Annotated[int, Meta(ge=1, le=50)] | None = None
    """For VibeVoice, the diffusion steps for each frame. Fewer are faster."""

    def rate(self) -> int:
        """The output's sample rate. Raises if the format does not take it."""
        usual = 8000 if self.response_format in ("ulaw", "alaw") else OUTPUT_RATE
        rates = _OPUS_RATES if self.response_format == "opus" else _RATES
        if self.sample_rate not in (None, *rates):
            raise invalid("sample_rate", f"{self.response_format} takes one of {', '.join(map(str, rates))}")
        return self.sample_rate or usual


class SpeechRequest(SpeechSettings):
    input: str
    """The text to speak."""
    stream: bool = True
    """If false, the server waits, and sends a whole file whose header states its length."""
    stream_format: Literal["audio", "sse"] = "audio"
    """`sse` sends the audio in `speech.audio.delta` events."""
    voices: Annotated[list[str | VoiceId], Meta(max_length=4)] = []
    """For a script, the voice of each speaker in turn."""


class SocketSettings(SpeechSettings):
    response_format: AudioFormat = "pcm"


class AppendText(Struct, tag="text.append"):
    """Adds text, which is spoken as soon as it makes a phrase."""

    text: str
    """The next piece, of any length."""


class FlushText(Struct, tag="text.flush"):
    """Speaks the rest, and ends the file with `speech.audio.done`."""


class CancelSpeech(Struct, tag="speech.cancel"):
    """Drops all that is unspoken."""


class UpdateSettings(Struct, tag="session.update"):
    """Replaces all settings, from the next text on."""

    session: SocketSettings = field(default_factory=SocketSettings)
    """The new settings."""


SocketEvent = AppendText | FlushText | CancelSpeech | UpdateSettings


def parse_event(message: bytes, max_depth: int) -> SocketEvent:
    event = decode(message, Json, max_depth)
    if not event.get("type"):
        raise missing("type")
    return convert(event, SocketEvent)  # type: ignore[arg-type]


def audio_delta(audio: bytes) -> Json:
    """The event for more audio. msgspec writes its bytes as base64."""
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
