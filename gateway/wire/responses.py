"""The Responses API's request."""

# ruff: noqa: RUF012 (msgspec copies a struct's empty defaults)

from itertools import islice
from typing import Any, Literal

from msgspec import Struct, field

from gateway.broker.messages import Chat, ToolCall
from gateway.wire.chat import AudioPart, read_part
from gateway.wire.conversation import (
    AnyJson,
    Detail,
    Effort,
    Function,
    InputMessage,
    MediaReference,
    SamplingFields,
    TextFormat,
    TokenCount,
    ToolMode,
    force_tool,
    offer_tools,
)
from gateway.wire.decoding import missing, unsupported

_MAX_OPEN_CALLS = 128
_NO_CONVERSATIONS = "use `previous_response_id`, or send the whole conversation in `input`"


class InputText(Struct, tag="input_text"):
    text: str
    """The words."""


class OutputText(Struct, tag="output_text"):
    text: str
    """What the model said earlier."""


class Refusal(Struct, tag="refusal"):
    text: str = field(name="refusal")
    """What the model said when it refused."""


class InputImage(Struct, tag="input_image"):
    image_url: str | None = None
    """A data URL, or an http(s) URL on a public address."""
    file_id: str | None = None
    """Not supported. Use `image_url`."""
    detail: Detail = "auto"
    """How finely the model looks at it, if the model has a choice."""


Content = str | list[InputText | OutputText | Refusal | InputImage | AudioPart]


class _Item(Struct, kw_only=True):
    id: str | None = None
    """The item's id, if it has one."""


class MessageItem(_Item, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    """Who wrote it."""
    content: Content
    """Its text, or its parts."""


class CallItem(_Item, tag="function_call"):
    """A tool call in an earlier response."""

    call_id: str
    """What the call's output cites."""
    name: str
    """The function that was called."""
    arguments: str = ""
    """Its arguments, as JSON text."""


class CallOutputItem(_Item, tag="function_call_output"):
    output: Content
    """What the function returned."""
    call_id: str | None = None
    """Without one, it answers the oldest call that has no result yet, of the function `name` if that is given."""
    name: str | None = None
    """The function that was called."""


class ReasoningItem(_Item, tag="reasoning"):
    """Clients send earlier output back whole. A model does not reread its thoughts."""


class ItemReference(Struct, tag="item_reference"):
    id: str
    """The id of an item in a stored response's output."""


Item = MessageItem | CallItem | CallOutputItem | ReasoningItem | ItemReference


class FunctionTool(Function, tag="function", omit_defaults=False):
    pass


class NamedTool(Struct, tag="function"):
    name: str
    """The name of one of `tools`."""


class AllowedTools(Struct, tag="allowed_tools"):
    tools: list[NamedTool]
    """Those of the request's tools that may be called."""
    mode: ToolMode = "auto"
    """Whether one of them may or must be called."""


class SchemaFormat(Struct, tag="json_schema"):
    schema: dict[str, Any]
    """The JSON schema to which the answer is kept."""
    name: str = "response"
    """A name for the schema."""
    strict: bool | None = None
    """Whether to refuse a schema that cannot be enforced in full."""

    def json_schema(self) -> dict[str, Any]:
        return self.schema


class TextOptions(Struct):
    format: TextFormat | AnyJson | SchemaFormat = field(default_factory=TextFormat)
    """Keeps the answer to JSON, or to a schema."""


class Reasoning(Struct):
    effort: Effort | None = None
    """`low` or higher lets a reasoning model think. Its thoughts come as a `reasoning` item."""


class PromptCacheOptions(Struct):
    prewarm: bool = False
    """Whether the model only reads the prompt, so that a later request finds it in the cache."""


class ResponsesRequest(SamplingFields, kw_only=True):
    input: str | list[Item] = []
    """A user's message, or the items of a conversation."""
    instructions: str | None = None
    """A system message, for this response alone."""
    max_output_tokens: TokenCount | None = None
    """The most tokens that the response may have."""
    tools: list[FunctionTool] = []
    """The functions that the model may call."""
    tool_choice: ToolMode | NamedTool | AllowedTools = "auto"
    """Whether the model may or must call a tool, or which."""
    text: TextOptions = field(default_factory=TextOptions)
    """The form of the answer."""
    reasoning: Reasoning = field(default_factory=Reasoning)
    """How much a reasoning model thinks."""
    include: list[str] = []
    """`message.output_text.logprobs` adds each token's log probability."""
    truncation: Literal["auto", "disabled"] = "disabled"
    """`auto` drops the oldest turns to fit the model's context."""
    metadata: dict[str, str] = {}
    """Your own notes, which the response repeats."""
    store: bool | None = None
    """Whether the response is kept, to be fetched or followed. By default it is, if the server stores any."""
    previous_response_id: str | None = None
    """The stored response that this one follows."""
    generate: bool = True
    """If not, the response is empty, and serves only to be followed."""
    prompt_cache_options: PromptCacheOptions = field(default_factory=PromptCacheOptions)
    """Options for the model's cache of prompts."""
    conversation: Any = None
    """Not supported. Use `previous_response_id`."""
    context_management: Any = None
    """Not supported."""
    background: bool = False
    """Must be false."""
    prompt: Any = None
    """Not supported. Use `instructions`."""

    def items(self) -> list[Item]:
        return [MessageItem("user", self.input)] if isinstance(self.input, str) else self.input

    def turns(self, history: list[Item], items: list[Item]) -> list[InputMessage]:
        """The instructions, the history and the input, as a chat model's turns.

        `items` are its own, with their references looked up. A call's output that lacks `call_id` is given it.
        """
        turns = [InputMessage("system", [self.instructions])] if self.instructions else []
        unanswered: dict[str, str] = {}
        for index, item in enumerate([*history, *items], -len(history)):
            param = "previous_response_id" if index < 0 else f"input[{index}]"
            if isinstance(item, MessageItem):
                turns.append(InputMessage(item.role, _parts(item.content, f"{param}.content")))
            elif isinstance(item, CallItem):
                # A reply's words and its calls are separate items, but one turn.
                if not turns or turns[-1].role != "assistant":
                    turns.append(InputMessage("assistant", []))
                turns[-1].tool_calls.append(ToolCall(item.call_id, item.name, item.arguments))
                unanswered[item.call_id] = item.name
            elif isinstance(item, CallOutputItem):
                waiting = (id for id, name in islice(unanswered.items(), _MAX_OPEN_CALLS) if item.name in (None, name))
                item.call_id = item.call_id or next(waiting, None)
                unanswered.pop(item.call_id or "", None)
                turns.append(InputMessage("tool", _parts(item.output, f"{param}.output"), tool_call_id=item.call_id))
        if not turns and self.generate:
            raise missing("input")
        return turns

    def task(self) -> Chat:
        """The request as a chat task, with everything but the messages."""
        stateful = dict.fromkeys(("conversation", "context_management"), _NO_CONVERSATIONS)
        self.refuse({**stateful, "background": "wait for the reply, or stream it", "prompt": "use `instructions`"})
        logprobs = self.top_logprobs > 0 or "message.output_text.logprobs" in self.include
        task = self.base_task(self.max_output_tokens, logprobs, self.reasoning.effort)
        task.drop_oldest = self.truncation == "auto"
        if not isinstance(self.text.format, TextFormat):
            task.json_schema = self.text.format.json_schema()
            task.strict_schema = isinstance(self.text.format, SchemaFormat) and bool(self.text.format.strict)
        functions: list[Function] = list(self.tools)
        match self.tool_choice:
            case NamedTool(name):
                force_tool(task, functions, name)
            case AllowedTools(tools, mode):
                offer_tools(task, functions, mode, [tool.name for tool in tools])
            case plain:
                offer_tools(task, functions, plain)
        return task


def _parts(content: Content, param: str) -> list[str | MediaReference]:
    """A message's content as texts, and references to media that has yet to be loaded."""
    if isinstance(content, str):
        return [content]
    parts: list[str | MediaReference] = []
    for index, part in enumerate(content):
        path = f"{param}[{index}]"
        if isinstance(part, AudioPart):
            parts.append(read_part(part, path))
        elif not isinstance(part, InputImage):
            parts.append(part.text)
        elif part.image_url:
            parts.append(MediaReference("image", part.image_url, path, part.detail))
        elif part.file_id:
            raise unsupported(f"{path}.file_id", "this server keeps no files, so use `image_url`")
        else:
            raise missing(f"{path}.image_url")
    return parts
