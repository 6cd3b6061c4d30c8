"""The items of a call, in order, and the events that keep a client's copy of them the same."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from gateway.errors import ApiError, invalid, quoted
from gateway.ids import new_id
from gateway.realtime.core import events
from gateway.realtime.core.items import Item, MessageItem, SpokenText, Utterance, size_bytes
from gateway.realtime.core.session import Session

MAX_ITEMS = 1000
MAX_BYTES = 64_000_000
"""For a call's items and all the audio that it holds."""


@dataclass
class _Transcribing:
    """An item's utterance whose transcript is still to come, and how many of its pieces have been reported."""

    item_id: str
    content_index: int
    utterance: Utterance
    session: Session
    reported: int = 0


class Conversation:
    """A call's items, in order and within its limits. Each change is reported as an event."""

    def __init__(self, emit: events.Emit) -> None:
        self.id = new_id("conv_")
        self.items: list[Item] = []
        self.transcribing: deque[_Transcribing] = deque()
        self._emit = emit
        self._size_bytes = 0

    @property
    def transcribing_bytes(self) -> int:
        return sum(each.utterance.held_bytes for each in self.transcribing)

    def find(self, item_id: str, code: str, param: str = "item_id") -> Item:
        """The item with that id. Raises an error with `code` if there is none."""
        for item in self.items:
            if item.id == item_id:
                return item
        raise ApiError(f"The conversation has no item with the id {quoted(item_id)}.", code, param=param)

    def id_before(self, item: Item) -> str | None:
        index = self.items.index(item) if item in self.items else 0
        return self.items[index - 1].id if index else None

    def insertion_index(self, item_id: str | None, previous_id: str | None, reserved_id: str | None = None) -> int:
        """Where a new item would go. Raises if it would be refused."""
        if item_id and (item_id == reserved_id or any(other.id == item_id for other in self.items)):
            message = f"The conversation already has an item with the id {quoted(item_id)}."
            raise ApiError(message, "item_create_duplicate_item_id", param="item.id")
        if previous_id is None:
            return len(self.items)
        if previous_id == "root":
            return 0
        return self.items.index(self.find(previous_id, "item_create_invalid_previous_item_id", "previous_item_id")) + 1

    def add(self, item: Item, index: int, session: Session) -> None:
        """Adds a finished item."""
        self.items.insert(index, item)
        self._emit(events.ItemAdded(item, self.id_before(item)))
        for content_index, part in enumerate(item.parts if isinstance(item, MessageItem) else []):
            if isinstance(part, Utterance):
                self.transcribing.append(_Transcribing(item.id, content_index, part, session))
        self.trim(keep=item)

    def add_after(self, item: Item, after: Item | None) -> None:
        """Adds an item that is still being written, behind `after` if that is still here, or else last."""
        self.items.insert(self.items.index(after) + 1 if after in self.items else len(self.items), item)

    def delete(self, item_id: str) -> None:
        self.items.remove(self.find(item_id, "item_delete_invalid_item_id"))
        self._emit(events.ItemDeleted(item_id))

    def truncate(self, item_id: str, audio_end_ms: float) -> None:
        """Keeps the words that were heard. A time beyond the audio is no error, since clients use their own clocks."""
        item = self.find(item_id, "item_truncate_invalid_item_id")
        spoken = item.parts[0] if isinstance(item, MessageItem) and item.parts else None
        if not isinstance(spoken, SpokenText):
            raise invalid("item_id", "only a reply that was spoken can be truncated")
        spoken.truncate(audio_end_ms / 1000)
        self._emit(events.ItemTruncated(item_id, round(min(audio_end_ms, spoken.audio_s * 1000))))

    def report_transcripts(self) -> Iterator[Utterance]:
        """Reports transcripts in the order of their items, as clients join them, and yields each that is whole."""
        while self.transcribing:
            first = self.transcribing[0]
            ids, utterance, session = (first.item_id, first.content_index), first.utterance, first.session
            for piece in utterance.pieces[first.reported :] if session.transcription else ():
                self._emit(events.TranscriptDelta(*ids, piece))
            first.reported = len(utterance.pieces)
            if not utterance.done.is_set():
                return
            self.transcribing.popleft()
            self._size_bytes = sum(map(size_bytes, self.items))
            if session.transcription:
                self._emit(events.Transcribed(*ids, utterance, session.settings.logprobs))
            yield utterance

    def make_room(self, audio_bytes: int) -> None:
        """Deletes the oldest items if they leave no room for the input buffer."""
        if self._size_bytes + audio_bytes > MAX_BYTES:
            self.trim(audio_bytes=audio_bytes)

    def trim(self, keep: Item | None = None, audio_bytes: int = 0) -> None:
        """Deletes the oldest items, and system messages last, until the call is within its limits."""
        self._size_bytes = sum(map(size_bytes, self.items))
        for item in sorted(self.items, key=lambda item: isinstance(item, MessageItem) and item.role == "system"):
            if self._size_bytes + audio_bytes <= MAX_BYTES and len(self.items) <= MAX_ITEMS:
                return
            if item is not keep and item.status != "in_progress":
                self._size_bytes -= size_bytes(item)
                self.delete(item.id)
