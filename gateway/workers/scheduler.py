"""Decides which jobs a worker takes and which step next: the earliest deadline first. It reads no clock."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gateway.broker.base import Priority

# Audio is due this long before its listener would run out.
MARGIN_S = 0.5
# However far ahead a job is, it is due again within this time.
MAX_LEAD_S = 4.0
# A standard job goes before a live one only once it is this much later, so it waits but never starves.
STANDARD_HANDICAP_S = 2.0
# Text is paced as if it were being read.
TOKEN_S = 0.2
# Another stream starts only once every listener has this much audio in hand for each stream that is playing. The
# fuller the device, the longer that takes, and the more there is to fall back on if it was one too many.
SAFE_LEAD_PER_STREAM_S = 0.35
MAX_SAFE_LEAD_S = 3.0


@dataclass(eq=False)
class Ticket:
    """A job's standing with the scheduler."""

    model: str
    lane: Priority
    credit: int
    """How many more events it may send."""
    speaks: bool = False
    alone: bool = False
    due: float = 0.0
    started: bool = False
    playing: bool = False
    ticking: bool = False
    """Whether it is a duplex call that has been given its frame of the current tick."""
    heard_at: float = 0.0
    """When such a call's latest input came."""

    @property
    def deadline(self) -> float:
        return self.due if self.lane == "live" else self.due + STANDARD_HANDICAP_S


class Scheduler:
    def __init__(self, max_jobs: dict[str, int]) -> None:
        self._max_jobs = max_jobs
        self._tickets: dict[str, dict[Ticket, None]] = {model: {} for model in max_jobs}

    def held(self, model: str) -> int:
        return len(self._tickets[model])

    def has_room(self, model: str, lane: Priority) -> bool:
        """Some places are kept for live calls, and jobs yet to start leave some for requests that are under way."""
        tickets, places = self._tickets[model], self._max_jobs[model]
        standard, allowed = [ticket for ticket in tickets if ticket.lane != "live"], standard_places(places)
        # A standard job that was claimed beyond its share waits without a place.
        taken = len(tickets) - max(0, len(standard) - allowed)
        if lane == "live" or taken >= places:
            return taken < places
        unstarted = sum(ticket.lane == "standard" and not ticket.started for ticket in standard)
        return len(standard) < allowed and (lane == "ongoing" or 2 * unstarted < allowed)

    def add(self, ticket: Ticket, lead_s: float, now: float) -> None:
        """`lead_s` is how much audio the job's listener already has in hand."""
        ticket.due = now + min(lead_s, MAX_LEAD_S) - MARGIN_S
        ticket.playing = lead_s > 0
        self._tickets[ticket.model][ticket] = None

    def remove(self, ticket: Ticket) -> None:
        self._tickets[ticket.model].pop(ticket, None)

    def pick(self, can_step: Callable[[Ticket], bool], now: float) -> list[Ticket]:
        """The most urgent job that can advance, then the others of its model, which may share its step."""
        wanted = [each for tickets in self._tickets.values() for each in tickets if each.credit > 0]
        ready, strained = list(filter(can_step, wanted)), _strained(wanted, now)
        ready.sort(key=lambda each: _rank(each, strained))
        if not ready or ready[0].alone:
            return ready[:1]
        return [each for each in ready if each.model == ready[0].model and not each.alone]

    def record(self, ticket: Ticket, *, events: int, tokens: int, audio_s: float, now: float) -> None:
        """Notes what a step that ended at `now` made for a job."""
        ticket.started, ticket.ticking = True, False
        ticket.credit -= events
        ticket.playing |= audio_s > 0
        if made_s := audio_s if ticket.playing else tokens * TOKEN_S:
            ticket.due = min(max(ticket.due, now - MARGIN_S) + made_s, now + MAX_LEAD_S - MARGIN_S)
        elif not (ticket.speaks or ticket.playing):
            # Long silent work, such as a prompt or a recording, takes turns with whatever else is due.
            ticket.due = max(ticket.due, now)


def standard_places(max_jobs: int) -> int:
    """How many jobs that are not a call's may run at once."""
    return max(1, max_jobs - max(1, max_jobs // 8))


def _strained(tickets: Iterable[Ticket], now: float) -> bool:
    """One stream alone does not count: a model slower than real time would keep everyone else out."""
    leads_s = [ticket.due + MARGIN_S - now for ticket in tickets if ticket.playing]
    return len(leads_s) > 1 and min(leads_s) < min(len(leads_s) * SAFE_LEAD_PER_STREAM_S, MAX_SAFE_LEAD_S)


def _rank(ticket: Ticket, strained: bool) -> tuple[int, float]:
    """A tick's answers reach their callers one by one, so the caller who has waited longest goes first."""
    if ticket.ticking:
        return 0, ticket.heard_at
    is_new_stream = ticket.speaks and ticket.lane == "standard" and not ticket.started
    return 2 if strained and is_new_stream else 1, ticket.deadline
