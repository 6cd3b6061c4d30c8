"""A telephone call's transport: its audio over RTP, as agreed in SDP (RFC 3264)."""

import asyncio
import logging
import random
import time
from contextlib import suppress
from functools import partial
from ipaddress import ip_address
from typing import Any

from aiortc.rtp import RtpPacket, is_rtcp
from aiosipua import parse_sdp

from gateway.config.phone import Sip
from gateway.errors import ApiError
from gateway.realtime.call import Call
from gateway.realtime.core.commands import EndReason
from gateway.realtime.transports.sip.codecs import CODECS, Codec
from gateway.realtime.transports.sip.network import PATIENCE_S
from gateway.realtime.transports.sip.signalling import EVENT_KEYS, Leg

_PACKET_MS = 20
# Voice detection waits for 32 ms of audio anyway, and two packets at once cost little more than one.
_BATCH_S = 0.035
_ANSWERS = {"sendrecv": "sendrecv", "sendonly": "recvonly", "recvonly": "sendonly", "inactive": "inactive"}
_OFFERED = {9: "G722/8000", 0: "PCMU/8000", 8: "PCMA/8000", 101: "telephone-event/8000"}
# Audio may move to another port of the caller's once its last one has been quiet this long.
_LATCH_S = 1

logger = logging.getLogger(__name__)


class SipTransport(asyncio.DatagramProtocol):
    """A telephone call's audio, over RTP. It carries no messages, so the call's events reach only its sidebands."""

    frame_ms: int | None = _PACKET_MS

    def __init__(self, leg: Leg, settings: Sip) -> None:
        self._leg, self._settings = leg, settings
        leg.on_offer, leg.on_answer = self.describe, partial(self._negotiate, is_answer=True)
        self._socket: asyncio.DatagramTransport | None = None
        self._call: Call | None = None
        self._codec: Codec | None = None
        self._codec_name, self._key_type, self._key_timestamp = "", -1, -1
        self._codec_names: dict[int, str] = {}
        """Those that the caller may send, by payload type."""
        self._described: tuple[Any, ...] = ("", 0)
        """Where the caller says that its audio is. A NAT changes that, so `_target` follows its packets."""
        self._target = self._described
        self._sources: set[str] = set()
        self._is_latched = self._is_held = False
        self._heard, self._heard_at = b"", 0.0
        numbers = random.SystemRandom().getrandbits
        self._packet = RtpPacket(sequence_number=numbers(15), timestamp=numbers(31), ssrc=numbers(32))
        self._sdp_id, self._sdp_version, self._sdp = numbers(31), 0, ""

    @property
    def is_ready(self) -> bool:
        return self._leg.is_confirmed and not self._is_held and self._codec is not None

    async def bind(self) -> None:
        """Opens the call's socket. Its port is even, as RTP's should be."""
        first, last = self._settings.ports or (16384, 32767)
        ports = range(first + first % 2, last + 1, 2)
        for port in random.sample(ports, min(len(ports), 2000)):
            with suppress(OSError):
                address = self._settings.address[0], port
                self._socket, _ = await asyncio.get_running_loop().create_datagram_endpoint(lambda: self, address)
                return
        raise ApiError("No port of `sip.ports` is free for another call.", "rate_limit_exceeded", status=429)

    def describe(self, offer: str | None) -> str:
        """The answer to an offer, or our own offer if there is none. Raises `ValueError` if it cannot be served."""
        assert self._socket
        port, host = self._socket.get_extra_info("sockname")[1], self._leg.peer.own_address[0]
        sections = self._negotiate(offer) if offer else [_audio_section(_OFFERED, "sendrecv")]
        address = f"IN IP{ip_address(host).version} {host}"
        sdp = "\r\n".join([f"s=-\r\nc={address}\r\nt=0 0", *sections, ""]).replace("m=audio PORT", f"m=audio {port}")
        self._sdp_version, self._sdp = self._sdp_version + (sdp != self._sdp), sdp
        return f"v=0\r\no=- {self._sdp_id} {self._sdp_version} {address}\r\n{sdp}"

    async def run(self, call: Call) -> EndReason:
        """Lasts until the caller hangs up, or sends no audio and does not answer when asked whether it is there."""
        self._call, self._heard_at, timeout_s = call, time.monotonic(), self._settings.timeout_s
        confirm_by = self._heard_at + min(2 * timeout_s, PATIENCE_S)
        self._leg.on_key = lambda key: call.press(key, "info")
        while not (await asyncio.wait([self._leg.ended], timeout=timeout_s / 3))[0]:
            if not self._leg.is_confirmed and time.monotonic() > confirm_by:
                logger.warning("A SIP caller never confirmed our answer. Behind a NAT, check `sip.public_address`.")
                return "connection_lost"
            if time.monotonic() - self._heard_at > timeout_s:
                with suppress(TimeoutError):
                    if await asyncio.wait_for(self._leg.is_there(), min(timeout_s, PATIENCE_S)):
                        self._heard_at = time.monotonic()
                        continue
                if not self._leg.ended.done():
                    return "connection_lost"
        return "transferred" if self._leg.is_transferring else self._leg.ended.result()

    async def transmit(self, message: bytes) -> None: ...

    def play(self, pcm: bytes) -> None:
        if self._socket and self._codec:
            packet, packet.payload = self._packet, self._codec.encode(pcm)
            self._socket.sendto(packet.serialize(), self._target)
            packet.sequence_number = (packet.sequence_number + 1) % (1 << 16)
            packet.timestamp = (packet.timestamp + self._codec.clock_rate * _PACKET_MS // 1000) % (1 << 32)

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._call = None

    def datagram_received(self, data: bytes, source: tuple[Any, ...]) -> None:
        """Takes the caller's packets. The first one shows where it really is, behind any NAT."""
        may_move = not self._is_latched or time.monotonic() - self._heard_at > _LATCH_S
        is_caller = source[:2] in (self._target[:2], self._described) or (may_move and source[0] in self._sources)
        if not (is_caller and self._call and self._codec) or is_rtcp(data):
            return
        try:
            packet = RtpPacket.parse(data)
        except ValueError:
            return
        self._target, self._is_latched, self._heard_at = source, True, time.monotonic()
        if packet.payload_type in self._codec_names and not self._is_held:
            self._use_codec(packet.payload_type)
            self._heard += self._codec.decode(packet.sequence_number, packet.payload)
            if self._codec.format.seconds(self._heard) >= _BATCH_S:
                self._call.receive(self._heard, self._codec.format)
                self._heard = b""
        elif packet.payload_type == self._key_type and packet.timestamp != self._key_timestamp and packet.payload:
            # All the packets of one press have the same timestamp.
            self._key_timestamp = packet.timestamp
            if packet.payload[0] < len(EVENT_KEYS):
                self._call.press(EVENT_KEYS[packet.payload[0]], "event")

    def _use_codec(self, payload_type: int) -> None:
        """Switches to the codec of that payload type, for both directions."""
        self._packet.payload_type, name = payload_type, self._codec_names[payload_type]
        if name != self._codec_name:
            self._codec_name, self._codec, self._heard = name, CODECS[name](), b""

    def _negotiate(self, sdp: str, *, is_answer: bool = False) -> Any:
        """Takes the codec, address and hold state from the other side's SDP. Returns the sections that answer it."""
        parsed = parse_sdp(sdp)
        audio = next((each for each in parsed.media if (each.media, each.proto) == ("audio", "RTP/AVP")), None)
        offered = {
            f"{each.encoding_name}/{each.clock_rate}".lower(): each.payload_type
            for each in (audio.codecs if audio else [])
        }
        # We choose among an offer's codecs. An answer lists its own choice first, and may send any of the others.
        names = [each for each in (offered if is_answer else (self._codec_name, *CODECS)) if each in CODECS]
        name = next((name for name in names if name in offered), None)
        if (
            not audio
            or not name
            or not 0 <= audio.port < 1 << 16
            or not all(0 <= each < 128 for each in offered.values())
        ):
            raise ValueError("The offer has no plain RTP audio in Opus, G.722, PCMU or PCMA.")
        self._codec_names = {offered[each]: each for each in (names if is_answer else [name])}
        self._use_codec(offered[name])
        assert self._codec
        keys = f"telephone-event/{self._codec.clock_rate}"
        keys = keys if keys in offered else "telephone-event/8000"
        self._key_type = offered.get(keys, -1)

        host = connection.address if (connection := audio.connection or parsed.connection) else ""
        self._is_held = audio.direction in ("sendonly", "inactive") or host == "0.0.0.0" or not audio.port
        # An address that is not allowed is most often a private one behind a NAT. It is never sent to.
        host = host if self._allows(host) else self._leg.peer.host
        self._target = self._described = host, audio.port
        self._sources, self._is_latched = {host, self._leg.peer.host}, False

        types = {offered[name]: "opus/48000/2" if name == "opus/48000" else name.upper()}
        types |= {self._key_type: keys} if keys in offered else {}
        refused = "m={0.media} 0 {0.proto} {1}".format
        own = _audio_section(types, _ANSWERS[audio.direction])
        return [own if each is audio else refused(each, " ".join(each.formats)) for each in parsed.media]

    def _allows(self, host: str) -> bool:
        """Whether audio may be sent to that address."""
        with suppress(ValueError):
            return self._settings.admits(host) and not ip_address(host).is_multicast
        return False


def _audio_section(types: dict[int, str], direction: str) -> str:
    """The SDP section for audio in those payload types. The caller fills in its PORT."""
    lines = [
        f"m=audio PORT RTP/AVP {' '.join(map(str, types))}",
        *(f"a=rtpmap:{n} {name}" for n, name in types.items()),
    ]
    lines += [f"a=fmtp:{number} 0-15" for number, name in types.items() if name.startswith("telephone-event")]
    return "\r\n".join([*lines, f"a=ptime:{_PACKET_MS}", f"a={direction}"])
