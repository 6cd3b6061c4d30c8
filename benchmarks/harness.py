"""What the benchmarks that go through a server share."""

import gc
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import uvloop

from gateway.cli.bench.load import Load, Result
from gateway.cli.bench.probes import Probes
from tests.servers import START_TIMEOUT_S, free_port, wait_until

KEY = f"sk-{secrets.token_hex(32)}"
"""Sent to every server, since LiteLLM needs one."""
FIRST_AUDIO = "first audio, ms"
WHOLE = "whole reply, ms"
SENTENCE = (
    "The harbour was quiet when the first boats came in that morning and the people who had waited all night on the "
    "wall walked slowly down to meet them there."
)


def clock() -> float:
    """Seconds, for timing one side. On a busy machine, set BENCHMARK_CPU_TIME=1 and run under `taskset -c 0`.

    It then counts the processor time of this process and its descendants, which other programs do not disturb.
    """
    if not os.environ.get("BENCHMARK_CPU_TIME"):
        return time.perf_counter()
    return time.process_time() + sum(sum(each.cpu_times()[:2]) for each in psutil.Process().children(recursive=True))


@asynccontextmanager
async def load_on(url: str, work: str, model: str, **settings: Any) -> AsyncIterator[Load]:
    """Warmed up by one request."""
    defaults = {"voice": "alloy", "audio_format": "pcm", "text": SENTENCE, "max_tokens": 64}
    connector, headers = aiohttp.TCPConnector(limit=0), {"authorization": f"Bearer {KEY}"}
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(), headers=headers) as http:
        probes = Probes(http, f"{url}/v1", model, **(defaults | settings))
        load = Load(getattr(probes, work), probes.audio_format, FIRST_AUDIO, timeout_s=600)
        if error := (await load.once()).error:
            raise SystemExit(f"{url} failed: {error}")
        gc.freeze()
        yield load


def run(url: str, work: str, model: str, how: Callable[[Load], Awaitable[Result]], **settings: Any) -> Result:
    async def measure() -> Result:
        async with load_on(url, work, model, **settings) as load:
            return await how(load)

    return uvloop.run(measure())


def measure(url: str, work: str, model: str, clients: int, requests: int, **settings: Any) -> Result:
    result = run(url, work, model, lambda load: load.with_clients(clients, requests), **settings)
    if result.errors:
        raise SystemExit(f"{url} failed: {result.errors}")
    return result


def median(result: Result, name: str) -> float:
    return result.percentiles(name)[0]


@contextmanager
def program(name: str, *arguments: str, env: dict[str, str] | None = None) -> Iterator[str]:
    """Runs a server that takes `--host` and `--port`, and yields its URL."""
    path = shutil.which(name, path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if path is None:
        raise SystemExit(f"`{name}` is not on PATH.")
    port = free_port()
    command = [path, *arguments, "--host", "127.0.0.1", "--port", str(port)]
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(command, env={**os.environ, **(env or {})}, stdout=quiet, stderr=quiet)

    def listening() -> bool:
        if process.poll() is not None:
            raise SystemExit(f"This ended at once: {' '.join(command)}")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(listening, START_TIMEOUT_S)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()
