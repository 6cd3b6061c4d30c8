"""A chat model that is another OpenAI-compatible server, such as vLLM, SGLang, llama.cpp or Ollama.

Each job's request runs on a thread of the model's own, and a step only hands over what has arrived.
"""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from gateway.broker.messages import Chat, Done, Event, Failed, ModelInfo, Task
from gateway.models.upstream.client import Client
from gateway.models.upstream.failures import Failures
from gateway.models.upstream.options import Options
from gateway.models.upstream.request import Json, request_body
from gateway.runners.base import ModelSpec, Runner, TaskError

# So that a job overshoots its credit by little, however much arrived while it had none.
_EVENTS_PER_STEP = 32

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Request:
    task: Chat
    tenant: str
    body: Json
    arrived: deque[Event] = field(default_factory=deque)
    sending: Future[None] | None = None


class UpstreamRunner(Runner[_Request]):
    def __init__(self, name: str, options: Options) -> None:
        self.info = ModelInfo("chat", options.max_jobs, list(options.media))
        key = options.read_key(name)
        self._options = options
        self._model = options.model or name
        self._failures = Failures(name, key)
        self._client = Client(options, key, self._failures)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="upstream", daemon=True).start()

    def prepare(self, task: Task, tenant: str) -> _Request:
        if not isinstance(task, Chat):
            raise TaskError("This model only chats.", "unsupported_task", "model")
        return _Request(task, tenant, request_body(task, self._model, self._options))

    def admit(self, slot: _Request) -> bool:
        slot.sending = asyncio.run_coroutine_threadsafe(self._run(slot), self._loop)
        return True

    def can_step(self, slot: _Request) -> bool:
        return bool(slot.arrived)

    def step(self, slots: Sequence[_Request]) -> dict[_Request, list[Event]]:
        return {job: [job.arrived.popleft() for _ in range(min(len(job.arrived), _EVENTS_PER_STEP))] for job in slots}

    def release(self, slot: _Request) -> None:
        """Cancelling closes the connection, which is how these servers are told to stop."""
        if slot.sending:
            slot.sending.cancel()

    async def _run(self, job: _Request) -> None:
        def deliver(events: Iterable[Event]) -> None:
            job.arrived.extend(events)
            self.wake()

        ending: Done | Failed
        if job.task.resume:
            # The server would start from the beginning, and the client would get the same text twice.
            ending = self._failures.of("cannot resume a reply that a lost worker began", "worker_lost", 503, 1)
        else:
            try:
                ending = await self._client.chat(job.body, deliver, drop_oldest=job.task.drop_oldest)
            except Exception as error:
                # Nothing else would ever end the job.
                logger.exception("An upstream request failed.")
                ending = self._failures.of(f"could not be used ({type(error).__name__})", "upstream_error", 502)
        if job.tenant and isinstance(ending, Done):
            # The server has one cache for all tenants, and a hit would tell one what another had sent.
            ending.cached_tokens = 0
        deliver([ending])


def download(spec: ModelSpec) -> None:
    spec.read_options(Options)


def load(spec: ModelSpec) -> UpstreamRunner:
    """Does not contact the server, which may start later, or restart at any time."""
    return UpstreamRunner(spec.name, spec.read_options(Options))
