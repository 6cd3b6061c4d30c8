"""SIP's sockets, and the repeating that makes its messages reliable over UDP (RFC 3261, sections 17 and 18)."""

import asyncio
import logging
import re
import socket
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from typing import Any

from aiosipua import SipMessage, SipRequest, SipResponse, stringify_via

PATIENCE_S = 32
"""How long a message is repeated."""

_FIRST_REPEAT_S, _SLOWEST_REPEAT_S = 0.5, 4
_MAX_MESSAGE_BYTES = 1 << 16
_MAX_REMEMBERED = 10_000
_MAX_CONNECTIONS = 1000
_LENGTH = re.compile(rb"^(?:content-length|l)\s*:\s*(\d{1,9})", re.IGNORECASE | re.MULTILINE)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Peer:
    """Where a message came from. All replies go back there, whatever its headers say, so none can be aimed."""

    host: str
    protocol: str
    own_address: tuple[str, int]
    """This server, as the peer reaches it."""
    send: Callable[[bytes], None]


def host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Transactions:
    """SIP's transaction layer: matches answers to requests, repeats what may be lost, and answers repeats again."""

    def __init__(self, on_request: Callable[[SipRequest, Peer], None]) -> None:
        self._on_request = on_request
        self._responses: OrderedDict[tuple[Any, ...], bytes] = OrderedDict()
        """The latest for each recent request, for when that is repeated."""
        self._awaited: dict[tuple[Any, ...], asyncio.Future[int]] = {}
        self._repeating: set[asyncio.Task[int]] = set()

    def receive(self, data: bytes, peer: Peer) -> None:
        """Takes one message.

        An answer settles its request, a repeat gets its earlier response, and a new request goes on.
        """
        try:
            message = SipMessage.parse(data)
            via, cseq = message.via[0], message.cseq
            assert cseq and message.call_id and message.from_addr and message.to_addr
            if isinstance(message, SipResponse) or message.method == "ACK":
                status = getattr(message, "status_code", 200)
                awaited = self._awaited.get((message.call_id, cseq.seq, cseq.method))
                if awaited and not awaited.done() and status >= 200:
                    awaited.set_result(status)
            if isinstance(message, SipRequest) and (response := self._responses.get(_transaction_key(message))):
                peer.send(response)
            elif isinstance(message, SipRequest):
                via.params["received"] = peer.host
                later = message.headers.get("via")[1:]
                message.set_header("Via", stringify_via(via))
                for each in later:
                    message.add_header("Via", each)
                self._on_request(message, peer)
        except Exception as error:  # The parser raises whatever it meets.
            logger.debug("A SIP message from %s was dropped, with %s.", peer.host, type(error).__name__)

    def respond(self, request: SipRequest, response: SipResponse, peer: Peer) -> None:
        """Sends a response and remembers it. The final one to an INVITE is repeated until its ACK comes."""
        self._responses[_transaction_key(request)] = data = bytes(response)
        if len(self._responses) > _MAX_REMEMBERED:
            self._responses.popitem(last=False)
        if request.method != "INVITE" or response.status_code < 200 or len(self._repeating) > _MAX_REMEMBERED:
            return peer.send(data)
        assert request.cseq
        peer.send(data)
        task = asyncio.create_task(self._repeat(data, peer, (request.call_id, request.cseq.seq, "ACK")))
        self._repeating.add(task)
        return task.add_done_callback(self._repeating.discard)

    async def ask(self, request: SipRequest, peer: Peer) -> int:
        """Sends a request, and returns the status of its answer. That is 408 if none comes."""
        assert request.cseq
        peer.send(data := bytes(request))
        return await self._repeat(data, peer, (request.call_id, request.cseq.seq, request.method))

    def close(self) -> None:
        for task in self._repeating:
            task.cancel()

    async def _repeat(self, data: bytes, peer: Peer, key: tuple[Any, ...]) -> int:
        """Sends a message again, ever less often, until it is answered. Returns the status, or 408."""
        self._awaited[key] = answer = asyncio.get_running_loop().create_future()
        wait_s = _FIRST_REPEAT_S
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(PATIENCE_S):
                    while not (await asyncio.wait([answer], timeout=wait_s))[0]:
                        wait_s = min(2 * wait_s, _SLOWEST_REPEAT_S)
                        if peer.protocol == "UDP":
                            peer.send(data)
            return answer.result() if answer.done() else 408
        finally:
            self._awaited.pop(key, None)


def _transaction_key(request: SipRequest) -> tuple[Any, ...]:
    """What a request has in common with its repeats."""
    return request.call_id, request.get_header("cseq"), request.via[0].branch


def own_host(bound: str, peer: str) -> str:
    """The address that a socket which is bound to `bound` sends to `peer` from. No packet is sent."""
    if bound not in ("0.0.0.0", "::"):
        return bound
    with socket.socket(socket.AF_INET6 if ":" in peer else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 9))
        return probe.getsockname()[0]


@asynccontextmanager
async def listening(
    address: tuple[str, int], public_host: str | None, admits: Callable[[str], bool], transactions: Transactions
) -> AsyncIterator[int]:
    """Takes messages over UDP and TCP, and gives the port. Those from a host that it does not admit are not read."""
    writers: set[asyncio.StreamWriter] = set()

    def peer(host: str, protocol: str, send: Callable[[bytes], None]) -> Peer:
        return Peer(host, protocol, (public_host or own_host(address[0], host), port), send)

    class Datagrams(asyncio.DatagramProtocol):
        def datagram_received(self, data: bytes, source: tuple[Any, ...]) -> None:
            if admits(source[0]):
                transactions.receive(data, peer(source[0], "UDP", lambda reply: _send(udp, reply, source)))

    async def read_stream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Reads one TCP connection's messages, within the limits."""

        def send(data: bytes) -> None:
            if writer.transport.get_write_buffer_size() > _MAX_MESSAGE_BYTES:
                writer.transport.abort()
            if not writer.is_closing():
                writer.write(data)

        host = (writer.get_extra_info("peername") or ["0.0.0.0"])[0]
        writers.add(writer)
        with closing(writer), suppress(OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            while admits(host) and len(writers) <= _MAX_CONNECTIONS:
                if not (head := (await reader.readuntil(b"\r\n\r\n")).lstrip()):
                    send(b"\r\n")  # The answer to a keep-alive (RFC 5626).
                    continue
                if (size := int(length[1]) if (length := _LENGTH.search(head)) else 0) > _MAX_MESSAGE_BYTES:
                    break
                transactions.receive(head + await reader.readexactly(size), peer(host, "TCP", send))
        writers.discard(writer)

    port = address[1]
    udp, _ = await asyncio.get_running_loop().create_datagram_endpoint(Datagrams, address)
    with closing(udp), closing(transactions):
        port = udp.get_extra_info("sockname")[1]
        with closing(await asyncio.start_server(read_stream, address[0], port, limit=_MAX_MESSAGE_BYTES)):
            try:
                yield port
            finally:
                for writer in writers:
                    writer.close()


def _send(udp: asyncio.DatagramTransport, data: bytes, address: tuple[Any, ...]) -> None:
    if not udp.is_closing():
        udp.sendto(data, address)
