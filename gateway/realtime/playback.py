"""A sink that plays replies itself, in real time, and so knows how much of each was heard."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable

from gateway.media.pcm import OUTPUT_RATE
from gateway.realtime.sideband import Sidebands
from gateway.realtime.sink import MAX_WAITING_BYTES, AudioOutput, MessageSink, Transmit
from gateway.wire.common import Json
from gateway.wire.realtime import Format

BYTES_PER_MS = 2 * OUTPUT_RATE // 1000

# A reply may run about 20 s ahead of its playback, so most free their slots long before they have been heard.
_AUDIO_PER_MESSAGE_BYTE = 16
# A clock that has fallen further behind than this starts afresh, rather than catch up in a burst.
_MAX_LAG_S = 0.2


async def ticks(interval_ms: int) -> AsyncIterator[None]:
    due = time.monotonic()
    while True:
        yield
        due = max(due + interval_ms / 1000, time.monotonic() - _MAX_LAG_S)
        await asyncio.sleep(due - time.monotonic())


class _Clip:
    """One message's audio. It is in the queue from its first write until it has been played or cleared."""

    def __init__(self, queue: deque["_Clip"], content_ids: Json) -> None:
        self.item_id: str = content_ids["item_id"]
        self.response_id: str = content_ids["response_id"]
        self.unplayed = bytearray()
        self.played_bytes = 0
        self.cues: deque[tuple[int, Callable[[], None]]] = deque()
        self.is_complete = False
        self._queue = queue

    def write(self, pcm: bytes) -> None:
        self.unplayed += pcm
        if self not in self._queue:
            self._queue.append(self)

    def close(self) -> None:
        self.is_complete = True

    def take(self, size_bytes: int) -> bytes:
        pcm = bytes(self.unplayed[:size_bytes])
        self.unplayed[:size_bytes] = b""
        self.played_bytes += len(pcm)
        while self.cues and self.cues[0][0] <= self.played_bytes:
            self.cues.popleft()[1]()
        return pcm


class PacedSink(MessageSink):
    """Its transport calls `read` by the clock. Sidebands get a copy of each event."""

    max_write_bytes = 100 * BYTES_PER_MS

    def __init__(self, transmit: Transmit, stalled_s: float) -> None:
        super().__init__(transmit, stalled_s)
        self.sidebands = Sidebands()
        self._clips: deque[_Clip] = deque()
        self._playing: _Clip | None = None

    def open_audio(self, content_ids: Json, audio_format: Format) -> AudioOutput:
        return _Clip(self._clips, content_ids)

    def read(self, size_bytes: int) -> bytes:
        """The next 24 kHz PCM to play, filled out with silence."""
        pcm = b""
        while self._clips and len(pcm) < size_bytes:
            clip = self._clips[0]
            if self._playing is None:
                self._playing = clip
                self.send("output_audio_buffer.started", response_id=clip.response_id)
            pcm += clip.take(size_bytes - len(pcm))
            if clip.unplayed or not clip.is_complete:
                break
            self._clips.popleft()
            self._playing = None
            self.send("output_audio_buffer.stopped", response_id=clip.response_id)
        self._progress.set()
        return pcm.ljust(size_bytes, b"\0")

    def when_played(self, item_id: str, action: Callable[[], None]) -> None:
        """Acts once the item's audio so far has been played, and never if that is cleared first."""
        clip = next((clip for clip in self._clips if clip.item_id == item_id and clip.unplayed), None)
        if clip:
            clip.cues.append((clip.played_bytes + len(clip.unplayed), action))
        else:
            action()

    def stop_playback(self) -> dict[str, float]:
        heard_ms = {clip.item_id: clip.played_bytes / BYTES_PER_MS for clip in self._clips}
        while self._clips:
            clip = self._clips.popleft()
            clip.unplayed.clear()
            clip.cues.clear()
            self.send("output_audio_buffer.cleared", response_id=clip.response_id)
        self._playing = None
        self._progress.set()
        return heard_ms

    async def drain(self, max_waiting_bytes: int = MAX_WAITING_BYTES) -> None:
        await super().drain(max_waiting_bytes)
        while self._backlog_bytes() > _AUDIO_PER_MESSAGE_BYTE * max_waiting_bytes:
            self._progress.clear()
            await self._progress.wait()

    def _backlog_bytes(self) -> int:
        """None while the first clip has run dry, or those behind it would keep it from being written."""
        return sum(len(clip.unplayed) for clip in self._clips) if self._clips and self._clips[0].unplayed else 0

    def _post(self, event: Json, message: bytes) -> None:
        super()._post(event, message)
        self.sidebands.publish(message)
