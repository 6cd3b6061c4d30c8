"""The codecs of a telephone call. Each turns 20 ms of a reply into a packet, and a packet into audio for the call."""

from abc import ABC, abstractmethod

import av
import numpy as np

from gateway.media import opus
from gateway.realtime.core.session import AudioFormat
from gateway.realtime.formats import OutputEncoder

# A longer gap is a sender that paused, not a loss.
_MAX_LOST_PACKETS = 5
# After this many silent packets, a resampler holds nothing more.
_SETTLED_PACKETS = 10


class Codec(ABC):
    """Encodes and decodes one telephone call's RTP payloads."""

    clock_rate = 8000
    format: AudioFormat
    """That of what `decode` gives."""

    @abstractmethod
    def encode(self, pcm: bytes) -> bytes: ...

    @abstractmethod
    def decode(self, sequence_number: int, payload: bytes) -> bytes: ...


class Opus(Codec):
    clock_rate = opus.CLOCK_RATE
    format = AudioFormat(rate=opus.CLOCK_RATE)

    def __init__(self) -> None:
        self._encoder, self._decoder = opus.OpusEncoder(), opus.OpusDecoder()

    def encode(self, pcm: bytes) -> bytes:
        return self._encoder.encode(pcm)

    def decode(self, sequence_number: int, payload: bytes) -> bytes:
        return self._decoder.decode(sequence_number, payload)


class G711(Codec):
    """The G.711 codecs, mu-law and A-law.

    A lost packet becomes silence, so that the audio keeps its timing, and one that comes late is dropped.
    """

    def __init__(self, audio_format: AudioFormat, silence: bytes) -> None:
        """`silence` is 20 ms of it."""
        self.format, self._silence, self._encoder = audio_format, silence, OutputEncoder(audio_format)
        self._unsent, self._silent_packets = b"", 0
        self._expected: int | None = None

    def encode(self, pcm: bytes) -> bytes:
        self._silent_packets = self._silent_packets + 1 if pcm.count(0) == len(pcm) else 0
        if self._silent_packets > _SETTLED_PACKETS:
            return self._silence
        # The resampler gives uneven pieces. If a packet is not yet full, silence goes instead, and the buffer grows.
        self._unsent += self._encoder.push(pcm)
        if len(self._unsent) < (size := len(self._silence)):
            return self._silence
        packet, self._unsent = self._unsent[:size], self._unsent[size:]
        return packet

    def decode(self, sequence_number: int, payload: bytes) -> bytes:
        lost = 0 if self._expected is None else (sequence_number - self._expected) % (1 << 16)
        if lost > (1 << 16) - 100:
            return b""
        self._expected = sequence_number + 1
        return self._silence * min(lost, _MAX_LOST_PACKETS) + payload


class G722(G711):
    """The G.722 codec. Its audio is 16 kHz, though its clock is 8 kHz (RFC 3551)."""

    def __init__(self) -> None:
        super().__init__(AudioFormat(rate=16_000), bytes(640))
        self._compressor, self._expander = av.CodecContext.create("g722", "w"), av.CodecContext.create("g722", "r")
        for context in (self._compressor, self._expander):
            context.sample_rate, context.layout, context.format = 16_000, "mono", "s16"

    def encode(self, pcm: bytes) -> bytes:
        frame = av.AudioFrame.from_ndarray(np.frombuffer(super().encode(pcm), "<i2")[None], "s16", "mono")
        frame.sample_rate = 16_000
        return b"".join(map(bytes, self._compressor.encode(frame)))

    def decode(self, sequence_number: int, payload: bytes) -> bytes:
        frames = self._expander.decode(av.Packet(payload)) if payload else []
        return super().decode(sequence_number, b"".join(frame.to_ndarray().tobytes() for frame in frames))


CODECS = {
    "opus/48000": Opus,
    "g722/8000": G722,
    "pcmu/8000": lambda: G711(AudioFormat("audio/pcmu"), b"\xff" * 160),
    "pcma/8000": lambda: G711(AudioFormat("audio/pcma"), b"\xd5" * 160),
}
"""By their names in SDP, the best first."""
