"""The workers that `serve` runs: child processes or, without Redis, tasks of its own."""

import asyncio
import secrets
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from gateway.broker.dispatcher import Dispatcher
from gateway.broker.messages import Lease, Retire
from gateway.cli.children import child
from gateway.cli.selection import Selection
from gateway.config import Config
from gateway.errors import SetupError, first_error
from gateway.workers.launch import run_worker
from gateway.workers.loader import ModelLoader, RandomWeights

_POLL_S = 0.1


@dataclass(eq=False)
class LocalWorker:
    """One worker that `serve` has started, with its device and models."""

    device: str
    loaders: dict[str, ModelLoader]
    """Those that it is to go on serving."""
    config: Config
    config_file: bytes
    """As it was when it was accepted, for when the worker has to be restarted."""
    tag: str = field(default_factory=lambda: secrets.token_hex(6))
    has_worked: bool = False
    failure: SetupError | None = None
    task: asyncio.Task[None] | None = None


class LocalWorkers:
    """Starts, restarts and retires the workers of `serve`."""

    def __init__(
        self, group: asyncio.TaskGroup, dispatcher: Dispatcher, redis_url: str | None, random_weights: RandomWeights
    ) -> None:
        self._group = group
        self._dispatcher = dispatcher
        self._redis_url = redis_url
        self._random_weights = random_weights
        self._workers: list[LocalWorker] = []

    async def start(self, selection: Selection, config_file: bytes) -> list[LocalWorker]:
        """Loads the models that no worker has as they are configured, beside the others. Returns once all are ready."""
        served = [(worker.device, loader) for worker in self._workers for loader in worker.loaders.values()]
        started = []
        for device, loaders in selection.workers:
            if wanted := {loader.name: loader for loader in loaders if (device, loader) not in served}:
                started.append(worker := LocalWorker(device, wanted, selection.config, config_file))
                worker.task = self._group.create_task(self._supervise(worker))
        self._workers += started
        try:
            while not all(worker.has_worked for worker in started):
                await asyncio.sleep(_POLL_S)
                await self._dispatcher.refresh()
                for worker in started:
                    if worker.failure:
                        raise worker.failure
                    worker.has_worked |= worker.loaders.keys() <= self._lease(worker)[1].models.keys()
        except BaseException:
            self.stop(started)
            raise
        return started

    def stop(self, workers: list[LocalWorker] | None = None) -> None:
        """Stops those workers, or all."""
        for worker in [each for each in self._workers if workers is None or each in workers]:
            self._workers.remove(worker)
            if worker.task:
                worker.task.cancel()

    def retire_others(self, selection: Selection, after: set[asyncio.Task[None]]) -> None:
        """Unloads the models that `selection` lacks, once the requests in `after` and the models' jobs have ended."""
        wanted = [(device, loader) for device, loaders in selection.workers for loader in loaders]
        for worker in self._workers:
            for name, loader in list(worker.loaders.items()):
                if (worker.device, loader) not in wanted:
                    del worker.loaders[name]
                    # A replaced model's requests can go on with its successor.
                    self._group.create_task(
                        self._retire(worker, name, set() if name in selection.config.serve else after)
                    )

    async def _retire(self, worker: LocalWorker, name: str, after: set[asyncio.Task[None]]) -> None:
        """Has a worker unload one model once `after` have ended, and stops it if that was its last."""
        if after:
            await asyncio.wait(after)
        while worker in self._workers and name in (found := self._lease(worker))[1].models:
            self._dispatcher.send(found[0], Retire(name))
            await asyncio.sleep(10 * _POLL_S)
        if worker in self._workers and not worker.loaders and not self._lease(worker)[1].models:
            self.stop([worker])

    def _lease(self, worker: LocalWorker) -> tuple[str, Lease]:
        """A worker's id and lease, found by its tag. Both are empty until it announces itself."""
        leases = self._dispatcher.leases.items()
        return next(((id, lease) for id, lease in leases if lease.tag == worker.tag), ("", Lease()))

    async def _supervise(self, worker: LocalWorker) -> None:
        """Runs a worker, as a process if there is a Redis, and notes why it could not start."""
        try:
            if self._redis_url:
                await self._supervise_process(worker, self._redis_url)
            else:
                options = {"device": worker.device, "random_weights": self._random_weights, "tag": worker.tag}
                await run_worker(self._dispatcher.broker, worker.config, [*worker.loaders], asyncio.Event(), **options)  # type: ignore[arg-type]
        except* SetupError as errors:
            worker.failure = SetupError(str(first_error(errors)))

    async def _supervise_process(self, worker: LocalWorker, redis_url: str) -> None:
        """Keeps a worker's process running, with its own copy of the configuration file."""
        with tempfile.TemporaryDirectory(prefix="omni-gateway-") as folder:
            config = Path(folder, "gateway.toml")
            await asyncio.to_thread(config.write_bytes, worker.config_file)
            # -P keeps a folder named `gateway` in the working directory from being imported.
            start = [sys.executable, "-P", "-m", "gateway", "worker", f"--device={worker.device}", f"--config={config}"]
            start += [
                f"--tag={worker.tag}",
                # The file does not say so of the starter's spare chat model.
                *(f"--on-demand={name}" for name, loader in worker.loaders.items() if loader.on_demand),
                *([f"--random-weights={self._random_weights}"] if self._random_weights else []),
            ]
            name = f"The worker for {', '.join(worker.loaders)}"

            def command() -> list[str]:
                return [*start, *(f"--model={model}" for model in worker.loaders)]

            # The URL may hold a password, and anyone can read a command line.
            async with child(name, command, lambda: worker.has_worked, {"GATEWAY_REDIS_URL": redis_url}):
                await asyncio.Future()
