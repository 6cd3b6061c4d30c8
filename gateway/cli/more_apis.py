"""`serve --api-processes`: further API processes that take connections from the same socket, to use more cores.

They follow the first one through a private file, which holds its configuration and says whether it is draining.
"""

import asyncio
import pickle
import socket
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gateway.broker.redis import RedisBroker
from gateway.cli.children import child
from gateway.config import Config
from gateway.http.server import ApiServer
from gateway.pipelines.context import Services
from gateway.routes import ROUTES
from gateway.routes.status import share_metrics
from gateway.storage.backends import FolderVoiceStorage
from gateway.tasks import beside

_POLL_S = 0.1


class _Orders(msgspec.Struct):
    """What the first API process tells the others."""

    config: Config
    count: int
    data_dir: Path | None
    draining: bool = False


class MoreApis:
    """Lets the first API process pass a reload or a drain on to the others."""

    def __init__(self, folder: Path, orders: _Orders) -> None:
        self._folder, self._orders = folder, orders
        self._write()

    async def use(self, config: Config) -> None:
        """Gives them a new configuration, and waits long enough for them to take it up."""
        self._orders.config = config
        self._write()
        await asyncio.sleep(5 * _POLL_S)

    async def drain_when(self, drain: asyncio.Event) -> None:
        """Has them finish their requests once `drain` is set, and returns when they have."""
        await drain.wait()
        self._orders.draining = True
        self._write()
        while len(await asyncio.to_thread(list, self._folder.glob("*.done"))) < self._orders.count - 1:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)

    def _write(self) -> None:
        (draft := self._folder / "draft").write_bytes(pickle.dumps(self._orders))
        draft.replace(self._folder / "orders")


@asynccontextmanager
async def more_apis(
    api: ApiServer, count: int, listener: socket.socket, redis_url: str, data_dir: Path | None
) -> AsyncIterator[MoreApis]:
    """Keeps `count - 1` further API processes running beside `api`."""
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="omni-gateway-")))
        others = MoreApis(folder, _Orders(api.services.config, count, data_dir))
        for number in range(1, count):
            command = [
                sys.executable,
                "-P",
                "-m",
                "gateway",
                "more-api",
                *map(str, (folder, number, listener.fileno())),
            ]
            environment = {"GATEWAY_REDIS_URL": redis_url}
            await stack.enter_async_context(
                child("An API process", command.copy, lambda: True, environment, [listener.fileno()])
            )
        await stack.enter_async_context(beside(share_metrics(api.state, folder.name, 0, count)))
        yield others


async def follow(folder: Path, number: int, listener: socket.socket, redis_url: str) -> None:
    """Runs one of the further processes. The SIP and Wyoming listeners stay with the first."""

    def read() -> _Orders:
        """The first process's latest orders, with the SIP and Wyoming listeners turned off."""
        orders: _Orders = pickle.loads((folder / "orders").read_bytes())
        off = {name: replace(table, listen=None) for name, table in orders.config.listeners().items()}
        return replace(orders, config=replace(orders.config, **off))

    async def obey() -> None:
        """Takes up each new configuration, until told to drain."""
        while not (latest := read()).draining:
            if latest.config != api.services.config:
                api.reconfigure(latest.config, retiring=set(api.services.config.serve))
            await asyncio.sleep(_POLL_S)
        drain.set()

    orders, drain = read(), asyncio.Event()
    voices = FolderVoiceStorage(orders.data_dir)
    api = ApiServer(Services(orders.config, RedisBroker(redis_url), voices), ROUTES, listener, {})
    async with asyncio.TaskGroup() as group, beside(share_metrics(api.state, folder.name, number, orders.count)):
        group.create_task(obey())
        await api.run(drain)
    await asyncio.to_thread((folder / f"{number}.done").touch)
    # It would be started again if it ended by itself.
    await asyncio.Future()
