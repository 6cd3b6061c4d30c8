"""The few verbs that a broker must have. Everything that they store is disposable and expires."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

WINDOW_S = 60
"""The most debt that an account may run up."""


UNREACHABLE = "is unreachable"


class BrokerError(Exception):
    """The broker cannot be reached or refused a command. The command may or may not have taken effect."""

    def __init__(self, detail: str, problem: str = UNREACHABLE) -> None:
        super().__init__(detail)
        self.problem = problem
        """Ends the sentence "Redis ...". Unlike the detail, it names no address, so clients may be told."""


class Renewal(NamedTuple):
    """What a process learns by renewing its lease: every live process's announcement."""

    was_held: bool
    """Whether the caller's earlier lease was still there."""
    leases: dict[str, bytes]


class Admission(NamedTuple):
    """The answer to a request for an API key's quota."""

    verdict: Literal["admitted", "too_fast", "full"]
    debt_s: float
    """How long until the account could again spend a whole window's worth at once."""


class Broker(ABC):
    """Job queues, inboxes, leases, quotas and expiring values, shared by API processes and workers."""

    @abstractmethod
    async def enqueue(self, queue: str, job: str, body: bytes, *, owner: str, limit: int | None, ttl_s: float) -> bool:
        """Adds a job where `admission.position_for` says. False if that refuses it."""

    @abstractmethod
    async def claim(self, queues: Sequence[str], timeout_s: float) -> bytes | None:
        """Takes the front job of the first queue that has one."""

    @abstractmethod
    async def claim_for_others(self, queue: str, owners: Collection[str]) -> bytes | None:
        """Takes the first job that belongs to none of `owners`, without waiting."""

    @abstractmethod
    async def withdraw(self, queue: str, job: str) -> bool:
        """Removes a job. False if it was no longer waiting."""

    @abstractmethod
    async def waiting(self, queue: str) -> list[str]:
        """The ids of a queue's jobs, front first."""

    @abstractmethod
    async def send(self, inbox: str, *messages: bytes) -> None: ...

    @abstractmethod
    async def receive(self, inbox: str, timeout_s: float) -> list[bytes]:
        """Takes the oldest messages, in order, waiting for at least one."""

    @abstractmethod
    async def renew(self, process: str, announcement: bytes, ttl_s: float) -> Renewal:
        """Starts or extends a process's lease, with what it announces to the others."""

    @abstractmethod
    async def resign(self, process: str) -> None:
        """Ends a lease and drops the process's inbox."""

    @abstractmethod
    async def admit(self, account: str, permit: str, *, cost_s: float, permits: int | None, ttl_s: float) -> Admission:
        """Checks a request against an API key's limits on rate and concurrency.

        Adds `cost_s` to a debt that time pays off, and takes one of `permits` if they are limited, or neither.
        """

    @abstractmethod
    async def hold(self, account: str, permit: str, ttl_s: float) -> None:
        """Keeps a concurrency permit until `ttl_s` from now, even one that had lapsed. Zero frees it."""

    @abstractmethod
    async def put(self, key: str, value: bytes, ttl_s: float) -> None: ...

    @abstractmethod
    async def put_within(self, group: str, key: str, value: bytes, ttl_s: float, max_bytes: int) -> None:
        """Stores a value in a group, then deletes the group's oldest until it comes to `max_bytes` at most."""

    @abstractmethod
    async def delete(self, key: str) -> bool: ...

    @abstractmethod
    async def get(self, key: str) -> bytes | None: ...

    async def close(self) -> None:  # noqa: B027
        pass
