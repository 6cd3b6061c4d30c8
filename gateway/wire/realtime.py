"""The realtime endpoint's settings, items and client events, in the GA shape."""

from contextlib import suppress
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, cast

import msgspec
from msgspec import Meta, Struct, defstruct

from gateway.config import Limits
from gateway.config.phone import SipUri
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
    """A struct with just that one field."""
    return defstruct("Holder", [(name, shape)])


class _Frozen(Struct, frozen=True):
    pass


class _Typed(Struct, frozen=True, tag_field="type"):
    """An immutable object whose `type` field says which kind it is."""


# The session.


class Pcm(_Typed, frozen=True, tag="audio/pcm"):
    """Raw 16-bit little-endian mono."""

    rate: Literal[24000] = 24000
    """Samples a second."""


class MuLaw(_Typed, frozen=True, tag="audio/pcmu"):
    """G.711 mu-law, at 8 kHz."""


class ALaw(_Typed, frozen=True, tag="audio/pcma"):
    """G.711 A-law, at 8 kHz."""


Format = Pcm | MuLaw | ALaw


class ServerVad(_Typed, frozen=True, tag="server_vad"):
    """Ends a turn after a fixed silence."""

    threshold: Annotated[float, Meta(ge=0, le=1)] = 0.5
    """How sure the detector must be that a sound is speech."""
    prefix_padding_ms: Milliseconds = 300
    """How much audio from before the speech a turn keeps."""
    silence_duration_ms: Milliseconds = 500
    """The silence that ends a turn."""
    idle_timeout_ms: Annotated[int, Meta(gt=0, le=3_600_000)] | None = None
    """The model speaks again if the caller is silent for this long after a reply has played."""
    create_response: bool = True
    """Whether each turn is answered without a `response.create`."""
    interrupt_response: bool = True
    """Whether speech over a reply cancels it."""


class SemanticVad(_Typed, frozen=True, tag="semantic_vad"):
    """Ends a turn when it sounds and reads as finished."""

    eagerness: Literal["low", "medium", "high", "auto"] = "auto"
    """Higher ends a turn sooner. `auto` is `medium`."""
    create_response: bool = True
    """Whether each turn is answered without a `response.create`."""
    interrupt_response: bool = True
    """Whether speech over a reply cancels it."""


Detection = ServerVad | SemanticVad


class Transcription(_Frozen, frozen=True, omit_defaults=True):
    model: Hint = ""
    """A transcriber. One of OpenAI's names, or none, means the call's own."""
    language: Hint = ""
    """A code, a tag such as `en-US`, or an English name."""
    languages: list[Hint] = []
    """In place of `language`, those among which the model chooses."""
    prompt: Hint = ""
    """Text that Whisper takes as context."""
    keywords: list[Hint] = []
    """Names and terms that the caller may say."""


class NoiseReduction(_Frozen, frozen=True):
    type: Literal["near_field", "far_field"] = "near_field"
    """`near_field` is for a headset or a phone, and `far_field` for a microphone across a room."""


class Input(_Frozen, frozen=True):
    format: Format = Pcm()
    """How the caller's audio is encoded."""
    transcription: Transcription | None = None
    """Turns on the events that give the caller's words."""
    noise_reduction: NoiseReduction | None = None
    """Filters the caller's audio before it is heard."""
    turn_detection: Detection | None = None
    """How the end of a turn is found: at first, by `server_vad`. With null, the client commits each turn."""


class Output(_Frozen, frozen=True):
    format: Format = Pcm()
    """How the replies' audio is encoded."""
    voice: str | VoiceId | None = None
    """One of the model's voices, one of OpenAI's, or a custom voice."""
    speed: Annotated[float, Meta(ge=0.25, le=1.5)] = 1.0
    """How fast to speak."""


class AudioSettings(_Frozen, frozen=True):
    input: Input = Input()
    """The caller's audio."""
    output: Output = Output()
    """The replies' audio."""


class Function(_Typed, frozen=True, tag="function"):
    name: Id
    """What the model calls it by."""
    description: str = ""
    """What it does, and when to call it."""
    parameters: Json = {}
    """A JSON schema, to which the arguments are kept."""


class NamedFunction(_Typed, frozen=True, tag="function"):
    name: str
    """The one of `tools` that the model must call."""


class Settings(_Frozen, frozen=True):
    """A session's settings, or those of one response. Where one is null or empty, the model decides."""

    type: Literal["realtime", "transcription"] = "realtime"
    """A `transcription` session only transcribes."""
    model: Hint = ""
    """A served model or cascade. One of OpenAI's names, or none, means the default."""
    instructions: str | None = None
    """The system message. The default asks for short spoken answers."""
    output_modalities: list[Literal["text", "audio"]] = []
    """Whether replies are spoken or only written. By default they are spoken, if the model can."""
    audio: AudioSettings = AudioSettings()
    """Formats, turns, transcripts and the voice."""
    tools: list[Function] = []
    """The functions that the model may call."""
    tool_choice: Literal["auto", "none", "required"] | NamedFunction = "auto"
    """Whether the model may or must call a tool, or which."""
    parallel_tool_calls: bool = True
    """Whether one reply may call several tools."""
    max_output_tokens: Annotated[int, Meta(ge=1)] | Literal["inf"] = "inf"
    """The most tokens that a reply may have."""
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    """Higher is more random. The default is 0.7."""
    include: list[Literal["item.input_audio_transcription.logprobs"]] = []
    """Adds each token's log probability to the caller's transcripts."""
    report_timings: bool = False
    """Whether `response.done` has the time of each stage of a turn, in `timings`. This server's own."""


# Items, as a client gives them.


class TextContent(_Typed, frozen=True, tag="input_text"):
    text: str
    """The words."""


class OutputTextContent(TextContent, frozen=True, tag="output_text"):
    pass


class AudioContent(_Typed, frozen=True, tag="input_audio"):
    audio: str = ""
    """In base64, in the session's input format."""
    transcript: str = ""
    """Its words, if you have them."""


class OutputAudioContent(_Typed, frozen=True, tag="output_audio"):
    transcript: str = ""
    """What the model said earlier."""


class ImageContent(_Typed, frozen=True, tag="input_image"):
    image_url: str
    """A data URL, or an http(s) URL on a public address."""
    detail: Literal["auto", "low", "high"] = "auto"
    """How finely the model looks at it, if the model has a choice."""


Content = TextContent | OutputTextContent | AudioContent | OutputAudioContent | ImageContent


class MessageItem(_Typed, frozen=True, tag="message"):
    role: Literal["user", "assistant", "system", "developer"]
    """Who wrote it."""
    content: list[Content]
    """Its parts."""
    id: Id | None = None
    """The item's id. Without it, the server makes one."""


class CallItem(_Typed, frozen=True, tag="function_call"):
    name: Id
    """The function that was called."""
    arguments: str = ""
    """Its arguments, as JSON text."""
    call_id: Id | None = None
    """What the call's output cites."""
    id: Id | None = None
    """The item's id. Without it, the server makes one."""


class OutputItem(_Typed, frozen=True, tag="function_call_output"):
    call_id: Id
    """The call that this answers."""
    output: str
    """What the function returned."""
    id: Id | None = None
    """The item's id. Without it, the server makes one."""


class Reference(_Typed, frozen=True, tag="item_reference"):
    id: Id
    """The id of an item in the conversation."""


NewItem = MessageItem | CallItem | OutputItem


# Client events.


class UpdateSession(_Typed, frozen=True, tag="session.update"):
    """Changes the session's settings. If any part is refused, nothing changes."""

    session: Json
    """An absent setting is kept, and a null one is cleared."""


class Append(_Typed, frozen=True, tag="input_audio_buffer.append"):
    """Adds to the caller's audio."""

    audio: str
    """In base64, in the session's input format."""


class Commit(_Typed, frozen=True, tag="input_audio_buffer.commit"):
    """Ends the caller's turn. It needs 100 ms of audio."""


class Clear(_Typed, frozen=True, tag="input_audio_buffer.clear"):
    """Drops the caller's audio that has not been committed."""


class CreateItem(_Typed, frozen=True, tag="conversation.item.create"):
    """Adds an item to the conversation, without asking for a reply."""

    item: NewItem
    """A message, a tool call, or a call's output."""
    previous_item_id: str | None = None
    """The item to put it after, or `root` for the start. Without it, the item goes last."""


class RetrieveItem(_Typed, frozen=True, tag="conversation.item.retrieve"):
    """Asks for an item, which comes without its audio or pictures."""

    item_id: str
    """Which item."""


class DeleteItem(_Typed, frozen=True, tag="conversation.item.delete"):
    """Removes an item from the conversation."""

    item_id: str
    """Which item."""


class TruncateItem(_Typed, frozen=True, tag="conversation.item.truncate"):
    """Keeps only the words of a spoken reply that were heard."""

    item_id: str
    """Which reply."""
    audio_end_ms: Annotated[float, Meta(ge=0)]
    """How much of its audio was played."""
    content_index: Literal[0] = 0
    """Which part of it. A reply has only one."""


class CreateResponse(_Typed, frozen=True, tag="response.create"):
    """Asks for a reply."""

    response: Json = {}
    """Its options, and changes to the session's settings for this response alone."""


class CancelResponse(_Typed, frozen=True, tag="response.cancel"):
    """Stops a reply that is being made."""

    response_id: str | None = None
    """Which one. Without it, the conversation's own."""


class ClearOutput(_Typed, frozen=True, tag="output_audio_buffer.clear"):
    """Stops a reply that the server is playing, as over WebRTC, and keeps only the words that were heard."""


class ResponseOptions(_Frozen, frozen=True):
    conversation: Literal["auto", "none"] = "auto"
    """`none` keeps the response out of the conversation."""
    input: list[NewItem | Reference] | None = None
    """The items to answer, in place of the conversation."""
    metadata: Metadata | None = None
    """Your own notes, which the response repeats."""


ItemEvent = CreateItem | RetrieveItem | DeleteItem | TruncateItem
ClientEvent = UpdateSession | Append | Commit | Clear | ItemEvent | CreateResponse | CancelResponse | ClearOutput

SMALL_MESSAGE_BYTES = 1 << 15
"""Little enough to parse on the event loop."""
_STRICTLY = msgspec.json.Decoder(Append | Commit)


class _Identified(Struct):
    """Reads only the id of a client's event."""

    event_id: str | None = None


def check_size(message: bytes, limits: Limits) -> None:
    if len(message) > limits.realtime_message_mib * 2**20:
        reason = f"The message is larger than the limit of {limits.realtime_message_mib:g} MiB."
        raise ApiError(reason, "limit_exceeded")


def parse_event(message: bytes, limits: Limits) -> ClientEvent:
    """Parses a client's message, in GA or beta, as a GA event, or raises an `ApiError`."""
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
    """The `event_id` of a client's message, if it has one.

    It skips all else, so it is quick even for a huge message.
    """
    try:
        return msgspec.json.decode(message, type=_Identified).event_id
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return None


# Requests for a client secret.


class Expiry(_Frozen, frozen=True):
    anchor: Literal["created_at"] = "created_at"
    """What `seconds` counts from."""
    seconds: Annotated[int, Meta(ge=10, le=7200)] = 600
    """For how long the secret can open calls."""


Lock = Literal["model", "instructions", "tools", "voice"]


class SecretRequest(_Frozen, frozen=True):
    expires_after: Expiry = Expiry()
    """When the secret expires."""
    session: Json = {}
    """The settings that its calls start with."""
    lock: list[Lock] = []
    """The settings that its holder cannot change."""
    max_calls: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None
    """How many calls it opens. By default there is no limit."""


class BetaExpiry(_Frozen, frozen=True):
    """When a beta client secret expires. The two beta routes name it differently."""

    expires_after: Expiry | None = None
    expires_at: Expiry = Expiry()


class BetaSecretRequest(_Frozen, frozen=True):
    client_secret: BetaExpiry = BetaExpiry()
    lock: list[Lock] = []
    max_calls: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None


# Requests that control a SIP call.


class RejectRequest(_Frozen, frozen=True):
    status_code: Annotated[int, Meta(ge=400, le=699)] = 603
    """The SIP status that the caller is sent."""


class ReferRequest(_Frozen, frozen=True):
    target_uri: SipUri
    """Where the caller is transferred, such as `tel:+14155550123` or `sip:agent@example.com`."""
