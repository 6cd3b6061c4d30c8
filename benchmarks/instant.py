"""Stand-ins that take no time, so that what is measured is the path to them."""

import json
import time
from collections.abc import Iterator, Sequence
from typing import Any

from gateway.broker.messages import Audio, Done, Event, ModelInfo, Task, Voice
from gateway.media.pcm import OUTPUT_RATE
from gateway.runners.base import ModelSpec, Runner

CHUNK_S = 0.08
STREAM_S = 10
_CHUNK = Audio(b"\x00\x10" * round(CHUNK_S * OUTPUT_RATE))

Steps = Iterator[list[Event]]


class Paced(Runner[Steps]):
    """Speaks in exactly real time, so any delay on the way to a listener is a gap."""

    info = ModelInfo("speech", 4096, voices=[Voice("only")], native_speed=True)

    def prepare(self, task: Task, tenant: str) -> Steps:
        return iter([*[[_CHUNK]] * round(STREAM_S / CHUNK_S), [Done()]])

    def step(self, slots: Sequence[Steps]) -> dict[Steps, list[Event]]:
        time.sleep(CHUNK_S - time.monotonic() % CHUNK_S)
        return {slot: next(slot) for slot in slots}


def load(spec: ModelSpec) -> Paced:
    return Paced()


async def chat_server(scope: dict[str, Any], receive: Any, send: Any) -> None:
    """An ASGI application that streams a reply of one word to any request."""
    while (await receive()).get("more_body"):
        pass
    head = {"id": "1", "object": "chat.completion.chunk", "created": 0, "model": "instant"}
    choices = [{"delta": {"role": "assistant", "content": "Hi."}}, {"delta": {}, "finish_reason": "stop"}]
    chunks = [{**head, "choices": [{"index": 0, **choice}]} for choice in choices]
    chunks.append({**head, "choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}})
    body = "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
    await send({"type": "http.response.body", "body": body.encode()})
