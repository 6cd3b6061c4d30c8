"""The states of a call, and every transition between them. docs/realtime.md has the same table."""

from enum import Enum, auto


class State(Enum):
    IDLE = auto()
    LISTENING = auto()
    """The caller's turn is under way, its pauses included."""
    ANSWER_DUE = auto()
    """A turn has ended. The call moves on from here without waiting for anything."""
    RESPONDING = auto()
    OVERLAPPING = auto()
    """The caller speaks during a response."""
    ANSWER_QUEUED = auto()
    """A turn has ended during a response, and will be answered after it."""


class Trigger(Enum):
    SPEECH_STARTED = auto()
    TURN_ENDED = auto()
    TURN_DROPPED = auto()
    """The turn gets no answer unless the client asks for one."""
    RESPONSE_STARTED = auto()
    RESPONSE_ENDED = auto()


TRANSITIONS: dict[State, dict[Trigger, State]] = {
    State.IDLE: {
        Trigger.SPEECH_STARTED: State.LISTENING,
        Trigger.TURN_ENDED: State.ANSWER_DUE,
        Trigger.RESPONSE_STARTED: State.RESPONDING,
    },
    State.LISTENING: {
        Trigger.TURN_ENDED: State.ANSWER_DUE,
        Trigger.TURN_DROPPED: State.IDLE,
        Trigger.RESPONSE_STARTED: State.OVERLAPPING,
    },
    State.ANSWER_DUE: {
        Trigger.TURN_DROPPED: State.IDLE,
        Trigger.RESPONSE_STARTED: State.RESPONDING,
    },
    State.RESPONDING: {
        Trigger.SPEECH_STARTED: State.OVERLAPPING,
        Trigger.RESPONSE_ENDED: State.IDLE,
    },
    State.OVERLAPPING: {
        Trigger.TURN_ENDED: State.ANSWER_QUEUED,
        Trigger.TURN_DROPPED: State.RESPONDING,
        Trigger.RESPONSE_ENDED: State.LISTENING,
    },
    State.ANSWER_QUEUED: {
        Trigger.SPEECH_STARTED: State.OVERLAPPING,
        Trigger.RESPONSE_ENDED: State.ANSWER_DUE,
    },
}
