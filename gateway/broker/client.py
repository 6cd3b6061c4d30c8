"""What every process on a broker has: a fresh id, a lease, an inbox and a way to send without waiting."""

import asyncio
import logging
import secrets
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any, NoReturn

import msgspec

from gateway.broker.base import Broker, BrokerError
from gateway.broker.messages import Lease

BLOCK_S = 1.0
"""How long one blocking read waits."""
RECONNECT_S = 0.2

_RENEWALS_PER_LEASE = 5
_MAX_SENT_AT_ONCE = 256
# Then the tasks that these messages woke have their turn, while the data is still in the processor's cache.
_MAX_READ_AT_ONCE_BYTES = 1 << 18

logger = logging.getLogger(__name__)


class BrokerClient(ABC):
    """A process's connection to the broker, which keeps its lease and reads its inbox."""

    def __init__(self, broker: Broker, role: str, lease_s: float, inbox_type: Any) -> None:
        self.broker = broker
        self.id = f"{role}-{secrets.token_hex(6)}"
        self.leases: dict[str, Lease] = {}
        """Every live process, as of the latest renewal."""
        self.connected = False
        self._lease_s = lease_s
        self._decoder = msgspec.msgpack.Decoder(inbox_type)
        self._outbox: asyncio.Queue[tuple[str, bytes]] = asyncio.Queue()
        self._renewing = asyncio.Lock()
        self.failure: BrokerError | None = None
        """Why it is not connected."""

    @abstractmethod
    def _received(self, message: Any) -> None:
        """Handles one message from the inbox."""

    @abstractmethod
    def _interrupted(self) -> None:
        """Gives up the work in hand.

        The lease lapsed or the broker was away, so messages may be lost and others have given this process up.
        """

    @abstractmethod
    async def _tick(self) -> None:
        """Runs several times in each lease: calls `renew`, and acts on the leases."""

    def send(self, inbox: str, message: object) -> None:
        """Queues a message for another process, without waiting.

        Messages to one inbox leave in order. One may arrive twice, if the broker failed while taking it.
        """
        self._outbox.put_nowait((inbox, msgspec.msgpack.encode(message)))

    async def renew(self, lease: Lease) -> None:
        """Extends this process's lease, and reads every other's."""
        async with self._renewing:
            renewal = await self.broker.renew(self.id, msgspec.msgpack.encode(lease), self._lease_s)
            self.leases = {name: msgspec.msgpack.decode(raw, type=Lease) for name, raw in renewal.leases.items()}
            if self.failure:
                logger.info("Redis is reachable.")
            self.connected, self.failure = True, None
            if not renewal.was_held:
                self._interrupted()

    async def _stay_connected(self) -> None:
        """Keeps the lease, the inbox and the outbox going until cancelled, then gives up the lease."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for loop in (self._keep_lease, self._read_inbox, self._write_outbox):
                    tasks.create_task(loop())
        finally:
            with suppress(BrokerError, TimeoutError):
                async with asyncio.timeout(BLOCK_S):
                    await self.broker.resign(self.id)

    async def _keep_lease(self) -> NoReturn:
        while True:
            try:
                await self._tick()
            except BrokerError as error:
                self._disconnected(error)
            await asyncio.sleep(self._lease_s / _RENEWALS_PER_LEASE if self.connected else RECONNECT_S)

    async def _read_inbox(self) -> NoReturn:
        while True:
            try:
                read_bytes = 0
                for raw in await self.broker.receive(self.id, BLOCK_S):
                    if read_bytes > _MAX_READ_AT_ONCE_BYTES:
                        await asyncio.sleep(0)
                        read_bytes = 0
                    read_bytes += len(raw)
                    self._received(self._decoder.decode(raw))
            except BrokerError as error:
                self._disconnected(error)
                await asyncio.sleep(RECONNECT_S)
            except msgspec.DecodeError as error:
                logger.error("Dropped messages that this release cannot read: %s", error)
                self._interrupted()

    async def _write_outbox(self) -> NoReturn:
        """Sends all that is waiting for an inbox at once, since a round trip each could not keep up with many calls."""
        while True:
            taken = [await self._outbox.get()]
            taken += [self._outbox.get_nowait() for _ in range(min(self._outbox.qsize(), _MAX_SENT_AT_ONCE - 1))]
            for inbox in dict(taken):
                while True:
                    try:
                        await self.broker.send(inbox, *(message for to, message in taken if to == inbox))
                        break
                    except BrokerError:
                        await asyncio.sleep(RECONNECT_S)
            for _ in taken:
                self._outbox.task_done()

    def _disconnected(self, error: BrokerError) -> None:
        if not self.failure or self.failure.problem != error.problem:
            logger.warning("Redis %s, and will be tried again: %s", error.problem, error)
        self.connected, self.failure = False, error
        self._interrupted()
