"""How often `semantic_vad` cuts a speaker off, and how long it waits after one who has finished.

The speech is Asterisk's prompts. Their English script labels them in every language: a sentence is finished, and a
prompt that ends in "..." was recorded to lead into another. A third set is the finished sentences, stopped after their
middle word. Each is played at the pace of speech, and followed by faint hiss. `benchmarks.rooms` runs this.
"""

import asyncio
import base64
import gzip
import re
from pathlib import Path
from statistics import mean, median

import av
import numpy as np
import openai

from benchmarks.turn_latency import audible
from gateway.media.encode import encode_whole
from gateway.media.pcm import OUTPUT_RATE, to_pcm16
from gateway.realtime.call import ticks
from tests.servers import Server

PAUSES_MS = (800, 1500)
SENTENCES = 40
AT_ONCE = 2
FRAME_MS = 20
_PER_MS = OUTPUT_RATE // 1000


def read_prompts(language: str) -> tuple[list[np.ndarray], list[np.ndarray]]:
    finished, unfinished = [], []
    script = gzip.decompress(Path("/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz").read_bytes())
    for name, text in re.findall(r"^([\w-]+): (.{1,100}?)\s*$", script.decode(), re.MULTILINE):
        if not Path(f"/usr/share/asterisk/sounds/en/{name}.g722").exists():
            continue
        if re.fullmatch(r"[A-Z][^.]* [^.]*\.\.\.", text):
            unfinished.append(name)
        elif re.fullmatch(r"[A-Z]\S*( [^\s.]+){3,}[.!?]", text):
            finished.append(name)
    chosen = finished[:: max(1, len(finished) // SENTENCES)][:SENTENCES]
    files = [
        [Path(f"/usr/share/asterisk/sounds/{language}/{name}.g722") for name in each] for each in (chosen, unfinished)
    ]
    first, second = ([read_g722(file) for file in each if file.exists()] for each in files)
    return first, second


def read_g722(file: Path) -> np.ndarray:
    resampler = av.AudioResampler("flt", "mono", OUTPUT_RATE)
    with av.open(file, format="g722") as container:
        frames = [each for frame in container.decode(audio=0) for each in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def stop_halfway(server: Server, samples: np.ndarray) -> np.ndarray:
    file = encode_whole(to_pcm16(samples), "wav")
    words = server.client.audio.transcriptions.create(
        model="whisper-1", file=file, response_format="verbose_json", timestamp_granularities=["word"]
    ).words
    kept = samples[: round(words[len(words) // 2 - 1].end * OUTPUT_RATE)].copy()
    kept[-20 * _PER_MS :] *= np.linspace(1, 0, 20 * _PER_MS)
    return kept


async def wait_ms(client: openai.AsyncOpenAI, language: str, samples: np.ndarray) -> float:
    """From the last audible sample to the end of the first turn. Negative if that came in mid-speech."""
    samples = np.pad(samples, (300 * _PER_MS, 5 * OUTPUT_RATE))
    noisy = samples + np.random.default_rng(0).normal(0, 0.0005, len(samples))
    frames = iter(np.split(noisy, range(FRAME_MS * _PER_MS, len(noisy), FRAME_MS * _PER_MS)))
    options = {"extra_query": {"intent": "transcription"}, "websocket_connection_options": {"proxy": None}}
    async with client.realtime.connect(**options) as call:
        heard = {"turn_detection": {"type": "semantic_vad"}, "transcription": {"language": language}}
        await call.session.update(session={"audio": {"input": heard}})

        async def talk() -> None:
            async for _ in ticks(FRAME_MS):
                if (frame := next(frames, None)) is None:
                    return
                await call.input_audio_buffer.append(audio=base64.b64encode(to_pcm16(frame)).decode())

        talking = asyncio.create_task(talk())
        while (event := await call.recv()).type != "input_audio_buffer.speech_stopped":
            pass
        talking.cancel()
    return event.audio_end_ms - audible(samples)[-1] / _PER_MS


async def measure(url: str, language: str, clips: list[np.ndarray]) -> list[float]:
    client, room = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused"), asyncio.Semaphore(AT_ONCE)

    async def one(samples: np.ndarray) -> float:
        async with room:
            return await wait_ms(client, language, samples)

    return await asyncio.gather(*map(one, clips))


def report(server: Server, languages: list[str]) -> None:
    for language in languages:
        finished, unfinished = read_prompts(language)
        finished = finished if language == "en" else finished[::2]
        unfinished += [stop_halfway(server, samples) for samples in finished[::2]]
        waits = asyncio.run(measure(server.url, language, finished))
        after = [wait for wait in waits if wait > 0]
        print(f"{language}: {len(waits) - len(after)} of {len(waits)} finished sentences are cut in the middle")
        print(f"  waits a median of {median(after):.0f} ms, a mean of {mean(after):.0f}, at most {max(after):.0f}")
        waits = asyncio.run(measure(server.url, language, unfinished))
        cuts = [f"{sum(wait < pause for wait in waits)} in a pause of {pause} ms" for pause in PAUSES_MS]
        print(f"  of {len(waits)} unfinished, cuts in on {', '.join(cuts)}", flush=True)
