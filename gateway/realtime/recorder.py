"""Records a call, with the caller on the left and the assistant on the right."""

import io
import tempfile
import time
from typing import IO

import av
import numpy as np

from gateway.media.pcm import OUTPUT_RATE, to_pcm16
from gateway.realtime.core import events
from gateway.realtime.core.session import PCM
from gateway.realtime.formats import InputDecoder

# Input that is later than this has a gap before it. Less is the network's jitter.
_GAP_S = 0.3
_BIT_RATE = 48_000


class Recorder:
    """Records one call's two sides.

    Each side goes to a temporary file as it comes, and the two are compressed at the end.
    """

    def __init__(self, max_s: float, *, plays: bool) -> None:
        """`plays` says whether the server plays the replies. A client can send or ask for more than `max_s`."""
        self._max_bytes, self._plays = 2 * round(max_s * OUTPUT_RATE), plays
        self._caller, self._assistant = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self._decoder, self._started_at = InputDecoder(PCM, OUTPUT_RATE), time.monotonic()
        self._file = io.BytesIO()
        self._container: av.container.OutputContainer | None = None

    def observe(self, event: events.Event) -> None:
        """Writes the audio in an event to its side, and cuts off a reply that was interrupted."""
        now = 2 * round((time.monotonic() - self._started_at) * OUTPUT_RATE)
        match event:
            case events.AudioHeard(data, audio_format):
                if audio_format != self._decoder.format:
                    self._decoder = InputDecoder(audio_format, OUTPUT_RATE)
                self._write_live(self._caller, to_pcm16(self._decoder.push(data)), now)
            case events.AudioPlayed(pcm):
                self._write_live(self._assistant, pcm, now)
            case events.OutputDelta(delta=bytes(pcm)) if not self._plays:
                self._assistant.seek(max(now, self._assistant.tell()))
                self._write(self._assistant, pcm)
            case events.Interrupted() | events.Ended() if not self._plays and self._assistant.tell() > now:
                self._assistant.seek(self._assistant.truncate(now))

    def _write_live(self, side: IO[bytes], pcm: bytes, now: int) -> None:
        """Adds audio that has just ended. `now` is the call's length so far, in bytes."""
        if now - len(pcm) - side.tell() > 2 * _GAP_S * OUTPUT_RATE:
            side.seek(now - len(pcm))
        self._write(side, pcm)

    def _write(self, side: IO[bytes], pcm: bytes) -> None:
        side.write(pcm[: max(0, self._max_bytes - side.tell())])

    def compress_more(self) -> bytes | None:
        """Compresses another few seconds, once the call has ended. Returns the Ogg Opus file when that is whole."""
        if self._container is None:
            self._container = av.open(self._file, "w", "ogg")
            self._stream = self._container.add_stream("libopus", OUTPUT_RATE, layout="stereo", bit_rate=_BIT_RATE)
            self._caller.seek(0)
            self._assistant.seek(0)
        sides = [side.read(10 * OUTPUT_RATE) for side in (self._caller, self._assistant)]
        if size := max(map(len, sides)):
            samples = np.stack([np.frombuffer(side.ljust(size, b"\0"), "<i2") for side in sides], 1)
            frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "s16", "stereo")
            frame.sample_rate = OUTPUT_RATE
            self._container.mux(self._stream.encode(frame))
            return None
        self._container.mux(self._stream.encode(None))
        self._container.close()
        return self._file.getvalue()

    def close(self) -> None:
        self._caller.close()
        self._assistant.close()
