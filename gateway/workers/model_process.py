"""A process that holds one model for a worker, since only a process's end gives back all of its memory.

The two send each other pickles through the child's standard input and output: a numbered call, and its result.
"""

import gc
import itertools
import logging
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import IO, Any, NoReturn

from gateway.broker.messages import Done, Event, Failed, ModelInfo, Task
from gateway.engine.fallbacks import FALLBACKS
from gateway.engine.memory import MemoryNeeds, free_bytes
from gateway.errors import MediaError, SetupError
from gateway.runners.base import Runner, RunnerStats, TaskError
from gateway.workers.device import Device
from gateway.workers.loader import ModelLoader, RandomWeights
from gateway.workers.plan import make_plan

_WAKE = None
"""In place of a call's number: the runner has called `wake`."""
_ON_STEP_THREAD = ("describe", "load", "step")
# The worker's own threads limit how many prepare at once.
_MAX_PREPARING = 256

logger = logging.getLogger(__name__)


class ProcessEnded(Exception):
    """A model's process has exited or been killed."""


class ModelProcess:
    """Starts a child process for one model, and calls it. Any thread may use it."""

    def __init__(self, device: str, wake: Callable[[], object] = lambda: None) -> None:
        # -P keeps a folder named `gateway` in the working directory from being imported.
        command = [sys.executable, "-P", "-m", "gateway", "hold-model", device]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        self.ended: Future[None] = Future()
        """Done once its memory is free."""
        self.ended.set_running_or_notify_cancel()
        self._wake = wake
        self._numbers = itertools.count()
        self._pending: dict[int, Future[Any]] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._read_replies, name="model process", daemon=True).start()

    def call(self, method: str, *arguments: object) -> Future[Any]:
        """Calls a method of the child's `_ModelHost`."""
        result: Future[Any] = Future()
        result.set_running_or_notify_cancel()
        message = pickle.dumps((number := next(self._numbers), method, arguments))
        with self._lock:
            if self._process.returncode is not None:
                result.set_exception(self._exit_error())
                return result
            self._pending[number] = result
            with suppress(OSError):  # `_read_replies` is about to find that it has ended.
                _write(self._process.stdin, message)
        return result

    def kill(self) -> Future[None]:
        """Kills the process. The future is done once its memory is free."""
        self._process.kill()
        return self.ended

    def _read_replies(self) -> None:
        """Settles each call with the child's reply, and fails those that are left when it ends."""
        assert self._process.stdin and self._process.stdout
        try:
            with suppress(EOFError, pickle.UnpicklingError):
                while True:
                    number, value, error = pickle.load(self._process.stdout)
                    if number is _WAKE:
                        self._wake()
                    elif error:
                        self._pending.pop(number).set_exception(error[0](*error[1]))
                    else:
                        self._pending.pop(number).set_result(value)
        finally:
            self._process.kill()
            self._process.wait()
            with self._lock, suppress(OSError), self._process.stdout, self._process.stdin:
                pending, self._pending = self._pending, {}
            self.ended.set_result(None)
            for result in pending.values():
                result.set_exception(self._exit_error())

    def _exit_error(self) -> ProcessEnded:
        status = self._process.returncode
        if status < 0:
            return ProcessEnded(f"Its process was killed by signal {-status}. It may have run out of memory.")
        return ProcessEnded(f"Its process exited with status {status}.")


class _ModelHost:
    """Holds the runner in the child process, and answers the worker's calls.

    A slot goes by the worker's number for it.
    """

    def __init__(self, device: Device, wake: Callable[[], None]) -> None:
        self._device = device
        self._wake = wake
        self._runner: Runner[Any]
        self._slots: dict[int, Any] = {}
        self._admitted: dict[int, Any] = {}

    def free_bytes(self) -> int:
        return free_bytes(self._device.name)

    def describe(self, loader: ModelLoader, random_weights: RandomWeights) -> tuple[ModelInfo, MemoryNeeds | None]:
        """Loads the model to learn what it can do and how much memory it needs."""
        plan = make_plan([loader], self._device.name, self.free_bytes(), random_weights)
        return self.load(plan.apply(loader), random_weights)[0], loader.memory_needs(self._device.name, random_weights)

    def load(self, loader: ModelLoader, random_weights: RandomWeights) -> tuple[ModelInfo, bool]:
        """Loads the model. Returns what it can do, and whether it steps in batches."""
        self._runner = loader.load(self._device.name, random_weights)
        self._runner.wake = self._wake
        gc.freeze()
        return self._runner.info, self._runner.batches

    def prepare(self, number: int, task: Task, tenant: str) -> None:
        self._slots[number] = self._runner.prepare(task, tenant)

    def admit(self, number: int) -> bool:
        if admitted := self._runner.admit(self._slots[number]):
            self._admitted[number] = self._slots.pop(number)
        return admitted

    def feed(self, number: int, pcm: bytes) -> None:
        self._runner.feed(self._admitted[number], pcm)

    def steppable(self) -> set[int]:
        """The numbers of the slots that can step now."""
        return {number for number, slot in self._admitted.items() if self._runner.can_step(slot)}

    def step(self, numbers: list[int]) -> tuple[dict[int, list[Event]], set[int]]:
        """Steps those slots. Returns their events, and the slots that can step next."""
        made = self._runner.step([self._admitted[number] for number in numbers])
        events = {number: made[slot] for number in numbers if (slot := self._admitted[number]) in made}
        # A slot that has ended is only ever released.
        going = {number: slot for number, slot in self._admitted.items() if not _has_ended(events.get(number))}
        return events, {number for number, slot in going.items() if self._runner.can_step(slot)}

    def release(self, number: int) -> None:
        self._runner.release(self._admitted.pop(number))

    def stats(self, dropped: list[int]) -> tuple[RunnerStats, list[str]]:
        """Forgets the `dropped` slots. Returns the runner's figures, and the fast paths that gave way."""
        for number in dropped:
            self._slots.pop(number, None)
        return self._runner.stats(), list(FALLBACKS)


def hold_model(device_name: str) -> NoReturn:
    """The child's main loop: answers the worker's calls until it closes the pipe, as it does if it dies."""
    replies, lock = os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(2, 1)  # Libraries print.

    def reply(number: int | None, value: object = None, error: object = None) -> None:
        message = pickle.dumps((number, value, error))
        with lock, suppress(OSError):
            _write(replies, message)

    def answer(number: int, method: str, arguments: tuple[Any, ...]) -> None:
        """Runs one call and replies. Exits if an error has left the GPU unusable."""
        try:
            return reply(number, getattr(holder, method)(*arguments))
        except Exception as error:
            reply(number, error=_error_to_send(error))
        try:
            device.check()
        except Exception:
            logger.exception("The GPU can no longer be used.")
            os._exit(1)

    device = Device(device_name)
    holder = _ModelHost(device, lambda: reply(_WAKE))
    threads = dict.fromkeys(_ON_STEP_THREAD, device.threads(1, "step"))
    threads["prepare"] = device.threads(_MAX_PREPARING, "prepare")
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            number, method, arguments = pickle.load(sys.stdin.buffer)
            if method in threads:
                threads[method].submit(answer, number, method, arguments)
            else:
                answer(number, method, arguments)
    os._exit(0)


def _error_to_send(error: Exception) -> tuple[type[Exception], tuple[Any, ...]]:
    """An error as a class and its arguments. The error itself might make the worker import torch."""
    if isinstance(error, TaskError | MediaError):
        return TaskError, (error.message, error.code, getattr(error, "param", None))
    if isinstance(error, SetupError):
        return SetupError, (str(error),)
    logger.error("A model's process failed.", exc_info=error)
    return MemoryError if isinstance(error, MemoryError) else RuntimeError, (str(error),)


def _has_ended(events: list[Event] | None) -> bool:
    return bool(events and isinstance(events[-1], Done | Failed))


def _write(pipe: IO[bytes] | None, message: bytes) -> None:
    assert pipe
    pipe.write(message)
    pipe.flush()
