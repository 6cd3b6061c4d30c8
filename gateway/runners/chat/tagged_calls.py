"""Calls as Qwen3.5 and its relatives write them: each argument between tags, with strings left unquoted.

<tool_call>
<function=get_weather>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gateway.broker.messages import CallDelta, Tool
from gateway.runners.chat.schemas import Schema
from gateway.runners.chat.tools import CallFormat, CallReader, to_json

_END_VALUE = "\n</parameter>\n"
_TAG = re.compile("<function=|<parameter=|</function>")
_PIECE = re.compile(r"<function=(.*)>\n|<parameter=(.*)>\n((?s:.*?))\n</parameter>\n|</function>")
_TEXT_KEYWORDS = {"type", "enum", "const", "minLength", "maxLength", "title", "description", "default", "examples"}


@dataclass(frozen=True)
class TaggedFormat(CallFormat):
    """The call format in which each argument stands between `<parameter>` tags."""

    def head(self, name: str) -> str:
        return f"{self.opening}<function={name}>\n"

    def write(self, name: str, arguments: Any) -> str:
        values = {key: value if isinstance(value, str) else to_json(value) for key, value in arguments.items()}
        written = "".join(f"<parameter={key}>\n{value}{_END_VALUE}" for key, value in values.items())
        return f"{self.head(name)}{written}</function>{self.closing}"

    def replayed(self, arguments: Any) -> Any:
        return arguments if isinstance(arguments, dict) else {self.arguments_key: arguments}

    def rule(self, schemas: dict[str, Schema], json_rule: Callable[[Schema], str]) -> str:
        """The grammar of one call, in Lark, from each tool's name and schema."""
        terminals: dict[str, str] = {}

        def value(schema: Any, root: Schema) -> str:
            """The Lark rule for one argument's value and its closing tag."""
            if not (texts := _texts(schema, root)):
                return f"{json_rule(_standalone(schema, root))} {to_json(_END_VALUE)}"
            # One terminal with its closing tag, since the lexer would otherwise take the tag for more text.
            terminal = f"({' | '.join(map(_text_rule, texts))}) {to_json(_END_VALUE)}"
            return terminals.setdefault(terminal, f"TEXT_{len(terminals)}")

        calls = []
        for name, root in schemas.items():
            listed, required = _parameters(root)
            parts = [to_json(self.head(name))]
            for key, schema in listed.items():
                opening = to_json(f"<parameter={key}>\n")
                parts.append(f"({opening} {value(schema, root)}){'' if key in required else '?'}")
            if not listed and "properties" not in root:
                parts.append(rf"(/<parameter=[^<>\n]{{1,64}}>\n/ {value({}, root)})*")
            calls.append(" ".join(parts))
        definitions = [f"{name}: {terminal}" for terminal, name in terminals.items()]
        return "\n".join([f"({' | '.join(calls)}) {to_json('</function>' + self.closing)}", *definitions])

    def reader(self, tools: list[Tool]) -> CallReader:
        return _Reader(tools)


TAGGED = TaggedFormat("<tool_call>\n", "arguments", "\n</tool_call>")


class _Reader(CallReader):
    """Reads tagged calls as they stream, and gives each argument as JSON once it is whole."""

    def __init__(self, tools: list[Tool]) -> None:
        super().__init__()
        self._schemas = {tool.name: tool.parameters for tool in tools}
        self._unread = self._separator = ""
        self._root: Schema = {}

    def feed(self, text: str) -> list[CallDelta]:
        self._unread += text
        deltas = []
        # A value may hold tags of its own, so only the first tag counts.
        while (start := _TAG.search(self._unread)) and (piece := _PIECE.match(self._unread, start.start())):
            self._unread = self._unread[piece.end() :]
            name, key, value = piece.groups()
            if name is not None:
                self.count += 1
                self._root, self._separator = self._schemas.get(name, {}), ""
                deltas.append(CallDelta(self.count - 1, name, "{"))
            elif key is not None:
                member = f"{self._separator}{to_json(key)}: {self._as_json(key, value)}"
                self._separator = ", "
                deltas.append(CallDelta(self.count - 1, arguments=member))
            else:
                deltas.append(CallDelta(self.count - 1, arguments="}"))
        return deltas

    def _as_json(self, key: str, value: str) -> str:
        """An argument's bare text as JSON, of the type that its schema asks for."""
        texts = _texts(_parameters(self._root)[0].get(key, {}), self._root)
        if not texts or (value == "null" and any(None in _choices(each) or "null" in _types(each) for each in texts)):
            return value
        if any(not _types(each) and not _choices(each) for each in texts):
            with suppress(ValueError, RecursionError):
                return json.dumps(json.loads(value), allow_nan=False)
        return to_json(value)


def _parameters(root: Schema) -> tuple[Schema, list[Any]]:
    """Each parameter's schema, and the names of those that are required."""
    schema = _resolved(root, root)
    listed, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list):
        return {}, []
    return listed | {key: {} for key in map(str, required) if key not in listed}, required


def _resolved(schema: Schema, root: Schema) -> Schema:
    """The schema with its `$ref` replaced by what that refers to, if it can be found."""
    with suppress(LookupError, TypeError, AttributeError):
        target = root
        for key in schema["$ref"].removeprefix("#/").split("/"):
            target = target[key]
        return target | {key: value for key, value in schema.items() if key != "$ref"}
    return schema


def _texts(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives of a value that is written as bare text. Empty for one that has to be written as JSON."""
    schema = _resolved(schema, root)
    options = schema.get("anyOf", [schema]) if isinstance(schema, dict) else None
    if not isinstance(options, list):
        return []
    texts = [_resolved(option, root) for option in options]
    return texts if all(map(_is_text, texts)) else []


def _is_text(schema: Any) -> bool:
    """Whether the schema allows only strings or null, so that its value can be written unquoted."""
    if not isinstance(schema, dict) or not schema.keys() <= _TEXT_KEYWORDS:
        return False
    choices = schema.get("enum", [schema.get("const")])
    is_listed = isinstance(choices, list) and bool(choices) and all(isinstance(each, str | None) for each in choices)
    return is_listed and all(kind in ("string", "null") for kind in _types(schema))


def _types(schema: Schema) -> list[Any]:
    types = schema.get("type", [])
    return types if isinstance(types, list) else [types]


def _choices(schema: Schema) -> list[str | None]:
    """All that a text may be, or nothing if it is free."""
    return [schema["const"]] if "const" in schema else schema.get("enum", [None] * (_types(schema) == ["null"]))


def _text_rule(schema: Schema) -> str:
    """The Lark terminal for an unquoted string that follows the schema."""
    if choices := _choices(schema):
        return " | ".join(to_json("null" if choice is None else choice) for choice in choices)
    least, most = (each if isinstance(each := schema.get(key), int) else "" for key in ("minLength", "maxLength"))
    return rf"/(?s:.){{{least or 0},{most}}}/ & ~/(?s:.*)<\/parameter>(?s:.*)/"


def _standalone(schema: Any, root: Schema) -> Schema:
    """A parameter's schema, with the tool's whole schema inside it if it refers to that."""
    if not isinstance(schema, dict):
        return {"allOf": [schema]}
    if '"$ref"' not in json.dumps(schema):
        return schema
    nested = json.dumps(schema | {"$defs": {"tool": root}})
    return json.loads(nested.replace('"$ref": "#', '"$ref": "#/$defs/tool'))
