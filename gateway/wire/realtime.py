"""The realtime endpoint's settings, items and client events, in the GA shape."""

from contextlib import suppress
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, cast

import msgspec
from msgspec import Meta, Struct, defstruct

from gateway.config import Limits
from gateway.errors import ApiError
from gateway.wire.common import Json, VoiceId
from gateway.wire.decoding import convert, decode, missing
from gateway.wire.realtime_beta import upgrade

T = TypeVar("T")

Status = Literal["completed", "incomplete", "in_progress"]
Id = Annotated[str, Meta(min_length=1, max_length=256)]
Hint = Annotated[str, Meta(max_length=10_000)]
Milliseconds = Annotated[int, Meta(ge=0, le=600_000)]
Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]


def convert_field(name: str, value: Json, shape: type[T]) -> T:
    """Converts one field of an event, so that an error gives the whole path."""
    return getattr(convert({name: value}, _holder(name, cast(Any, shape))), name)


@cache
def _holder(name: str, shape: Any) -> type[Struct]:
    return defstruct("Holder", [(name, shape)])


class _Frozen(Struct, frozen=True):
    pass


class _Typed(Struct, frozen=True, tag_field="type"):
    pass


# The session.


class Pcm(_Typed, frozen=True, tag="audio/pcm"):
    rate: Literal[24000] = 24000


class MuLaw(_Typed, frozen=True, tag="audio/pcmu"):
    pass


class ALaw(_Typed, frozen=True, tag="audio/pcma"):
    pass


Format = Pcm | MuLaw | ALaw


class ServerVad(_Typed, frozen=True, tag="server_vad"):
    threshold: Annotated[float, Meta(ge=0, le=1)] = 0.5
    prefix_padding_ms: Milliseconds = 300
    silence_duration_ms: Milliseconds = 500
    idle_timeout_ms: Annotated[int, Meta(gt=0, le=3_600_000)] | None = None
    create_response: bool = True
    interrupt_response: bool = True


class SemanticVad(_Typed, frozen=True, tag="semantic_vad"):
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"
    create_response: bool = True
    interrupt_response: bool = True


Detection = ServerVad | SemanticVad


class Transcription(_Frozen, frozen=True, omit_defaults=True):
    model: Hint = ""
    language: Hint = ""
    languages: list[Hint] = []
    prompt: Hint = ""
    keywords: list[Hint] = []


class NoiseReduction(_Frozen, frozen=True):
    type: Literal["near_field", "far_field"] = "near_field"


class Input(_Frozen, frozen=True):
    format: Format = Pcm()
    transcription: Transcription | None = None
    noise_reduction: NoiseReduction | None = None
    turn_detection: Detection | None = None


class Output(_Frozen, frozen=True):
    format: Format = Pcm()
    voice: str | VoiceId | None = None
    speed: Annotated[float, Meta(ge=0.25, le=1.5)] = 1.0


class AudioSettings(_Frozen, frozen=True):
    input: Input = Input()
    output: Output = Output()


class Function(_Typed, frozen=True, tag="function"):
    name: Id
    description: str = ""
    parameters: Json = {}


class NamedFunction(_Typed, frozen=True, tag="function"):
    name: str


class Settings(_Frozen, frozen=True):
    """A session's settings, or those of one response. Where one is None or empty, the model decides."""

    type: Literal["realtime", "transcription"] = "realtime"
    model: Hint = ""
    instructions: str | None = None
    output_modalities: list[Literal["text", "audio"]] = []
    audio: AudioSettings = AudioSettings()
    tools: list[Function] = []
    tool_choice: Literal["auto", "none", "required"] | NamedFunction = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Annotated[int, Meta(ge=1)] | Literal["inf"] = "inf"
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    include: list[Literal["item.input_audio_transcription.logprobs"]] = []
    report_timings: bool = False
    """This server's own. It is asked for, so that a client which checks events strictly meets no unknown field."""


# Items, as a client gives them.


class TextContent(_Typed, frozen=True, tag="input_text"):
    text: str


class OutputTextContent(TextContent, frozen=True, tag="output_text"):
    pass


class AudioContent(_Typed, frozen=True, tag="input_audio"):
    audio: str = ""
    transcript: str = ""


class OutputAudioContent(_Typed, frozen=True, tag="output_audio"):
    transcript: str = ""


class ImageContent(_Typed, frozen=True, tag="input_image"):
    image_url: str
    detail: Literal["auto", "low", "high"] = "auto"


Content = TextContent | OutputTextContent | AudioContent | OutputAudioContent | ImageContent


class MessageItem(_Typed, frozen=True, tag="message"):
    role: Literal["user", "assistant", "system", "developer"]
    content: list[Content]
    id: Id | None = None


class CallItem(_Typed, frozen=True, tag="function_call"):
    name: Id
    arguments: str = ""
    call_id: Id | None = None
    id: Id | None = None


class OutputItem(_Typed, frozen=True, tag="function_call_output"):
    call_id: Id
    output: str
    id: Id | None = None


class Reference(_Typed, frozen=True, tag="item_reference"):
    id: Id


NewItem = MessageItem | CallItem | OutputItem


# Client events.


class UpdateSession(_Typed, frozen=True, tag="session.update"):
    session: Json
    """Kept as it came, because absent and null differ in an update."""


class Append(_Typed, frozen=True, tag="input_audio_buffer.append"):
    audio: str


class Commit(_Typed, frozen=True, tag="input_audio_buffer.commit"):
    pass


class Clear(_Typed, frozen=True, tag="input_audio_buffer.clear"):
    pass


class CreateItem(_Typed, frozen=True, tag="conversation.item.create"):
    item: NewItem
    previous_item_id: str | None = None


class RetrieveItem(_Typed, frozen=True, tag="conversation.item.retrieve"):
    item_id: str


class DeleteItem(_Typed, frozen=True, tag="conversation.item.delete"):
    item_id: str


class TruncateItem(_Typed, frozen=True, tag="conversation.item.truncate"):
    item_id: str
    audio_end_ms: Annotated[float, Meta(ge=0)]
    content_index: Literal[0] = 0


class CreateResponse(_Typed, frozen=True, tag="response.create"):
    response: Json = {}
    """Holds a `ResponseOptions`, and changes to the session's `Settings` for this response alone."""


class CancelResponse(_Typed, frozen=True, tag="response.cancel"):
    response_id: str | None = None


class ClearOutput(_Typed, frozen=True, tag="output_audio_buffer.clear"):
    pass


class ResponseOptions(_Frozen, frozen=True):
    conversation: Literal["auto", "none"] = "auto"
    input: list[NewItem | Reference] | None = None
    metadata: Metadata | None = None


ItemEvent = CreateItem | RetrieveItem | DeleteItem | TruncateItem
ClientEvent = UpdateSession | Append | Commit | Clear | ItemEvent | CreateResponse | CancelResponse | ClearOutput

SMALL_MESSAGE_BYTES = 1 << 15
"""Little enough to parse on the event loop."""
_STRICTLY = msgspec.json.Decoder(Append | Commit)


class _Identified(Struct):
    event_id: str | None = None


def check_size(message: bytes, limits: Limits) -> None:
    if len(message) > limits.realtime_message_mib * 2**20:
        reason = f"The message is larger than the limit of {limits.realtime_message_mib:g} MiB."
        raise ApiError(reason, "limit_exceeded")


def parse_event(message: bytes, limits: Limits) -> ClientEvent:
    check_size(message, limits)
    # Nearly every message is audio. A small, flat one is within the limits, and needs no mending unless this fails.
    if len(message) <= SMALL_MESSAGE_BYTES and b"[" not in message and message.rfind(b"{") == 0:
        with suppress(ValueError, msgspec.MsgspecError):
            if isinstance(audio := _STRICTLY.decode(message), Append):
                return audio
    event = decode(message, Json, limits.json_depth)
    if not event.get("type"):
        raise missing("type")
    return convert(upgrade(event), cast(Any, ClientEvent))


def event_id(message: bytes) -> str | None:
    """Skips over everything else, so it is quick even for a message that was refused for its size."""
    try:
        return msgspec.json.decode(message, type=_Identified).event_id
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return None


# Requests for a client secret.


class Expiry(_Frozen, frozen=True):
    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[int, Meta(ge=10, le=7200)] = 600


Lock = Literal["model", "instructions", "tools", "voice"]


class SecretRequest(_Frozen, frozen=True):
    expires_after: Expiry = Expiry()
    session: Json = {}
    lock: list[Lock] = []
    max_calls: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None


class BetaExpiry(_Frozen, frozen=True):
    """The two beta routes name the same thing differently."""

    expires_after: Expiry | None = None
    expires_at: Expiry = Expiry()


class BetaSecretRequest(_Frozen, frozen=True):
    client_secret: BetaExpiry = BetaExpiry()
    lock: list[Lock] = []
    max_calls: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None
