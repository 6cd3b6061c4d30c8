"""The requests of a trial. No two have the same text or file unless they are meant to, so no cache flatters them."""

import asyncio
import base64
import json
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from itertools import count
from typing import Any, TypeVar

import aiohttp

from benchmarks.gpu.trial import REPEATS, Trial
from benchmarks.harness import FIRST_AUDIO, SENTENCE
from gateway.cli.bench.load import Load, Result
from gateway.cli.bench.probes import Measurement, ProbeError, Probes
from gateway.runners.chat.toy_tokenizer import toy_tokenizer
from tests.servers import Server

Outcome = TypeVar("Outcome")
Probe = Callable[[Probes, Measurement], Awaitable[None]]

numbers = count()


def drive(trial: Trial, server: Server, probe: Probe, how: Callable[[Load], Awaitable[Outcome]]) -> Outcome:
    async def run() -> Outcome:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            probes = Probes(http, f"{server.url}/v1", trial.spec.name, "alloy", "pcm", SENTENCE, 0)

            async def timed(_: int, sample: Measurement) -> None:
                await probe(probes, sample)
                sample.audio = [(arrived, audible(pcm)) for arrived, pcm in sample.audio]

            return await how(Load(timed, "pcm", FIRST_AUDIO, timeout_s=300))

    return asyncio.run(run())


def measure(trial: Trial, server: Server, probe: Probe, clients: int = 1, requests: int = REPEATS) -> Result:
    result = drive(trial, server, probe, lambda load: load.with_clients(clients, requests))
    if result.errors:
        raise SystemExit(f"Requests failed: {result.errors}")
    return result


def audible(pcm: bytes) -> bytes:
    """How loud random weights are means nothing, so every sample counts as heard."""
    return b"\x10" * len(pcm)


async def speak(probes: Probes, sample: Measurement) -> None:
    await replace(probes, text=f"{next(numbers)} {probes.text}").speech(0, sample)


def ask(trial: Trial, questions: Iterable[list[dict[str, Any]]], tokens: int, *, aloud: bool = False) -> Probe:
    """Each request takes the next question, all of which are encoded beforehand. Every reply has `tokens` tokens."""
    body: dict[str, Any] = {"model": trial.spec.name, "max_tokens": tokens, "temperature": int(aloud), "stream": True}
    body["stream_options"] = {"include_usage": True}
    if aloud:
        body |= {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}
    # A bias costs time at full size, where the end of a reply is one token in over a hundred thousand.
    if trial.spec.random_weights == "tiny":
        body["logit_bias"] = {toy_tokenizer().eos_token_id: -100}
    bodies = [body | {"seed": next(numbers), "messages": [{"role": "user", "content": each}]} for each in questions]
    waiting = iter([json.dumps(each).encode() for each in bodies])

    async def probe(probes: Probes, sample: Measurement) -> None:
        url, headers = f"{probes.url}/chat/completions", {"Content-Type": "application/json"}
        async with probes.session.post(url, data=next(waiting), headers=headers) as reply:
            if not reply.ok:
                raise ProbeError(f"HTTP {reply.status}: {await reply.text()}")
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    _note(json.loads(line[5:]), sample, aloud)

    return probe


def _note(chunk: dict[str, Any], sample: Measurement, aloud: bool) -> None:
    if "error" in chunk:
        raise ProbeError(str(chunk["error"]))
    sample.tokens = (chunk.get("usage") or {}).get("completion_tokens", sample.tokens)
    for delta in (choice["delta"] for choice in chunk["choices"]):
        if data := (delta.get("audio") or {}).get("data"):
            sample.audio.append((time.monotonic(), base64.b64decode(data)))
        elif delta.get("content") and not aloud:
            sample.first_token = sample.first_token or time.monotonic()
