"""What a worker keeps for each job that it has claimed."""

from asyncio import Future
from typing import Any

from gateway.broker.admission import Priority
from gateway.broker.messages import Converse, Job, Speak
from gateway.runners.base import Runner
from gateway.telemetry.traces import Span
from gateway.workers.scheduler import SchedulerEntry


class RunningJob(SchedulerEntry):
    """A claimed job, with its runner, its slot and the number of its next event."""

    def __init__(self, job: Job, runner: Runner[Any], lane: Priority) -> None:
        super().__init__(job.model, lane, job.credit, isinstance(job.task, Speak), job.alone)
        self.job = job
        self.owner = job.owner
        self.runner = runner
        self.span = Span(f"job {job.model}", "CONSUMER", job.trace)
        self.is_call = isinstance(job.task, Converse) and job.task.recording is None
        self.preparing: Future[Any] | None = None
        self.slot: Any = None
        self.sequence = 0
