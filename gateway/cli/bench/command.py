"""Runs what the options ask for, and writes the reports."""

import argparse
import gc
import json
import os
from dataclasses import replace

import aiohttp
import numpy as np

from gateway.cli.bench import report
from gateway.cli.bench.listener import AUDIBLE
from gateway.cli.bench.load import Load, Result, most_streams
from gateway.cli.bench.probes import Probes
from gateway.errors import MediaError, SetupError
from gateway.media.audio import decode_audio
from gateway.media.pcm import OUTPUT_RATE, to_pcm16

_MODELS = {"speech": "tts-1", "chat": "gpt-4.1", "transcription": "whisper-1", "realtime": "gpt-realtime"}
_SENTENCE = (
    "The harbour was quiet when the first boats came in that morning and the people who had waited all night on the "
    "wall walked slowly down to meet them there."
)
_TEXTS = {
    "speech": _SENTENCE,
    "chat": "Write a long story about a lighthouse keeper.",
    "transcription": _SENTENCE,
    "realtime": "What is the capital of France?",
}
# In a search, streams begin within this time. It is short beside the default sentence, which lasts about 9 s.
_SPREAD_S = 2.0


async def run_bench(options: argparse.Namespace) -> list[Result]:
    """Runs the load test that the options ask for, and prints and writes its reports."""
    work = options.work
    if options.search and work not in ("speech", "realtime"):
        raise SetupError("--search looks for gaps in audio, so it needs speech or realtime.")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"Cannot write to {options.out}: {error.strerror}.") from None
    key = os.environ.get("OPENAI_API_KEY")
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
        headers={"authorization": f"Bearer {key}"} if key else {},
    ) as session:
        audio_format = options.format if work == "speech" else "pcm"
        model, text = options.model or _MODELS[work], options.text or _TEXTS[work]
        probes = Probes(session, options.url.rstrip("/"), model, options.voice, audio_format, text, options.max_tokens)
        if work in ("transcription", "realtime"):
            await _add_recording(probes, options)
        first_audio = "voice to voice, ms" if work == "realtime" else "first audible audio, ms"
        load = Load(getattr(probes, work), audio_format, first_audio, options.timeout)
        if problem := (await load.once()).error:
            raise SetupError(f"The warm-up request failed: {problem}")
        gc.freeze()  # A pause of the client's own would look like a gap.
        results, most = await _measure(load, options)

    summary = {"work": work, "model": model, "most_streams": most, "runs": list(map(report.as_json, results))}
    (options.out / f"{work}.json").write_text(json.dumps(summary, indent=1))
    (options.out / f"{work}.svg").write_text(report.plot(results))
    print(*map(report.table, results), sep="\n\n")
    if most is not None:
        print(f"\nMost streams without a gap: {most}{' or more' if most == options.search else ''}")
    print(f"\nWrote {options.out / work}.json and .svg")
    return results


async def _measure(load: Load, options: argparse.Namespace) -> tuple[list[Result], int | None]:
    """Runs each load. Returns the results and, for a search, the most streams that played without a gap."""
    if options.search:
        most, results = await most_streams(load, _SPREAD_S, options.max_first_audio, options.search)
        return results, most
    if options.rate:
        return [await load.at_rate(options.rate, options.requests or 20)], None
    return [await load.with_clients(count, options.requests or max(20, 4 * count)) for count in options.clients], None


async def _add_recording(probes: Probes, options: argparse.Namespace) -> None:
    """Gives the probes their speech: the file of --audio, or else the server's own reading of the text."""
    try:
        if options.audio:
            probes.recording, probes.recording_name = options.audio.read_bytes(), options.audio.name
        else:
            speaker = replace(probes, model=_MODELS["speech"], audio_format="flac")
            spoken = await Load(speaker.speech, "flac", "", options.timeout).once()
            if spoken.error:
                raise SetupError(f"Give a recording with --audio, since the server did not speak one: {spoken.error}")
            probes.recording, probes.recording_name = b"".join(chunk for _, chunk in spoken.audio), "speech.flac"
        samples = np.concatenate(list(decode_audio(probes.recording, max_seconds=4 * 3600, rate=OUTPUT_RATE)))
    except (OSError, MediaError) as error:
        raise SetupError(f"Cannot use the recording: {error}") from None
    if not len(loud := np.flatnonzero(np.abs(samples) > AUDIBLE)):
        raise SetupError("The recording is silent.")
    probes.utterance = to_pcm16(samples[: loud[-1] + 1])
