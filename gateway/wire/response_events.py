"""Builds a response from a model's tokens, and the events that announce each step."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from gateway.broker.messages import Done, Token
from gateway.errors import ApiError
from gateway.ids import new_id
from gateway.wire.common import Json, ranked_logprob, token_usage
from gateway.wire.responses import ResponsesRequest

_INDEX_DIGITS = 6
_ECHOED = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "temperature"),
    *("text", "tool_choice", "tools", "top_logprobs", "top_p", "truncation", "previous_response_id"),
)


def response_of_item(item_id: str) -> str:
    """The id of the response that an output item belongs to, which is part of the item's id."""
    return f"resp_{item_id.partition('_')[2][:-_INDEX_DIGITS]}"


class ResponseBuilder:
    """Builds a response object from tokens, and yields the stream event for each step.

    One item is open at a time. An event shares its objects with later ones, so send each before taking the next.
    """

    def __init__(self, request: ResponsesRequest, model: str) -> None:
        self._output: list[Json] = []
        self.response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": model,
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            **{name: getattr(request, name) for name in _ECHOED},
        }
        self._generates = request.generate and not request.prompt_cache_options.prewarm
        self._numbers = itertools.count()
        self._open: Json | None = None
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        self._unsent_logprobs: list[Json] = []
        self._reasoning_tokens = 0
        self._begun = False

    def add(self, event: Token | Done) -> Iterator[Json]:
        """The stream events for the model's next token, or for its end."""
        if not self._begun:
            self._begun = True
            yield self._event("created", response=self.response)
            yield self._event("in_progress", response=self.response)
        yield from self._add_token(event) if isinstance(event, Token) else self._finish(event)

    def fail(self, error: ApiError) -> list[Json]:
        """Marks the response as failed, and returns the events that say so.

        The last event is both the API's `error` event and the envelope, which is what makes an SDK raise.
        """
        code = "rate_limit_exceeded" if error.status == 429 else "invalid_prompt"
        failure = {"code": "server_error" if error.status >= 500 else code, "message": error.message}
        if self._open:
            self._fill(self._open, "incomplete")
        self.response |= {"status": "failed", "error": failure}
        fields = {"code": error.code, "message": error.message, "param": error.param, **error.envelope()}
        return [self._event("failed", response=self.response), self._event("error", **fields) | {"type": "error"}]

    def _add_token(self, token: Token) -> Iterator[Json]:
        if token.reasoning:
            self._reasoning_tokens += 1
            yield from self._ensure_open("reasoning_text")
            yield self._delta("reasoning_text", token.reasoning, content_index=0)
        elif token.logprob and not token.calls:
            self._unsent_logprobs.append(ranked_logprob(token.logprob))
        if token.text:
            yield from self._ensure_open("output_text")
            logprobs, self._unsent_logprobs = self._unsent_logprobs, []
            self._logprobs += logprobs
            yield self._delta("output_text", token.text, content_index=0, logprobs=logprobs)
        if token.refusal:
            yield from self._ensure_open("refusal")
            yield self._delta("refusal", token.refusal, content_index=0)
        for call in token.calls:
            if call.name is not None:
                fields = {"call_id": new_id("call_"), "name": call.name, "arguments": ""}
                yield from self._start_item({"id": self._item_id("fc"), "type": "function_call", **fields})
            if call.arguments:
                yield self._delta("function_call_arguments", call.arguments)

    def _finish(self, done: Done) -> Iterator[Json]:
        status = "incomplete" if done.reason == "length" or done.filtered else "completed"
        if self._generates and not self._output:
            yield from self._ensure_open("output_text")
        yield from self._close_item(status)
        self.response["status"] = status
        if status == "completed":
            self.response["completed_at"] = int(time.time())
        else:
            self.response["incomplete_details"] = {"reason": "content_filter" if done.filtered else "max_output_tokens"}
        self.response["usage"] = {
            **token_usage(done),
            "input_tokens_details": {"cached_tokens": done.cached_tokens, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }
        yield self._event(status, response=self.response)

    def _ensure_open(self, kind: str) -> Iterator[Json]:
        """Starts an item whose one part is of that kind, unless that is what is open."""
        if self._open and [part["type"] for part in self._open.get("content", ())] == [kind]:
            return
        item: Json = {"id": self._item_id("msg"), "type": "message", "role": "assistant", "content": []}
        part: Json = {"type": kind, "refusal" if kind == "refusal" else "text": ""}
        if kind == "reasoning_text":
            item = {"id": self._item_id("rs"), "type": "reasoning", "summary": [], "content": []}
        elif kind == "output_text":
            part |= {"annotations": [], "logprobs": []}
        yield from self._start_item(item)
        item["content"].append(part)
        yield self._item_event("content_part.added", content_index=0, part=part)

    def _start_item(self, item: Json) -> Iterator[Json]:
        """Closes the open output item, and starts this one."""
        yield from self._close_item("completed")
        item["status"] = "in_progress"
        self._open, self._pieces, self._logprobs = item, [], []
        self._output.append(item)
        yield self._event("output_item.added", output_index=len(self._output) - 1, item=item)

    def _close_item(self, status: str) -> Iterator[Json]:
        """Ends the open output item, if there is one."""
        if (item := self._open) is None:
            return
        self._open = None
        self._fill(item, status)
        if item["type"] == "function_call":
            yield self._item_event("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        else:
            part = item["content"][0]
            said = {key: part[key] for key in ("text", "logprobs", "refusal") if key in part}
            yield self._item_event(f"{part['type']}.done", content_index=0, **said)
            yield self._item_event("content_part.done", content_index=0, part=part)
        yield self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _fill(self, item: Json, status: str) -> None:
        """Writes the gathered text and the status into an item."""
        item["status"], text = status, "".join(self._pieces)
        if item["type"] == "function_call":
            item["arguments"] = text
        elif item["content"][0]["type"] == "refusal":
            item["content"][0]["refusal"] = text
        else:
            item["content"][0] |= {"text": text} | ({"logprobs": self._logprobs} if self._logprobs else {})

    def _item_id(self, prefix: str) -> str:
        return f"{self.response['id'].replace('resp', prefix)}{len(self._output):0{_INDEX_DIGITS}x}"

    def _delta(self, kind: str, text: str, **fields: Any) -> Json:
        """Gathers more of the open item's text, and returns its delta event."""
        self._pieces.append(text)
        return self._item_event(f"{kind}.delta", delta=text, **fields)

    def _item_event(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
