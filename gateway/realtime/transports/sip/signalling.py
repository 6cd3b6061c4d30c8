"""SIP for calls that come in (RFC 3261): what each request means, and how it is answered.

aiosipua parses and writes the messages. Its own user agent is not used: it takes a repeated INVITE for a second call,
never repeats a BYE, drops Record-Route from its answers, and has no INFO.
"""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress

from aiosipua import SipRequest, SipResponse, create_dialog_from_request

from gateway.realtime.core.commands import EndReason
from gateway.realtime.transports.sip.network import PATIENCE_S, Peer, Transactions, host_port

_ALLOWED = "INVITE, ACK, BYE, CANCEL, OPTIONS, INFO, NOTIFY, UPDATE"
_SDP = "application/sdp"
_REASONS = {
    100: "Trying",
    180: "Ringing",
    200: "OK",
    400: "Bad Request",
    403: "Forbidden",
    404: "Not Found",
    405: "Method Not Allowed",
    420: "Bad Extension",
    480: "Temporarily Unavailable",
    481: "Call Does Not Exist",
    486: "Busy Here",
    487: "Request Terminated",
    488: "Not Acceptable Here",
    500: "Server Internal Error",
    503: "Service Unavailable",
}
_INFO_KEY = re.compile(r"(?:\A|signal\s*=\s*)(1[0-5]|[\d*#A-D])\s*$", re.IGNORECASE | re.MULTILINE)
EVENT_KEYS = "0123456789*#ABCD"
"""The keypad's keys, by their numbers in RFC 4733."""


class Leg:
    """One call's signalling, from its INVITE to its end."""

    def __init__(self, transactions: Transactions, invite: SipRequest, peer: Peer) -> None:
        self.peer, self.offer = peer, _sdp_of(invite)
        self.headers = [(name, value) for name, values in invite.headers.items() for value in values]
        self.ended: asyncio.Future[EndReason] = asyncio.get_running_loop().create_future()
        self.is_confirmed = False
        self.is_transferring = False
        """Whether the other side has agreed to a transfer, which has not failed since."""
        self.on_offer: Callable[[str | None], str]
        """Gives the answer to an offer, or an offer if there is none. Raises `ValueError`."""
        self.on_answer: Callable[[str], None]
        self.on_key: Callable[[str], None] = lambda _: None
        self._transactions, self._invite, self._is_answered = transactions, invite, False
        self._dialog = create_dialog_from_request(invite)
        self._dialog.route_set = list(invite.headers.get("record-route"))
        self._transfer: asyncio.Future[bool] | None = None

    def ring(self) -> None:
        self._respond(self._invite, 180)

    def accept(self, sdp: str) -> None:
        self._is_answered = True
        self._respond(self._invite, 200, sdp)

    def reject(self, status: int) -> None:
        """Refuses the call, unless it has been answered or has ended."""
        if not self._is_answered and not self.ended.done():
            self._respond(self._invite, status)
            self._end("close_requested")

    async def hang_up(self) -> None:
        if self._is_answered and not self.ended.done():
            self._end("close_requested")
            await self._ask("BYE")

    async def is_there(self) -> bool:
        """Asks the other side whether it still has the call."""
        return await self._ask("OPTIONS") not in (408, 481)

    async def transfer(self, target: str) -> bool:
        """Asks the other side to call `target` in our place (RFC 3515). Returns whether that call was answered."""
        self._transfer = outcome = asyncio.get_running_loop().create_future()
        if await self._ask("REFER", {"Refer-To": f"<{target}>"}) >= 300:
            return False
        self.is_transferring = True
        # Many trunks report a success only by hanging up.
        await asyncio.wait([outcome, self.ended], timeout=2 * PATIENCE_S, return_when=asyncio.FIRST_COMPLETED)
        self.is_transferring = outcome.result() if outcome.done() else self.ended.done()
        return self.is_transferring

    def owns(self, request: SipRequest) -> bool:
        """Whether the request's tags are those of this call's dialog."""
        tags = [address.tag if address else None for address in (request.from_addr, request.to_addr)]
        is_ours = tags[1] == self._dialog.local_tag or request.method == "CANCEL"
        return is_ours and (tags[0] or "") == self._dialog.remote_tag

    def handle(self, request: SipRequest, peer: Peer) -> None:
        """Takes a later request of this call."""
        self.peer, status, sdp = peer, 200, None
        match request.method:
            case "ACK":
                self.is_confirmed = self._is_answered
                if self._is_answered and (answer := _sdp_of(request)):
                    with suppress(ValueError):
                        self.on_answer(answer)
                return
            case "INVITE" | "UPDATE" if not self._is_answered:
                status = 500
            case "INVITE" | "UPDATE" if request.method == "INVITE" or _sdp_of(request):
                try:
                    sdp = self.on_offer(_sdp_of(request))
                except ValueError:
                    status = 488
            case "INFO" if "dtmf" in (request.content_type or "") and (key := _INFO_KEY.search(request.text)):
                self.on_key(EVENT_KEYS[int(key[1])] if key[1].isdecimal() else key[1].upper())
            case "NOTIFY" if self._transfer and (final := re.match(r"SIP/2\.0 ([2-6])", request.text)):
                if not self._transfer.done():
                    self._transfer.set_result(final[1] == "2")
        self._respond(request, status, sdp)
        if request.method in ("CANCEL", "BYE") and not self._is_answered and not self.ended.done():
            self._respond(self._invite, 487)
            self._end("remote_hangup")
        elif request.method == "BYE":
            self._end("remote_hangup")

    def _end(self, reason: EndReason) -> None:
        if not self.ended.done():
            self.ended.set_result(reason)

    def _respond(self, request: SipRequest, status: int, sdp: str | None = None) -> None:
        response = _response(request, status, self._dialog.local_tag)
        if request.method in ("INVITE", "UPDATE") and status < 300:
            response.set_header("Contact", self._contact)
            for route in request.headers.get("record-route"):
                response.add_header("Record-Route", route)
        if sdp:
            response.text, response.content_type = sdp, _SDP
        self._transactions.respond(request, response, self.peer)

    async def _ask(self, method: str, headers: dict[str, str] | None = None) -> int:
        """Sends a request within the call, and returns the status of its answer."""
        host, port = self.peer.own_address
        request = self._dialog.create_request(method, via_host=host, via_port=port, via_transport=self.peer.protocol)
        for name, value in {"Contact": self._contact, **(headers or {})}.items():
            request.set_header(name, value)
        return await self._transactions.ask(request, self.peer)

    @property
    def _contact(self) -> str:
        return f"<sip:{host_port(*self.peer.own_address)};transport={self.peer.protocol.lower()}>"


class UserAgent:
    """Gives each new call to `on_call`, and each later request to its call."""

    def __init__(self, on_call: Callable[[Leg], None]) -> None:
        self.transactions = Transactions(self._handle)
        self._on_call = on_call
        self._legs: dict[str | None, Leg] = {}

    def _handle(self, request: SipRequest, peer: Peer) -> None:
        """Passes a request to its call, starts a call for a new INVITE, and answers anything else."""
        leg, is_new = self._legs.get(request.call_id), not (request.to_addr and request.to_addr.tag)
        if request.method not in _ALLOWED.split(", "):
            status = 405
        elif leg and leg.owns(request):
            return leg.handle(request, peer)
        elif request.method == "ACK":
            return None
        elif request.method == "INVITE" and is_new and request.get_header("require"):
            status = 420
        elif request.method == "INVITE" and is_new and not leg:
            leg = self._legs[request.call_id] = Leg(self.transactions, request, peer)
            leg.ended.add_done_callback(lambda _: self._legs.pop(request.call_id))
            self.transactions.respond(request, _response(request, 100), peer)
            return self._on_call(leg)
        else:
            status = 200 if request.method == "OPTIONS" and is_new else 481
        return self.transactions.respond(request, _response(request, status, "none"), peer)


def _response(request: SipRequest, status: int, tag: str | None = None) -> SipResponse:
    """A response with the request's headers, and `tag` on its To if that has none."""
    response = SipResponse(status_code=status, reason_phrase=_REASONS.get(status, "Declined"))
    for name in ("Via", "From", "To", "Call-ID", "CSeq"):
        for value in request.headers.get(name):
            is_untagged = name == "To" and tag and not (request.to_addr and request.to_addr.tag)
            response.add_header(name, f"{value};tag={tag}" if is_untagged else value)
    response.set_header("Allow", _ALLOWED)
    if status == 420:
        response.set_header("Unsupported", ", ".join(request.headers.get("require")))
    return response


def _sdp_of(request: SipRequest) -> str | None:
    """A request's session description, alone or as one part of several."""
    found = re.search(r"^v=0\s.*?(?=^--|\Z)", request.body.decode(errors="replace"), re.MULTILINE | re.DOTALL)
    return found[0] if found and "dtmf" not in (request.content_type or "") else None
