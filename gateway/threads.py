"""A thread pool that API keys share, in which one key's work does not hold up another's."""

import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Owner(NamedTuple):
    """Whose turn a piece of work takes. A key's calls count apart from its requests."""

    key: str = ""
    live: bool = False


class FairThreadPool:
    """A thread pool that is shared fairly between API keys.

    Calls go first, and keys take turns.

    An owner gets half of the threads at most, so work that cannot be cut short still leaves threads for others.
    """

    def __init__(self, threads_per_owner: int, name: str, initializer: Callable[[], None] | None = None) -> None:
        self._threads = ThreadPoolExecutor(2 * threads_per_owner, name, initializer)
        self._threads_per_owner = threads_per_owner
        self._lock = threading.Lock()
        self._waiting: dict[Owner, deque[tuple[Future[Any], Callable[[], Any]]]] = {}
        """The owner that has waited longest for a turn is first."""
        self._running: Counter[Owner] = Counter()

    def submit(self, owner: Owner, work: Callable[[], T]) -> Future[T]:
        """Queues work for the owner's turn. Raises RuntimeError once the pool is closed."""
        future: Future[T] = Future()
        with self._lock:
            self._threads.submit(self._run_waiting)
            self._waiting.setdefault(owner, deque()).append((future, work))
        return future

    def close(self) -> None:
        """Cancels the work that has not begun, and does not wait for the rest."""
        with self._lock:
            self._threads.shutdown(wait=False, cancel_futures=True)
            abandoned, self._waiting = self._waiting, {}
        for queue in abandoned.values():
            for future, _ in queue:
                future.cancel()

    def _run_waiting(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """Runs one piece of work for the owner whose turn it is. False if none may run."""
        with self._lock:
            eligible = (owner for owner in self._waiting if self._running[owner] < self._threads_per_owner)
            owner = min(eligible, key=lambda each: (not each.live, self._running[each]), default=None)
            if owner is None:
                return False
            queue = self._waiting.pop(owner)
            future, work = queue.popleft()
            if queue:
                self._waiting[owner] = queue
            self._running[owner] += 1
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
            # The traceback holds this frame, and a cycle would keep the work's data until the next collection.
            del future, work
        finally:
            with self._lock:
                self._running[owner] -= 1
        return True
