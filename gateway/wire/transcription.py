"""The transcription and translation endpoints' request, replies and events."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

from gateway.broker.messages import Done, Segment, Transcript
from gateway.errors import invalid
from gateway.wire.common import InputAudio, Json, token_logprob, token_usage

LIST_FIELDS = frozenset(
    {"languages", "keywords", "include", "timestamp_granularities", "known_speaker_names", "known_speaker_references"}
)

_MAX_KNOWN_SPEAKERS, _MAX_SPEAKERS = 4, 32
_SPEAKER_FORMATS = ("diarized_json", "srt", "vtt")
MAX_REFERENCE_S = 10.5
"""OpenAI's limit of 10 s, and room for the padding that a codec adds."""


class TranscriptionRequest(Struct):
    model: str = ""
    """A transcriber. One of OpenAI's names, or none, means the default."""
    language: str | None = None
    """A code, a tag such as `en-US`, or an English name. Without it, the model tells by ear."""
    languages: list[str] = []
    """In place of `language`, those among which the model chooses."""
    prompt: Annotated[str, Meta(max_length=100_000)] = ""
    """Text that Whisper takes as context."""
    keywords: Annotated[list[Annotated[str, Meta(max_length=1000)]], Meta(max_length=1000)] = []
    """Names and terms that the recording may hold."""
    temperature: Annotated[float, Meta(ge=0, le=1)] = 0.0
    """For Whisper, how random its choice of words is."""
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json", "diarized_json"] = "json"
    """`verbose_json` has times, `diarized_json` has speakers too, and `srt` and `vtt` are subtitles."""
    stream: bool = False
    """Whether the text comes as server-sent events. It needs `json`, `text` or `diarized_json`."""
    include: list[Literal["logprobs"]] = []
    """`logprobs` adds each token's log probability to `json`."""
    timestamp_granularities: list[Literal["segment", "word"]] = []
    """`word` adds each word's times to `verbose_json` or `diarized_json`."""
    known_speaker_names: list[Annotated[str, Meta(max_length=100)]] = []
    """Up to four names, to use in place of the labels A, B and so on."""
    known_speaker_references: list[str] = []
    """For each of those names, a data URL with up to 10 s of that speaker."""
    diarize: bool = False
    """Whether `srt` and `vtt` name the speakers."""
    num_speakers: Annotated[int, Meta(ge=1, le=_MAX_SPEAKERS)] | None = None
    """How many people speak, if you know. It needs `diarized_json`, `srt` or `vtt`."""
    input_audio: InputAudio | None = None
    """In place of the file, when the request is JSON."""

    def check(self) -> None:
        """Raises if the fields contradict each other."""
        names, references = self.known_speaker_names, self.known_speaker_references
        if self.speaker_fields and self.response_format not in _SPEAKER_FORMATS:
            raise invalid(self.speaker_fields[0], "speakers are named only in the formats diarized_json, srt and vtt")
        if self.num_speakers and self.num_speakers < len(names):
            raise invalid("num_speakers", f"it is fewer than the {len(names)} known_speaker_names")
        if len(names) != len(references):
            raise invalid("known_speaker_references", f"give one for each of the {len(names)} known_speaker_names")
        if len(names) > _MAX_KNOWN_SPEAKERS:
            raise invalid("known_speaker_names", f"at most {_MAX_KNOWN_SPEAKERS} speakers can be named")
        if len(set(names)) < len(names) or not all(name.strip() for name in names):
            raise invalid("known_speaker_names", "each speaker needs a name of their own")
        if self.language and self.languages:
            raise invalid("languages", "give `language` or `languages`, not both")
        if self.stream and self.response_format not in ("json", "text", "diarized_json"):
            raise invalid("stream", f"{self.response_format} cannot be streamed; use json, text or diarized_json")
        if "word" in self.timestamp_granularities and not self.response_format.endswith("_json"):
            raise invalid(
                "timestamp_granularities", "word times need the response_format verbose_json or diarized_json"
            )
        if self.include and self.response_format not in (("json", "text") if self.stream else ("json",)):
            raise invalid("include", "logprobs need the response_format json")

    @property
    def speaker_fields(self) -> list[str]:
        """The names of the fields that are set and that ask for speakers."""
        fields = "known_speaker_names", "known_speaker_references", "diarize", "num_speakers"
        return [name for name in fields if getattr(self, name)]

    @property
    def names_speakers(self) -> bool:
        """Whether the reply is to say who spoke."""
        is_implied = self.model.endswith("-diarize") and self.response_format in _SPEAKER_FORMATS
        return bool(self.response_format == "diarized_json" or self.speaker_fields or is_implied)

    @property
    def timestamps(self) -> Literal["none", "segment", "word"]:
        """How fine the times must be for the reply's format."""
        if self.response_format in ("json", "text"):
            return "none"
        return "word" if "word" in self.timestamp_granularities or self.response_format in ("srt", "vtt") else "segment"


def plain_json(text: str, findings: Json, duration_s: float) -> Json:
    return {"text": text, **findings, "usage": _duration_usage(duration_s)}


def verbose_json(
    request: TranscriptionRequest, text: str, transcript: Transcript, duration_s: float, task: str, language: str
) -> Json:
    reply = {
        "task": task,
        "language": language,
        "duration": round(duration_s, 3),
        "text": text,
        "segments": [_segment(index, segment) for index, segment in enumerate(transcript.segments)],
        "usage": _duration_usage(duration_s),
    }
    if request.timestamps == "word":
        reply["words"] = [word for segment in transcript.segments for word in _words(segment)]
    return reply


def diarized_json(text: str, segments: list[Json], duration_s: float) -> Json:
    usage = _duration_usage(duration_s)
    return {"task": "transcribe", "duration": round(duration_s, 3), "text": text, "segments": segments, "usage": usage}


def diarized_segment(number: int, speaker: str, segment: Segment) -> Json:
    """A segment with its speaker, the same in a reply and as an event."""
    return {
        "type": "transcript.text.segment",
        "id": f"seg_{number}",
        "speaker": speaker,
        "start": round(segment.start_s, 3),
        "end": round(segment.end_s, 3),
        "text": segment.text.strip(),
        **({"words": _words(segment)} if segment.words else {}),
    }


def text_delta(text: str, **fields: str) -> Json:
    return {"type": "transcript.text.delta", "delta": text, **fields}


def text_done(text: str, findings: Json, usage: Done) -> Json:
    return {"type": "transcript.text.done", "text": text, **findings, "usage": {"type": "tokens", **token_usage(usage)}}


def findings(request: TranscriptionRequest, transcript: Transcript, languages: list[str]) -> Json:
    """The reply's fields for the languages heard and, if asked for, the log probabilities."""
    found: Json = {"languages": [{"code": code} for code in languages]}
    if request.include:
        found["logprobs"] = [token_logprob(each.token, each.logprob) for each in transcript.logprobs]
    return found


def _duration_usage(duration_s: float) -> Json:
    return {"type": "duration", "seconds": math.ceil(round(duration_s, 3))}


def _words(segment: Segment) -> list[Json]:
    return [
        {"word": word.text.strip(), "start": round(word.start_s, 3), "end": round(word.end_s, 3)}
        for word in segment.words
    ]


def _segment(index: int, segment: Segment) -> Json:
    return {
        "id": index,
        "seek": round(100 * segment.start_s),
        "start": round(segment.start_s, 3),
        "end": round(segment.end_s, 3),
        "text": segment.text,
        "tokens": segment.tokens,
        "temperature": segment.temperature,
        "avg_logprob": segment.avg_logprob,
        "compression_ratio": segment.compression_ratio,
        "no_speech_prob": segment.no_speech_prob,
    }
