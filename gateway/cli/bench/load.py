"""Sends requests from a fixed number of clients or at a fixed rate, and sums up what they measured."""

import asyncio
import gc
import itertools
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field

import aiohttp
import av
import numpy as np
from tqdm import tqdm

from gateway.cli.bench.listener import listen
from gateway.cli.bench.probes import Measurement, ProbeError

Probe = Callable[[int, Measurement], Awaitable[None]]

PERCENTILES = (50, 95, 99)


@dataclass
class Result:
    """The figures of one run, at one number of clients or one rate."""

    clients: int | None
    rate: float | None
    requests: int
    seconds: float
    errors: dict[str, int] = field(default_factory=dict)
    underruns: int = 0
    per_second: dict[str, float] = field(default_factory=dict)
    measures: dict[str, list[float]] = field(default_factory=dict)
    """Each successful request's figures, by name."""

    def percentiles(self, measure: str) -> list[float]:
        return np.percentile(self.measures[measure], PERCENTILES).tolist()


class Load:
    """Sends one kind of request in the pattern that is asked for, and sums up the measurements."""

    def __init__(self, probe: Probe, audio_format: str, first_audio: str, timeout_s: float) -> None:
        """`first_audio` is what the time to the first audible audio is called."""
        self.first_audio = first_audio
        self._probe = probe
        self._audio_format = audio_format
        self._timeout_s = timeout_s
        self._numbers = itertools.count()

    async def once(self) -> Measurement:
        """Makes and times one request. A failure goes in the measurement."""
        measurement = Measurement()
        try:
            async with asyncio.timeout(self._timeout_s):
                await self._probe(next(self._numbers), measurement)
        except TimeoutError:
            measurement.error = f"No whole reply within {self._timeout_s:g} s."
        except (ProbeError, aiohttp.ClientError, OSError) as error:
            measurement.error = str(error) or type(error).__name__
        except (ValueError, LookupError, TypeError) as error:
            measurement.error = f"The reply is not in OpenAI's format: {error!r}"
        measurement.ended = time.monotonic()
        return measurement

    async def with_clients(self, clients: int, requests: int) -> Result:
        """Runs a closed loop: each client sends its next request as soon as it has its reply."""
        measurements = await self._run([0.0] * clients, requests, iter(range(requests)))
        return self._summarise(measurements, clients, None)

    async def at_rate(self, rate: float, requests: int) -> Result:
        """Runs an open loop: requests arrive at random, whether or not earlier ones have been answered."""
        rng = random.Random(0)
        starts_s = itertools.accumulate((rng.expovariate(rate) for _ in range(requests - 1)), initial=0.0)
        return self._summarise(await self._run(list(starts_s), requests), None, rate)

    async def listeners(self, count: int, spread_s: float) -> Result:
        """Runs `count` streams, begun within `spread_s`, so that all are playing at once."""
        # With so many, a pause of the client's own would look like a gap.
        gc.disable()
        try:
            measurements = await self._run([spread_s * index / count for index in range(count)], count)
        finally:
            gc.enable()
        return self._summarise(measurements, count, None)

    async def _run(self, starts_s: list[float], total: int, shared: Iterator[int] | None = None) -> list[Measurement]:
        """Starts a client at each time. Each makes one request or, given `shared`, takes from it until none is left."""
        measurements = []

        async def client(start_s: float) -> None:
            await asyncio.sleep(start_s)
            for _ in shared or [0]:
                measurements.append(await self.once())
                progress.update()

        with tqdm(total=total, unit="request", leave=False) as progress:
            await asyncio.gather(*map(client, starts_s))
        return measurements

    def _summarise(self, measurements: list[Measurement], clients: int | None, rate: float | None) -> Result:
        seconds = max(measurement.ended for measurement in measurements) - min(
            measurement.started for measurement in measurements
        )
        result, totals = Result(clients, rate, len(measurements), seconds), Counter[str]()
        for measurement in measurements:
            try:
                measures = self._measure(measurement, result, totals)
            except ProbeError as error:
                result.errors[str(error)] = result.errors.get(str(error), 0) + 1
                continue
            for name, value in measures.items():
                result.measures.setdefault(name, []).append(value)
        result.per_second = {name: total / seconds for name, total in totals.items() if total}
        return result

    def _measure(self, measurement: Measurement, result: Result, totals: Counter[str]) -> dict[str, float]:
        """One request's figures, by name. Adds it to the totals, or raises `ProbeError` if it failed."""
        if measurement.error:
            raise ProbeError(measurement.error)
        taken_s, audio_s, measures = measurement.ended - measurement.started, measurement.input_s, {}
        if measurement.first_token:
            measures["first token, ms"] = 1000 * (measurement.first_token - measurement.started)
        elif not measurement.input_s:
            try:
                heard = listen(measurement.audio, self._audio_format)
            except (av.FFmpegError, ValueError, LookupError) as error:
                raise ProbeError(f"The audio cannot be decoded: {error}") from None
            if heard.first_audible is None:
                raise ProbeError("The reply has no text and nothing audible.")
            measures[self.first_audio] = 1000 * (heard.first_audible - measurement.started)
            result.underruns += heard.underruns
            audio_s = heard.audio_s
        measures["whole reply, ms"] = 1000 * taken_s
        if audio_s:
            measures["real-time factor"] = taken_s / audio_s
        totals.update({"requests": 1, "tokens": measurement.tokens, "seconds of audio": audio_s})
        return measures


async def most_streams(load: Load, spread_s: float, max_first_audio_ms: float, limit: int) -> tuple[int, list[Result]]:
    """Finds the most streams that the server plays without a gap.

    Doubles the streams until they no longer all play, then bisects to within a tenth.

    A server could avoid gaps by making streams wait their turn, hence the bound on first audio.
    """
    results, good, bad = [], 0, limit + 1
    while bad - good > max(1, good // 10):
        count = min(limit, max(1, 2 * good)) if bad > limit else (good + bad) // 2
        results.append(result := await load.listeners(count, spread_s))
        if result.errors or result.underruns or result.percentiles(load.first_audio)[-1] > max_first_audio_ms:
            bad = count
        else:
            good = count
    return good, results
