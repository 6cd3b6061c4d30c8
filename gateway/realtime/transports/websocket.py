"""A call's WebSocket, which carries only messages."""

from collections.abc import AsyncIterable

from gateway.realtime.call import Call
from gateway.realtime.core.commands import EndReason
from gateway.realtime.outbox import Transmit
from gateway.realtime.senders import Sender


class WebSocketTransport:
    frame_ms: int | None = None
    is_ready = True

    def __init__(self, messages: AsyncIterable[bytes], transmit: Transmit, sender: Sender) -> None:
        self._messages, self._transmit, self._sender = messages, transmit, sender

    async def run(self, call: Call) -> EndReason:
        async for message in self._messages:
            call.receive(message, self._sender)
            await call.caught_up()
        return "remote_hangup"

    async def transmit(self, message: bytes) -> None:
        await self._transmit(message)

    def play(self, pcm: bytes) -> None: ...
