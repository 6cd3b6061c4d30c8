"""The interface between the worker and every model family.

A family is a module with three functions. `download(spec)` fetches its files, `memory_needs(spec)` says what it would
take on its device, and `load(spec)` returns a warm `Runner`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

import msgspec

from gateway.broker.messages import Done, Event, Failed, ModelInfo, Task
from gateway.errors import SetupError

Slot = TypeVar("Slot")
Options = TypeVar("Options", bound=msgspec.Struct)


@dataclass(frozen=True)
class ModelSpec:
    """Which model to load, on which device, and with which settings."""

    name: str
    source: str
    """A hub id or a folder."""
    device: str = "cpu"
    random_weights: Literal["tiny", "full"] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """The keys of the model's configuration table that are for its family to read."""

    def read_options(self, shape: type[Options]) -> Options:
        """The model's settings as a `shape`.

        `shape` is a struct that forbids unknown fields, so that a key which nothing reads is an error.
        """
        try:
            return msgspec.convert(self.options, shape)
        except msgspec.ValidationError as error:
            raise SetupError(f"In the settings of model {self.name!r}: {error}") from None


class TaskError(Exception):
    """The task cannot be done as asked. The message goes to the client, in a 400."""

    def __init__(self, message: str, code: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.param = param


@dataclass
class RunnerStats:
    """A runner's use of its caches, for metrics."""

    kv_used_bytes: int = 0
    kv_total_bytes: int = 0
    cache_hits: dict[str, int] = field(default_factory=dict)
    """Running totals by cache: "prefix" counts tokens, "feature" counts files."""
    cache_misses: dict[str, int] = field(default_factory=dict)


class Runner(ABC, Generic[Slot]):
    """Runs one loaded model's jobs, a short step at a time.

    A slot is the family's own record of one job, hashed by identity.

    `prepare` runs on side threads, several at once and during steps. `stats` too may run during a step, so it only
    reads counters. No two of the other calls overlap.
    """

    info: ModelInfo
    problem = ""
    """Why it is not ready, while something that it relies on is away."""
    batches = True
    """If not, a step is given only one slot, so a step that raises fails no other job."""
    wake: Callable[[], object] = staticmethod(lambda: None)
    """Set by the worker. A model calls it, from any thread, when `can_step` turns true between steps."""

    @abstractmethod
    def prepare(self, task: Task, tenant: str) -> Slot:
        """Makes a task into a slot.

        Tokenises and decodes. Reserves nothing, since the slot may be dropped unadmitted.

        Raises `TaskError` or `MediaError` for a bad task, and for one that would not fit even an idle model.
        """

    def admit(self, slot: Slot) -> bool:
        """Quickly reserves what the job needs. False means no room yet: it is offered again after a release."""
        return True

    def feed(self, slot: Slot, pcm: bytes) -> None:
        """Gives a running job more input."""
        raise TaskError("This model takes no input once it has started.", "unsupported_input")

    def can_step(self, slot: Slot) -> bool:
        """False while the job waits to be fed, or for work that goes on outside its steps."""
        return True

    @abstractmethod
    def step(self, slots: Sequence[Slot]) -> dict[Slot, list[Event]]:
        """Does one short chunk of work for the first slot, the most urgent, and as many others as batch with it.

        The result has a key for each slot that advanced, even if it has no events.
        """

    def release(self, slot: Slot) -> None:
        """Frees an admitted slot, whether it finished, was cancelled, or was in a step that raised."""

    def close(self) -> None:
        """Ends any work of its own, once it is no longer served."""

    def stats(self) -> RunnerStats:
        return RunnerStats()

    def capture(self) -> None:
        """From now on, replays each stage of a step: as a graph on CUDA, elsewhere only padded."""

    def warm_up_jobs(self) -> Iterable[Slot]:
        """Short jobs, already prepared, that between them use every kernel."""
        return ()

    def warm_up(self, capture: bool = False) -> None:
        """Runs the warm-up jobs, after capturing graphs if asked, since the first use of a kernel is slow."""
        if capture:
            from gateway.engine.graphs import sharing_graph_memory  # Not every family needs torch.

            with sharing_graph_memory():
                self.capture()
        for job in self.warm_up_jobs():
            self.admit(job)
            events: list[Event] = []
            while self.can_step(job) and not any(isinstance(event, Done | Failed) for event in events):
                events = self.step([job]).get(job, [])
            self.release(job)
