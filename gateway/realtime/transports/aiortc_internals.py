"""Every use of aiortc's private parts. tests/test_internals.py fails when the library changes them."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from aioice import Connection
from aiortc import RTCIceTransport, RTCRtpReceiver
from aiortc.rtp import RtpPacket


def ice_connection(transport: RTCIceTransport) -> Connection:
    return transport._connection


def on_audio_packet(receiver: RTCRtpReceiver, take: Callable[[int, bytes], None]) -> None:
    """Gives `take` each packet's sequence number and payload at once.

    aiortc's jitter buffer would delay all audio by 80 ms, and stall for 320 ms at each loss.
    """

    def add(packet: RtpPacket, retransmitted: bool = False) -> tuple[bool, list[Any]]:
        take(packet.sequence_number, packet.payload)
        return False, []

    receiver._RTCRtpReceiver__jitter_buffer = SimpleNamespace(add=add)  # type: ignore[attr-defined]
