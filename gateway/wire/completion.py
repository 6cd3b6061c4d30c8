"""A chat completion, as chunks while it is made or as one object at the end."""

import time

from gateway.broker.messages import Done, Token
from gateway.ids import new_id
from gateway.wire.common import Json, ranked_logprob

# Clients join base64 deltas before they decode them, and some play each alone: no padding, and no half sample.
_AUDIO_UNIT_BYTES = 6


class Choice:
    """Gathers one choice. Each method that takes more of it returns the chunk's choice for that much, if any."""

    def __init__(self, index: int, *, spoken: bool, logprobs: bool) -> None:
        self.audio_id = new_id("audio_")
        self.has_audio = False
        self.usage = Done()
        self._index = index
        self._spoken = spoken
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._refusal = ""
        self._calls: list[Json] = []
        self._logprobs: list[Json] | None = [] if logprobs else None
        self._unsent_audio = b""

    @property
    def text(self) -> str:
        return "".join(self._texts)

    @property
    def _reason(self) -> str:
        return "content_filter" if self.usage.filtered else self.usage.reason

    def opening(self) -> Json:
        """The choice's first chunk, which gives the role."""
        return self._chunk({"role": "assistant", "content": None if self._spoken else ""})

    def add_token(self, token: Token) -> Json | None:
        delta: Json = {}
        if token.text:
            self._texts.append(token.text)
            delta = self._audio_delta({"transcript": token.text}) if self._spoken else {"content": token.text}
        if token.reasoning:
            self._thoughts.append(token.reasoning)
            delta["reasoning_content"] = token.reasoning
        if token.refusal:
            self._refusal += token.refusal
            delta["refusal"] = token.refusal
        if token.calls:
            delta["tool_calls"] = [self._add_call(call.index, call.name, call.arguments) for call in token.calls]
        if token.logprob and self._logprobs is not None:
            self._logprobs.append(ranked_logprob(token.logprob))
            return self._chunk(delta) | {"logprobs": {"content": self._logprobs[-1:], "refusal": None}}
        return self._chunk(delta) if delta else None

    def add_audio(self, data: bytes, *, last: bool = False) -> Json | None:
        """Adds encoded audio.

        It holds back a few bytes, so that each base64 delta has no padding and no half sample.
        """
        data = self._unsent_audio + data
        end = len(data) if last else len(data) - len(data) % _AUDIO_UNIT_BYTES
        self._unsent_audio = data[end:]
        return self._chunk(self._audio_delta({"data": data[:end]})) if end or last else None

    def audio_expiry(self, expires_at: int) -> Json:
        return self._chunk({"audio": {"expires_at": expires_at}})

    def closing(self) -> Json:
        """The choice's last chunk, which gives the reason that it ended."""
        return self._chunk({}) | {"finish_reason": self._reason}

    def whole(self, audio: bytes | None, expires_at: int) -> Json:
        """The finished choice, for a reply that is not streamed."""
        content = None if audio is not None or ((self._calls or self._refusal) and not self.text) else self.text
        message: Json = {"role": "assistant", "content": content, "refusal": self._refusal or None}
        if audio is not None:
            message["audio"] = {"id": self.audio_id, "data": audio, "transcript": self.text, "expires_at": expires_at}
        if self._thoughts:
            message["reasoning_content"] = "".join(self._thoughts)
        if self._calls:
            message["tool_calls"] = self._calls
        logprobs = None if self._logprobs is None else {"content": self._logprobs, "refusal": None}
        return {"index": self._index, "message": message, "logprobs": logprobs, "finish_reason": self._reason}

    def _add_call(self, index: int, name: str | None, arguments: str) -> Json:
        """Starts a tool call or adds to its arguments, and returns the delta."""
        if name is None:
            self._calls[index]["function"]["arguments"] += arguments
            return {"index": index, "function": {"arguments": arguments}}
        head = {"id": new_id("call_"), "type": "function"}
        self._calls.append({**head, "function": {"name": name, "arguments": arguments}})
        return {"index": index, **head, "function": {"name": name, "arguments": arguments}}

    def _audio_delta(self, fields: Json) -> Json:
        """A delta of the spoken reply. Only the first has the id, because clients join repeats."""
        first, self.has_audio = not self.has_audio, True
        return {"audio": {"id": self.audio_id, **fields} if first else fields}

    def _chunk(self, delta: Json) -> Json:
        return {"index": self._index, "delta": delta, "logprobs": None, "finish_reason": None}


class Completion:
    """Wraps choices in a chat completion's chunks or its one object."""

    def __init__(self, model: str, choices: list[Choice]) -> None:
        self.choices = choices
        self._head = {"id": new_id("chatcmpl-"), "created": int(time.time()), "model": model}

    def chunk(self, choice: Json) -> Json:
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice]}

    def usage_chunk(self) -> Json:
        return {**self._head, "object": "chat.completion.chunk", "choices": [], "usage": self._usage()}

    def whole(self, choices: list[Json]) -> Json:
        return {**self._head, "object": "chat.completion", "choices": choices, "usage": self._usage()}

    def _usage(self) -> Json:
        """The token counts. The prompt counts once, however many choices there are."""
        prompt = self.choices[0].usage
        written = sum(choice.usage.output_tokens for choice in self.choices)
        return {
            "prompt_tokens": prompt.input_tokens,
            "completion_tokens": written,
            "total_tokens": prompt.input_tokens + written,
            "prompt_tokens_details": {"cached_tokens": prompt.cached_tokens},
        }
