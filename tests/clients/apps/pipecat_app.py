"""A Pipecat bot: the realtime or Live service, or STT + LLM + TTS with transcription over HTTP (cascade) or a
socket (streamed). Its voice detector and turn model ship in its wheel.
"""

import asyncio
import os
import sys

from bridge import HAS_TOOL, INSTRUCTIONS, MODE, RATE, REALTIME_URL, forecast, microphone, play, report
from loguru import logger
from pipecat.audio.utils import create_stream_resampler
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.frames.frames import (
    BotStartedSpeakingFrame,
    BotStoppedSpeakingFrame,
    InputAudioRawFrame,
    InterruptionFrame,
    LLMRunFrame,
)
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair, LLMUserAggregatorParams
from pipecat.processors.frame_processor import FrameDirection
from pipecat.services.llm_service import FunctionCallParams
from pipecat.services.openai.live.llm import OpenAILiveLLMService
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.services.openai.realtime import events
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.services.openai.responses.llm import OpenAIResponsesLLMService, OpenAIResponsesLLMSettings
from pipecat.services.openai.stt import OpenAIRealtimeSTTService, OpenAISTTService
from pipecat.services.openai.tts import OpenAITTSService
from pipecat.transports.base_input import BaseInputTransport
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import TransportParams
from pipecat.workers.runner import WorkerRunner

HTTP = {"base_url": os.environ["OPENAI_BASE_URL"], "api_key": "unused"}
SOCKET = {"base_url": REALTIME_URL, "api_key": "unused"}
IS_DUPLEX = "--duplex" in sys.argv


class Microphone(BaseInputTransport):
    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def record(self):
        resampler = create_stream_resampler()
        async for pcm in microphone():
            if resampled := await resampler.resample(pcm, RATE, self.sample_rate):
                await self.push_audio_frame(InputAudioRawFrame(resampled, self.sample_rate, 1))


class Speaker(BaseOutputTransport):
    is_playing = False

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def process_frame(self, frame, direction):
        if isinstance(frame, InterruptionFrame) and self.is_playing:
            report("interrupted")
        await super().process_frame(frame, direction)

    async def push_frame(self, frame, direction=FrameDirection.DOWNSTREAM):
        if isinstance(frame, BotStartedSpeakingFrame | BotStoppedSpeakingFrame):
            self.is_playing = isinstance(frame, BotStartedSpeakingFrame)
        await super().push_frame(frame, direction)

    async def write_audio_frame(self, frame):
        play(frame.audio)
        await asyncio.sleep(frame.num_frames / frame.sample_rate)
        return True


class Replies:
    """Joins the parts of a reply: the Live service ends a turn whenever 0.8 s pass between two words."""

    def __init__(self):
        self._parts, self._timer = [], None

    def add(self, _, message):
        self._parts.append(message.content)
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(10, lambda: report("said", " ".join(self._parts)))


async def weather(params: FunctionCallParams, city: str):
    """Look up the weather.

    Args:
        city: Where.
    """
    await params.result_callback(forecast(city))


def realtime(context):
    audio = events.AudioConfiguration(input=events.AudioInput(transcription=events.InputAudioTranscription()))
    properties = events.SessionProperties(instructions=INSTRUCTIONS, audio=audio)
    settings = None if IS_DUPLEX else OpenAIRealtimeLLMService.Settings(session_properties=properties)
    user, assistant = LLMContextAggregatorPair(context)
    return user, [user, OpenAIRealtimeLLMService(**SOCKET, settings=settings)], assistant


def live(context):
    backend = OpenAILiveLLMService.ResponsesDelegation(settings=OpenAIResponsesLLMSettings(model="gpt-5"))
    service = OpenAILiveLLMService(
        base_url=REALTIME_URL.replace("/realtime", "/live/sessions"),
        api_key="unused",
        settings=OpenAILiveLLMService.Settings(system_instruction=INSTRUCTIONS),
        delegation=backend if HAS_TOOL else None,
    )
    user, assistant = LLMContextAggregatorPair(context)
    return user, [user, service], assistant


def cascade(context):
    stt = OpenAIRealtimeSTTService(**SOCKET) if MODE == "streamed" else OpenAISTTService(**HTTP)
    llm = OpenAILLMService(**HTTP, settings=OpenAILLMService.Settings(system_instruction=INSTRUCTIONS, temperature=0))
    if MODE == "responses":
        settings = OpenAIResponsesLLMService.Settings(system_instruction=INSTRUCTIONS)
        llm = OpenAIResponsesLLMService(
            **HTTP, ws_url=REALTIME_URL.replace("/realtime", "/responses"), settings=settings
        )
    detection = LLMUserAggregatorParams(vad_analyzer=SileroVADAnalyzer())
    user, assistant = LLMContextAggregatorPair(context, user_params=detection)
    return user, [stt, user, llm, OpenAITTSService(**HTTP)], assistant


async def main():
    logger.add(lambda message: report("error", message), level="ERROR")
    context = LLMContext(tools=[weather]) if HAS_TOOL else LLMContext()
    user, services, assistant = {"realtime": realtime, "live": live}.get(MODE, cascade)(context)
    user.add_event_handler("on_user_turn_message_added", lambda _, message: report("heard", message.content))
    said = Replies().add if MODE == "live" else lambda _, message: report("said", message.content)
    assistant.add_event_handler("on_assistant_turn_stopped", said)

    transport = TransportParams(audio_in_enabled=True, audio_out_enabled=True)
    source = Microphone(transport)
    pipeline = Pipeline([source, *services, Speaker(transport), assistant])
    worker = PipelineWorker(pipeline)

    @worker.event_handler("on_pipeline_started")
    async def talk(worker, frame):
        # The realtime service sends its context and tools with the first reply, so the bot speaks first.
        if MODE == "realtime":
            greeted = asyncio.Event()
            assistant.add_event_handler("on_assistant_turn_stopped", lambda *_: greeted.set())
            context.add_message({"role": "user", "content": "Say hello."})
            await worker.queue_frame(LLMRunFrame())
            if not IS_DUPLEX:
                await greeted.wait()
        if MODE == "live":
            await worker.queue_frame(LLMRunFrame())
            await asyncio.sleep(1)  # It drops audio until the session has started.
        await source.record()
        await worker.cancel()

    runner = WorkerRunner()
    await runner.add_workers(worker)
    await runner.run()


asyncio.run(main())
