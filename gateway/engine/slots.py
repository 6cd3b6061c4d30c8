"""Slots: the rows of a model's per-stream tensors, which never move so that its steps can be captured."""

from collections.abc import Hashable

PADDING_SLOT = 0
"""Takes the writes of the rows that pad a batch. So per-stream tensors have one row more than there are slots."""


class SlotAllocator:
    """Lends slots 1 to `count`, one to each job."""

    def __init__(self, count: int) -> None:
        self._free = list(range(count, PADDING_SLOT, -1))
        self._held: dict[Hashable, int] = {}

    @property
    def free(self) -> int:
        """How many slots are free."""
        return len(self._free)

    def __getitem__(self, job: Hashable) -> int:
        return self._held[job]

    def acquire(self, job: Hashable) -> int:
        """Gives the job a slot. The caller has checked that one is `free`."""
        self._held[job] = self._free.pop()
        return self._held[job]

    def release(self, job: Hashable) -> None:
        """Takes back the job's slot, if it holds one."""
        if job in self._held:
            self._free.append(self._held.pop(job))
