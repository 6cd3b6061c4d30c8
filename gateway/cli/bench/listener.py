"""What someone who plays a reply as it arrives would hear."""

import io
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby

import av
import numpy as np

from gateway.media.pcm import OUTPUT_RATE, from_pcm16

AUDIBLE = 0.01
"""-40 dB from full scale."""
# What any player buffers anyway.
_SLACK_S = 0.08

Arrival = tuple[float, bytes]


@dataclass
class Playback:
    """What a listener heard of one reply: when it began, how long it was, and how often it ran dry."""

    first_audible: float | None = None
    """When the first sound is played, so leading silence counts as delay."""
    ends: float = 0.0
    audio_s: float = 0.0
    underruns: int = 0


def listen(arrivals: list[Arrival], audio_format: str) -> Playback:
    """Simulates playing a reply as its chunks arrived.

    Works on the finished stream, so that decoding takes no time from the clients that are still timing theirs.
    """
    heard = Playback()
    for arrived, samples, rate in _blocks(arrivals, audio_format):
        if not len(samples):
            continue
        heard.underruns += heard.audio_s > 0 and arrived > heard.ends + _SLACK_S
        starts = max(arrived, heard.ends)
        if heard.first_audible is None and len(loud := np.flatnonzero(np.abs(samples) > AUDIBLE)):
            heard.first_audible = starts + int(loud[0]) / rate
        heard.audio_s += len(samples) / rate
        heard.ends = starts + len(samples) / rate
    return heard


def _blocks(arrivals: list[Arrival], audio_format: str) -> Iterator[tuple[float, np.ndarray, int]]:
    """Decodes the chunks into samples, each with the time at which the last byte that they need arrived."""
    data = b"".join(chunk for _, chunk in arrivals)
    ends = list(accumulate(len(chunk) for _, chunk in arrivals))
    if audio_format in ("pcm", "wav"):
        start, rate = 0, OUTPUT_RATE
        if audio_format == "wav":
            start, rate = data.index(b"data") + 8, int.from_bytes(data[24:28], "little")
        for (arrived, _), end in zip(arrivals, ends, strict=True):
            whole = max(0, end - start) // 2 * 2
            yield arrived, from_pcm16(data[start : start + whole]), rate
            start += whole
        return
    with av.open(io.BytesIO(data), "r") as container:
        stream, mono = container.streams.audio[0], av.AudioResampler("flt", "mono")
        packets = [packet for packet in container.demux(stream) if packet.size]
        # The packets of an Ogg page share its position, and none can be played until the whole page is there.
        groups = [(position, list(group)) for position, group in groupby(packets, lambda packet: packet.pos)]
        for (_, group), end in zip(groups, [*(position for position, _ in groups[1:]), len(data)], strict=True):
            arrived = arrivals[bisect_left(ends, end or len(data))][0]
            for frame in (each for packet in group for raw in stream.decode(packet) for each in mono.resample(raw)):
                yield arrived, frame.to_ndarray()[0], frame.sample_rate
