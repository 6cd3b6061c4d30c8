"""All that a call reports. An event's items and responses go on changing, so it must be read as it is given."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from gateway.errors import ApiError
from gateway.realtime.core.commands import EndReason
from gateway.realtime.core.items import Item, Utterance
from gateway.realtime.core.session import AudioFormat, Session

if TYPE_CHECKING:
    from gateway.realtime.core.response import Response


class Event(Struct): ...


Emit = Callable[[Event], None]


class Started(Event):
    session: Session


class Configured(Event):
    session: Session


class SpeechStarted(Event):
    item_id: str
    audio_start_ms: int


class SpeechStopped(Event):
    item_id: str
    audio_end_ms: int


class IdleTimedOut(Event):
    """The caller has been silent for the idle timeout, and that silence has become a turn."""

    item_id: str
    audio_start_ms: int
    audio_end_ms: int


class InputCommitted(Event):
    """The caller's turn has ended, and is about to become an item."""

    item_id: str
    previous_item_id: str | None


class InputCleared(Event): ...


class KeyPressed(Event):
    key: str


class KeysEntered(Event):
    """The caller has stopped pressing keys, and the conversation has gained this text."""

    text: str


class TranscriptDelta(Event):
    item_id: str
    content_index: int
    delta: str


class Transcribed(Event):
    """An utterance's transcript is whole, or has failed."""

    item_id: str
    content_index: int
    utterance: Utterance
    with_logprobs: bool


class ItemAdded(Event):
    item: Item
    previous_item_id: str | None


class ItemRetrieved(Event):
    item: Item


class ItemDeleted(Event):
    item_id: str


class ItemTruncated(Event):
    item_id: str
    audio_end_ms: int


class ResponseStarted(Event):
    response: "Response"


class OutputStarted(Event):
    """A response has begun a message or a tool call."""

    response: "Response"
    item: Item
    previous_item_id: str | None


class OutputDelta(Event):
    """More of a message's text, or of a tool call's arguments. Bytes are the message's audio."""

    response: "Response"
    item: Item
    delta: str | bytes


class OutputDone(Event):
    response: "Response"
    item: Item
    previous_item_id: str | None


class ResponseDone(Event):
    response: "Response"


class PlaybackChanged(Event):
    """The server has started, finished or dropped its playing of a response."""

    response_id: str
    change: Literal["started", "stopped", "cleared"]


class Interrupted(Event):
    """Whatever the caller was being played has been cut off."""


class AudioHeard(Event):
    """The caller's audio, as it came."""

    data: bytes
    format: AudioFormat


class AudioPlayed(Event):
    pcm: bytes


class WordsPlayed(Event):
    """The server's playback has reached the end of these words."""

    item_id: str
    text: str


class Refused(Event):
    """A message or a command had no effect. The call goes on."""

    error: ApiError
    client_event_id: str | None = None


class Ended(Event):
    reason: EndReason
    error: ApiError | None
