"""The chat completions request."""

# ruff: noqa: RUF012 (msgspec copies a struct's empty defaults)

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from gateway.broker.messages import Chat, ToolCall
from gateway.errors import invalid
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
from gateway.wire.decoding import missing

Stop = Annotated[str, Meta(max_length=1000)]


class Url(Struct):
    url: str
    """A data URL, or an http(s) URL on a public address."""
    detail: Detail = "auto"
    """How finely the model looks at it, if the model has a choice."""


class TextPart(Struct, tag="text"):
    text: str
    """The words."""


class RefusalPart(Struct, tag="refusal"):
    text: str = field(name="refusal")
    """What the model said when it refused."""


class ImagePart(Struct, tag="image_url"):
    location: str | Url = field(name="image_url")
    """Where the picture is."""


class VideoPart(Struct, tag="video_url"):
    location: str | Url = field(name="video_url")
    """Where the video is."""


class AudioPart(Struct, tag="input_audio"):
    input_audio: InputAudio
    """The recording."""


Part = TextPart | RefusalPart | ImagePart | VideoPart | AudioPart


class Invocation(Struct):
    name: str
    """The function that was called."""
    arguments: str = ""
    """Its arguments, as JSON text."""


class EarlierCall(Struct, tag="function"):
    """A tool call in an earlier reply."""

    id: str
    """What the result cites as `tool_call_id`."""
    function: Invocation
    """The function and its arguments."""


class EarlierAudio(Struct):
    id: str
    """The id of a spoken reply from the last hour."""


class ChatMessage(Struct):
    role: Role
    """Who wrote it."""
    content: str | list[Part] | None = None
    """Its text, or its parts. Only the assistant's may be left out."""
    audio: EarlierAudio | None = None
    """An earlier spoken reply, which stands for its transcript."""
    tool_calls: list[EarlierCall] = []
    """The calls that the assistant made."""
    tool_call_id: str | None = None
    """For the role `tool`, the call that this answers."""

    def turn(self, param: str) -> InputMessage:
        """The message in the form that both chat APIs share. `param` is its path in the request, for errors."""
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
    """The function. In `tool_choice`, its name is enough."""


class AllowedTools(Struct):
    tools: list[ChatTool]
    """Those of the request's tools that may be called."""
    mode: Literal["auto", "required"] = "auto"
    """Whether one of them must be called."""


class AllowedToolChoice(Struct, tag="allowed_tools"):
    allowed_tools: AllowedTools
    """Narrows the tools for this reply."""


class Schema(Struct):
    schema: dict[str, Any] = {}
    """The JSON schema."""
    strict: bool = False
    """Whether to refuse a schema that cannot be enforced in full."""


class SchemaFormat(Struct, tag="json_schema"):
    wrapped: Schema = field(name="json_schema")
    """The schema to which the answer is kept."""

    def json_schema(self) -> dict[str, Any]:
        return self.wrapped.schema


class AudioOutput(Struct):
    voice: str | VoiceId | None = None
    """One of the model's voices, one of OpenAI's, or a custom voice."""
    format: Literal["wav", "mp3", "flac", "opus", "aac", "pcm16"] = "wav"
    """How the audio is encoded. `pcm16` is raw 24 kHz mono."""

    @property
    def encoding(self) -> AudioFormat:
        return "pcm" if self.format == "pcm16" else self.format


class StreamOptions(Struct):
    include_usage: bool = False
    """Whether a last chunk gives the token counts."""


class ChatRequest(SamplingFields, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    """The conversation so far."""
    max_tokens: TokenCount | None = None
    """The older name of `max_completion_tokens`."""
    max_completion_tokens: TokenCount | None = None
    """The most tokens that a reply may have."""
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    """How many replies to make. Choice `i` uses `seed + i`."""
    stop: Stop | Annotated[list[Stop], Meta(max_length=64)] = []
    """Text at which the reply ends. It is left out of the reply."""
    logit_bias: dict[Annotated[int, Meta(ge=0, le=2**31 - 1)], Annotated[float, Meta(ge=-100, le=100)]] = {}
    """By token id, what to add to that token's score."""
    logprobs: bool = False
    """Whether to report each token's log probability."""
    reasoning_effort: Effort | None = None
    """`low` or higher lets a reasoning model think. Its thoughts come in `reasoning_content`."""
    tools: list[ChatTool] = []
    """The functions that the model may call."""
    tool_choice: ToolMode | ChatTool | AllowedToolChoice = "auto"
    """Whether the model may or must call a tool, or which."""
    response_format: TextFormat | AnyJson | SchemaFormat = field(default_factory=TextFormat)
    """Keeps the answer to JSON, or to a schema."""
    modalities: list[Literal["text", "audio"]] = []
    """With `audio`, the reply is spoken."""
    audio: AudioOutput = field(default_factory=AudioOutput)
    """The voice and format of a spoken reply."""
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    """Options for a streamed reply."""
    store: bool = False
    """Must be false. Only /v1/responses stores its replies."""
    functions: Any = None
    """Not supported. Use `tools`."""
    function_call: Any = None
    """Not supported. Use `tool_choice`."""
    web_search_options: Any = None
    """Not supported."""

    def turns(self) -> list[InputMessage]:
        return [message.turn(f"messages[{index}]") for index, message in enumerate(self.messages)]

    def task(self) -> Chat:
        """The request as a chat task, with everything but the messages."""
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
    """A content part as its text, or as a reference to media that has yet to be loaded."""
    if isinstance(part, TextPart | RefusalPart):
        return part.text
    if isinstance(part, AudioPart):
        return MediaReference("audio", part.input_audio.data, param)
    location = Url(part.location) if isinstance(part.location, str) else part.location
    return MediaReference("image" if isinstance(part, ImagePart) else "video", location.url, param, location.detail)
