"""What a worker keeps for each job that it has claimed."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from gateway.broker.messages import Converse, Job
from gateway.runners.base import Runner
from gateway.workers.scheduler import SchedulerEntry


@dataclass(eq=False, slots=True)
class RunningJob:
    job: Job
    model: Runner[Any]
    entry: SchedulerEntry
    credit: int
    slot: Any = None
    admitted: bool = False
    sequence: int = 0
    preparing: Future[Any] | None = None

    @property
    def is_call(self) -> bool:
        return isinstance(self.job.task, Converse) and self.job.task.recording is None
