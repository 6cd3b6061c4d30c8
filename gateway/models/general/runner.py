"""Makes short steps of a call that would run to its end, such as `generate()`.

The call has a thread of its own, which runs only while a step waits for it. It pauses between two layers.
"""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from gateway.broker.messages import Event
from gateway.models.general.checkpoint import GeneralCheckpoint
from gateway.runners.base import Runner, TaskError

_STEP_S = 0.03


class _Released(BaseException):
    """Unwinds the thread of a job that was released. Not an `Exception`, so that no model's code catches it."""


@dataclass(eq=False)
class Call:
    """One job: its blocking work, and the semaphores by which its thread and the step take turns."""

    work: Callable[[], list[Event]]
    """Returns the job's last events."""
    result: Future[list[Event]] | None = None
    events: list[Event] = field(default_factory=list)
    may_run: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    has_paused: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    pause_at: float = 0.0
    is_released: bool = False


class GeneralRunner(Runner[Call]):
    """Runs one blocking job at a time on a thread, pausing it between layers so that steps stay short."""

    batches = False

    def __init__(self, checkpoint: GeneralCheckpoint) -> None:
        self.model = checkpoint.load_model()
        self._device, self._dtype = checkpoint.device, checkpoint.dtype
        self._thread = ThreadPoolExecutor(1, "general")
        self._admitted: Call | None = None
        self._running = threading.local()
        stacks = [module for module in self.model.modules() if isinstance(module, nn.ModuleList)]
        for layer in {self.model, *(layer for stack in stacks for layer in stack if layer is not None)}:
            layer.register_forward_pre_hook(self._pause_if_due)

    def admit(self, slot: Call) -> bool:
        self._admitted = self._admitted or slot
        return self._admitted is slot

    def step(self, slots: Sequence[Call]) -> dict[Call, list[Event]]:
        call = slots[0]
        call.pause_at = time.monotonic() + _STEP_S
        if call.result is None:
            call.result = self._thread.submit(self._run, call)
            call.result.add_done_callback(lambda _: call.has_paused.release())
        else:
            call.may_run.release()
        call.has_paused.acquire()
        events, call.events = call.events, []
        return {call: events + call.result.result() if call.result.done() else events}

    def release(self, slot: Call) -> None:
        slot.is_released, self._admitted = True, None
        slot.may_run.release()

    def close(self) -> None:
        if self._admitted:
            self.release(self._admitted)
        self._thread.shutdown(wait=False)

    def send(self, events: list[Event]) -> None:
        """Ends the step with these events. Only a job's `work` calls it."""
        self._running.call.events += events
        self._pause()

    def on_device(self, inputs: Any) -> dict[str, Any]:
        """The inputs with their tensors moved to the model's device and type."""

        def moved(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            return value.to(self._device, self._dtype if value.is_floating_point() else None)

        return {name: moved(value) for name, value in inputs.items()}

    def _run(self, call: Call) -> list[Event]:
        """Does a job's work, on the job thread."""
        self._running.call = call
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        try:
            with torch.no_grad():
                return call.work()
        except _Released:
            return []
        finally:
            self._running.call = None

    def _pause_if_due(self, *_: object) -> None:
        if (call := getattr(self._running, "call", None)) and time.monotonic() > call.pause_at:
            self._pause()

    def _pause(self) -> None:
        """Ends the step, and blocks the job's thread until the next. Raises if the job was released meanwhile."""
        call = self._running.call
        call.has_paused.release()
        call.may_run.acquire()
        if call.is_released:
            raise _Released


def unsupported(param: str, lack: str) -> TaskError:
    """The error for a parameter that the model cannot honour. `lack` follows the words "This model"."""
    return TaskError(f"This model {lack}.", "unsupported_parameter", param)
