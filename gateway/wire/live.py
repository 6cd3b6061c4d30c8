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
    "transport.": "SIP calls",
    "video": "video inputs",
}


class _Typed(Struct, tag_field="type"):
    pass


class Pcm(_Typed, tag="audio/pcm"):
    rate: Literal[16000, 24000] = 24000


class Output(Struct):
    voice: Hint | VoiceId = "marin"


class Audio(Struct, omit_defaults=True):
    format: Pcm | MuLaw | ALaw | None = None
    output: Output | None = None


class Backend(Struct, omit_defaults=True):
    model: Hint
    instructions: Annotated[str, Meta(max_length=MAX_INSTRUCTION_CHARS)] | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    parallel_tool_calls: bool = True
    reasoning: responses.Reasoning | None = None
    tool_choice: Literal["auto", "none", "required"] | responses.NamedTool | responses.AllowedTools = "auto"
    tools: list[responses.FunctionTool] = []
    include_input_audio: bool = False


class ClientDelegation(_Typed, tag="client"):
    acknowledgement_delay_ms: Annotated[int, Meta(ge=0, le=600_000)] = 0


class ResponsesDelegation(ClientDelegation, tag="responses", kw_only=True):
    responses: Backend


class DecisionsDelegation(ClientDelegation, tag="decisions"):
    pass


Delegation = ClientDelegation | ResponsesDelegation | DecisionsDelegation


class Text(Struct):
    text: Annotated[str, Meta(max_length=65_536)]


class InitialItem(Struct):
    role: Literal["developer", "user", "assistant"]
    content: Annotated[list[Text], Meta(min_length=1, max_length=1)]


class EventSelector(Struct, frozen=True, omit_defaults=True):
    type: str
    response_event: str | None = None


class DataChannel(Struct):
    allowed_client_events: Literal["all"] | list[str] = "all"
    allowed_server_events: Literal["all"] | list[EventSelector] = "all"


class Client(Struct):
    data_channel: DataChannel = field(default_factory=DataChannel)


class LiveSettings(Struct, omit_defaults=True):
    model: Hint
    instructions: Annotated[str, Meta(max_length=MAX_INSTRUCTION_CHARS)] = ""
    input: Annotated[list[InitialItem], Meta(max_length=128)] = []
    audio: Audio = field(default_factory=Audio)
    delegation: Delegation | None = None
    speech_eagerness: Literal["low", "medium", "high"] = "medium"
    client: Client | None = None
    store: bool = False
    triggers: list[Any] = []
    wake_policy: Any = None
    idle_timeout_s: Any = None

    def refuse_unserved(self) -> None:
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
    type: Literal["webrtc"] = "webrtc"


class CreateRequest(Struct):
    session: LiveSettings
    transport: Offer


class _Event(_Typed, kw_only=True):
    event_id: str | None = None


class Start(_Event, tag="session.start"):
    session: LiveSettings


class Update(_Event, tag="session.update"):
    session: Json


class Append(_Event, tag="session.input_audio.append"):
    audio: str


class Mute(_Event, tag="session.input_audio.mute"):
    pass


class Unmute(_Event, tag="session.input_audio.unmute"):
    pass


class AppendContext(_Event):
    content: Context
    delegation_id: Id | None = None


class AppendInstructions(AppendContext, tag="session.instructions.append"):
    pass


class AppendThinking(AppendContext, tag="session.thinking.append"):
    pass


class AppendCommentary(AppendContext, tag="session.commentary.append"):
    pass


class CreateItem(_Event, tag="response.item.create"):
    item: responses.MessageItem | responses.CallItem | responses.CallOutputItem


class CreateResponse(_Event, tag="response.create"):
    pass


class Close(_Event, tag="session.close"):
    pass


ContextEvent = AppendInstructions | AppendThinking | AppendCommentary
ClientEvent = Start | Update | Append | Mute | Unmute | ContextEvent | CreateItem | CreateResponse | Close


def parse_event(message: bytes, limits: Limits) -> ClientEvent:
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
