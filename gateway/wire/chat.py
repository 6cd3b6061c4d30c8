"""The chat completions request."""

# ruff: noqa: RUF012 (msgspec copies a struct's empty defaults)

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from gateway.broker.messages import Chat, ToolCall
from gateway.media.encode import AudioFormat
from gateway.wire.common import InputAudio, VoiceId
from gateway.wire.conversation import (
    AnyJson,
    Detail,
    Effort,
    Function,
    InputMessage,
    MediaReference,
    Role,
    SamplingFields,
    TextFormat,
    TokenCount,
    ToolMode,
    force_tool,
    offer_tools,
)
from gateway.wire.decoding import invalid, missing

Stop = Annotated[str, Meta(max_length=1000)]


class Url(Struct):
    url: str
    detail: Detail = "auto"


class TextPart(Struct, tag="text"):
    text: str


class RefusalPart(Struct, tag="refusal"):
    text: str = field(name="refusal")


class ImagePart(Struct, tag="image_url"):
    location: str | Url = field(name="image_url")


class VideoPart(Struct, tag="video_url"):
    location: str | Url = field(name="video_url")


class AudioPart(Struct, tag="input_audio"):
    input_audio: InputAudio


Part = TextPart | RefusalPart | ImagePart | VideoPart | AudioPart


class Invocation(Struct):
    name: str
    arguments: str = ""


class EarlierCall(Struct, tag="function"):
    id: str
    function: Invocation


class EarlierAudio(Struct):
    id: str


class ChatMessage(Struct):
    role: Role
    content: str | list[Part] | None = None
    audio: EarlierAudio | None = None
    tool_calls: list[EarlierCall] = []
    tool_call_id: str | None = None

    def turn(self, param: str) -> InputMessage:
        if self.content is None and self.role != "assistant":
            raise missing(f"{param}.content")
        parts: list[str | MediaReference]
        if isinstance(self.content, list):
            parts = [read_part(part, f"{param}.content[{index}]") for index, part in enumerate(self.content)]
        else:
            parts = [self.content] if self.content else []
        if self.audio and not parts:
            parts = [MediaReference("earlier_audio", self.audio.id, f"{param}.audio.id")]
        calls = [ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        return InputMessage(self.role, parts, calls, self.tool_call_id)


class ChatTool(Struct, tag="function"):
    function: Function


class AllowedTools(Struct):
    tools: list[ChatTool]
    mode: Literal["auto", "required"] = "auto"


class AllowedToolChoice(Struct, tag="allowed_tools"):
    allowed_tools: AllowedTools


class Schema(Struct):
    schema: dict[str, Any] = {}
    strict: bool = False


class SchemaFormat(Struct, tag="json_schema"):
    wrapped: Schema = field(name="json_schema")

    def json_schema(self) -> dict[str, Any]:
        return self.wrapped.schema


class AudioOutput(Struct):
    voice: str | VoiceId | None = None
    format: Literal["wav", "mp3", "flac", "opus", "aac", "pcm16"] = "wav"

    @property
    def encoding(self) -> AudioFormat:
        return "pcm" if self.format == "pcm16" else self.format


class StreamOptions(Struct):
    include_usage: bool = False


class ChatRequest(SamplingFields, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    stop: Stop | Annotated[list[Stop], Meta(max_length=64)] = []
    logit_bias: dict[Annotated[int, Meta(ge=0, le=2**31 - 1)], Annotated[float, Meta(ge=-100, le=100)]] = {}
    logprobs: bool = False
    reasoning_effort: Effort | None = None
    tools: list[ChatTool] = []
    tool_choice: ToolMode | ChatTool | AllowedToolChoice = "auto"
    response_format: TextFormat | AnyJson | SchemaFormat = field(default_factory=TextFormat)
    modalities: list[Literal["text", "audio"]] = []
    audio: AudioOutput = field(default_factory=AudioOutput)
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    store: bool = False
    functions: Any = None
    function_call: Any = None
    web_search_options: Any = None

    def turns(self) -> list[InputMessage]:
        return [message.turn(f"messages[{index}]") for index, message in enumerate(self.messages)]

    def task(self) -> Chat:
        """Everything but the messages."""
        self.refuse(
            {
                "store": "only /v1/responses stores its replies",
                "functions": "use `tools`",
                "function_call": "use `tool_choice`",
                "web_search_options": "this server does not search",
            }
        )
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs `logprobs` to be true")
        task = self.base_task(self.max_completion_tokens or self.max_tokens, self.logprobs, self.reasoning_effort)
        task.sampling.stop = [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]
        task.sampling.logit_bias = self.logit_bias
        if not isinstance(self.response_format, TextFormat):
            task.json_schema = self.response_format.json_schema()
            task.strict_schema = isinstance(self.response_format, SchemaFormat) and self.response_format.wrapped.strict
        functions = [tool.function for tool in self.tools]
        match self.tool_choice:
            case ChatTool(function):
                force_tool(task, functions, function.name)
            case AllowedToolChoice(allowed):
                offer_tools(task, functions, allowed.mode, [tool.function.name for tool in allowed.tools])
            case mode:
                offer_tools(task, functions, mode)
        return task


def read_part(part: Part, param: str) -> str | MediaReference:
    if isinstance(part, TextPart | RefusalPart):
        return part.text
    if isinstance(part, AudioPart):
        return MediaReference("audio", part.input_audio.data, param)
    location = Url(part.location) if isinstance(part.location, str) else part.location
    return MediaReference("image" if isinstance(part, ImagePart) else "video", location.url, param, location.detail)
