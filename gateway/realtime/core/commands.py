"""All that can be asked of a call: by its client, by the responder that answers it, and by its clock."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from gateway.broker.messages import CallDelta, Done
from gateway.errors import ApiError
from gateway.pipelines.speech.timing import WordEnd
from gateway.realtime.core.items import Item
from gateway.realtime.core.session import Session

EndReason = Literal["close_requested", "expired", "remote_hangup", "connection_lost", "transferred"]


class Command(Struct): ...


class Configure(Command):
    session: Session


class AppendAudio(Command):
    """More of the caller's audio, as the microphone has prepared it."""

    pcm: bytes
    """16 kHz, for finding turns and transcribing them."""
    speech: Sequence[float] = ()
    """The probability of speech in each frame that it completes."""
    unjudged_samples: int = 0
    """How much of the audio so far lies after the last of those frames."""
    wideband: bytes = b""
    """The same at 24 kHz, for a model that listens all the time."""


class Commit(Command):
    """Ends the caller's turn by hand."""


class ClearInput(Command): ...


class PressKey(Command):
    key: str


class AddItem(Command):
    item: Item
    previous_id: str | None = None
    """The item goes first if this is "root", and last if it is None."""


class RetrieveItem(Command):
    item_id: str


class DeleteItem(Command):
    item_id: str


class Truncate(Command):
    """Keeps only the words of a spoken reply that had been heard by `audio_end_ms`."""

    item_id: str
    audio_end_ms: float


class Respond(Command, kw_only=True):
    session: Session | None = None
    """Settings for this response alone."""
    items: list[Item] | None = None
    """What to answer in place of the conversation."""
    in_band: bool = True
    """Whether the response joins the conversation."""
    metadata: dict[str, str] | None = None
    when_idle: bool = False
    """Whether to queue it until nobody is speaking."""
    gives_way: bool = False
    """Whether it leaves the queue if the caller says something first."""


class Say(Respond):
    """A response that speaks a text word for word."""

    text: str


class Resume(Respond):
    """A response that goes on with the one that was interrupted, from the sentence that was cut."""


class Cancel(Command):
    response_id: str | None = None
    """None means the response in the conversation."""


class ClearOutput(Command):
    """Cancels the response in the conversation, and stops what is playing."""


class Write(Command):
    """More of a response, from its responder."""

    response_id: str
    text: str = ""
    word_ends: Sequence[WordEnd] = ()
    pcm: bytes = b""
    calls: Sequence[CallDelta] = ()
    opens_message: bool = False
    """Whether to add the response's message now, and not with its first word."""
    timings_ms: dict[str, int] | None = None


class Finish(Command):
    """Ends a response, from its responder."""

    response_id: str
    result: Done | ApiError


class Recognized(Command):
    """The recognizer has written more to an utterance."""


class Tick(Command):
    """The time that `Machine.wake_at` named has come."""


class Play(Command):
    """Plays the next audio, where the server does the playing."""

    size_bytes: int


class WrapUp(Command):
    """Makes the conversation a true record before the `End`: it gains the last words, and loses unheard ones."""


class End(Command):
    """Ends the call."""

    reason: EndReason
    error: ApiError | None = None
