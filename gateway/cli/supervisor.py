"""`serve`: the API, a broker and one worker for each device, on one machine."""

import argparse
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
from dataclasses import replace
from pathlib import Path

from gateway.broker.base import Broker
from gateway.broker.memory import MemoryBroker
from gateway.broker.redis import RedisBroker
from gateway.cli.children import child
from gateway.cli.listeners import LISTENERS
from gateway.cli.local_workers import LocalWorkers
from gateway.cli.more_apis import MoreApis, more_apis
from gateway.cli.reloading import reload_when_asked, reloadable
from gateway.cli.selection import Selection, select
from gateway.config.keys import read_keys
from gateway.errors import SetupError
from gateway.http.server import ApiServer, url_of
from gateway.pipelines.context import Services
from gateway.routes import ROUTES
from gateway.storage.backends import FolderVoiceStorage
from gateway.workers.gpus import GpuSurvey

LEAST_REDIS = 7

_POLL_S = 0.1
# A Unix socket's whole path must fit in about 100 bytes.
_LONGEST_TEMPORARY_FOLDER = 60

logger = logging.getLogger(__name__)


class Supervisor:
    """Runs `serve`: starts Redis, the API and the workers, and reloads them when asked."""

    def __init__(self, arguments: argparse.Namespace, survey: GpuSurvey, selection: Selection) -> None:
        self._arguments = arguments
        self._survey = survey
        self._selection = selection
        self._was_ready = False
        self._others: MoreApis | None = None

    async def run(self, listener: socket.socket, drain: asyncio.Event, reload: asyncio.Event) -> None:
        arguments = self._arguments
        async with AsyncExitStack() as stack, asyncio.TaskGroup() as group:
            redis_url = arguments.redis or await self._start_redis(stack)
            broker: Broker = RedisBroker(redis_url) if redis_url else MemoryBroker()
            services = Services(self._selection.config, broker, FolderVoiceStorage(arguments.data_dir))
            api = ApiServer(services, ROUTES, listener, LISTENERS)
            workers = LocalWorkers(group, services.dispatcher, redis_url, arguments.random_weights)
            if arguments.api_processes > 1:
                if not redis_url:
                    raise SetupError("--api-processes needs redis-server 7 or valkey-server on PATH, or --redis.")
                more = more_apis(api, arguments.api_processes, listener, redis_url, arguments.data_dir)
                self._others = await stack.enter_async_context(more)
            drained = group.create_task(self._others.drain_when(drain) if self._others else asyncio.sleep(0))
            manager = group.create_task(self._manage(api, workers, url_of(listener), reload))
            await api.run(drain)
            await drained
            manager.cancel()
            workers.stop()

    async def _manage(self, api: ApiServer, workers: LocalWorkers, url: str, reload: asyncio.Event) -> None:
        """Starts the workers, prints that the server is ready, and then handles reloads."""
        await workers.start(self._selection, self._config_file())
        if misconfiguration := api.services.registry.misconfiguration():
            raise SetupError(misconfiguration)
        self._was_ready = True
        examples = _examples(api.services, url, self._selection.best_preset)
        print(f"\nomni-gateway is ready at {url}\n\n{examples}\n", flush=True)
        await reload_when_asked(reload, lambda: self._reload(api, workers))

    async def _reload(self, api: ApiServer, workers: LocalWorkers) -> None:
        """Loads the new configuration's models beside the old, switches the API over, and retires the rest."""
        old, selection = api.services.config, await asyncio.to_thread(select, self._arguments, self._survey)
        selection = replace(selection, config=reloadable(selection.config, old))
        api.check(selection.config)
        started = await workers.start(selection, self._config_file())
        try:
            under_way = api.reconfigure(selection.config, retiring=set(old.serve))
        except SetupError:
            workers.stop(started)
            raise
        if self._others:
            await self._others.use(selection.config)
        workers.retire_others(selection, under_way)

    def _config_file(self) -> bytes:
        return self._arguments.config.read_bytes() if self._arguments.config else b""

    async def _start_redis(self, stack: AsyncExitStack) -> str | None:
        """Starts a private Redis on a Unix socket, and returns its URL. None if none is installed."""
        program = find_redis()
        if program is None:
            logger.info("No redis-server 7 or valkey-server is on PATH, so the queue and workers run in this process.")
            return None
        parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_FOLDER else "/tmp"
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="omni-gateway-", dir=parent))
        path = Path(folder, "redis.sock")
        settings = {"port": "0", "unixsocket": str(path), "dir": folder, "save": "", "logfile": "redis.log"}
        command = [program, *(word for key, value in settings.items() for word in (f"--{key}", value))]
        await stack.enter_async_context(child(program, lambda: command, lambda: self._was_ready, {}))
        while not path.exists():  # noqa: ASYNC110, ASYNC240
            await asyncio.sleep(_POLL_S / 10)
        return f"unix://{path}"


def find_redis() -> str | None:
    """The path of a Redis or Valkey server that is new enough, if there is one."""
    if sys.platform == "win32":  # A private one listens on a Unix socket.
        return None
    for program in filter(None, map(shutil.which, ("redis-server", "valkey-server"))):
        found = re.search(r"v=(\d+)", subprocess.run([program, "--version"], capture_output=True, text=True).stdout)
        if found and int(found[1]) >= LEAST_REDIS:
            return program
    return None


def _examples(services: Services, url: str, best_preset: str) -> str:
    """The text to print once ready: the models, the URL, and a request to try."""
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
