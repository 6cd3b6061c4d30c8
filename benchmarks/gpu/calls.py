"""The rows of PersonaPlex. A tick is timed in the worker, codec included, while callers talk over WebSockets."""

import asyncio
import base64
import itertools
import time
from pathlib import Path

import aiohttp
import numpy as np
import torch

from benchmarks.duplex import DELAY_CALLS, FRAME, time_journeys
from benchmarks.gpu.clients import audible, numbers
from benchmarks.gpu.rigged import AGED
from benchmarks.gpu.trial import Trial
from gateway.broker.messages import FRAME_S
from gateway.cli.bench.listener import Arrival, listen
from gateway.engine.pages import KVShape
from gateway.models.personaplex.config import CODEBOOKS, FULL, TINY, WINDOW_FRAMES
from gateway.models.personaplex.weights import language_weights, mimi_weights
from tests.servers import Server

ROLE = "word " * 100
# A voice, the role, and the gaps around it.
PROMPT_FRAMES = 165
JOIN_GAP_S = 0.02


async def converse(url: str, role: str, heard: list[Arrival]) -> None:
    """Talks until it is cancelled."""
    async with aiohttp.ClientSession() as http, http.ws_connect(url) as socket, asyncio.TaskGroup() as tasks:

        async def talk() -> None:
            started, audio = time.monotonic(), base64.b64encode(FRAME).decode()
            for index in itertools.count():
                await asyncio.sleep(started + index * FRAME_S - time.monotonic())
                await socket.send_json({"type": "input_audio_buffer.append", "audio": audio})

        await socket.send_json({"type": "session.update", "session": {"type": "realtime", "instructions": role}})
        tasks.create_task(talk())
        async for message in socket:
            event = message.json()
            if event["type"] == "error":
                raise RuntimeError(f"A call failed: {event['error']}")
            if event["type"] == "response.output_audio.delta":
                heard.append((time.monotonic(), audible(base64.b64decode(event["delta"]))))
        raise RuntimeError("A call was closed.")


async def hold_calls(url: str, calls: int, role: str, ticks: int, tick_file: Path) -> tuple[list[float], int]:
    """From when every caller hears audio: each tick's milliseconds, and how often a caller ran out of it."""
    heard: list[list[Arrival]] = [[] for _ in range(calls)]
    async with asyncio.TaskGroup() as tasks:
        callers = []
        for arrivals in heard:
            callers.append(tasks.create_task(converse(url, f"{next(numbers)} {role}", arrivals)))
            await asyncio.sleep(JOIN_GAP_S)
        while not all(heard):  # noqa: ASYNC110
            await asyncio.sleep(FRAME_S)
        skipped = len(_read_ticks(tick_file))
        for arrivals in heard:
            arrivals.clear()
        await asyncio.sleep(ticks * FRAME_S)
        times_ms = _read_ticks(tick_file)[skipped:]
        for caller in callers:
            caller.cancel()
    return times_ms, sum(listen(arrivals, "pcm").underruns for arrivals in heard)


def _read_ticks(file: Path) -> list[float]:
    return list(map(float, file.read_text().split()))


def personaplex(trial: Trial) -> None:
    sizes, ticks = TINY if trial.spec.random_weights == "tiny" else FULL, trial.scaled(375, 20)
    with torch.device("meta"):
        language, mimi = language_weights(sizes, CODEBOOKS), mimi_weights(sizes)
    parts = language.transformer, language.text_linear, language.depformer_in, language.depformer, language.linears
    weights = trial.weight_bytes(*parts) + sum(each.nbytes for each in mimi.parameters())
    kv = KVShape(sizes.temporal.layers, sizes.temporal.heads, sizes.temporal.head_size, trial.dtype)
    tick_file = trial.file.with_suffix(".ticks")

    def add(server: Server, subject: str, target: str, calls: int, *, aged: bool = False) -> None:
        url, role = f"{server.url}/v1/realtime?model={trial.spec.name}", f"{AGED if aged else ''}{ROLE}"
        times_ms, gaps = asyncio.run(hold_calls(url, calls, role, ticks, tick_file))
        middle, p99 = np.percentile(times_ms, [50, 99])
        result = f"median {middle:.1f} ms; p99 {p99:.1f}; {gaps} gaps heard; {trial.memory_gb(server):.1f} GB"
        held = WINDOW_FRAMES - ticks // 2 if aged else PROMPT_FRAMES + ticks // 2
        floor_s = trial.reading_s(weights + calls * (held * kv.token_bytes + 2 * sizes.codec.slot_bytes))
        trial.add(subject, target, result, f"{1000 * floor_s:.1f} ms")

    few, many = trial.scaled(32, 2), trial.scaled(128, 4)
    with trial.server(max_jobs=few, frames=ticks, tick_file=str(tick_file)) as server:
        add(server, "A tick of one call", "12 ms", 1)
        add(server, f"A tick of {few} calls with a full window", "p99 50 ms", few, aged=True)
    with trial.server(max_jobs=many, context_s=60, tick_file=str(tick_file)) as server:
        add(server, f"A tick of {many} calls of {ticks * FRAME_S:g} s", "p99 80 ms, on 80 GB", many)
    for precision in ("int8", "int4"):
        with trial.server(max_jobs=1, precision=precision, tick_file=str(tick_file)) as server:
            add(server, f"A tick of one call in {precision}", "12 ms", 1)
    tick_file.unlink()

    way_in, _, way_out = time_journeys(ticks).T
    result = f"p99 {np.percentile(way_in + way_out, 99):.1f} ms"
    trial.add(f"Added by API and broker, {DELAY_CALLS} calls, instant model", "p99 20 ms", result)
