"""A call's WebRTC connection: Opus both ways, and events on a data channel."""

import asyncio
import time
from contextlib import suppress
from fractions import Fraction
from ipaddress import ip_address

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
from aiortc.sdp import SessionDescription

from gateway.config import WebRtc
from gateway.errors import ApiError, invalid
from gateway.media.opus import CLOCK_RATE, PACKET_MS, OpusDecoder, OpusEncoder
from gateway.realtime.call import Call
from gateway.realtime.client_secrets import Grant
from gateway.realtime.core.commands import EndReason
from gateway.realtime.core.session import AudioFormat
from gateway.realtime.senders import Sender
from gateway.realtime.transports import aioice_internals, aiortc_internals, ice
from gateway.wire.decoding import unsupported

MAX_OFFER_BYTES = 64_000

_MAX_CANDIDATES = 16
_MAX_BUFFERED_BYTES = 64_000
_WATCH_MS = 100
_FLUSH_S = 0.1
_HEARD = AudioFormat(rate=CLOCK_RATE)
# Voice detection waits for 32 ms of audio anyway, and two packets at once cost little more than one.
_BATCH_S = 0.035
_TOO_LARGE = (
    b'{"type":"error","event_id":"event_too_large","error":{"type":"invalid_request_error","code":"limit_exceeded",'
    b'"message":"An event was left out, because it is larger than the data channel allows."}}'
)


class _OutgoingAudio(MediaStreamTrack):
    """The track from which aiortc takes the replies' Opus packets."""

    kind = "audio"

    def __init__(self) -> None:
        super().__init__()
        self.packets: asyncio.Queue[av.Packet] = asyncio.Queue(20)

    async def recv(self) -> av.Packet:
        return await self.packets.get()


class WebRtcTransport:
    """A call's WebRTC connection: audio on a media track, and messages on a data channel."""

    frame_ms: int | None = PACKET_MS

    def __init__(self, settings: WebRtc, grant: Grant | None = None) -> None:
        servers = [RTCIceServer(each.url, each.username, each.credential) for each in settings.ice_servers]
        self._connection = RTCPeerConnection(RTCConfiguration(servers))
        self._settings, self._sender = settings, Sender(grant, is_browser=True)
        self._call: Call | None = None
        self._track, self._encoder, self._decoder = _OutgoingAudio(), OpusEncoder(), OpusDecoder()
        self._sent_packets, self._heard = 0, b""
        self._channel: RTCDataChannel | None = None
        self._writable = asyncio.Event()
        self._alive_at = time.monotonic()

    async def answer(self, offer: str, reached_at: str) -> str:
        """Returns the SDP answer. `reached_at` is the server's address that the offer came to."""
        connection, settings = self._connection, self._settings
        address = ice.bind_address(reached_at, settings.public_address)
        description, candidates = _read_offer(offer)
        audio = connection.addTransceiver(self._track)
        codecs = RTCRtpSender.getCapabilities("audio").codecs
        audio.setCodecPreferences([codec for codec in codecs if codec.mimeType == "audio/opus"])
        aiortc_internals.on_audio_packet(audio.receiver, self._hear)
        connection.on("datachannel", self._open_channel)
        try:
            await connection.setRemoteDescription(RTCSessionDescription(str(description), "offer"))
            answer = await connection.createAnswer()
            transport = audio.sender.transport.transport
            aioice_internals.on_packet(aiortc_internals.ice_connection(transport), self._note_packet)
            is_local_firefox = ip_address(address).is_loopback and "o=mozilla" in offer
            own_address = ice.own_address([each.ip for each in candidates]) if is_local_firefox else None
            await aioice_internals.listen(aiortc_internals.ice_connection(transport), address, settings, own_address)
            # A TURN server passes on packets only from the addresses that the server has sent to.
            sender = "0.0.0.0" if any(each.url.startswith("turn") for each in settings.ice_servers) else address
            allowed = [each for each in candidates if ice.may_probe(each.ip, sender, settings.allowed_networks)]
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

    async def run(self, call: Call) -> EndReason:
        """Lasts until the peer hangs up, never connects, or falls silent even in its keep-alives."""
        self._call, started = call, time.monotonic()
        try:
            while True:
                await asyncio.sleep(_WATCH_MS / 1000)
                now, state = time.monotonic(), self._connection.connectionState
                if state == "closed" or (self._channel and self._channel.readyState == "closed"):
                    return "remote_hangup"
                if (
                    state == "failed"
                    or now - (self._alive_at if state == "connected" else started) > self._settings.timeout_s
                ):
                    return "connection_lost"
        finally:
            # The call's last events wait for nobody.
            self._call = None
            self._writable.set()

    async def transmit(self, message: bytes) -> None:
        """Sends a message on the data channel, once it is open and has room.

        If the offer had none, only sidebands get events.
        """
        await self._writable.wait()
        if self._channel:
            with suppress(InvalidStateError):
                try:
                    self._channel.send(message.decode())
                except ValueError:
                    self._channel.send(_TOO_LARGE.decode())
                if self._call and self._channel.bufferedAmount > _MAX_BUFFERED_BYTES:
                    self._writable.clear()

    @property
    def is_ready(self) -> bool:
        return self._connection.connectionState == "connected"

    def play(self, pcm: bytes) -> None:
        packet = av.Packet(self._encoder.encode(pcm))
        packet.pts, packet.time_base = self._sent_packets * PACKET_MS * CLOCK_RATE // 1000, Fraction(1, CLOCK_RATE)
        self._sent_packets += 1
        with suppress(asyncio.QueueFull):
            self._track.packets.put_nowait(packet)

    async def close(self) -> None:
        if self._channel:
            await asyncio.sleep(_FLUSH_S)
        await self._connection.close()

    def _hear(self, sequence_number: int, payload: bytes) -> None:
        """Decodes one of the caller's packets, and gives the call its audio a few packets at a time."""
        if self._call and (pcm := self._decoder.decode(sequence_number, payload)):
            self._heard += pcm
            if _HEARD.seconds(self._heard) >= _BATCH_S:
                self._call.receive(self._heard, _HEARD)
                self._heard = b""

    def _note_packet(self) -> None:
        self._alive_at = time.monotonic()

    def _open_channel(self, channel: RTCDataChannel) -> None:
        """Takes the first data channel for events, whatever its name. OpenAI's clients call it `oai-events`."""
        if self._channel is None:
            self._channel = channel
            channel.bufferedAmountLowThreshold = _MAX_BUFFERED_BYTES
            channel.on("bufferedamountlow", self._writable.set)
            channel.on("message", self._receive)
            self._writable.set()

    def _receive(self, message: str | bytes) -> None:
        if self._call:
            self._call.receive(message.encode() if isinstance(message, str) else message, self._sender)


def _read_offer(offer: str) -> tuple[SessionDescription, list[RTCIceCandidate]]:
    """Parses and checks an SDP offer. Returns it without its ICE candidates, and those apart."""
    if len(offer) > MAX_OFFER_BYTES:
        message = f"The offer is larger than the limit of {MAX_OFFER_BYTES:,} bytes."
        raise ApiError(message, "limit_exceeded", param="sdp")
    try:
        description = SessionDescription.parse(offer)
        for media in description.media:
            # Firefox puts an mDNS name in these, which aiortc cannot write out. ICE finds the real address.
            media.host, media.rtcp_host = "0.0.0.0", None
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
