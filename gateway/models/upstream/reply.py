"""Reads the lines of a streamed chat completion into events."""

from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from gateway.broker.messages import CallDelta, Done, Logprob, Token


class StreamError(Exception):
    """The server reported an error after its 200."""


class _Function(Struct):
    name: str | None = None
    arguments: str | None = None


class _Call(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Delta(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None


class _Logprob(Struct):
    token: str
    logprob: float
    utf8: list[int] | None = field(default=None, name="bytes")
    top_logprobs: "list[_Logprob] | None" = None

    @property
    def raw(self) -> bytes:
        """The token's bytes."""
        return self.token.encode() if self.utf8 is None else bytes(self.utf8)


class _Logprobs(Struct):
    content: list[_Logprob] | None = None


class _Choice(Struct):
    delta: _Delta | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


class Reply:
    """Parses one streamed chat completion. Its tokens all have the id 0, since servers do not send theirs."""

    def __init__(self) -> None:
        self.finish_reason: str | None = None
        """None until the server has said that the reply is whole."""
        self.tokens = 0
        self._usage = _Usage()
        self._calls = 0
        self._held_calls: list[CallDelta] = []
        self._held_text = ""
        self._open_calls: dict[int | None, tuple[str | None, int]] = {}
        """By the server's index: its id for the latest call there, and that call's number in the reply."""

    def read(self, line: bytes) -> list[Token]:
        """The tokens in one line of the stream.

        Raises `StreamError`, or `ValueError` for a line that makes no sense.
        """
        name, _, data = line.partition(b":")
        data = data.strip()
        if name == b"error":
            raise StreamError(data)
        if name != b"data" or not data:
            return []
        if data == b"[DONE]":
            self.finish_reason = self.finish_reason or "stop"
            return []
        chunk = _decode(data)
        choice = chunk.choices[0] if chunk.choices else _Choice()
        if chunk.error or choice.finish_reason in ("error", "abort"):
            raise StreamError(data)
        self._usage = chunk.usage or self._usage
        self.finish_reason = choice.finish_reason or self.finish_reason
        tokens = self._tokens(choice)
        self.tokens += len(tokens)
        return tokens

    def held(self) -> list[Token]:
        """The tokens that were held back until the reply's end.

        Servers interleave their calls and clients expect one at a time, so what follows the first call waits.
        """
        calls = [Token(0, calls=sorted(self._held_calls, key=lambda call: call.index))] if self._held_calls else []
        return calls + ([Token(0, self._held_text)] if self._held_text else [])

    def done(self) -> Done:
        """The reply's last event, with its reason and usage."""
        reason: Literal["stop", "length", "tool_calls"]
        reason = "length" if self.finish_reason == "length" else "tool_calls" if self._calls else "stop"
        usage = self._usage
        cached = (usage.prompt_tokens_details or _PromptDetails()).cached_tokens
        written, filtered = usage.completion_tokens or self.tokens, self.finish_reason == "content_filter"
        return Done(reason, usage.prompt_tokens or 0, cached or 0, written, filtered)

    def _tokens(self, choice: _Choice) -> list[Token]:
        """The tokens in one chunk. A chunk may hold several tokens. The first carries what they released."""
        delta = choice.delta or _Delta()
        was_calling, calls = bool(self._calls), [self._call(call) for call in delta.tool_calls or []]
        text, reasoning = delta.content or "", delta.reasoning_content or delta.reasoning or ""
        logprobs = [
            Logprob(each.raw, each.logprob, [(other.raw, other.logprob) for other in each.top_logprobs or []])
            for each in (choice.logprobs or _Logprobs()).content or []
        ]
        if not (text or reasoning or calls or logprobs or delta.refusal):
            return []
        self._held_calls += [call for call in calls if call.index]
        calls = [call for call in calls if not call.index]
        if was_calling:
            self._held_text, text, reasoning = self._held_text + text, "", ""
        first = Token(0, text, reasoning, calls, logprobs[0] if logprobs else None, delta.refusal or "")
        return [first, *(Token(0, logprob=logprob) for logprob in logprobs[1:])]

    def _call(self, call: _Call) -> CallDelta:
        """One piece of a tool call, numbered as the reply has it.

        Some servers give every call the same index, or none, and some repeat the name in each delta.
        """
        function, known = call.function or _Function(), self._open_calls.get(call.index)
        if known and not (function.name and call.id and call.id != known[0]):
            return CallDelta(known[1], None, function.arguments or "")
        if not function.name:
            raise ValueError("A tool call starts without a name.")
        self._open_calls[call.index] = (call.id, self._calls)
        self._calls += 1
        return CallDelta(self._calls - 1, function.name, function.arguments or "")
