"""The Live API's session and client events."""

from typing import Annotated, Any, Literal, cast

from msgspec import Meta, Struct, field

from gateway.config import Limits
from gateway.errors import ApiError
from gateway.wire import responses
from gateway.wire.common import Json, VoiceId
from gateway.wire.decoding import convert, decode, missing, unsupported
from gateway.wire.realtime import ALaw, Hint, Id, MuLaw, check_size

# OpenAI's limits are in tokens: 16,384 and 500. No model's tokenizer is at hand here, so these allow 8 characters each.
MAX_INSTRUCTION_CHARS = 131_072
Context = Annotated[str, Meta(max_length=4000)]

_NOT_SERVED = {
    "decision": "decisions",
    "fixture": "audio fixtures",
    "transport.": "key presses that are sent to the caller",
    "video": "video inputs",
}


class _Typed(Struct, tag_field="type"):
    """An object whose `type` field says which kind it is."""


class Pcm(_Typed, tag="audio/pcm"):
    """Raw 16-bit little-endian mono."""

    rate: Literal[16000, 24000] = 24000
    """Samples a second."""


class Output(Struct):
    voice: Hint | VoiceId = "marin"
    """One of the model's voices, one of OpenAI's, or a custom voice."""


class Audio(Struct, omit_defaults=True):
    format: Pcm | MuLaw | ALaw | None = None
    """How audio is encoded, in both directions."""
    output: Output | None = None
    """The replies' audio."""


class Backend(Struct, omit_defaults=True):
    model: Hint
    """The chat model that answers every turn."""
    instructions: Annotated[str, Meta(max_length=MAX_INSTRUCTION_CHARS)] | None = None
    """Given to that model along with the session's own."""
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    """The most tokens that a response may have."""
    parallel_tool_calls: bool = True
    """Whether one response may call several tools."""
    reasoning: responses.Reasoning | None = None
    """How much a reasoning model thinks."""
    tool_choice: Literal["auto", "none", "required"] | responses.NamedTool | responses.AllowedTools = "auto"
    """Whether the model may or must call a tool, or which. A forced choice is for each turn's first response."""
    tools: list[responses.FunctionTool] = []
    """The functions that the model may call."""
    include_input_audio: bool = False
    """Must be false."""


class ClientDelegation(_Typed, tag="client"):
    """The model hands requests to your app, with `session.delegation.created`."""

    acknowledgement_delay_ms: Annotated[int, Meta(ge=0, le=600_000)] = 0
    """How long the caller waits for a result before the server asks them for a moment."""


class ResponsesDelegation(ClientDelegation, tag="responses", kw_only=True):
    """A chat model with tools answers every turn."""

    responses: Backend
    """That model and its settings."""


class DecisionsDelegation(ClientDelegation, tag="decisions"):
    """Not supported."""


Delegation = ClientDelegation | ResponsesDelegation | DecisionsDelegation


class Text(Struct):
    text: Annotated[str, Meta(max_length=65_536)]
    """The words."""


class InitialItem(Struct):
    role: Literal["developer", "user", "assistant"]
    """Who wrote it."""
    content: Annotated[list[Text], Meta(min_length=1, max_length=1)]
    """Its one part."""


class EventSelector(Struct, frozen=True, omit_defaults=True):
    type: str
    """The type of a server event."""
    response_event: str | None = None
    """For `response.event`, the type of the event inside it."""


class DataChannel(Struct):
    allowed_client_events: Literal["all"] | list[str] = "all"
    """The types of event that the browser may send."""
    allowed_server_events: Literal["all"] | list[EventSelector] = "all"
    """The events that the browser is sent."""


class Client(Struct):
    data_channel: DataChannel = field(default_factory=DataChannel)
    """What may pass over a WebRTC session's data channel."""


class LiveSettings(Struct, omit_defaults=True):
    model: Hint
    """A served model or cascade. One of OpenAI's names means the default."""
    instructions: Annotated[str, Meta(max_length=MAX_INSTRUCTION_CHARS)] = ""
    """The system message."""
    input: Annotated[list[InitialItem], Meta(max_length=128)] = []
    """The conversation so far."""
    audio: Audio = field(default_factory=Audio)
    """The format and the voice."""
    delegation: Delegation | None = None
    """Who does the work that the model hands on."""
    speech_eagerness: Literal["low", "medium", "high"] = "medium"
    """Higher ends the caller's turn sooner."""
    client: Client | None = None
    """Limits on the browser."""
    store: bool = False
    """Must be false."""
    triggers: list[Any] = []
    """Not supported."""
    wake_policy: Any = None
    """Not supported."""
    idle_timeout_s: Any = None
    """Not supported."""

    def refuse_unserved(self) -> None:
        """Raises if the settings ask for a feature that this server lacks."""
        delegation = self.delegation
        unserved = {
            "store": self.store and "forks and recordings",
            "triggers": self.triggers and "decisions",
            "delegation.decisions": isinstance(delegation, DecisionsDelegation) and "decisions",
            "delegation.responses.include_input_audio": isinstance(delegation, ResponsesDelegation)
            and delegation.responses.include_input_audio
            and "delegations with audio",
            "wake_policy": self.wake_policy and "paused sessions",
            "idle_timeout_s": self.idle_timeout_s and "paused sessions",
        }
        for name, feature in unserved.items():
            if feature:
                raise not_served(f"session.{name}", str(feature))


class Offer(Struct):
    sdp: str
    """The browser's offer."""
    type: Literal["webrtc"] = "webrtc"
    """The kind of transport."""


class AcceptRequest(Struct):
    session: LiveSettings
    """The settings of the session that answers."""


class CreateRequest(Struct):
    session: LiveSettings
    """The session's settings."""
    transport: Offer
    """How its audio is carried."""


class _Event(_Typed, kw_only=True):
    event_id: str | None = None
    """Your own id for the event, which an error about it repeats."""


class Start(_Event, tag="session.start"):
    """Starts the session. It is a WebSocket's first event."""

    session: LiveSettings
    """The session's settings."""


class Update(_Event, tag="session.update"):
    """Changes a session that is under way."""

    session: Json
    """The settings to change."""


class Append(_Event, tag="session.input_audio.append"):
    """Adds to the caller's audio."""

    audio: str
    """In base64, in the session's format."""


class Mute(_Event, tag="session.input_audio.mute"):
    """Stops hearing the caller."""


class Unmute(_Event, tag="session.input_audio.unmute"):
    """Hears the caller again."""


class AppendContext(_Event):
    content: Context
    """The text."""
    delegation_id: Id | None = None
    """The delegation that this answers, if any."""


class AppendInstructions(AppendContext, tag="session.instructions.append"):
    """Adds to the instructions."""


class AppendThinking(AppendContext, tag="session.thinking.append"):
    """Adds to the conversation silently."""


class AppendCommentary(AppendContext, tag="session.commentary.append"):
    """Adds to the conversation, and is spoken once nobody is speaking."""


class CreateItem(_Event, tag="response.item.create"):
    """Adds an item for the delegated chat model."""

    item: responses.MessageItem | responses.CallItem | responses.CallOutputItem
    """A message, a tool call, or a call's output."""


class CreateResponse(_Event, tag="response.create"):
    """Has the delegated chat model go on, as after a call's output."""


class Close(_Event, tag="session.close"):
    """Ends the session."""


ContextEvent = AppendInstructions | AppendThinking | AppendCommentary
ClientEvent = Start | Update | Append | Mute | Unmute | ContextEvent | CreateItem | CreateResponse | Close


def parse_event(message: bytes, limits: Limits) -> ClientEvent:
    """Parses a client's message as a Live event, or raises an `ApiError`."""
    check_size(message, limits)
    event = decode(message, Json, limits.json_depth)
    if not (kind := event.get("type")):
        raise missing("type")
    for word, feature in _NOT_SERVED.items():
        if word in str(kind):
            raise not_served("type", feature)
    return convert(event, cast(Any, ClientEvent))


def type_of(event: ClientEvent) -> str:
    return str(event.__struct_config__.tag)


def not_served(param: str, feature: str) -> ApiError:
    return unsupported(param, f"this server does not serve {feature}")
