"""`serve`: the API, a broker and one worker for each device, on one machine."""

import asyncio
import json
import logging
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

from gateway.broker.base import Broker
from gateway.broker.memory import MemoryBroker
from gateway.broker.redis import RedisBroker
from gateway.cli.children import child
from gateway.cli.selection import Selection
from gateway.config.keys import read_keys
from gateway.http.server import run_api, url_of
from gateway.pipelines.context import Services
from gateway.routes import ROUTES
from gateway.storage.backends import FolderVoiceStorage
from gateway.workers.launch import run_worker
from gateway.workers.loader import RandomWeights

LEAST_REDIS = 7

_POLL_S = 0.1
# A Unix socket's whole path must fit in about 100 bytes.
_LONGEST_TEMPORARY_FOLDER = 60

logger = logging.getLogger(__name__)


class Supervisor:
    def __init__(
        self, selection: Selection, config_path: Path | None, random_weights: RandomWeights, data_dir: Path | None
    ) -> None:
        self._selection = selection
        self._config = selection.config
        self._config_path = config_path
        self._random_weights = random_weights
        self._data_dir = data_dir
        self._was_ready = False

    async def run(self, listener: socket.socket, redis_url: str | None, drain: asyncio.Event) -> None:
        async with AsyncExitStack() as stack, asyncio.TaskGroup() as group:
            redis_url = redis_url or await self._start_redis(stack)
            broker: Broker = RedisBroker(redis_url) if redis_url else MemoryBroker()
            services = Services(self._config, broker, FolderVoiceStorage(self._data_dir))
            helpers = [group.create_task(self._greet(services, url_of(listener)))]
            for device, loaders in self._selection.workers:
                names = [loader.name for loader in loaders]
                if redis_url:
                    helpers.append(group.create_task(self._keep_worker(redis_url, device, names)))
                else:
                    worker = run_worker(
                        broker, self._config, names, asyncio.Event(), device=device, random_weights=self._random_weights
                    )
                    helpers.append(group.create_task(worker))
            await run_api(services, ROUTES, listener, drain)
            for task in helpers:
                task.cancel()

    async def _keep_worker(self, redis_url: str, device: str, names: list[str]) -> None:
        # -P keeps a folder named `gateway` in the working directory from being imported.
        command = [sys.executable, "-P", "-m", "gateway", "worker", f"--device={device}"]
        command += [f"--model={name}" for name in names]
        command += [f"--config={self._config_path}"] if self._config_path else []
        command += [f"--random-weights={self._random_weights}"] if self._random_weights else []
        # The URL may hold a password, and anyone can read a command line.
        environment = {"GATEWAY_REDIS_URL": redis_url}
        async with child(f"The worker for {', '.join(names)}", command, lambda: self._was_ready, environment):
            await asyncio.Future()

    async def _start_redis(self, stack: AsyncExitStack) -> str | None:
        program = find_redis()
        if program is None:
            logger.info("No redis-server 7 or valkey-server is on PATH, so the queue and workers run in this process.")
            return None
        parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_FOLDER else "/tmp"
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="omni-gateway-", dir=parent))
        path = Path(folder, "redis.sock")
        settings = {"port": "0", "unixsocket": str(path), "dir": folder, "save": "", "logfile": "redis.log"}
        command = [program, *(word for key, value in settings.items() for word in (f"--{key}", value))]
        await stack.enter_async_context(child(program, command, lambda: self._was_ready, {}))
        while not path.exists():  # noqa: ASYNC110, ASYNC240
            await asyncio.sleep(_POLL_S / 10)
        return f"unix://{path}"

    async def _greet(self, services: Services, url: str) -> None:
        while services.registry.missing():
            await asyncio.sleep(_POLL_S)
            await services.dispatcher.refresh()
        self._was_ready = True
        print(
            f"\nomni-gateway is ready at {url}\n\n{_examples(services, url, self._selection.best_preset)}\n", flush=True
        )


def find_redis() -> str | None:
    if sys.platform == "win32":  # A private one listens on a Unix socket.
        return None
    for program in filter(None, map(shutil.which, ("redis-server", "valkey-server"))):
        found = re.search(r"v=(\d+)", subprocess.run([program, "--version"], capture_output=True, text=True).stdout)
        if found and int(found[1]) >= LEAST_REDIS:
            return program
    return None


def _examples(services: Services, url: str, best_preset: str) -> str:
    registry = services.registry
    by_task = {info.task: name for name, info in reversed(registry.models().items()) if info}

    def as_json(**body: object) -> str:
        return f"-H 'Content-Type: application/json' \\\n    -d {shlex.quote(json.dumps(body))}"

    if name := by_task.get("speech"):
        call = f"audio/speech -o hello.mp3 {as_json(model=name, voice='alloy', input='Hello from my own server.')}"
    elif name := by_task.get("chat"):
        call = f"chat/completions {as_json(model=name, messages=[{'role': 'user', 'content': 'Hello!'}])}"
    elif name := by_task.get("transcription"):
        call = f"audio/transcriptions -F {shlex.quote('model=' + name)} -F file=@speech.wav"
    else:
        call = "models"
    key = ' -H "Authorization: Bearer $OPENAI_API_KEY"' if read_keys(services.config) else ""
    return (
        f"  Models:   {', '.join([*registry.models(), *registry.cascades()])}\n"
        f"  base_url: {url}/v1\n"
        f"  The best preset that this machine can hold: --preset {best_preset}\n\n"
        f"  curl{key} {url}/v1/{call}"
    )
