"""Turns a conversation into the token ids that a model reads."""

import json
from contextlib import suppress
from itertools import groupby, takewhile
from typing import Any

from msgspec.structs import replace
from transformers import PreTrainedTokenizerFast

from gateway.broker.messages import Chat, Media, Message, ToolCall
from gateway.runners.base import TaskError
from gateway.runners.chat.template import ChatTemplate, Turn
from gateway.runners.chat.text_encoder import GAP_ID, TextEncoder
from gateway.runners.chat.tools import HERMES, LLAMA, callable_tools, declaration, describe, to_json

_MAX_DEPTH = 64


class PromptRenderer:
    """Applies a model's chat template and tokenizer. Safe to use from several threads at once."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self.template = ChatTemplate(tokenizer)
        self._encoder = TextEncoder(tokenizer)

    def encode(self, text: str, special: bool) -> list[int]:
        """Tokenises text. With `special`, control tokens in the text count as such, so it must not be a user's."""
        return self._encoder.with_controls(text) if special else self._encoder.plain(text)

    def render(self, task: Chat) -> list[list[int] | Media]:
        """Runs of tokens, with each file in place of the template's placeholder, up to the start of the reply."""
        text = self._text(task)
        if self.template.placeholder:
            text = text.replace(self.template.placeholder, self._encoder.gap)
        ids = self._encoder.with_controls(text)
        media = [part for message in task.messages for part in message.parts if isinstance(part, Media)]
        if ids.count(GAP_ID) != len(media):
            refusal = "The model's chat template has no place for media in one of these messages."
            raise TaskError(refusal, "invalid_value", "messages")
        pieces: list[list[int] | Media] = []
        start = 0
        for file in media:
            end = ids.index(GAP_ID, start)
            pieces += [ids[start:end], file]
            start = end + 1
        return [piece for piece in [*pieces, ids[start:]] if piece != []]

    def _text(self, task: Chat) -> str:
        """The prompt as text, with the conversation reshaped as far as the template needs."""
        if not task.messages:
            raise TaskError("There must be at least one message.", "invalid_value", "messages")
        template, messages, tools = self.template, task.messages, callable_tools(task)
        if not template.takes_tools:
            messages = _with_calls_as_text(messages)
            if tools:
                messages = _with_instruction(messages, describe(tools))
        elif template.call_format is LLAMA:
            messages = _one_call_at_a_time(messages)
        if tools and template.lists_tools_in_first_turn:
            messages = _opened_by_user(messages)
        if task.json_schema is not None and task.tool_choice != "required":
            schema = to_json(task.json_schema)
            messages = _with_instruction(messages, f"Give your answer as JSON that fits this schema:\n{schema}")
        declarations = self._encoder.escape([declaration(tool) for tool in tools if template.takes_tools])

        def render(messages: list[Message]) -> str:
            return template.render([self._turn(message) for message in messages], declarations, task.think)

        # Some templates drop a system message without complaint.
        if all(
            template.takes_later_system if index else template.takes_system
            for index, message in enumerate(messages)
            if message.role == "system"
        ):
            with suppress(TaskError):
                return render(messages)
        return render(_alternating(messages, template.takes_system))

    def _turn(self, message: Message) -> Turn:
        """A message as the chat template takes it, with the client's text escaped."""
        escape = self._encoder.escape
        turn: Turn = {"role": message.role, "content": self._content(message.parts)}
        if message.tool_calls:
            turn["tool_calls"] = [escape(self._call(call)) for call in message.tool_calls]
        if message.tool_call_id is not None:
            turn["tool_call_id"] = escape(message.tool_call_id)
        return turn

    def _call(self, call: ToolCall) -> dict[str, Any]:
        """A tool call as the chat template takes it."""
        arguments = self.template.call_format.replayed(_parsed(call))
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _content(self, parts: list[str | Media]) -> str | list[dict[str, str]]:
        """A message's content as the chat template takes it: one string, or a list of parts."""
        texts = [self._encoder.escape(part) if isinstance(part, str) else self._encoder.gap for part in parts]
        has_media = any(isinstance(part, Media) for part in parts)
        if not self.template.takes_parts or (len(parts) < 2 and not has_media):
            return "\n".join(texts)
        # Any kind of file can pass as an image, since its placeholder is only used to find its place.
        return [
            {"type": "image"}
            if isinstance(part, Media) and self.template.placeholder
            else {"type": "text", "text": text}
            for part, text in zip(parts, texts, strict=True)
        ]


def without_oldest_turn(task: Chat) -> Chat | None:
    """The task with its oldest turn dropped.

    None when only the leading system messages and the last turn are left.

    A turn runs from one user message to the next, so a call and its result go together.
    """
    first = len(leading_system(task.messages))
    cut = None
    # From the end, because a user may speak between a call and its result.
    awaited: set[str | None] = set()
    called = {call.id for message in task.messages for call in message.tool_calls}
    for index in range(len(task.messages) - 1, first, -1):
        message = task.messages[index]
        if message.tool_call_id in called:
            awaited.add(message.tool_call_id)
        awaited -= {call.id for call in message.tool_calls}
        if message.role == "user" and not awaited:
            cut = index
    return None if cut is None else replace(task, messages=task.messages[:first] + task.messages[cut:])


def leading_system(messages: list[Message]) -> list[Message]:
    return list(takewhile(lambda message: message.role == "system", messages))


def _parsed(call: ToolCall) -> Any:
    """The call's arguments. They stay a string if they were cut short, or are nested too deeply to walk."""
    try:
        arguments = json.loads(call.arguments or "{}")
        return arguments if _depth(arguments) <= _MAX_DEPTH else call.arguments
    except (ValueError, RecursionError):
        return call.arguments


def _depth(value: Any) -> int:
    """How deeply a JSON value is nested."""
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def _joined(first: list[str | Media], second: list[str | Media], separator: str) -> list[str | Media]:
    """Concatenates two messages' parts, joining the texts that meet with `separator`."""
    if first and second and isinstance(first[-1], str) and isinstance(second[0], str):
        return [*first[:-1], separator.join(filter(None, (first[-1], second[0]))), *second[1:]]
    return first + second


def _with_instruction(messages: list[Message], instruction: str) -> list[Message]:
    """The messages with `instruction` added to the system message."""
    if messages[0].role != "system":
        return [Message("system", [instruction]), *messages]
    return [Message("system", _joined(messages[0].parts, [instruction], "\n\n")), *messages[1:]]


def _opened_by_user(messages: list[Message]) -> list[Message]:
    """The messages with an empty user's turn put first, unless a user speaks first already."""
    systems = len(leading_system(messages))
    if messages[systems:] and messages[systems].role == "user":
        return messages
    return [*messages[:systems], Message("user", [""]), *messages[systems:]]


def _with_calls_as_text(messages: list[Message]) -> list[Message]:
    """Writes calls and results in the Hermes form, for a template that would drop them."""
    written = []
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            parts: list[str | Media] = []
            for result in group:
                for more in (["<tool_response>"], result.parts, ["</tool_response>"]):
                    parts = _joined(parts, list(more), "\n")
            written.append(Message("user", parts))
            continue
        for message in group:
            parts = message.parts
            for call in message.tool_calls:
                parts = _joined(parts, [HERMES.write(call.name, _parsed(call))], "\n")
            written.append(Message(message.role, parts))
    return written


def _one_call_at_a_time(messages: list[Message]) -> list[Message]:
    """Gives each tool call a message of its own.

    Llama's templates refuse a message with several calls, and drop the words of a message with one.
    """
    split = []
    for message in messages:
        if not message.tool_calls or any(message.parts):
            split.append(replace(message, tool_calls=[]))
        split += [Message("assistant", [], [call]) for call in message.tool_calls]
    return split


def _alternating(messages: list[Message], takes_system: bool) -> list[Message]:
    """The conversation as the strictest templates want it: at most one system message, then a user's, then turns."""
    systems = len(leading_system(messages)) if takes_system else 0
    folded: list[Message] = []
    for index, message in enumerate(messages):
        if message.role == "system" and index >= systems:
            message = replace(message, role="user")
        if folded and folded[-1].role == message.role != "tool" and not (folded[-1].tool_calls or message.tool_calls):
            message = replace(message, parts=_joined(folded.pop().parts, message.parts, "\n\n"))
        folded.append(message)
    return _opened_by_user(folded)
