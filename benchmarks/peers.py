"""The starter models through the server, beside other ways to run the same weights, one after the other.

    python -m benchmarks.peers [transcription] [speech] [overhead] [--recording FILE]

`transcription` needs `transformers[serving]` and librosa, and `overhead` the `litellm` program from `litellm[proxy]`.
benchmarks/transcription.py compares long recordings, and benchmarks/chat.py chat.
"""

import argparse
import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AsyncExitStack
from pathlib import Path

import numpy as np
import uvloop

from benchmarks.harness import FIRST_AUDIO, KEY, SENTENCE, WHOLE, load_on, measure, median, program
from gateway.cli.bench.listener import AUDIBLE
from gateway.config.catalogue import CATALOGUE
from gateway.engine.hub import locate
from gateway.media.audio import decode_audio
from gateway.media.pcm import OUTPUT_RATE, to_pcm16
from tests.api.calls import FORMATS
from tests.fakes import FAKES
from tests.servers import ROOT, serve

Row = tuple[str, str, str, str]
"""The work, our figure, the peer's, and the ratio."""

_STOCK = ("--device", "cpu", "--dtype", "float32")
_SPEECH_ROUNDS = 25
# piper-tts's threads go on spinning after it has returned.
_SPINNING_S = 0.05


def transcription(options: argparse.Namespace) -> Iterator[Row]:
    data, source = options.recording.read_bytes(), CATALOGUE["whisper-base"].source
    utterance = to_pcm16(np.concatenate(list(decode_audio(data, max_seconds=3600, rate=OUTPUT_RATE))))
    recording = {"recording": data, "recording_name": options.recording.name, "utterance": utterance}
    with serve("--model", "whisper-base") as server:
        ours = median(measure(server.url, "transcription", "whisper-base", 1, 7, **recording), WHOLE)
    work = f"whisper-base, {options.recording.name}"
    with program("transformers", "serve", *_STOCK) as url:
        peer = median(measure(url, "transcription", source, 1, 7, **recording), WHOLE)
    yield work, f"{ours:.0f} ms", f"transformers serve: {peer:.0f} ms", _times(peer / ours)


def speech(options: argparse.Namespace) -> Iterator[Row]:
    """The sides take turns in a shuffled order, since the machine's speed drifts by more than they differ."""
    from piper import PiperVoice

    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(locate(CATALOGUE["piper"].source, [file, f"{file}.json"], []) / file)

    def theirs() -> tuple[float, float]:
        """The time to first audio in ms, and the speed as a multiple of real time."""
        started = time.perf_counter()
        (chunk,) = voice.synthesize(SENTENCE)
        taken_s, samples = time.perf_counter() - started, chunk.audio_float_array
        silence_s = np.argmax(np.abs(samples) > AUDIBLE) / chunk.sample_rate
        return 1000 * (taken_s + silence_s), len(samples) / chunk.sample_rate / taken_s

    async def take_turns(url: str) -> dict[str, np.ndarray]:
        figures, order = defaultdict(list), random.Random(0)
        async with AsyncExitStack() as stack:
            loads = {
                name: await stack.enter_async_context(
                    load_on(url, "speech", "piper", voice="ljspeech", audio_format=name)
                )
                for name in FORMATS
            }
            theirs()
            for name in (
                each for _ in range(_SPEECH_ROUNDS) for each in order.sample([*loads, "peer"], len(loads) + 1)
            ):
                if name == "peer":
                    figures[name].append(theirs())
                    await asyncio.sleep(_SPINNING_S)
                else:
                    result = await loads[name].with_clients(1, 1)
                    figures[name].append((median(result, FIRST_AUDIO), 1 / median(result, "real-time factor")))
        return {name: np.median(each, axis=0) for name, each in figures.items()}

    with serve("--model", "piper") as server:
        medians = uvloop.run(take_turns(server.url))
    first_ms, speed = medians["peer"]
    for name in FORMATS:
        my_ms, my_speed = medians[name]
        yield (
            f"Piper, 30 words, {name}",
            f"first audio {my_ms:.0f} ms; {my_speed:.1f} times real time",
            f"piper-tts in process: {first_ms:.0f} ms; {speed:.1f}",
            f"{_times(first_ms / my_ms)} sooner; {my_speed / speed:.2f} of the throughput",
        )


def overhead(options: argparse.Namespace) -> Iterator[Row]:
    def delay_ms(url: str, model: str) -> float:
        return median(measure(url, "chat", model, 1, 500, text="Hi."), WHOLE)

    mock = ("benchmarks.instant:chat_server", "--app-dir", str(ROOT), "--lifespan", "off", "--no-access-log")
    with program("python", "-m", "uvicorn", *mock) as mock_url:
        direct = delay_ms(mock_url, "instant")
        settings = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False", "OPENAI_API_KEY": "unused"}
        settings["LITELLM_MASTER_KEY"] = KEY
        with program("litellm", "--model", "openai/instant", "--api_base", f"{mock_url}/v1", env=settings) as url:
            peer = delay_ms(url, "openai/instant") - direct
    with serve(config=FAKES, env={"GATEWAY_API_KEYS": KEY}) as server:
        ours = delay_ms(server.url, "fake-chat") - direct
    yield (
        "Delay added to a streamed chat request",
        f"{ours:.2f} ms",
        f"LiteLLM: {peer:.2f} ms",
        f"{ours / peer:.2f} of it",
    )


def _times(ratio: float) -> str:
    return f"{ratio:.1f} times"


def main() -> None:
    cases = {case.__name__: case for case in (transcription, speech, overhead)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=[*cases, "all"], default="all")
    parser.add_argument("--recording", type=Path, help="speech, for `transcription`")
    options = parser.parse_args()
    chosen = list(cases) if "all" in options.cases else options.cases
    if "transcription" in chosen and not options.recording:
        parser.error("`transcription` needs --recording")
    print("| Work | omni-gateway | Peer | Ratio |\n|---|---|---|---|")
    for name in chosen:
        for row in cases[name](options):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
