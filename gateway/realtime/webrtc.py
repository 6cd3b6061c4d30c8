"""A call's WebRTC connection: Opus both ways, and events on a data channel."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from typing import Any

import av
from aiortc import (
    MediaStreamTrack,
    RTCConfiguration,
    RTCDataChannel,
    RTCIceCandidate,
    RTCIceServer,
    RTCPeerConnection,
    RTCRtpSender,
    RTCSessionDescription,
)
from aiortc.exceptions import InvalidStateError
from aiortc.rtp import RtpPacket
from aiortc.sdp import SessionDescription

from gateway.config import WebRtc
from gateway.errors import ApiError
from gateway.media.opus import CLOCK_RATE, PACKET_MS, OpusDecoder, OpusEncoder
from gateway.realtime import ice
from gateway.realtime.client_secrets import Grant
from gateway.realtime.inbox import Command, Inbox
from gateway.realtime.playback import BYTES_PER_MS, ticks
from gateway.realtime.senders import Sender
from gateway.wire.decoding import invalid, unsupported
from gateway.wire.realtime import Samples

MAX_OFFER_BYTES = 64_000

_MAX_CANDIDATES = 16
_MAX_BUFFERED_BYTES = 64_000
_WATCH_MS = 100
# After this long without a packet, the caller is taken to be silent, so that a turn can end.
_SILENT_AFTER_S = 0.3
_FLUSH_S = 0.1
_TOO_LARGE = (
    b'{"type":"error","event_id":"event_too_large","error":{"type":"invalid_request_error","code":"limit_exceeded",'
    b'"message":"An event was left out, because it is larger than the data channel allows."}}'
)


class _OutgoingAudio(MediaStreamTrack):
    kind = "audio"

    def __init__(self, read: Callable[[int], bytes]) -> None:
        super().__init__()
        self._read = read
        self._encoder = OpusEncoder()
        self._ticks = ticks(PACKET_MS)
        self._sent = 0

    async def recv(self) -> av.Packet:
        await anext(self._ticks)
        packet = av.Packet(self._encoder.encode(self._read(PACKET_MS * BYTES_PER_MS)))
        packet.pts, packet.time_base = self._sent * PACKET_MS * CLOCK_RATE // 1000, Fraction(1, CLOCK_RATE)
        self._sent += 1
        return packet


class _IncomingAudio:
    """Stands in for aiortc's jitter buffer, which delays all audio by 80 ms, and stalls for 320 ms at each loss."""

    def __init__(self, inbox: Inbox) -> None:
        self.heard_at: float | None = None
        self._inbox = inbox
        self._decoder = OpusDecoder()

    def add(self, packet: RtpPacket, retransmitted: bool = False) -> tuple[bool, list[Any]]:
        if pcm := self._decoder.decode(packet.sequence_number, packet.payload):
            self.heard_at = time.monotonic()
            self._inbox.put(Samples(pcm))
        return False, []


class Peer:
    def __init__(self, settings: WebRtc, inbox: Inbox, grant: Grant | None = None) -> None:
        self._sender = Sender(grant, is_browser=True)
        servers = [RTCIceServer(each.url, each.username, each.credential) for each in settings.ice_servers]
        self._connection = RTCPeerConnection(RTCConfiguration(servers))
        self._settings = settings
        self._inbox = inbox
        self._audio = _IncomingAudio(inbox)
        self._channel: RTCDataChannel | None = None
        self._writable = asyncio.Event()
        self._alive_at = time.monotonic()

    async def answer(self, offer: str, reached_at: str, read: Callable[[int], bytes]) -> str:
        """`reached_at` is the server's address that the offer came to, and `read` gives the audio to send."""
        connection, address = self._connection, ice.bind_address(reached_at, self._settings.public_address)
        description, candidates = _read_offer(offer)
        audio = connection.addTransceiver(_OutgoingAudio(read))
        codecs = RTCRtpSender.getCapabilities("audio").codecs
        audio.setCodecPreferences([codec for codec in codecs if codec.mimeType == "audio/opus"])
        audio.receiver._RTCRtpReceiver__jitter_buffer = self._audio  # type: ignore[attr-defined]
        connection.on("datachannel", self._open_channel)
        try:
            await connection.setRemoteDescription(RTCSessionDescription(str(description), "offer"))
            answer = await connection.createAnswer()
            transport = audio.sender.transport.transport
            ice.on_packet(transport._connection, self._note_packet)
            await ice.listen(transport._connection, address, self._settings)
            allowed = [each for each in candidates if ice.may_probe(each.ip, address, self._settings.allowed_networks)]
            for candidate in allowed[:_MAX_CANDIDATES]:
                await transport.addRemoteCandidate(candidate)
            await connection.setLocalDescription(answer)
        except ApiError:
            raise
        except Exception as error:  # aiortc checks an offer with assertions and lookups.
            raise invalid("sdp", f"the offer cannot be answered ({str(error)[:200] or type(error).__name__})") from None
        if connection.sctp is None:
            self._writable.set()
        return connection.localDescription.sdp

    async def transmit(self, message: bytes) -> None:
        """Waits for the data channel to open. If the offer had none, only sidebands get events."""
        await self._writable.wait()
        if self._channel:
            with suppress(InvalidStateError):
                try:
                    self._channel.send(message.decode())
                except ValueError:
                    self._channel.send(_TOO_LARGE.decode())
                if self._channel.bufferedAmount > _MAX_BUFFERED_BYTES:
                    self._writable.clear()

    async def watch(self) -> None:
        """Ends the call when the peer hangs up, never connects, or falls silent even in its keep-alives."""
        started = time.monotonic()
        async for _ in ticks(_WATCH_MS):
            now, state = time.monotonic(), self._connection.connectionState
            alive_at = self._alive_at if state == "connected" else started
            if state == "closed" or (self._channel and self._channel.readyState == "closed"):
                self._inbox.end("remote_hangup")
            elif state == "failed" or now - alive_at > self._settings.timeout_s:
                self._inbox.end("connection_lost")
            elif self._audio.heard_at and now - self._audio.heard_at > _SILENT_AFTER_S:
                self._inbox.put(Samples(bytes(_WATCH_MS * BYTES_PER_MS)))
            reason = self._inbox.end_reason
            if reason in ("remote_hangup", "connection_lost") or (reason and not self._channel):
                # Nobody is left to take the call's last events.
                self._channel = None
                self._writable.set()
                return

    async def close(self) -> None:
        if self._channel:
            await asyncio.sleep(_FLUSH_S)
        await self._connection.close()

    def _note_packet(self) -> None:
        self._alive_at = time.monotonic()

    def _open_channel(self, channel: RTCDataChannel) -> None:
        """OpenAI's clients name it `oai-events`. The first is used, whatever its name."""
        if self._channel is None:
            self._channel = channel
            channel.bufferedAmountLowThreshold = _MAX_BUFFERED_BYTES
            channel.on("bufferedamountlow", self._writable.set)
            channel.on("message", self._receive)
            self._writable.set()

    def _receive(self, message: str | bytes) -> None:
        self._inbox.put(Command(message.encode() if isinstance(message, str) else message, self._sender))


def _read_offer(offer: str) -> tuple[SessionDescription, list[RTCIceCandidate]]:
    """The offer without its candidates, and those."""
    if len(offer) > MAX_OFFER_BYTES:
        message = f"The offer is larger than the limit of {MAX_OFFER_BYTES:,} bytes."
        raise ApiError(message, "limit_exceeded", param="sdp")
    try:
        description = SessionDescription.parse(offer)
        str(description)
    except Exception:
        raise invalid("sdp", "it is not a session description") from None
    kinds = sorted(media.kind for media in description.media)
    if "video" in kinds:
        raise unsupported("sdp", "the offer has a video track, and this server takes none")
    if kinds not in (["audio"], ["application", "audio"]):
        raise invalid("sdp", "an offer must have one audio section, and at most one for data")
    bundles = [set(group.items) for group in description.group if group.semantic == "BUNDLE"]
    if (bundles or len(kinds) > 1) and bundles != [{media.rtp.muxId for media in description.media}]:
        raise invalid("sdp", "the offer must have one BUNDLE group, which names its audio section and any for data")
    if not any(codec.mimeType.lower() == "audio/opus" for media in description.media for codec in media.rtp.codecs):
        raise invalid("sdp", "the offer must include the Opus codec")
    candidates = [each for each in description.media[0].ice_candidates if each.component == 1]
    for media in description.media:
        # Left open, or a peer whose candidates were all refused would fail before its first check arrives.
        media.ice_candidates, media.ice_candidates_complete = [], False
    return description, candidates
