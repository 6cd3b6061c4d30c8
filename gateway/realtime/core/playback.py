"""The replies that the server plays itself, in real time, so that it knows how much of each was heard."""

from collections import deque
from dataclasses import dataclass, field

from gateway.media.pcm import OUTPUT_RATE
from gateway.realtime.core import events

BYTES_PER_MS = 2 * OUTPUT_RATE // 1000


@dataclass
class _Clip:
    """One message's audio."""

    response_id: str
    unplayed: bytearray = field(default_factory=bytearray)
    played_bytes: int = 0
    words: deque[tuple[int, str]] = field(default_factory=deque)
    """Those that have yet to be played, each after the number of bytes at which it ends."""
    is_complete: bool = False
    has_started: bool = False


class Playback:
    """The queue of replies' audio, which the server plays a frame at a time."""

    def __init__(self, emit: events.Emit) -> None:
        self._emit = emit
        self._clips: dict[str, _Clip] = {}

    @property
    def backlog_bytes(self) -> int:
        """How much audio is waiting. It is 0 while the first clip has run dry, so that it can always be written."""
        sizes = [len(clip.unplayed) for clip in self._clips.values()]
        return sum(sizes) if sizes and sizes[0] else 0

    @property
    def unplayed(self) -> bytes:
        return b"".join(clip.unplayed for clip in self._clips.values())

    def add(self, response_id: str, item_id: str, more: bytes | str) -> None:
        """Queues a message's audio, or words that end where its audio so far does."""
        if isinstance(more, bytes):
            self._clips.setdefault(item_id, _Clip(response_id)).unplayed += more
        elif (clip := self._clips.get(item_id)) and clip.unplayed:
            clip.words.append((clip.played_bytes + len(clip.unplayed), more))
        else:
            self._emit(events.WordsPlayed(item_id, more))

    def complete(self, item_id: str) -> None:
        if clip := self._clips.get(item_id):
            clip.is_complete = True

    def play(self, size_bytes: int) -> None:
        """Plays the next audio, filled out with silence."""
        pcm = b""
        while self._clips and len(pcm) < size_bytes:
            item_id, clip = next(iter(self._clips.items()))
            if not clip.has_started:
                clip.has_started = True
                self._emit(events.PlaybackChanged(clip.response_id, "started"))
            piece = clip.unplayed[: size_bytes - len(pcm)]
            del clip.unplayed[: len(piece)]
            pcm, clip.played_bytes = pcm + piece, clip.played_bytes + len(piece)
            while clip.words and clip.words[0][0] <= clip.played_bytes:
                self._emit(events.WordsPlayed(item_id, clip.words.popleft()[1]))
            if clip.unplayed or not clip.is_complete:
                break
            del self._clips[item_id]
            self._emit(events.PlaybackChanged(clip.response_id, "stopped"))
        self._emit(events.AudioPlayed(pcm.ljust(size_bytes, b"\0")))

    def clear(self) -> dict[str, float]:
        """Drops all that is waiting, and returns how many ms were heard of each item that it cut."""
        clips, self._clips = self._clips, {}
        for clip in clips.values():
            self._emit(events.PlaybackChanged(clip.response_id, "cleared"))
        return {item_id: clip.played_bytes / BYTES_PER_MS for item_id, clip in clips.items()}
