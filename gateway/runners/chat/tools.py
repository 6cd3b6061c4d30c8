"""The ways in which models write tool calls, and the reading of calls as they stream."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gateway.broker.messages import CallDelta, Chat, Tool
from gateway.errors import quoted
from gateway.runners.base import TaskError
from gateway.runners.chat.schemas import Schema


@dataclass(frozen=True)
class CallFormat:
    """How a model writes tool calls.

    A call is a JSON object with a name and arguments, between two tags that may be empty.
    """

    opening: str
    arguments_key: str
    closing: str

    def head(self, name: str) -> str:
        """All of a call that comes before its arguments."""
        return f'{self.opening}{{"name": {to_json(name)}, "{self.arguments_key}": '

    def write(self, name: str, arguments: Any) -> str:
        """A whole call, as the model would write it."""
        return f"{self.head(name)}{to_json(arguments)}}}{self.closing}"

    def replayed(self, arguments: Any) -> Any:
        """An earlier call's arguments, which may not be an object, in a form that the template can write."""
        return arguments

    def rule(self, schemas: dict[str, Schema], json_rule: Callable[[Schema], str]) -> str:
        """The grammar of one call, in Lark, from each tool's name and schema."""
        calls = [f"{to_json(self.head(name))} {json_rule(schema)}" for name, schema in schemas.items()]
        return f"({' | '.join(calls)}) {to_json('}' + self.closing)}"

    def reader(self, tools: list[Tool]) -> "CallReader":
        return CallReader()

    def start_markers(self, tools: list[Tool]) -> list[str]:
        """Under a grammar, text that can only be the start of a call."""
        return [self.opening] if self.opening else [self.head(tool.name) for tool in tools]

    def canonical_start(self, start: str, tools: list[Tool]) -> str:
        """As much of a well-formed call as a match of `CALL_START` amounts to."""
        heads = (
            self.head(tool.name) for tool in tools if re.search(f'"name": ?{re.escape(to_json(tool.name))}', start)
        )
        return next(heads, self.opening).rstrip()


HERMES = CallFormat("<tool_call>\n", "arguments", "\n</tool_call>")
LLAMA = CallFormat("", "parameters", "")

CALL_START = "|".join(
    [
        # <tool_call>, or what a small model makes of it, such as <tool>, <tools> or <tool name=.
        r"<tools?(?:[_-]\w{1,12})?(?:>| \w{1,12}=)",
        # Small models also leave out the tags, add a code fence, or copy the form of the declaration.
        r"(?:```(?:json)?\n)?(?:\[\s{0,9})?\{\s{0,9}"
        r'(?:"type": ?"function"|"name": ?"[^"\n]{1,128}",\s{0,9}"(?:arguments|parameters)":)',
    ]
)
"""A pattern for the start of a call in free text, in any format."""

_NAME = re.compile(r'"name": (".*"), "\w+": $')


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def callable_tools(task: Chat) -> list[Tool]:
    """The tools that `tool_choice` lets the model call. Raises if it requires one that is not there."""
    if task.tool_choice != "required":
        return task.tools if task.tool_choice == "auto" else []
    tools = [tool for tool in task.tools if task.only_tool in (None, tool.name)]
    if not tools:
        wanted = "a tool" if task.only_tool is None else f"the tool {quoted(task.only_tool)}"
        raise TaskError(f"tool_choice requires {wanted}, which tools does not list.", "invalid_value", "tool_choice")
    return tools


def declaration(tool: Tool) -> dict[str, Any]:
    """The tool as templates expect it."""
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def describe(tools: list[Tool]) -> str:
    """Describes the tools and how to call them, for a model whose template does not."""
    listing = "\n".join(to_json(declaration(tool)) for tool in tools)
    example = HERMES.write("the function's name", {"a parameter": "its value"})
    return (
        f"You can call these functions:\n<tools>\n{listing}\n</tools>\n"
        f"When one of them would help, call it like this:\n{example}\n"
        "Its result comes back between <tool_response> tags. Otherwise, answer in words."
    )


class CallReader:
    """Turns the text of calls into deltas. It relies on the grammar to have kept that text well formed."""

    def __init__(self) -> None:
        self.count = 0
        self._between = ""
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def feed(self, text: str) -> list[CallDelta]:
        deltas: dict[int, CallDelta] = {}
        for character in text:
            if self._depth:
                self._follow(character)
                deltas.setdefault(self.count, CallDelta(self.count - 1)).arguments += character
            elif character == "{" and (name := _NAME.search(self._between)):
                self.count += 1
                self._between, self._depth = "", 1
                deltas[self.count] = CallDelta(self.count - 1, json.loads(name[1]), character)
            else:
                self._between += character
        return list(deltas.values())

    def _follow(self, character: str) -> None:
        """Tracks JSON strings and braces through one more character, to find where the arguments end."""
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = character == "\\"
        elif character in "{}":
            self._depth += 1 if character == "{" else -1
