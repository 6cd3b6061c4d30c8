"""A Live session on the `openai` SDK. With a tool, it delegates to a chat model."""

import asyncio
import base64
import json

from bridge import HAS_TOOL, INSTRUCTIONS, forecast, microphone, report
from openai import AsyncOpenAI

WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object", "properties": {"city": {}}}}
BACKEND = {"model": "gpt-5", "tools": [WEATHER]}
DELEGATION = {"type": "responses", "responses": BACKEND, "acknowledgement_delay_ms": 30_000}
# The API marks no end of a reply, so two seconds of its silence stand for one.
QUIET_BYTES = 96_000


async def listen(live):
    words, quiet_bytes, results = "", 0, 0
    async for event in live:
        match event.type:
            case "session.input_transcript.delta":
                report("heard", event.delta)
            case "session.output_transcript.delta":
                words += event.delta
            case "session.output_audio.delta":
                pcm = base64.b64decode(event.delta)
                quiet_bytes = 0 if any(pcm) else quiet_bytes + len(pcm)
                if any(pcm):
                    report("audio", event.delta)
                elif words and quiet_bytes >= QUIET_BYTES:
                    report("said", words.strip())
                    words = ""
            case "response.event" if event.event["type"] == "response.output_item.done":
                if (item := event.event["item"])["type"] == "function_call":
                    result = {"call_id": item["call_id"], "output": forecast(**json.loads(item["arguments"]))}
                    await live.response.item.create(item={"type": "function_call_output", **result})
                    results += 1
            case "response.event" if event.event["type"] == "response.completed" and results:
                results = 0
                await live.response.create()
            case "session.closed":
                return
            case "error":
                report("error", event.error.message)


async def main():
    async with AsyncOpenAI().live.connect() as live, asyncio.TaskGroup() as tasks:
        session = {"model": "gpt-live-1.1", "instructions": INSTRUCTIONS}
        await live.session.start(session=session | ({"delegation": DELEGATION} if HAS_TOOL else {}))
        assert (await live.recv()).type == "session.started"
        tasks.create_task(listen(live))
        async for pcm in microphone():
            await live.session.input_audio.append(audio=base64.b64encode(pcm).decode())
        await live.session.close()


asyncio.run(main())
