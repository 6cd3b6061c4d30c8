"""Listens for Wyoming clients, and gives each of their requests to its handler."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from ipaddress import ip_address

import psutil

from gateway.errors import ApiError
from gateway.http.listeners import ListenerHost
from gateway.wyoming.connection import MAX_HEADER_BYTES, Connection
from gateway.wyoming.speech import answer_speech
from gateway.wyoming.transcription import answer_transcription

# By the event that opens a request. The protocol says to drop any other.
_HANDLERS = {
    **dict.fromkeys(("transcribe", "audio-start", "audio-chunk"), ("wyoming_transcription", answer_transcription)),
    **dict.fromkeys(("synthesize", "synthesize-start"), ("wyoming_speech", answer_speech)),
}
_SERVICE = "_wyoming._tcp.local."

logger = logging.getLogger(__name__)


@asynccontextmanager
async def serve_wyoming(host: ListenerHost) -> AsyncIterator[None]:
    """Answers Wyoming clients while the block lasts."""
    tasks: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if (peer := writer.get_extra_info("peername")) and host.admits(peer[0]):
            tasks.add(task := asyncio.create_task(_serve(Connection(host, reader, writer))))
            task.add_done_callback(tasks.discard)
            task.add_done_callback(lambda _: writer.close())
        else:
            writer.close()

    with closing(await asyncio.start_server(accept, *host.settings.address, limit=MAX_HEADER_BYTES)) as server:
        address, port = server.sockets[0].getsockname()[:2]
        logger.info("Wyoming is on %s, port %d.", address, port)
        async with AsyncExitStack() as stack:
            if host.settings.zeroconf:
                await stack.enter_async_context(_announced(_reachable_addresses(host, address), port))
            try:
                yield
            finally:
                for task in tasks:
                    task.cancel()


async def _serve(connection: Connection) -> None:
    """Answers one client's requests in turn, until it goes or one fails."""
    host = connection.host
    with suppress(OSError):
        try:
            while not host.draining:
                event = await connection.receive(connection.limits.call_s)
                if event.type in _HANDLERS:
                    endpoint, answer = _HANDLERS[event.type]
                    async with host.request(endpoint) as request, host.connections.guard(request.context):
                        await answer(connection, request, event)
        except ApiError as error:
            await connection.refuse(error)


def _reachable_addresses(host: ListenerHost, bound: str) -> list[str]:
    """The addresses to announce: those of this machine that allowed clients can use, or else all."""
    if not ip_address(bound).is_unspecified:
        return [bound]
    family = socket.AF_INET6 if ":" in bound else socket.AF_INET
    own = [each.address for card in psutil.net_if_addrs().values() for each in card if each.family == family]
    own = [address for address in own if not ip_address(address).is_loopback and "%" not in address]
    return [address for address in own if host.settings.admits(address)] or own


@asynccontextmanager
async def _announced(addresses: list[str], port: int) -> AsyncIterator[None]:
    """Announces the port by mDNS while the block lasts.

    The package's own helper announces on every network, and never withdraws.
    """
    from zeroconf.asyncio import AsyncServiceInfo, AsyncZeroconf

    name = f"omni-gateway-{socket.gethostname().partition('.')[0][:40]}-{port}.{_SERVICE}"
    async with AsyncZeroconf(interfaces=addresses) as zeroconf:
        service = AsyncServiceInfo(_SERVICE, name, parsed_addresses=addresses, port=port)
        await zeroconf.async_register_service(service, allow_name_change=True)
        yield
