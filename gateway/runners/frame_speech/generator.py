"""Admits streams to a network, and steps them together."""

from collections.abc import Callable
from functools import partial
from typing import Generic

import numpy as np
import torch
from torch import Tensor

from gateway.broker.messages import Event
from gateway.engine.batcher import Batcher
from gateway.engine.devices import to_host
from gateway.engine.pages import pages_for
from gateway.engine.slots import SlotAllocator
from gateway.runners.frame_speech.base import FrameNetwork, Stream


class FrameGenerator(Generic[Stream]):
    """Batches a frame network's streams: gives them slots and pages, and queues their steps."""

    def __init__(self, network: FrameNetwork[Stream], prefill_tokens: int) -> None:
        self.network = network
        self.batcher = Batcher(network.pool, prefill_tokens)
        self.slots = SlotAllocator(network.max_streams)

    def admit(self, stream: Stream) -> bool:
        pool, reservations = self.network.pool, stream.reservations()
        has_room = self.slots.free and sum(map(pages_for, reservations.values())) <= pool.free_pages
        if not has_room or not self.batcher.admit(stream):
            return False
        for table, positions in reservations.items():
            pool.reserve(table, positions)
        stream.slot = self.slots.acquire(stream)
        return True

    def release(self, stream: Stream) -> None:
        self.batcher.release(stream)
        self.slots.release(stream)
        for table in stream.reservations():
            self.network.pool.free(table)

    def begin_step(self, streams: list[Stream]) -> Callable[[], dict[Stream, list[Event]]]:
        """Queues a step.

        The function that it returns waits for the device, once, and gives the events. Frames are decoded in the step
        after they were sampled, since only then does the host know which streams have one.
        """
        samples = self.network.decode(streams)
        counts = self.batcher.schedule([stream for stream in streams if stream.pending]) if streams else {}
        sampling = [stream for stream, count in counts.items() if count == stream.pending]
        sampled: list[Tensor] = []
        if counts:
            states = self.network.forward(counts)
            sampled = self.network.sample(states, sampling) if sampling else []
        for stream, count in counts.items():
            self.batcher.advance(stream, count)
        return partial(_collect, list(counts), samples, sampling, sampled)


def _collect(
    advanced: list[Stream], samples: dict[Stream, Tensor], sampling: list[Stream], sampled: list[Tensor]
) -> dict[Stream, list[Event]]:
    """Copies a step's results to the host, hands them to their streams, and returns the events."""
    events: dict[Stream, list[Event]] = {stream: [] for stream in advanced}
    outputs = [*sampled, torch.cat(list(samples.values()))] if samples else sampled
    results = to_host(outputs) if outputs else []
    if samples:
        ends = np.cumsum([len(each) for each in samples.values()])
        for stream, sound in zip(samples, np.split(results.pop(), ends[:-1]), strict=True):
            events[stream] = stream.accept(sound)
    for stream, *row in zip(sampling, *results, strict=True):
        events[stream] += stream.record(*row)
    return events
