"""What a response is generated from, and the choice between answering a text and reading it aloud."""

import re
import secrets
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal

from gateway.broker.messages import Chat, Done, Media, Message, Sampling, Token, Tool, ToolCall
from gateway.errors import ApiError
from gateway.pipelines.chat.cascade import ReplyEvent, reply
from gateway.pipelines.context import RequestContext
from gateway.pipelines.speech.reading import SpeechOptions
from gateway.pipelines.speech.speak import speak
from gateway.realtime.items import FunctionCall, FunctionOutput, Item, MessageItem, SpokenText, Utterance
from gateway.realtime.session import Session
from gateway.text import ScriptLine
from gateway.wire.realtime import NamedFunction

_SILENCE = "(The user has been silent for a while.)"
# Keeps small models from wandering, and costs large ones nothing.
_TOP_P = 0.9

# Some clients use a call as text-to-speech. A small chat model would answer their text, and a large one adds delay.
# An order must open its sentence, so that "do not read it verbatim" is not one.
_ORDER = r"(?:^|[.!?\n]\s{0,9})(?:(?:please|just|only|simply) )?(?:read|say|speak|repeat|recite)(?: out| back| aloud)?"
_EXACTLY = r"(?:verbatim|exactly|faithfully|word[ -]for[ -]word|as written)"
_THE_TEXT = r"(?:[\w']{1,20} ){0,3}(?:text|message|words|input)"
_READ_THE_INPUT = re.compile(
    rf"{_ORDER} (?:{_EXACTLY} {_THE_TEXT}[.,]|{_THE_TEXT}(?: aloud| out loud| back)?,? {_EXACTLY}"
    rf"|{_THE_TEXT} (?:aloud|out loud)(?:\.|$))|\bYou are a text-to-speech\b",
    re.IGNORECASE,
)
_THIS = r"(?:this|the following)(?: text)?"
_READ_WHAT_FOLLOWS = re.compile(rf"{_ORDER} (?:{_EXACTLY}(?: {_THIS})?|{_THIS},? {_EXACTLY}):\s*(?=\S)", re.IGNORECASE)
# Such orders come first, and instructions can be very long.
_SEARCHED_CHARS = 2000


@dataclass
class PromptMessage:
    """A message whose speech may not be transcribed yet."""

    role: Literal["system", "user", "assistant", "tool"]
    parts: list[str | Media | Utterance]
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str | None = None


@dataclass(frozen=True)
class Prompt:
    """A copy of all that a reply depends on, so a speculative one is still good if its prompt is equal."""

    session: Session
    entries: list[PromptMessage]
    read_aloud: bool = False
    """Whether to read the entries aloud rather than answer them."""
    automatic: bool = False
    """Whether the end of a turn set it off, so that it may say nothing if the turn was only a noise."""


def turn_prompt(session: Session, items: Sequence[Item], *, automatic: bool) -> Prompt:
    """A reply to the conversation. A speech model reads what was added since it last spoke."""
    if session.reads_only:
        messages = [item for item in items if isinstance(item, MessageItem)]
        unread = takewhile(lambda item: item.role != "assistant", reversed(messages))
        said = [item for item in unread if item.role == "user" and not item.idle]
        return Prompt(session, _entries(said[::-1]), read_aloud=True, automatic=automatic)
    return Prompt(session, _entries(items), automatic=automatic)


def prefill_prompt(session: Session, items: Sequence[Item]) -> Prompt:
    """One token of a reply to a turn that has only begun, which leaves all before that turn in the model's cache."""
    brief = session.for_response({"output_modalities": ["text"], "max_output_tokens": 1})
    return Prompt(brief, [*_entries(items), PromptMessage("user", ["..."])])


def requested_prompt(session: Session, items: list[Item], given: list[Item] | None, instructions: str) -> Prompt:
    """For `response.create`. `given` is its input, and `instructions` are its own, not the session's."""
    can_read = session.speaker is not None and session.registry.find(session.model, "speech") is not None
    if can_read and not given and (words := _dictated(instructions)):
        return Prompt(session, [PromptMessage("user", [words])], read_aloud=True)
    if given is None:
        return turn_prompt(session, items, automatic=False)
    entries = _entries(given)
    only_text = bool(entries) and all(e.role == "user" and all(isinstance(p, str) for p in e.parts) for e in entries)
    ordered = can_read and only_text and orders_reading(session.instructions)
    return Prompt(session, entries, read_aloud=session.reads_only or ordered)


async def generate(context: RequestContext, prompt: Prompt) -> AsyncGenerator[ReplyEvent, None]:
    session = prompt.session
    messages = await _messages(prompt, context.services.config.limits.media_parts)
    speed = session.settings.audio.output.speed
    if prompt.automatic and (not messages or messages[-1].role in ("assistant", "system")):
        yield Done()
        return
    if prompt.read_aloud:
        text = _text_to_read(messages, context.services.config.limits.speech_input_chars)
        yield Token(0, text)
        reading = SpeechOptions(
            session.voices(session.registry.require(session.model, "speech")), speed, session.instructions or None
        )
        events: AsyncGenerator[ReplyEvent, None] = speak(context, [ScriptLine(0, text)], reading)
    else:
        options = SpeechOptions(session.voices(speaker), speed) if (speaker := session.speaker) else None
        events = reply(context, session.model, _chat(session, messages), options)
    async with aclosing(events):
        async for event in events:
            yield event


def orders_reading(instructions: str) -> bool:
    """Whether the instructions ask for the input to be read aloud as it stands."""
    return _READ_THE_INPUT.search(instructions[:_SEARCHED_CHARS].strip()) is not None


def _dictated(instructions: str) -> str | None:
    """The words after an opening such as "Say exactly the following:"."""
    order = _READ_WHAT_FOLLOWS.match(instructions := instructions.strip())
    return instructions[order.end() :] if order else None


def _entries(items: Sequence[Item]) -> list[PromptMessage]:
    entries: list[PromptMessage] = []
    for item in items:
        if isinstance(item, FunctionOutput):
            entries.append(PromptMessage("tool", [item.output], call_id=item.call_id))
        elif isinstance(item, MessageItem):
            parts = [part.transcript if isinstance(part, SpokenText) else part for part in item.parts]
            entries.append(PromptMessage(item.role, [_SILENCE] if item.idle else parts))
        elif isinstance(item, FunctionCall) and item.status == "completed":
            if not entries or entries[-1].role != "assistant":
                entries.append(PromptMessage("assistant", []))
            entries[-1].calls.append(ToolCall(item.call_id, item.name, item.arguments))
    return entries


async def _messages(prompt: Prompt, max_media: int) -> list[Message]:
    """Without those that came to nothing. Beyond the newest `max_media`, speech is text and pictures are left out."""
    hears = prompt.session.hears
    messages: list[Message] = []
    for entry in reversed(prompt.entries):
        parts: list[str | Media] = []
        for part in reversed(entry.parts):
            if isinstance(part, Utterance):
                speech = part
                part = (await speech.recording() if hears and max_media else None) or await speech.text()
                if not part and speech.error and entry is prompt.entries[-1]:
                    raise speech.error
            if isinstance(part, Media):
                if not max_media or (part.kind == "image" and not prompt.session.sees):
                    continue
                max_media -= 1
            if part:
                parts.insert(0, part)
        if parts or entry.calls or entry.role == "tool":
            messages.append(Message(entry.role, parts or [""], entry.calls, entry.call_id))
    return messages[::-1]


def _text_to_read(messages: list[Message], max_chars: int) -> str:
    text = "\n".join(part for message in messages for part in message.parts if isinstance(part, str))
    if not text.strip():
        raise ApiError("There is no text to read. Add a user message, or give one in `response.input`.", "empty_input")
    if len(text) > max_chars:
        raise ApiError(f"The text has {len(text):,} characters; the limit is {max_chars:,}.", "limit_exceeded")
    return text


def _chat(session: Session, messages: list[Message]) -> Chat:
    settings, choice = session.settings, session.settings.tool_choice
    if session.instructions:
        messages = [Message("system", [session.instructions]), *messages]
    max_tokens = None if settings.max_output_tokens == "inf" else settings.max_output_tokens
    unset = ["top_p", "top_k", *["temperature"] * (settings.temperature is None)]
    return Chat(
        messages or [Message("user", [""])],
        Sampling(max_tokens, session.temperature, _TOP_P, seed=secrets.randbits(48), unset=unset),
        [Tool(tool.name, tool.description, tool.parameters) for tool in settings.tools],
        "required" if isinstance(choice, NamedFunction) else choice,
        only_tool=choice.name if isinstance(choice, NamedFunction) else None,
        parallel_tool_calls=settings.parallel_tool_calls,
        drop_oldest=True,
    )
