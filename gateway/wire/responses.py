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


class OutputText(Struct, tag="output_text"):
    text: str


class Refusal(Struct, tag="refusal"):
    text: str = field(name="refusal")


class InputImage(Struct, tag="input_image"):
    image_url: str | None = None
    file_id: str | None = None
    detail: Detail = "auto"


Content = str | list[InputText | OutputText | Refusal | InputImage | AudioPart]


class _Item(Struct, kw_only=True):
    id: str | None = None


class MessageItem(_Item, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class CallItem(_Item, tag="function_call"):
    call_id: str
    name: str
    arguments: str = ""


class CallOutputItem(_Item, tag="function_call_output"):
    output: Content
    call_id: str | None = None
    """Without one, it answers the oldest call that has no result yet, of the function `name` if that is given."""
    name: str | None = None


class ReasoningItem(_Item, tag="reasoning"):
    """Clients send earlier output back whole. A model does not reread its thoughts."""


class ItemReference(Struct, tag="item_reference"):
    id: str


Item = MessageItem | CallItem | CallOutputItem | ReasoningItem | ItemReference


class FunctionTool(Function, tag="function", omit_defaults=False):
    pass


class NamedTool(Struct, tag="function"):
    name: str


class AllowedTools(Struct, tag="allowed_tools"):
    tools: list[NamedTool]
    mode: ToolMode = "auto"


class SchemaFormat(Struct, tag="json_schema"):
    schema: dict[str, Any]
    name: str = "response"
    strict: bool | None = None

    def json_schema(self) -> dict[str, Any]:
        return self.schema


class TextOptions(Struct):
    format: TextFormat | AnyJson | SchemaFormat = field(default_factory=TextFormat)


class Reasoning(Struct):
    effort: Effort | None = None


class PromptCacheOptions(Struct):
    prewarm: bool = False
    """Whether the model only reads the prompt, so that a later request finds it in the cache."""


class ResponsesRequest(SamplingFields, kw_only=True):
    input: str | list[Item] = []
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    tools: list[FunctionTool] = []
    tool_choice: ToolMode | NamedTool | AllowedTools = "auto"
    text: TextOptions = field(default_factory=TextOptions)
    reasoning: Reasoning = field(default_factory=Reasoning)
    include: list[str] = []
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, str] = {}
    store: bool | None = None
    previous_response_id: str | None = None
    generate: bool = True
    """If not, the response is empty, and serves only to be followed."""
    prompt_cache_options: PromptCacheOptions = field(default_factory=PromptCacheOptions)
    conversation: Any = None
    context_management: Any = None
    background: bool = False
    prompt: Any = None

    def items(self) -> list[Item]:
        return [MessageItem("user", self.input)] if isinstance(self.input, str) else self.input

    def turns(self, history: list[Item], items: list[Item]) -> list[InputMessage]:
        """`items` are its own, with their references looked up. A call's output that lacks `call_id` is given it."""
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
        """Everything but the messages."""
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
    if isinstance(content, str):
        return [content]
    parts: list[str | MediaReference] = []
    for index, part in enumerate(content):
        place = f"{param}[{index}]"
        if isinstance(part, AudioPart):
            parts.append(read_part(part, place))
        elif not isinstance(part, InputImage):
            parts.append(part.text)
        elif part.image_url:
            parts.append(MediaReference("image", part.image_url, place, part.detail))
        elif part.file_id:
            raise unsupported(f"{place}.file_id", "this server keeps no files, so use `image_url`")
        else:
            raise missing(f"{place}.image_url")
    return parts
