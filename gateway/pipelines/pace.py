"""Gives `speed` to models that have no control of their pace."""

from typing import TypeVar

from gateway.broker.messages import Audio, Done
from gateway.media.stretch import Stretcher
from gateway.pipelines.context import ThreadPool
from gateway.pipelines.retries import Restarted

E = TypeVar("E")


class SpeedControl:
    def __init__(self, pool: ThreadPool, speed: float) -> None:
        self._pool = pool
        self._speed = speed
        self._stretcher: Stretcher | None = None

    async def apply(self, event: E) -> list[E | Audio]:
        """What takes the place of a job's next event: its audio is stretched, with its word times to match."""
        if isinstance(event, Audio) and self._speed != 1:
            self._stretcher = self._stretcher or await self._pool.run(Stretcher, self._speed)
            pcm = await self._pool.run(self._stretcher.push, event.pcm)
            word_ends_s = [end_s / self._speed for end_s in event.word_ends_s]
            return [Audio(pcm, word_ends_s)] if pcm or word_ends_s else []
        if isinstance(event, Done | Restarted) and self._stretcher:
            rest, self._stretcher = await self._pool.run(self._stretcher.finish), None
            return [Audio(rest), event] if rest else [event]
        return [event]
