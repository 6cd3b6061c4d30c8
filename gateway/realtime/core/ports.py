"""The two parts that the state machine is given: one that hears the caller, and one that answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from gateway.broker.messages import Done
from gateway.realtime.core.commands import Command, Respond
from gateway.realtime.core.events import Event
from gateway.realtime.core.items import Item, Turn, Utterance
from gateway.realtime.core.response import Response
from gateway.realtime.core.session import Session, Settings


@dataclass(frozen=True)
class TurnEnded:
    """The listener's news that a turn is over: by a pause, a commit (`by_hand`) or the idle timeout."""

    item_id: str
    turn: Turn
    by_hand: bool = False
    idle: bool = False


class Listener(Protocol):
    """Owns the input buffer, and finds the turns in it."""

    item_id: str
    """The id that the next turn will have. Clients are told it as soon as the caller starts."""
    spoke_at: float
    paused: Utterance | None
    """The turn so far, during a pause that may end it."""

    @property
    def buffered_bytes(self) -> int: ...

    @property
    def wake_at(self) -> float | None:
        """When it next needs a `Tick`."""

    def handle(self, command: Command, now: float, *, over_reply: bool) -> list[Event | TurnEnded]:
        """Takes a command, and returns what was heard. `over_reply` says whether a reply is playing."""

    def time_out(self, length_ms: int, now: float) -> list[Event | TurnEnded]:
        """Commits the latest silence as a turn."""


class Responder:
    """Makes a call's responses. It answers with `Write` and `Finish` commands, and may `Respond` unasked."""

    def respond(self, response: Response, request: Respond | None, items: list[Item], turn: Turn | None) -> None:
        """Begins a response to `items`. With no `request`, the end of a turn has set it off."""
        raise NotImplementedError

    def cancel(self, response: Response) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def restrict(self, wanted: Session) -> Settings:
        """As much of an update's settings as it can take."""
        return wanted.settings

    def configure(self, session: Session) -> None:
        """Takes the call's new settings, after an update."""

    def hear(self, pcm: bytes, *, is_last: bool = False) -> None:
        """Takes the caller's audio as it comes. `is_last` marks a commit."""

    def prefill(self, session: Session, items: Sequence[Item]) -> None:
        """Gets ready for a turn that has just begun."""

    def speculate(self, session: Session, items: Sequence[Item] | None) -> None:
        """Begins the answer to a turn that may not be over. None drops it."""

    def hand_over(self) -> Done | None:
        """How its response ends if another is asked for, or None if that must be refused."""
        return None
