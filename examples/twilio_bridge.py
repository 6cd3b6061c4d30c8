"""Bridges Twilio Media Streams to a realtime call: STREAM_TOKEN=... python examples/twilio_bridge.py 8765

Put it behind TLS, and answer your Twilio number with this TwiML:

    <Response><Connect><Stream url="wss://YOUR_HOST/STREAM_TOKEN"/></Connect></Response>

It has been tested against a mock of Twilio's documented messages, and has not met Twilio.
Needs `pip install "openai[realtime]"`.
"""

import asyncio
import json
import os
import secrets
import sys
from typing import Any

from openai import AsyncOpenAI
from websockets.asyncio.server import ServerConnection, serve

TOKEN = os.environ["STREAM_TOKEN"]
MU_LAW = {"format": {"type": "audio/pcmu"}}
INTERRUPTIONS = "input_audio_buffer.speech_started", "input_audio_buffer.dtmf_event_received"
SESSION = {
    "type": "realtime",
    "instructions": "You answer a bakery's phone.",
    "audio": {"input": MU_LAW, "output": MU_LAW},
}

client = AsyncOpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "unused"),
)


async def bridge(twilio: ServerConnection) -> None:
    if not secrets.compare_digest(twilio.request.path.encode(), f"/{TOKEN}".encode()):
        return
    stream_sid, now_ms = "", 0
    playing, playing_since_ms = None, 0  # The reply that Twilio is playing.

    async def tell(event: str, **fields: Any) -> None:
        await twilio.send(json.dumps({"event": event, "streamSid": stream_sid, **fields}))

    async def speak() -> None:
        nonlocal playing, playing_since_ms
        async for event in call:
            if event.type == "response.output_audio.delta":
                if playing != event.item_id:
                    playing, playing_since_ms = event.item_id, now_ms
                await tell("media", media={"payload": event.delta})
            elif event.type == "response.output_audio.done":
                await tell("mark", mark={"name": event.item_id})  # Twilio sends it back once all before it has played.
            elif event.type in INTERRUPTIONS and playing:
                item_id, playing = playing, None
                await tell("clear")
                heard_ms = now_ms - playing_since_ms
                await call.conversation.item.truncate(item_id=item_id, content_index=0, audio_end_ms=heard_ms)
        await twilio.close()

    async with client.realtime.connect(model="assistant") as call:
        await call.session.update(session=SESSION)
        speaking = asyncio.create_task(speak())
        try:
            async for message in twilio:
                match json.loads(message):
                    case {"event": "start", "streamSid": sid}:
                        stream_sid = sid
                    case {"event": "media", "media": media}:
                        now_ms = int(media["timestamp"])
                        await call.input_audio_buffer.append(audio=media["payload"])
                    case {"event": "mark", "mark": {"name": name}} if name == playing:
                        playing = None
                    case {"event": "stop"}:
                        break
        finally:
            speaking.cancel()


async def main() -> None:
    async with serve(bridge, "127.0.0.1", int(sys.argv[1])) as server:
        await server.serve_forever()


asyncio.run(main())
