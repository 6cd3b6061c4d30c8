"""Answers the telephone with no app behind it: greets the caller, and lets the model transfer the call or hang up."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec

from gateway.broker.messages import Tool
from gateway.config.phone import SipUri
from gateway.realtime.call import Call
from gateway.realtime.core import commands, events
from gateway.realtime.core.items import FunctionCall, FunctionOutput, Item, MessageItem, Utterance

_HANG_UP = Tool("hang_up", "End the call, once the caller has said goodbye.", {"type": "object", "properties": {}})
_TRANSFER = "transfer_call"

logger = logging.getLogger(__name__)


class Script(msgspec.Struct):
    """What `sip.session` can hold besides a session's settings."""

    greeting: str = ""
    transfers: dict[str, SipUri] | None = None
    """Addresses by name. The model sees only the names."""

    def tools(self) -> list[Tool]:
        """The model's tools: none without `transfers`, or else one to hang up and, if it has any, one to transfer."""
        if not self.transfers:
            return [] if self.transfers is None else [_HANG_UP]
        target = {"to": {"type": "string", "enum": list(self.transfers)}}
        parameters = {"type": "object", "properties": target, "required": ["to"], "additionalProperties": False}
        return [Tool(_TRANSFER, "Put the caller through to someone else.", parameters, strict=True), _HANG_UP]


class Receptionist:
    """Greets a telephone caller, and carries out the model's calls to transfer or hang up.

    A tool acts once the words before it have been played, unless the caller says more first.
    """

    def __init__(self, call: Call, script: Script, transfer: Callable[[str], Awaitable[bool]]) -> None:
        """`transfer` returns whether the call has gone to that address."""
        self._call, self._script, self._transfer = call, script, transfer
        self._pending: list[FunctionCall] = []
        self._interrupted: list[tuple[FunctionCall, FunctionOutput]] = []
        """Those that were called off, each with the output that says so."""

    def observe(self, event: events.Event) -> None:
        match event:
            case events.Started(session) if self._script.greeting:
                if session.takes_turns:
                    self._call.submit(commands.Say(self._script.greeting, when_idle=True))
                else:
                    logger.warning("Model %r chooses its own words, so it says no `greeting`.", session.model)
            case events.ResponseDone(response) if response.status == "completed":
                self._revive()
                names = [tool.name for tool in self._script.tools()]
                self._pending += [
                    each for each in response.output if isinstance(each, FunctionCall) and each.name in names
                ]
            case events.Interrupted():
                while self._pending:
                    tool_call = self._pending.pop()
                    self._interrupted.append(
                        (tool_call, self._answer(tool_call, "Not done, because the caller spoke."))
                    )
            case events.AudioPlayed() if self._pending and not any(event.pcm) and self._is_silent():
                self._call.context.start(self._act(self._pending[0]))
                self._pending = []

    def _revive(self) -> None:
        """Lets tools act after all if what called them off was only a noise, since their reply has then resumed."""
        items, interrupted, self._interrupted = self._call.machine.conversation.items, self._interrupted, []
        for tool_call, output in interrupted:
            if output in items and not any(map(_is_callers_words, items[items.index(output) :])):
                self._call.submit(commands.DeleteItem(output.id))
                self._pending.insert(0, tool_call)

    def _is_silent(self) -> bool:
        playback = self._call.machine.playback
        return not (playback and playback.backlog_bytes)

    async def _act(self, tool_call: FunctionCall) -> None:
        """Hangs up or transfers. If a transfer fails, the model is told."""
        if tool_call.name == _HANG_UP.name:
            return self._call.end("close_requested")
        target = None
        with suppress(msgspec.MsgspecError):
            name = msgspec.json.decode(tool_call.arguments, type=dict[str, str]).get("to", "")
            target = (self._script.transfers or {}).get(name)
        if not target or not await self._transfer(target):
            self._answer(tool_call, "The transfer failed. Tell the caller.")
            self._call.submit(commands.Respond(when_idle=True))
        return None

    def _answer(self, tool_call: FunctionCall, text: str) -> FunctionOutput:
        """Adds a tool call's output to the conversation."""
        self._call.submit(commands.AddItem(output := FunctionOutput(tool_call.call_id, text)))
        return output


def _is_callers_words(item: Item) -> bool:
    """Whether the item is the caller's, and more than a noise."""
    parts = item.parts if isinstance(item, MessageItem) and item.role == "user" else []
    return any(not isinstance(part, Utterance) or part.has_words or part.error for part in parts)
