"""How often each kind of turn detection cuts a speaker off, and how long it waits after one who has finished.

    apt-get install --no-install-recommends asterisk-core-sounds-en asterisk-core-sounds-en-g722
    python -m benchmarks.turn_detection [--root /]

The speech is Asterisk's English prompts, read by Allison Smith (CC BY-SA 3.0). Their published script labels them: a
sentence is finished, and a prompt that ends in "..." was recorded to lead into another. A third set is the finished
sentences, stopped after their middle word. Each is played at the pace of speech, and followed by faint hiss.
"""

import argparse
import asyncio
import base64
import gzip
import re
from pathlib import Path
from statistics import mean, median

import av
import numpy as np
import openai

from benchmarks.turn_latency import DETECTIONS, audible
from gateway.media.encode import encode_whole
from gateway.media.pcm import OUTPUT_RATE, to_pcm16
from gateway.realtime.call import ticks
from tests.servers import Server, serve

PAUSES_MS = (800, 1500)
SENTENCES = 40
AT_ONCE = 2
FRAME_MS = 20
_PER_MS = OUTPUT_RATE // 1000


def read_prompts(root: Path) -> tuple[list[np.ndarray], list[np.ndarray]]:
    finished, unfinished = [], []
    script = gzip.decompress((root / "usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz").read_bytes())
    for name, text in re.findall(r"^([\w-]+): (.{1,100}?)\s*$", script.decode(), re.MULTILINE):
        file = root / f"usr/share/asterisk/sounds/en_US_f_Allison/{name}.g722"
        if re.fullmatch(r"[A-Z][^.]* [^.]*\.\.\.", text) and file.exists():
            unfinished.append(read_g722(file))
        elif re.fullmatch(r"[A-Z]\S*( [^\s.]+){3,}[.!?]", text) and file.exists():
            finished.append(read_g722(file))
    return finished[:: max(1, len(finished) // SENTENCES)][:SENTENCES], unfinished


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


async def wait_ms(client: openai.AsyncOpenAI, detection: dict, samples: np.ndarray) -> float:
    """From the last audible sample to the end of the first turn. Negative if that came in mid-speech."""
    samples = np.pad(samples, (300 * _PER_MS, 5 * OUTPUT_RATE))
    noisy = samples + np.random.default_rng(0).normal(0, 0.0005, len(samples))
    frames = iter(np.split(noisy, range(FRAME_MS * _PER_MS, len(noisy), FRAME_MS * _PER_MS)))
    options = {"extra_query": {"intent": "transcription"}, "websocket_connection_options": {"proxy": None}}
    async with client.realtime.connect(**options) as call:
        await call.session.update(session={"audio": {"input": {"turn_detection": detection}}})

        async def talk() -> None:
            async for _ in ticks(FRAME_MS if detection["type"] == "semantic_vad" else 0):
                if (frame := next(frames, None)) is None:
                    return
                await call.input_audio_buffer.append(audio=base64.b64encode(to_pcm16(frame)).decode())

        talking = asyncio.create_task(talk())
        while (event := await call.recv()).type != "input_audio_buffer.speech_stopped":
            pass
        talking.cancel()
    return event.audio_end_ms - audible(samples)[-1] / _PER_MS


async def measure(url: str, detection: dict, clips: list[np.ndarray]) -> list[float]:
    client, room = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused"), asyncio.Semaphore(AT_ONCE)

    async def one(samples: np.ndarray) -> float:
        async with room:
            return await wait_ms(client, detection, samples)

    return await asyncio.gather(*map(one, clips))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", type=Path, default=Path("/"), help="where the Debian packages are unpacked")
    finished, unfinished = read_prompts(parser.parse_args().root)
    with serve("--model=whisper-base") as server:
        stopped = [stop_halfway(server, samples) for samples in finished[::2]]
        for detection in DETECTIONS:
            waits = asyncio.run(measure(server.url, detection, finished))
            after = [wait for wait in waits if wait > 0]
            print(f"{detection['type']}, {len(waits)} finished: {len(waits) - len(after)} cut in mid-sentence")
            print(f"  waits a median of {median(after):.0f} ms, a mean of {mean(after):.0f}, at most {max(after):.0f}")
            for name, clips in (("leading on", unfinished), ("stopped halfway", stopped)):
                waits = asyncio.run(measure(server.url, detection, clips))
                cuts = [f"{sum(wait < pause for wait in waits)} in a pause of {pause} ms" for pause in PAUSES_MS]
                print(f"  {len(clips)} {name}: cuts in on {', '.join(cuts)}", flush=True)


if __name__ == "__main__":
    main()
