"""Which jobs get into a queue, and in what order. `workers/scheduler.py` decides the same for a worker's slots.

Each model has a queue for each priority. In a queue, a job's owner is the name of its API key, and owners take turns.
Redis has to apply these rules atomically, so each is here twice: in Python for the memory broker, and in Lua.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, get_args

Priority = Literal["live", "ongoing", "standard"]
"""For a call's jobs; for the later jobs of a request that was already admitted; and for a request's first job."""
PRIORITIES: tuple[Priority, ...] = get_args(Priority)


def priority_of(*, live: bool, follow_up: bool) -> Priority:
    """The queue priority of a job: a call's, an admitted request's later job, or a request's first."""
    return "live" if live else "ongoing" if follow_up else "standard"


def queue_name(model: str, priority: Priority, worker: str = "") -> str:
    """A model's shared queue, or the one that only `worker` takes from."""
    return f"{priority}:{worker}:{model}"


def position_for(owner: str, waiting: Sequence[str], limit: int | None) -> int | None:
    """Where `owner`'s new job goes among those of the owners in `waiting`: its nth goes behind every other's nth.

    None refuses the job, because `limit` are waiting and its owner has an even share of them.
    """
    own = waiting.count(owner)
    if limit is not None and len(waiting) >= limit and own * len({owner, *waiting}) >= limit:
        return None
    turns: Counter[str] = Counter()
    for position, other in enumerate(waiting):
        turns[other] += 1
        if turns[owner] == own and turns[other] > own + 1:
            return position
    return len(waiting)


POSITION_FOR_LUA = """
local function position_for(owner, waiting, limit)
    local counts, owners = {[owner] = 0}, 1
    for _, other in ipairs(waiting) do
        if not counts[other] then counts[other], owners = 0, owners + 1 end
        counts[other] = counts[other] + 1
    end
    local own, turns = counts[owner], {[owner] = 0}
    if limit and #waiting >= limit and own * owners >= limit then return nil end
    for position, other in ipairs(waiting) do
        turns[other] = (turns[other] or 0) + 1
        if turns[owner] == own and turns[other] > own + 1 then return position end
    end
    return #waiting + 1
end
"""
