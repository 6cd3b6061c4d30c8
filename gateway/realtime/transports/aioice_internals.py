"""Every use of aioice's private parts. tests/test_internals.py fails when the library changes them."""

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from aioice import Candidate, Connection
from aioice.candidate import candidate_foundation, candidate_priority
from aioice.ice import StunProtocol, server_reflexive_candidate

from gateway.config import WebRtc
from gateway.errors import ApiError

_STUN_TIMEOUT_S = 2


def on_packet(connection: Connection, notify: Callable[[], None]) -> None:
    """Reports each packet of data from the peer, and each of its checks. aioice takes 30 s to miss a peer."""

    def reporting(handle: Callable[..., None]) -> Callable[..., None]:
        """Wraps a handler so that it first calls `notify`."""

        def report(*arguments: Any) -> None:
            notify()
            handle(*arguments)

        return report

    for name in ("data_received", "check_incoming"):
        setattr(connection, name, reporting(getattr(connection, name)))


async def listen(connection: Connection, address: str, settings: WebRtc, own_address: str | None = None) -> None:
    """Gives `connection` a socket on `address`, in place of those that it would open when it gathers candidates.

    It gets another on `own_address`, if there is one, which takes packets only from this machine.
    """
    socket = await _bind(connection, StunProtocol, address, settings.public_address or address, settings.ports)
    own = [await _bind(connection, _OwnPacketsOnly, own_address, own_address, settings.ports)] if own_address else []
    gather_relayed = connection.get_component_candidates

    async def gather(component: int, addresses: list[str], timeout: int = 5) -> list[Candidate]:  # noqa: ASYNC109
        """Stands in for aioice's gathering: our own sockets' candidates, and those from STUN and TURN servers."""
        candidates = [each.local_candidate for each in (socket, *own)]
        if connection.stun_server:
            with suppress(Exception):  # As in aioice, a server that fails only costs its candidate.
                async with asyncio.timeout(_STUN_TIMEOUT_S):
                    candidates.append((await server_reflexive_candidate(socket, connection.stun_server))[0])
        return candidates + await gather_relayed(component, [], timeout)

    connection.get_component_candidates = gather  # type: ignore[method-assign]


class _OwnPacketsOnly(StunProtocol):
    """An ICE socket that ignores packets from any address but its own."""

    def datagram_received(self, data: bytes | str, addr: tuple[Any, ...]) -> None:
        if addr[0] == self.local_candidate.host:
            super().datagram_received(data, addr)


async def _bind(
    connection: Connection, kind: type[StunProtocol], address: str, host: str, ports: tuple[int, int] | None
) -> StunProtocol:
    """Opens a socket on `address`, which is offered to the peer as `host`."""
    loop = asyncio.get_running_loop()
    first, last = ports or (0, 0)
    for port in random.sample(range(first, last + 1), last + 1 - first):
        with suppress(OSError):
            transport, socket = await loop.create_datagram_endpoint(lambda: kind(connection), (address, port))
            foundation, priority = candidate_foundation("host", "udp", host), candidate_priority(1, "host")
            bound_port = transport.get_extra_info("sockname")[1]
            socket.local_candidate = Candidate(foundation, 1, "udp", priority, host, bound_port, "host")
            connection._protocols.append(socket)
            return socket
    message = "The server has no free UDP port for another WebRTC call. Try again shortly, or use a WebSocket."
    raise ApiError(message, "rate_limit_exceeded", status=429, retry_after_s=2)
