"""Turns a conversation into the task for a chat model."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from gateway.broker.messages import Chat, Media, Message, Sampling, ToolCall
from gateway.realtime.core.items import FunctionCall, FunctionOutput, Item, MessageItem, SpokenText, Utterance
from gateway.realtime.core.session import Session

_SILENCE = "(The user has been silent for a while.)"
# Keeps small models from wandering, and costs large ones nothing.
_TOP_P = 0.9


@dataclass
class PromptMessage:
    """A message whose speech may not be transcribed yet."""

    role: Literal["system", "user", "assistant", "tool"]
    parts: list[str | Media | Utterance]
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str | None = None


@dataclass(frozen=True)
class Remainder:
    """The rest of a reply that was interrupted, to be said if the interruption had no words."""

    interruptions: list[Utterance]
    said: str
    """The reply up to the sentence that was cut."""
    source: str | Chat
    """The rest of its text, or the task that writes it all again if it was not yet whole."""


@dataclass(frozen=True)
class Prompt:
    """A copy of all that a reply depends on, so a speculative one is still good if its prompt is equal."""

    session: Session
    entries: list[PromptMessage]
    read_aloud: bool = False
    """Whether to read the entries aloud rather than answer them."""
    automatic: bool = False
    """Whether the end of a turn set it off, so that it may say nothing if the turn was only a noise."""
    remainder: Remainder | None = None


def entries_of(items: Sequence[Item]) -> list[PromptMessage]:
    """A conversation's items as a chat model's messages, whose speech may not be transcribed yet."""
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


async def messages_of(prompt: Prompt, max_media: int) -> list[Message]:
    """The messages to give the chat model.

    Waits for the transcripts, and leaves out the messages that come to nothing.

    Beyond the newest `max_media` recordings and pictures, speech is given as text, and pictures are left out.
    """
    messages: list[Message] = []
    for entry in reversed(prompt.entries):
        parts: list[str | Media] = []
        for part in reversed(entry.parts):
            if isinstance(part, Utterance):
                speech = part
                await speech.recorded.wait()
                if prompt.session.hears and max_media and speech.recording:
                    part = speech.recording
                else:
                    await speech.done.wait()
                    part = (speech.has_words and speech.transcript) or ""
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


def chat_task(session: Session, messages: list[Message]) -> Chat:
    settings = session.settings
    if session.instructions:
        messages = [Message("system", [session.instructions]), *messages]
    unset = ["top_p", "top_k", *["temperature"] * (settings.temperature is None)]
    return Chat(
        messages or [Message("user", [""])],
        Sampling(settings.max_output_tokens, session.temperature, _TOP_P, seed=secrets.randbits(48), unset=unset),
        settings.tools,
        settings.tool_choice,
        only_tool=settings.only_tool,
        parallel_tool_calls=settings.parallel_tool_calls,
        drop_oldest=True,
    )
