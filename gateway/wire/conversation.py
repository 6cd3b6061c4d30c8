"""What chat completions and responses have in common: turns, sampling, tools and the answer's format."""

import secrets
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from gateway.broker.messages import Chat, Sampling, Tool, ToolCall
from gateway.errors import invalid, quoted
from gateway.wire.decoding import unsupported

Role = Literal["system", "developer", "user", "assistant", "tool"]
Detail = Literal["auto", "low", "high", "original"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolMode = Literal["auto", "none", "required"]
TokenCount = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]


@dataclass(frozen=True)
class MediaReference:
    """A part that has yet to be fetched, decoded or looked up. `param` is its path in the request."""

    kind: Literal["image", "video", "audio", "earlier_audio"]
    source: str
    param: str
    detail: Detail = "auto"


@dataclass
class InputMessage:
    """One turn of a request's conversation, whose media has yet to be loaded."""

    role: Role
    parts: list[str | MediaReference]
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str | None = None


class Function(Struct, omit_defaults=True):
    """A function that the model may call."""

    name: Annotated[str, Meta(min_length=1, max_length=256)]
    """What the model calls it by."""
    description: str = ""
    """What it does, and when to call it."""
    parameters: dict[str, Any] = {}
    """A JSON schema, to which the arguments are kept."""
    strict: bool | None = None
    """Whether to refuse a schema that cannot be enforced in full."""


class TextFormat(Struct, tag="text"):
    """The answer is any text."""


class AnyJson(Struct, tag="json_object"):
    """The answer is any JSON object."""

    def json_schema(self) -> dict[str, Any]:
        return {"type": "object"}


class SamplingFields(Struct, kw_only=True):
    """The fields that the two requests share."""

    model: str = ""
    """A served model or cascade. One of OpenAI's names, or none, means the default."""
    stream: bool = False
    """Whether the reply comes as server-sent events while it is made."""
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    """Higher is more random, and 0 always takes the likeliest token. The default is the model's own."""
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    """Samples among the likeliest tokens that add up to this probability. The default is the model's own."""
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    """Samples among this many of the likeliest tokens, or all for 0 or -1. The default is the model's own."""
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] = 0
    """How many alternatives to report for each token."""
    seed: int | None = None
    """Repeats an earlier reply's random draws."""
    presence_penalty: Penalty = 0.0
    """Above 0, makes a token less likely once it has appeared."""
    frequency_penalty: Penalty = 0.0
    """Above 0, makes a token less likely each time that it appears."""
    parallel_tool_calls: bool = True
    """Whether one reply may call several tools."""
    moderation: Any = None
    """Not supported."""

    def refuse(self, reasons: dict[str, str]) -> None:
        """Raises if any of the unsupported fields in `reasons` is set."""
        reasons = {"moderation": "no model here moderates", **reasons}
        for name, reason in reasons.items():
            if getattr(self, name) not in (None, False, "", []):
                raise unsupported(name, reason)

    def base_task(self, max_tokens: int | None, logprobs: bool, effort: Effort | None) -> Chat:
        """A chat task with these sampling settings, and no messages or tools yet."""
        sampling = Sampling(
            max_tokens=max_tokens,
            temperature=1.0 if self.temperature is None else self.temperature,
            top_p=1.0 if self.top_p is None else self.top_p,
            top_k=self.top_k if self.top_k and self.top_k > 0 else None,
            seed=secrets.randbits(48) if self.seed is None else self.seed,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            top_logprobs=self.top_logprobs if logprobs else None,
            unset=[name for name in ("temperature", "top_p", "top_k") if getattr(self, name) is None],
        )
        think = effort not in (None, "none", "minimal")
        return Chat([], sampling, parallel_tool_calls=self.parallel_tool_calls, think=think, effort=effort)


def offer_tools(task: Chat, functions: list[Function], mode: ToolMode, only: list[str] | None = None) -> None:
    """Gives `task` its tools, or those of them that `only` names."""
    names = {function.name for function in functions}
    if len(names) < len(functions):
        raise invalid("tools", "two functions have the same name")
    if unknown := [name for name in only or [] if name not in names]:
        raise invalid("tool_choice", f"`tools` has no function named {quoted(unknown[0])}")
    allowed = names if only is None else set(only)
    offered = [each for each in functions if each.name in allowed]
    task.tools = [Tool(each.name, each.description, each.parameters, bool(each.strict)) for each in offered]
    task.tool_choice = mode
    if mode == "required" and not task.tools:
        raise invalid("tool_choice", "a call is required, but there is no tool to call")


def force_tool(task: Chat, functions: list[Function], name: str) -> None:
    """Makes `task` call the function `name`."""
    offer_tools(task, functions, "required", [name])
    task.only_tool = name
