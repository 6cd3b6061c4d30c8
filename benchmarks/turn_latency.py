"""Time from a caller's last audible sample to the reply's first, beside the same models called in turn.

    python -m benchmarks.turn_latency [--turns 8] [--preset quality | --url URL] [--no-peers]

Both sides hear the same questions in 20 ms frames at the pace of speech, end a turn after 500 ms of silence, and keep
the conversation. Replies are greedy. The baseline uses silero-vad, transformers and piper-tts as their documentation
shows: it transcribes, writes the whole reply, and then speaks, up to Piper's first sentence of audio. A second baseline
stops writing at the first sentence, which is the best that a pipeline streaming by sentence could do.
"""

import argparse
import asyncio
import base64
import os
import time
import tomllib
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager
from statistics import median
from typing import Any, TypeVar

import msgspec
import numpy as np
import openai
from openai.resources.realtime.realtime import AsyncRealtimeConnection

from gateway.config import ASSISTANT, Config, complete
from gateway.config.catalogue import CATALOGUE, STARTER
from gateway.media.pcm import OUTPUT_RATE, from_pcm16, seconds_of, to_pcm16
from gateway.realtime.core.session import DEFAULT_INSTRUCTIONS
from tests.media.samples import speech
from tests.servers import serve

T = TypeVar("T")

QUESTIONS = [
    "Hello, can you hear me?",
    "What is the capital of France?",
    "Why is the sky blue?",
    "Can you suggest something for dinner?",
    "How many legs does a spider have?",
    "Tell me something about the moon.",
    "What should I pack for a rainy weekend?",
    "Who wrote Romeo and Juliet?",
    "How do I make a good cup of tea?",
]
FRAME_S = 0.02
SILENCE_MS = 500
MAX_TOKENS = 48
LEAD_S = 0.3
HEARING_RATE = 16_000
DETECTIONS = [{"type": "server_vad", "silence_duration_ms": SILENCE_MS}, {"type": "semantic_vad"}]


def audible(samples: np.ndarray) -> np.ndarray:
    """The places of the samples above -40 dB of full scale."""
    return np.flatnonzero(np.abs(samples) > 0.01)


def frames(question: str, rate: int) -> tuple[Iterator[np.ndarray], float]:
    """Silence, the question, and silence without end; and how far into that the speech ends."""
    samples = np.concatenate([np.zeros(round(LEAD_S * rate), np.float32), speech(question, "john", rate)])
    size = round(FRAME_S * rate)

    def endless() -> Iterator[np.ndarray]:
        rest = samples
        while True:
            yield np.pad(rest[:size], (0, size - len(rest[:size])))
            rest = rest[size:]

    return endless(), audible(samples)[-1] / rate


async def gateway_turn(call: AsyncRealtimeConnection, question: str) -> dict[str, float]:
    """Milliseconds: the latency as the caller sees it, and the server's own account of its stages."""
    audio, speech_s = frames(question, OUTPUT_RATE)
    started = time.monotonic()

    async def talk() -> None:
        for number, frame in enumerate(audio, 1):
            await asyncio.sleep(started + number * FRAME_S - time.monotonic())
            await call.input_audio_buffer.append(audio=base64.b64encode(to_pcm16(frame)).decode())

    talking, first_sound, reply, gap_s, early_ends = asyncio.create_task(talk()), None, b"", 0.0, 0
    while (event := await call.recv()).type != "response.done" or event.response.status == "cancelled":
        if event.type == "response.done":  # A pause in the question was taken for its end, and the rest cut in.
            first_sound, reply, gap_s, early_ends = None, b"", 0.0, early_ends + 1
        elif event.type == "response.output_audio.delta":
            first_sound = first_sound or time.monotonic()
            gap_s = max(gap_s, time.monotonic() - first_sound - seconds_of(reply))
            reply += base64.b64decode(event.delta)
    talking.cancel()
    if first_sound is None or first_sound < started + speech_s:
        raise SystemExit(f"{question!r} was not answered after its end: {event.response}")
    # As a client that had played the reply would, so that the next question is no interruption.
    await call.output_audio_buffer.clear()
    first_sound += audible(from_pcm16(reply))[0] / OUTPUT_RATE
    return {
        "latency_ms": 1000 * (first_sound - started - speech_s),
        "gaps_ms": 1000 * gap_s,
        "early_ends": early_ends,
        **getattr(event.response, "timings", {}),
    }


@asynccontextmanager
async def open_call(url: str, model: str, detection: dict[str, Any]) -> AsyncIterator[AsyncRealtimeConnection]:
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused")
    async with client.realtime.connect(model=model, websocket_connection_options={"proxy": None}) as call:
        audio = {"input": {"turn_detection": detection, "transcription": {"language": "en"}}}
        settings: Any = {"temperature": 0, "max_output_tokens": MAX_TOKENS, "audio": audio, "report_timings": True}
        await call.session.update(session=settings)
        yield call


async def gateway_turns(url: str, questions: list[str], detection: dict[str, Any]) -> list[dict[str, float]]:
    async with open_call(url, "assistant", detection) as call:
        return [await gateway_turn(call, question) for question in questions]


class Baseline:
    def __init__(self, chat: str) -> None:
        import torch
        from huggingface_hub import hf_hub_download
        from piper import PiperVoice
        from transformers import pipeline

        # Importing silero-vad leaves torch with one thread, which would slow the other two models.
        threads = torch.get_num_threads()
        from silero_vad import VADIterator, load_silero_vad

        torch.set_num_threads(threads)
        self._vad = VADIterator(load_silero_vad(onnx=True), min_silence_duration_ms=SILENCE_MS)
        source = {part: CATALOGUE[name].source for part, name in (STARTER | {"chat": chat}).items()}
        self._ears = pipeline("automatic-speech-recognition", source["transcriber"], dtype=torch.float32)
        self._chat = pipeline("text-generation", source["chat"], dtype=torch.float32)
        model = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
        self._voice = PiperVoice.load(*(hf_hub_download(source["speech"], name) for name in (model, f"{model}.json")))
        self._messages = [{"role": "system", "content": DEFAULT_INSTRUCTIONS}]

    def turn(self, question: str) -> dict[str, float]:
        """Seconds for each stage."""
        heard, speech_ended = self._listen(question)
        stages = {"silence": time.monotonic() - speech_ended}

        def timed(stage: str, work: Callable[[], T]) -> T:
            started, result = time.monotonic(), work()
            stages[stage] = time.monotonic() - started
            return result

        options = {"language": "en", "num_beams": 1}
        text = timed("transcription", lambda: self._ears(heard, generate_kwargs=options)["text"])
        self._messages.append({"role": "user", "content": text.strip()})
        reply = timed("reply", self._write)
        timed("speech", lambda: next(iter(self._voice.synthesize(reply))))
        timed("first sentence", lambda: self._write(stopping_criteria=[self._ends_sentence]))
        self._messages.append({"role": "assistant", "content": reply})
        return stages

    def _listen(self, question: str) -> tuple[np.ndarray, float]:
        audio, speech_s = frames(question, HEARING_RATE)
        started, heard, judged = time.monotonic(), np.zeros(0, np.float32), 0
        self._vad.reset_states()
        while True:
            heard = np.concatenate([heard, next(audio)])
            time.sleep(max(0, started + len(heard) / HEARING_RATE - time.monotonic()))
            if len(heard) - judged >= 512:
                judged += 512
                if "end" in (self._vad(heard[judged - 512 : judged]) or {}):
                    return heard, started + speech_s

    def _write(self, **options: object) -> str:
        result = self._chat(self._messages, max_new_tokens=MAX_TOKENS, do_sample=False, **options)
        return result[0]["generated_text"][-1]["content"]

    def _ends_sentence(self, ids: Any, scores: object, **_: object) -> bool:
        return self._chat.tokenizer.decode(ids[0, -1]).endswith((".", "!", "?"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=8, choices=range(1, len(QUESTIONS)), metavar="N")
    parser.add_argument("--preset", help="serve this preset; implies --no-peers")
    parser.add_argument("--config", default="", help="the text of the server's configuration file")
    parser.add_argument("--url", help="measure a server that is already running; implies --no-peers")
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    # The first turn of each side warms it up, and is not counted.
    questions = QUESTIONS[: arguments.turns + 1]
    with ExitStack() as stack:
        preset = ["--preset", arguments.preset] if arguments.preset else []
        url = arguments.url or stack.enter_context(serve(*preset, config=arguments.config)).url
        results = {each["type"]: asyncio.run(gateway_turns(url, questions, each))[1:] for each in DETECTIONS}
    for name, measured in results.items():
        medians = (f"{stage} {median(turn[stage] for turn in measured):.0f}" for stage in measured[0] if "_ms" in stage)
        print(f"{name}: {', '.join(medians)}; slowest {max(turn['latency_ms'] for turn in measured):.0f}")
        print(f"Turns ended in a pause of the question: {sum(turn['early_ends'] for turn in measured)}")
        print(
            f"Replies with gaps of over 80 ms in all: {[round(t['gaps_ms']) for t in measured if t['gaps_ms'] > 80]}\n"
        )
    if arguments.no_peers or arguments.preset or arguments.url:
        return
    ours = [turn["latency_ms"] / 1000 for turn in results["server_vad"]]
    config = msgspec.convert(tomllib.loads(arguments.config), Config)
    baseline = Baseline(complete(config, default=STARTER).cascades[ASSISTANT].chat or STARTER["chat"])
    turns = [baseline.turn(question) for question in questions][1:]

    print(f"{len(ours)} turns, {os.cpu_count()} CPU cores\n")
    print("| Pipeline | Median | Slowest | Gateway's median as a share |\n|---|---|---|---|")
    rows = {"Gateway": ours}
    for name, left_out in (("whole reply", "first sentence"), ("first sentence only", "reply")):
        rows[f"Stock libraries, {name}"] = [sum(turn.values()) - turn[left_out] for turn in turns]
    for name, times in rows.items():
        share = median(ours) / median(times)
        print(f"| {name} | {median(times) * 1000:.0f} ms | {max(times) * 1000:.0f} ms | {share:.2f} |")
    stages = (f"{stage} {median(turn[stage] for turn in turns) * 1000:.0f} ms" for stage in turns[0])
    print(f"\nThe baseline's stages: {', '.join(stages)}")


if __name__ == "__main__":
    main()
