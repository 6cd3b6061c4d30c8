"""One timed request of each kind."""

import asyncio
import base64
import itertools
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import aiohttp

from gateway.cli.bench.listener import AUDIBLE, Arrival
from gateway.media.pcm import OUTPUT_RATE, from_pcm16, seconds_of

_FRAME_S = 0.02
_FRAME_BYTES = round(2 * OUTPUT_RATE * _FRAME_S)
_blank = lru_cache(bytes)


class ProbeError(Exception):
    """The server refused the request, or its reply was not usable."""


@dataclass
class Measurement:
    """The times and output of one request."""

    started: float = field(default_factory=time.monotonic)
    """For a call, the end of the caller's speech."""
    ended: float = 0.0
    first_token: float | None = None
    tokens: int = 0
    audio: list[Arrival] = field(default_factory=list)
    input_s: float = 0.0
    error: str | None = None


@dataclass
class Probes:
    """Makes one timed request of each kind. Each probe takes the request's number, and fills in its measurement."""

    session: aiohttp.ClientSession
    url: str
    model: str
    voice: str
    audio_format: str
    text: str
    max_tokens: int
    recording: bytes = b""
    """The file that is transcribed."""
    recording_name: str = "speech.wav"
    utterance: bytes = b""
    """The same as 24 kHz PCM, up to its last audible sample."""

    async def speech(self, number: int, measurement: Measurement) -> None:
        body = {"model": self.model, "voice": self.voice, "input": self.text, "response_format": self.audio_format}
        async with self._post("audio/speech", json=body) as reply:
            size, was_heard = 0, False
            async for chunk in reply.content.iter_any():
                # After the first sound only lengths matter, and keeping many streams' samples would stall the client.
                measurement.audio.append((time.monotonic(), _blank(len(chunk)) if was_heard else chunk))
                if self.audio_format == "pcm" and not was_heard:
                    was_heard, size = bool((abs(from_pcm16(chunk[size % 2 :])) > AUDIBLE).any()), size + len(chunk)

    async def chat(self, number: int, measurement: Measurement) -> None:
        body = {
            "model": self.model,
            # The number keeps a prefix cache from skipping the prompt.
            "messages": [{"role": "user", "content": f"({number}) {self.text}"}],
            "max_tokens": self.max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        async with self._post("chat/completions", json=body) as reply:
            async for line in reply.content:
                if not line.startswith(b"data:") or b"{" not in line:
                    continue
                chunk = json.loads(line[5:])
                _check(chunk)
                if any(choice["delta"].get("content") for choice in chunk.get("choices", ())):
                    measurement.first_token = measurement.first_token or time.monotonic()
                    measurement.tokens += 1
                measurement.tokens = (chunk.get("usage") or {}).get("completion_tokens") or measurement.tokens

    async def transcription(self, number: int, measurement: Measurement) -> None:
        form = aiohttp.FormData({"model": self.model})
        form.add_field("file", self.recording, filename=self.recording_name)
        measurement.input_s = seconds_of(self.utterance)
        async with self._post("audio/transcriptions", data=form) as reply:
            if not (await reply.json())["text"].strip():
                raise ProbeError("The transcript is empty.")

    async def realtime(self, number: int, measurement: Measurement) -> None:
        """Says the utterance in a call, and times the reply from its end."""
        audio = {"input": {"turn_detection": {"type": "server_vad"}}, "output": {"voice": self.voice}}
        session = {"type": "realtime", "audio": audio, "max_output_tokens": self.max_tokens}
        async with self.session.ws_connect(f"{self.url}/realtime", params={"model": self.model}) as socket:
            await socket.send_json({"type": "session.update", "session": session})
            measurement.started = time.monotonic() + seconds_of(self.utterance)
            talking = asyncio.create_task(self._talk(socket))
            try:
                async for message in socket:
                    event = message.json()
                    _check(event)
                    # A reply to a pause within the utterance is not the one that is timed.
                    if time.monotonic() < measurement.started:
                        continue
                    if event["type"] == "response.output_audio.delta":
                        measurement.audio.append((time.monotonic(), base64.b64decode(event["delta"])))
                    elif event["type"] == "response.done":
                        _check(event["response"].get("status_details") or {})
                        if event["response"]["status"] != "cancelled":
                            return
            finally:
                talking.cancel()
                await asyncio.gather(talking, return_exceptions=True)
        raise ProbeError("The call was closed before its reply ended.")

    async def _talk(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        """Sends each frame when a microphone would have it, and silence after the utterance."""
        started = time.monotonic()
        for index in itertools.count():
            await asyncio.sleep(started + (index + 1) * _FRAME_S - time.monotonic())
            frame = self.utterance[index * _FRAME_BYTES : (index + 1) * _FRAME_BYTES].ljust(_FRAME_BYTES, b"\0")
            await socket.send_json({"type": "input_audio_buffer.append", "audio": base64.b64encode(frame).decode()})

    @asynccontextmanager
    async def _post(self, path: str, **content: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        async with self.session.post(f"{self.url}/{path}", **content) as reply:
            if not reply.ok:
                raise ProbeError(f"HTTP {reply.status}: {(await reply.text(errors='replace'))[:200]}")
            yield reply


def _check(message: dict[str, Any]) -> None:
    """Raises if a server's message holds an error."""
    if error := message.get("error"):
        raise ProbeError(str(error)[:200])
