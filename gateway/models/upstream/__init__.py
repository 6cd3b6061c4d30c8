"""A model that is another OpenAI-compatible server, such as vLLM, llama.cpp, Ollama or OpenAI itself.

Each job's request runs on a thread of the model's own, and a step only hands over what has arrived.
"""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn

from gateway.broker.messages import Chat, Done, Event, Failed, ModelInfo, Speak, Task, Transcribe, Voice
from gateway.config.catalogue import OPENAI_VOICES
from gateway.models.upstream.audio import speak, transcribe
from gateway.models.upstream.chat import chat
from gateway.models.upstream.client import Client, Deliver
from gateway.models.upstream.options import Options
from gateway.models.upstream.request import request_body
from gateway.runners.base import ModelSpec, Runner, TaskError

_PROBE_EVERY_S = 5
# So that a job overshoots its credit by little, however much arrived while it had none.
_EVENTS_PER_STEP = 32

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Request:
    """One job: the request to send upstream, and the events that have arrived but are not yet handed over."""

    tenant: str
    send: Callable[[Deliver], Awaitable[Done | Failed]]
    arrived: deque[Event] = field(default_factory=deque)
    sending: Future[None] | None = None


class UpstreamRunner(Runner[_Request]):
    """Serves jobs by sending each to another server."""

    def __init__(self, name: str, options: Options) -> None:
        self.info = _info(options)
        self._options = options
        self._model = options.model or name
        self._client = Client(name, options)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="upstream", daemon=True).start()
        self.problem = asyncio.run_coroutine_threadsafe(self._client.problem(), self._loop).result()
        self._probing = asyncio.run_coroutine_threadsafe(self._probe(name), self._loop)

    def prepare(self, task: Task, tenant: str) -> _Request:
        client, model, kind = self._client, self._model, self.info.task
        if isinstance(task, Chat) and kind == "chat":
            return _Request(tenant, partial(chat, client, task, request_body(task, model, self._options)))
        if isinstance(task, Speak) and kind == "speech":
            return _Request(tenant, partial(speak, client, task, model))
        if isinstance(task, Transcribe) and kind == "transcription":
            return _Request(tenant, partial(transcribe, client, task, model, self.info.languages))
        raise TaskError(f"This model serves only {kind}.", "unsupported_task", "model")

    def admit(self, slot: _Request) -> bool:
        slot.sending = asyncio.run_coroutine_threadsafe(self._run(slot), self._loop)
        return True

    def can_step(self, slot: _Request) -> bool:
        return bool(slot.arrived)

    def step(self, slots: Sequence[_Request]) -> dict[_Request, list[Event]]:
        return {job: [job.arrived.popleft() for _ in range(min(len(job.arrived), _EVENTS_PER_STEP))] for job in slots}

    def release(self, slot: _Request) -> None:
        """Cancels the job's request. That closes the connection, which is how these servers are told to stop."""
        if slot.sending:
            slot.sending.cancel()

    def close(self) -> None:
        self._probing.cancel()

    async def _run(self, job: _Request) -> None:
        """Sends a job's request, and queues its events and how it ended."""

        def deliver(events: Iterable[Event]) -> None:
            job.arrived.extend(events)
            self.wake()

        try:
            ending = await job.send(deliver)
        except Exception as error:
            # Nothing else would ever end the job.
            logger.exception("An upstream request failed.")
            ending = self._client.failures.of(f"could not be used ({type(error).__name__})", "upstream_error", 502)
        if job.tenant and isinstance(ending, Done):
            # The server has one cache for all tenants, and a hit would tell one what another had sent.
            ending.cached_tokens = 0
        deliver([ending])

    async def _probe(self, name: str) -> NoReturn:
        """Keeps `problem` up to date by polling the server, and logs each change."""
        logged = ""
        while True:
            if self.problem != logged:
                logger.warning("Model %r %s.", name, f"is not ready: {self.problem}" if self.problem else "is ready")
            logged = self.problem
            await asyncio.sleep(_PROBE_EVERY_S)
            self.problem = await self._client.problem()


def _info(options: Options) -> ModelInfo:
    """What the model can do, according to its settings."""
    info = ModelInfo(options.task, options.max_jobs, metered=not options.speculate)
    if options.task == "chat":
        info.media = list(options.media)
    elif options.task == "speech":
        info.voices = list(map(Voice, options.voices or [*OPENAI_VOICES["female"], *OPENAI_VOICES["male"]]))
        info.native_speed = info.whole_sentences = True
    else:
        from transformers.models.whisper.tokenization_whisper import LANGUAGES

        info.languages = dict(LANGUAGES)
    return info


def download(spec: ModelSpec) -> None:
    """Only checks the settings, since there is nothing to fetch."""
    spec.read_options(Options)


def load(spec: ModelSpec) -> UpstreamRunner:
    """Makes the runner without needing the server, which may start later, or restart at any time."""
    return UpstreamRunner(spec.name, spec.read_options(Options))
