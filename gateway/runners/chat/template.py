"""A checkpoint's chat template, and what it can do, found by rendering small conversations."""

from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast

from gateway.broker.messages import Tool
from gateway.runners.base import TaskError
from gateway.runners.chat.tagged_calls import TAGGED
from gateway.runners.chat.tools import HERMES, LLAMA, declaration

THINK, END_THINK = "<think>", "</think>"

Turn = dict[str, Any]

_FORMATS = (HERMES, LLAMA, TAGGED)
_FIRST, _SECOND = "ProbeOne", "ProbeTwo"
_USER = {"role": "user", "content": "Hello"}
_ASSISTANT = {"role": "assistant", "content": "Hello"}


class ChatTemplate:
    """A checkpoint's chat template, with flags for what it supports, such as tools and system messages."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self._tokenizer = tokenizer
        self._takes_strings = True
        self._takes_strings = _FIRST in self.probe([{"role": "user", "content": _FIRST}])

        first, second = ({"type": "text", "text": text} for text in (_FIRST, _SECOND))
        parts = self.probe([{"role": "user", "content": [first, {"type": "image"}, second]}])
        # A template that expects a string may print the list instead.
        self.takes_parts = _SECOND in parts and "'type'" not in parts
        self.placeholder = parts.partition(_FIRST)[2].partition(_SECOND)[0].strip() if self.takes_parts else ""
        """What an image is rendered as, if anything."""

        system = {"role": "system", "content": _FIRST}
        self.takes_system = _FIRST in self.probe([system, _USER])
        self.takes_later_system = _FIRST in self.probe([_USER, _ASSISTANT, system, _USER])

        call = {"id": "123456789", "type": "function", "function": {"name": _FIRST, "arguments": {"a": 1}}}
        caller = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "content": "Done", "tool_call_id": call["id"]}
        calls = self.probe([_USER, caller, result], [declaration(Tool(_SECOND))])
        own = [form for form in _FORMATS if form.write(_FIRST, {"a": 1}) in calls and _SECOND in calls]
        self.takes_tools = bool(own)
        """False too for a template whose calls are in a format that is not read here."""
        self.call_format = own[0] if own else HERMES

        greeting = self.probe([{"role": "assistant", "content": _FIRST}, _USER], [declaration(Tool(_SECOND))])
        question = self.probe([{"role": "user", "content": _FIRST}, _USER], [declaration(Tool(_SECOND))])
        self.lists_tools_in_first_turn = self.takes_tools and greeting == question
        """Llama's do, and take that turn for a user's, whoever spoke it."""

        self.opens_thought = {
            think: self.probe([_USER], think=think).rstrip().endswith(THINK) for think in (False, True)
        }
        """Whether the reply begins inside a thought, by whether thinking was asked for."""

    def render(self, turns: list[Turn], tools: list[dict[str, Any]] | None = None, think: bool = False) -> str:
        if not self._takes_strings:
            turns = [_with_parts(turn) for turn in turns]
        try:
            text: str = self._tokenizer.apply_chat_template(
                turns, tools=tools or None, add_generation_prompt=True, tokenize=False, enable_thinking=think
            )
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            message = f"The model's chat template refused these messages: {error}"
            raise TaskError(message, "invalid_value", "messages") from None
        return text

    def probe(self, turns: list[Turn], tools: list[dict[str, Any]] | None = None, think: bool = False) -> str:
        """Renders a trial conversation. Empty if the template refuses it."""
        try:
            return self.render(turns, tools, think)
        except TaskError:
            return ""


def _with_parts(turn: Turn) -> Turn:
    """The turn with its content as a list of parts, for templates that take no plain string."""
    content = turn["content"]
    return turn | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else turn
