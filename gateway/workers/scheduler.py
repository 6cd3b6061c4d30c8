"""Decides which jobs a worker claims, which get a slot, and which step next: the earliest deadline first.

It reads no clock. `broker/admission.py` orders the jobs that wait in the queues.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from gateway.broker.admission import Priority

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
class SchedulerEntry:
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
    owner: str = ""
    """The name of its API key."""
    is_call: bool = False
    """Whether it is a duplex call, which cannot wait for a slot."""
    admitted: bool = False

    @property
    def deadline(self) -> float:
        """When its next step is due, for ordering. A job that is not a call's counts as due later."""
        return self.due if self.lane == "live" else self.due + STANDARD_HANDICAP_S


Entry = TypeVar("Entry", bound=SchedulerEntry)


class Scheduler(Generic[Entry]):
    """Shares a worker's slots and steps among its jobs."""

    def __init__(self, max_jobs: dict[str, int]) -> None:
        self.max_jobs = max_jobs
        self._entries: dict[str, dict[Entry, None]] = {model: {} for model in max_jobs}
        self._last_leader = ""

    def held(self, model: str) -> int:
        """How many of the model's jobs the worker holds."""
        return len(self._entries[model])

    def has_room(self, model: str, lane: Priority) -> bool:
        """Whether to claim another job.

        Some slots are kept for live calls, and jobs yet to start leave some for requests that are under way.
        """
        entries, slots = self._entries[model], self.max_jobs[model]
        standard, allowed = [entry for entry in entries if entry.lane != "live"], standard_slots(slots)
        # A standard job that was claimed beyond its share waits without a slot.
        taken = len(entries) - max(0, len(standard) - allowed)
        if lane == "live" or taken >= slots:
            return taken < slots
        unstarted = sum(entry.lane == "standard" and not entry.started for entry in standard)
        return len(standard) < allowed and (lane == "ongoing" or 2 * unstarted < allowed)

    def crowding_owners(self, model: str) -> set[str]:
        """When there is no room: the owners that hold the slots, if a job of any other could still be taken."""
        standard, slots = [entry for entry in self._entries[model] if entry.lane != "live"], self.max_jobs[model]
        # The two lanes may have claimed that many too many.
        has_spare = len(standard) < standard_slots(slots) + spare_slots(slots) + 2
        return {entry.owner for entry in standard if entry.owner} if has_spare else set()

    def add(self, entry: Entry, lead_s: float, now: float) -> None:
        """Starts to schedule a job, whose listener already has `lead_s` of audio in hand."""
        entry.due = now + min(lead_s, MAX_LEAD_S) - MARGIN_S
        entry.playing = lead_s > 0
        self._entries[entry.model][entry] = None

    def admit(self, waiting: list[Entry], reserve: Callable[[Entry], bool]) -> list[Entry]:
        """Gives slots to claimed jobs in order of urgency, and returns those that were offered one and did not fit.

        `reserve` asks the model for a job's memory. No job passes one that did not fit, or a large one might starve.
        """
        refused: list[Entry] = []
        for entry in sorted(waiting, key=lambda each: each.deadline):
            if not entry.is_call and any(each.model == entry.model for each in refused):
                continue
            entries, slots = self._entries[entry.model], self.max_jobs[entry.model]
            admitted = [each for each in entries if each.admitted]
            is_newcomer = entry.owner and all(each.owner != entry.owner for each in admitted)
            allowed = standard_slots(slots) + (spare_slots(slots) if is_newcomer else 0)
            # The lanes claim at the same time, so together they can take a job or two too many.
            if entry.lane != "live" and sum(each.lane != "live" for each in admitted) >= allowed:
                continue
            entry.admitted = len(admitted) < slots and reserve(entry)
            if not entry.admitted and entry in entries:
                refused.append(entry)
        return refused

    def remove(self, entry: Entry) -> None:
        self._entries[entry.model].pop(entry, None)

    def pick(self, can_step: Callable[[Entry], bool], now: float) -> list[Entry]:
        """The most urgent job that can advance, then the others of its model, which may share its step."""
        wanted = [each for entries in self._entries.values() for each in entries if each.credit > 0]
        ready, near_underrun = list(filter(can_step, wanted)), _is_near_underrun(wanted, now)
        ready.sort(key=lambda each: _rank(each, near_underrun))
        if ready and ready[0].lane != "live" and ready[0].owner:
            self._take_turns(ready, now)
        if not ready or ready[0].alone:
            return ready[:1]
        return [each for each in ready if each.model == ready[0].model and not each.alone]

    def _take_turns(self, ready: list[Entry], now: float) -> None:
        """Reorders `ready` for fairness between API keys.

        An owner with many jobs leads only every other step while an owner with few has a job that is due.
        """
        first = ready[0]
        if first.owner == self._last_leader:
            counts = Counter(each.owner for each in ready)
            modest = (each for each in ready if 2 * counts[each.owner] <= counts[first.owner] and each.due <= now)
            if other := min(modest, key=lambda each: each.due, default=None):
                ready.remove(other)
                ready.insert(0, other)
        self._last_leader = ready[0].owner

    def record(self, entry: SchedulerEntry, *, events: int, tokens: int, audio_s: float, now: float) -> None:
        """Notes what a step that ended at `now` made for a job."""
        entry.started, entry.ticking = True, False
        entry.credit -= events
        entry.playing |= audio_s > 0
        if made_s := audio_s if entry.playing else tokens * TOKEN_S:
            entry.due = min(max(entry.due, now - MARGIN_S) + made_s, now + MAX_LEAD_S - MARGIN_S)
        elif not (entry.speaks or entry.playing):
            # Long silent work, such as a prompt or a recording, takes turns with whatever else is due.
            entry.due = max(entry.due, now)


def standard_slots(max_jobs: int) -> int:
    """How many jobs that are not a call's may run at once."""
    return max(1, max_jobs - max(1, max_jobs // 8))


def spare_slots(max_jobs: int) -> int:
    """How many of the slots that are kept for calls may go to owners that have no other."""
    return (max_jobs - standard_slots(max_jobs)) // 2


def _is_near_underrun(entries: Iterable[SchedulerEntry], now: float) -> bool:
    """Whether a listener is close to running out of audio.

    One stream alone does not count: a model slower than real time would keep everyone else out.
    """
    leads_s = [entry.due + MARGIN_S - now for entry in entries if entry.playing]
    return len(leads_s) > 1 and min(leads_s) < min(len(leads_s) * SAFE_LEAD_PER_STREAM_S, MAX_SAFE_LEAD_S)


def _rank(entry: SchedulerEntry, near_underrun: bool) -> tuple[int, float]:
    """The sort key for a step. A tick's answers leave one by one, so the caller who has waited longest is first."""
    if entry.ticking:
        return 0, entry.heard_at
    is_new_stream = entry.speaks and entry.lane == "standard" and not entry.started
    return 2 if near_underrun and is_new_stream else 1, entry.deadline
