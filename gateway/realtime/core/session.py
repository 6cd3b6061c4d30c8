"""What a client has asked of a call, and what that comes to on this server."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from gateway.broker.messages import Sample, Tool
from gateway.errors import ApiError, invalid, quoted
from gateway.media.pcm import OUTPUT_RATE
from gateway.pipelines.speech.voices import ResolvedVoices

DEFAULT_INSTRUCTIONS = "You are a helpful voice assistant. Answer in one or two short sentences of plain speech."


class AudioFormat(Struct, frozen=True):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int = 8000

    def seconds(self, data: bytes) -> float:
        return len(data) / self.rate / (2 if self.type == "audio/pcm" else 1)


PCM = AudioFormat(rate=OUTPUT_RATE)
"""What models speak, and what a transport's media carries."""


class TurnDetection(Struct, frozen=True):
    """How the end of the caller's turn is found, and what follows it."""

    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: float = 0.5
    prefix_padding_ms: int = 300
    silence_duration_ms: int = 500
    idle_timeout_ms: int | None = None
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"
    create_response: bool = True
    interrupt_response: bool = True


class Transcription(Struct, frozen=True, omit_defaults=True):
    """Which transcriber writes down the caller's words, and its hints."""

    model: str = ""
    language: str = ""
    languages: list[str] = []
    prompt: str = ""
    keywords: list[str] = []


class Settings(Struct, frozen=True):
    """What a client asks of a call, or of one response. Where a setting is None or empty, the model decides."""

    type: Literal["realtime", "transcription"] = "realtime"
    model: str = ""
    instructions: str | None = None
    output_modalities: list[Literal["text", "audio"]] = []
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] = "auto"
    only_tool: str | None = None
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = None
    temperature: float | None = None
    logprobs: bool = False
    report_timings: bool = False
    input_format: AudioFormat = PCM
    noise_reduction: Literal["near_field", "far_field"] | None = None
    turn_detection: TurnDetection | None = TurnDetection()
    transcription: Transcription | None = None
    output_format: AudioFormat = PCM
    voice: str | None = None
    speed: float = 1.0


@dataclass(frozen=True)
class Session:
    """Settings, with the models that serve them. An update makes a new one, so one that is refused changes nothing."""

    settings: Settings
    id: str
    expires_at: int
    kind: Literal["chat", "reading", "duplex", "transcription"]
    """Which responder answers."""
    model: str
    """The served model or cascade, as headers and metrics name it."""
    models: tuple[str, ...] = ()
    """The models that run. A key must be allowed the first, to hold the call."""
    transcriber: str | None = None
    voices: ResolvedVoices | None = None
    """None if replies are text."""
    custom_voice: Sample | None = None
    """The recording of `settings.voice`, which the call keeps even if that voice is deleted."""
    hears: bool = False
    """Whether the chat model takes the caller's audio itself."""
    sees: bool = False
    can_read: bool = False
    """Whether there is a speech model to say a text word for word."""
    speculates: bool = False
    """Whether a reply may be begun before it is known to be wanted."""
    finds_turns: bool = True
    """False if the caller's turns would be of no use, because they are neither answered nor transcribed."""

    @property
    def takes_turns(self) -> bool:
        """Whether the server decides when the assistant speaks and stops. A duplex model does that itself."""
        return self.kind != "duplex"

    @property
    def detection(self) -> TurnDetection | None:
        """The turn detection in force, or None if it is off or of no use."""
        return self.settings.turn_detection if self.finds_turns else None

    @property
    def answers_turns(self) -> bool:
        """Whether the end of a turn starts a response unasked."""
        return bool(self.detection and self.detection.create_response) and self.kind in ("chat", "reading")

    @property
    def interrupts(self) -> bool:
        """Whether the caller's speech cuts a reply off."""
        return bool(self.detection and self.detection.interrupt_response) and self.takes_turns

    @property
    def idle_timeout_ms(self) -> int | None:
        return self.detection.idle_timeout_ms if self.detection and self.takes_turns else None

    @property
    def instructions(self) -> str:
        if self.settings.instructions is None:
            return DEFAULT_INSTRUCTIONS if self.kind == "chat" else ""
        return self.settings.instructions

    @property
    def temperature(self) -> float:
        return 0.7 if self.settings.temperature is None else self.settings.temperature

    @property
    def transcription(self) -> Transcription | None:
        """The settings for the caller's transcripts, or None if the client wants none."""
        return self.settings.transcription or (Transcription() if self.kind == "transcription" else None)

    def check_can_respond(self) -> None:
        """Raises if no response can be made. An update is not held to this: its tools may come in the next."""
        settings = self.settings
        if self.kind == "duplex":
            return
        if self.kind == "transcription":
            raise ApiError("A transcription session makes no responses.", "unsupported_event", param="type")
        if settings.only_tool is not None and all(tool.name != settings.only_tool for tool in settings.tools):
            raise invalid("tool_choice", f"no tool is named {quoted(settings.only_tool)}")
        if settings.tool_choice == "required" and not settings.tools:
            raise invalid("tool_choice", "a call is required, but there are no tools")
