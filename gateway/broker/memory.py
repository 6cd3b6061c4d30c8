"""The broker for an API and a worker that share one event loop."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from gateway.broker.admission import position_for
from gateway.broker.base import WINDOW_S, Admission, Broker, Renewal


class _Waiting(NamedTuple):
    job: str
    owner: str
    body: bytes


class MemoryBroker(Broker):
    """A broker in this process's memory.

    Jobs and messages need no expiry here, because their owner cannot die and leave the broker running.
    """

    def __init__(self) -> None:
        self._queues: defaultdict[str, deque[_Waiting]] = defaultdict(deque)
        self._inboxes: defaultdict[str, list[bytes]] = defaultdict(list)
        self._leases: dict[str, tuple[float, bytes]] = {}
        self._values: dict[str, tuple[float, bytes]] = {}
        self._groups: defaultdict[str, deque[tuple[str, int]]] = defaultdict(deque)
        self._group_bytes: defaultdict[str, int] = defaultdict(int)
        self._paid_at: dict[str, float] = {}
        self._permits: defaultdict[str, dict[str, tuple[float, bytes]]] = defaultdict(dict)
        self._watchers: defaultdict[str, set[asyncio.Event]] = defaultdict(set)

    async def enqueue(self, queue: str, job: str, body: bytes, *, owner: str, limit: int | None, ttl_s: float) -> bool:
        position = position_for(owner, [each.owner for each in self._queues[queue]], limit)
        if position is None:
            return False
        self._queues[queue].insert(position, _Waiting(job, owner, body))
        self._wake(queue)
        return True

    async def claim(self, queues: Sequence[str], timeout_s: float) -> bytes | None:
        await self._wait(queues, lambda: any(self._queues[queue] for queue in queues), timeout_s)
        return next((self._queues[queue].popleft().body for queue in queues if self._queues[queue]), None)

    async def claim_for_others(self, queue: str, owners: Collection[str]) -> bytes | None:
        return self._take(queue, lambda each: each.owner not in owners)

    async def withdraw(self, queue: str, job: str) -> bool:
        return self._take(queue, lambda each: each.job == job) is not None

    async def waiting(self, queue: str) -> list[str]:
        return [each.job for each in self._queues[queue]]

    async def send(self, inbox: str, *messages: bytes) -> None:
        self._inboxes[inbox].extend(messages)
        self._wake(inbox)

    async def receive(self, inbox: str, timeout_s: float) -> list[bytes]:
        await self._wait([inbox], lambda: inbox in self._inboxes, timeout_s)
        return self._inboxes.pop(inbox, [])

    async def renew(self, process: str, announcement: bytes, ttl_s: float) -> Renewal:
        self._leases, self._values = _unexpired(self._leases), _unexpired(self._values)
        was_held = process in self._leases
        self._leases[process] = (time.monotonic() + ttl_s, announcement)
        return Renewal(was_held, {name: value for name, (_, value) in self._leases.items()})

    async def resign(self, process: str) -> None:
        self._leases.pop(process, None)
        self._inboxes.pop(process, None)

    async def admit(self, account: str, permit: str, *, cost_s: float, permits: int | None, ttl_s: float) -> Admission:
        now = time.monotonic()
        debt_s = max(0.0, self._paid_at.get(account, now) - now)
        if debt_s + cost_s > WINDOW_S:
            return Admission("too_fast", debt_s)
        if permits is not None:
            self._permits[account] = _unexpired(self._permits[account])
            if len(self._permits[account]) >= permits:
                return Admission("full", debt_s)
            await self.hold(account, permit, ttl_s)
        self._paid_at[account] = now + debt_s + cost_s
        return Admission("admitted", debt_s + cost_s)

    async def hold(self, account: str, permit: str, ttl_s: float) -> None:
        self._permits[account][permit] = (time.monotonic() + ttl_s, b"")

    async def put(self, key: str, value: bytes, ttl_s: float) -> None:
        self._values[key] = (time.monotonic() + ttl_s, value)

    async def put_within(self, group: str, key: str, value: bytes, ttl_s: float, max_bytes: int) -> None:
        await self.put(key, value, ttl_s)
        members = self._groups[group]
        members.append((key, len(value)))
        self._group_bytes[group] += len(value)
        while self._group_bytes[group] > max_bytes and len(members) > 1:
            oldest, size = members.popleft()
            self._values.pop(oldest, None)
            self._group_bytes[group] -= size

    async def delete(self, key: str) -> bool:
        return self._values.pop(key, (0, None))[0] > time.monotonic()

    async def get(self, key: str) -> bytes | None:
        expires, value = self._values.get(key, (0, None))
        return value if expires > time.monotonic() else None

    def _take(self, queue: str, wanted: Callable[[_Waiting], bool]) -> bytes | None:
        """Removes a queue's first job that is `wanted`, and returns its body."""
        found = next(filter(wanted, self._queues[queue]), None)
        if found:
            self._queues[queue].remove(found)
        return found.body if found else None

    def _wake(self, name: str) -> None:
        """Wakes whoever waits on that queue or inbox."""
        for event in self._watchers[name]:
            event.set()

    async def _wait(self, names: Sequence[str], ready: Callable[[], bool], timeout_s: float) -> None:
        """Waits on those queues or inboxes until `ready`, or the timeout."""
        event = asyncio.Event()
        for name in names:
            self._watchers[name].add(event)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    while not ready():
                        await event.wait()
                        event.clear()
        finally:
            for name in names:
                self._watchers[name].discard(event)


def _unexpired(entries: dict[str, tuple[float, bytes]]) -> dict[str, tuple[float, bytes]]:
    now = time.monotonic()
    return {key: entry for key, entry in entries.items() if entry[0] > now}
