"""Opus packets for a live stream, from 24 kHz mono 16-bit PCM, and back to that at `CLOCK_RATE`."""

from contextlib import suppress

import av
import numpy as np

from gateway.media.pcm import OUTPUT_RATE

PACKET_MS = 20
CLOCK_RATE = 48_000

# Each packet carries a rough copy of the one before, from which a browser repairs a loss.
_ENCODING = {"application": "voip", "fec": "1", "packet_loss": "10", "compression_level": "0"}
# The quickest level takes half the time of the middle one, and a higher rate makes up for it.
_BIT_RATE = 48_000
# After this many silent packets the encoder has settled, and its last one can be sent again.
_SETTLED_PACKETS = 10
# A longer gap is a sender that paused, not a loss.
_MAX_CONCEALED_PACKETS = 5


class OpusEncoder:
    """Encodes a live stream of 24 kHz PCM, a packet at a time."""

    def __init__(self) -> None:
        self._codec = av.CodecContext.create("libopus", "w")
        self._codec.sample_rate, self._codec.layout, self._codec.format = OUTPUT_RATE, "mono", "s16"
        self._codec.bit_rate, self._codec.options = _BIT_RATE, dict(_ENCODING)
        self._silent_packets = 0
        self._packet = b""

    def encode(self, pcm: bytes) -> bytes:
        """The packet for `PACKET_MS` of audio. In a long silence it repeats the last, to save the work."""
        self._silent_packets = self._silent_packets + 1 if pcm.count(0) == len(pcm) else 0
        if self._silent_packets <= _SETTLED_PACKETS:
            frame = av.AudioFrame.from_ndarray(np.frombuffer(pcm, "<i2")[None], "s16", "mono")
            frame.sample_rate = OUTPUT_RATE
            self._packet = b"".join(map(bytes, self._codec.encode(frame)))
        return self._packet


class OpusDecoder:
    """Decodes a caller's packets as they come.

    It has no jitter buffer: only models hear this audio, and a turn's end is judged from it.
    """

    def __init__(self) -> None:
        self._codec = av.CodecContext.create("libopus", "r")
        self._codec.sample_rate, self._codec.layout = CLOCK_RATE, "mono"
        self._expected: int | None = None

    def decode(self, sequence_number: int, packet: bytes) -> bytes:
        """The PCM of a packet, after concealment for any that were lost.

        One that comes after its successor is dropped.
        """
        lost = 0 if self._expected is None else (sequence_number - self._expected) % (1 << 16)
        if lost > (1 << 16) - 100:
            return b""
        self._expected = sequence_number + 1
        if not packet:
            return b""
        # To libopus, a header with no frame after it stands for a lost frame.
        missing = [bytes([packet[0] & 0xFC])] * min(lost, _MAX_CONCEALED_PACKETS)
        pcm = b""
        for each in [*missing, packet]:
            with suppress(av.FFmpegError):
                for frame in self._codec.decode(av.Packet(each)):
                    pcm += bytes(frame.planes[0])[: 2 * frame.samples]
        return pcm
