"""A LiveKit agent with no room: the realtime model, or STT + LLM + TTS with transcription over HTTP (cascade) or a
socket (streamed). Its voice detector and turn model ship in its wheels.
"""

import asyncio
import logging
import os
import time

from bridge import HAS_TOOL, INSTRUCTIONS, MODE, RATE, forecast, microphone, play, report
from livekit import rtc
from livekit.agents import Agent, AgentSession, function_tool
from livekit.agents.utils import http_context
from livekit.agents.voice import io
from livekit.agents.voice.transcription import TranscriptSynchronizer
from livekit.plugins import openai


class Microphone(io.AudioInput):
    def __init__(self):
        super().__init__(label="microphone")
        self.frames = asyncio.Queue()

    async def __anext__(self):
        return await self.frames.get()


class Speaker(io.AudioOutput):
    """Takes as long over a reply as playing it would."""

    def __init__(self):
        super().__init__(label="speaker", capabilities=io.AudioOutputCapabilities(pause=False), sample_rate=RATE)
        self._started_s = self._ending = None
        self._length_s = 0

    async def capture_frame(self, frame):
        await super().capture_frame(frame)
        if self._started_s is None:
            self._started_s, self._length_s = time.time(), 0
            self.on_playback_started(created_at=self._started_s)
        self._length_s += frame.duration
        play(frame.data.tobytes())

    def flush(self):
        super().flush()
        if self._started_s is not None and not self._ending:
            left_s = self._started_s + self._length_s - time.time()
            self._ending = asyncio.get_running_loop().call_later(left_s, self._finish, False)

    def clear_buffer(self):
        if self._started_s is not None:
            report("interrupted")
            self._finish(True)

    def _finish(self, interrupted):
        if self._ending:
            self._ending.cancel()
        played_s = min(self._length_s, time.time() - self._started_s)
        self._started_s = self._ending = None
        self.on_playback_finished(playback_position=played_s, interrupted=interrupted)


class Complaints(logging.Handler):
    def emit(self, record):
        report("error", self.format(record))


@function_tool
async def weather(city: str):
    """Look up the weather."""
    return forecast(city)


def on_item(event):
    if event.item.type == "message":
        report("heard" if event.item.role == "user" else "said", event.item.text_content)


async def main():
    logging.basicConfig(level=logging.WARNING)
    logging.getLogger().addHandler(Complaints(logging.ERROR))
    if MODE == "realtime":
        models = {"llm": openai.realtime.RealtimeModel()}
    else:
        stt = openai.STT(use_realtime=MODE == "streamed")
        # The Responses socket does not follow OPENAI_BASE_URL.
        llm = openai.responses.LLM(base_url=os.environ["OPENAI_BASE_URL"]) if MODE == "responses" else None
        models = {"stt": stt, "llm": llm or openai.LLM(temperature=0), "tts": openai.TTS()}
    async with http_context.open(), AgentSession(**models) as session:
        session.on("conversation_item_added", on_item)
        session.on("error", lambda event: report("error", str(event.error)))
        # As in a room, this cuts an interrupted reply's text to what was played.
        synchronizer = TranscriptSynchronizer(next_in_chain_audio=Speaker(), next_in_chain_text=None)
        session.output.audio, session.output.transcription = synchronizer.audio_output, synchronizer.text_output
        session.input.audio = source = Microphone()
        await session.start(Agent(instructions=INSTRUCTIONS, tools=[weather] if HAS_TOOL else []))
        async for pcm in microphone():
            source.frames.put_nowait(rtc.AudioFrame(pcm, RATE, 1, len(pcm) // 2))


asyncio.run(main())
