"""What a response will be made from, and the making of it."""

import secrets
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal

from gateway.broker.messages import Chat, Done, Media, Message, Sampling, Token, Tool, ToolCall
from gateway.errors import ApiError
from gateway.pipelines.cascade import ReplyEvent, reply
from gateway.pipelines.context import RequestContext
from gateway.pipelines.speak import SpeechOptions, speak
from gateway.realtime import verbatim
from gateway.realtime.items import FunctionCall, FunctionOutput, Item, Said
from gateway.realtime.narration import Narration
from gateway.realtime.session import Session
from gateway.realtime.utterance import Utterance
from gateway.text import ScriptLine
from gateway.wire.realtime import NamedFunction

_SILENCE = "(The user has been silent for a while.)"
# Keeps small models from wandering, and costs large ones nothing.
_TOP_P = 0.9


@dataclass
class Entry:
    """A message whose speech may not be transcribed yet."""

    role: Literal["system", "user", "assistant", "tool"]
    parts: list[str | Media | Utterance]
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str | None = None


@dataclass(frozen=True)
class Plan:
    """A copy of all that a reply depends on, so one that was started early is still good if its plan is equal."""

    session: Session
    entries: list[Entry]
    reads: bool = False
    """Whether to read the entries aloud rather than answer them."""
    unasked: bool = False
    """Whether the end of a turn set it off, so that it may say nothing if the turn was only a noise."""


def plan_turn(session: Session, items: Sequence[Item], *, unasked: bool) -> Plan:
    """A reply to the conversation. A speech model reads what was added since it last spoke."""
    if session.reads_only:
        unread = takewhile(lambda item: not (isinstance(item, Said) and item.role == "assistant"), reversed(items))
        said = [item for item in unread if isinstance(item, Said) and item.role == "user" and not item.idle]
        return Plan(session, _entries(said[::-1]), reads=True, unasked=unasked)
    return Plan(session, _entries(items), unasked=unasked)


def plan_rehearsal(session: Session, items: Sequence[Item]) -> Plan:
    """One token of a reply to a turn that has only begun, which leaves all before that turn in the model's cache."""
    brief = session.for_response({"output_modalities": ["text"], "max_output_tokens": 1})
    return Plan(brief, [*_entries(items), Entry("user", ["..."])])


def plan_request(session: Session, items: Sequence[Item], given: Sequence[Item] | None, instructions: str) -> Plan:
    """For `response.create`. `given` is its input, and `instructions` are its own, not the session's."""
    can_read = session.speaker is not None and session.registry.find(session.model, "speech") is not None
    if can_read and not given and (words := verbatim.dictated(instructions)):
        return Plan(session, [Entry("user", [words])], reads=True)
    if given is None:
        return plan_turn(session, items, unasked=False)
    entries = _entries(given)
    only_text = bool(entries) and all(e.role == "user" and all(isinstance(p, str) for p in e.parts) for e in entries)
    ordered = can_read and only_text and verbatim.orders_reading(session.instructions)
    return Plan(session, entries, reads=session.reads_only or ordered)


async def carry_out(context: RequestContext, plan: Plan) -> AsyncGenerator[ReplyEvent, None]:
    session = plan.session
    messages = await _messages(plan, context.services.config.limits.media_parts)
    speed = session.settings.audio.output.speed
    if plan.unasked and (not messages or messages[-1].role in ("assistant", "system")):
        yield Done()
        return
    if plan.reads:
        text = _text_to_read(messages, context.services.config.limits.speech_input_chars)
        yield Token(0, text)
        reading = SpeechOptions(
            session.cast(session.registry.require(session.model, "speech")), speed, session.instructions or None
        )
        events: AsyncGenerator[ReplyEvent, None] = speak(context, [ScriptLine(0, text)], reading)
    else:
        options = SpeechOptions(session.cast(speaker), speed) if (speaker := session.speaker) else None
        events = reply(context, session.model, _chat(session, messages), options)
    async with aclosing(events):
        async for event in events:
            yield event


def _entries(items: Sequence[Item]) -> list[Entry]:
    entries: list[Entry] = []
    for item in items:
        if isinstance(item, FunctionOutput):
            entries.append(Entry("tool", [item.output], call_id=item.call_id))
        elif isinstance(item, Said):
            parts = [part.transcript if isinstance(part, Narration) else part for part in item.parts]
            entries.append(Entry(item.role, [_SILENCE] if item.idle else parts))
        elif isinstance(item, FunctionCall) and item.status == "completed":
            if not entries or entries[-1].role != "assistant":
                entries.append(Entry("assistant", []))
            entries[-1].calls.append(ToolCall(item.call_id, item.name, item.arguments))
    return entries


async def _messages(plan: Plan, max_media: int) -> list[Message]:
    """Without those that came to nothing. Beyond the newest `max_media`, speech is text and pictures are left out."""
    hears = plan.session.hears
    messages: list[Message] = []
    for entry in reversed(plan.entries):
        parts: list[str | Media] = []
        for part in reversed(entry.parts):
            if isinstance(part, Utterance):
                speech = part
                part = (await speech.recording() if hears and max_media else None) or await speech.words()
                if not part and speech.error and entry is plan.entries[-1]:
                    raise speech.error
            if isinstance(part, Media):
                if not max_media or (part.kind == "image" and not plan.session.sees):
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
    return Chat(
        messages or [Message("user", [""])],
        Sampling(max_tokens, settings.temperature, _TOP_P, seed=secrets.randbits(48)),
        [Tool(tool.name, tool.description, tool.parameters) for tool in settings.tools],
        "required" if isinstance(choice, NamedFunction) else choice,
        only_tool=choice.name if isinstance(choice, NamedFunction) else None,
        parallel_tool_calls=settings.parallel_tool_calls,
        drop_oldest=True,
    )
