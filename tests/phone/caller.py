"""A telephone that is worked by hand, message by message, for what a softphone will not do."""

import re
import secrets
import socket
import struct
from contextlib import contextmanager


def sip_port(server):
    return int(server.wait_for_log(r"Answering SIP calls on \S+:(\d+)")[1])


def header(message, name):
    return re.search(rf"^{name}: (.*)\r$", message, re.MULTILINE | re.IGNORECASE)[1]


def udp_socket(host):
    bound = socket.socket(type=socket.SOCK_DGRAM)
    bound.bind((host, 0))
    bound.settimeout(30)
    return bound


class Caller:
    def __init__(self, port, host="127.0.0.1"):
        self.sip, self.rtp, self.id = udp_socket(host), udp_socket(host), secrets.token_hex(8)
        self.sip.connect(("127.0.0.1", port))
        self.to, self.number, self.sequence = "<sip:shop@127.0.0.1>", 0, 0

    def offer(self, types="0 101", direction="sendrecv", address=None):
        host, port = address or self.rtp.getsockname()
        media = f"m=audio {port} RTP/AVP {types}\r\na=rtpmap:101 telephone-event/8000\r\na={direction}\r\n"
        return f"v=0\r\no=- 1 1 IN IP4 {host}\r\ns=-\r\nc=IN IP4 {host}\r\nt=0 0\r\n{media}"

    def send(self, method, body="", kind="application/sdp", extra=""):
        if method not in ("ACK", "CANCEL"):
            self.number += 1
        me = "{}:{}".format(*self.sip.getsockname())
        self.last = (
            f"{method} sip:shop@127.0.0.1 SIP/2.0\r\nVia: SIP/2.0/UDP {me};branch=z9hG4bK{self.id}{self.number}\r\n"
            f"From: <sip:ann@{me}>;tag=1\r\nTo: {self.to}\r\nCall-ID: {self.id}\r\nCSeq: {self.number} {method}\r\n"
            f"Contact: <sip:ann@{me}>\r\n{extra}Content-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        ).encode()
        self.sip.send(self.last)

    def until(self, start):
        """The next message whose first line matches."""
        while not re.match(start, message := self.sip.recv(65536).decode()):
            pass
        return message

    def final(self):
        while header(message := self.until(r"SIP/2.0 [2-6]"), "CSeq").split()[0] != str(self.number):
            pass
        return message

    def invite(self, offer=None, **options):
        self.send("INVITE", self.offer() if offer is None else offer, **options)
        return self.acknowledge()

    def acknowledge(self, body=""):
        answer = self.final()
        self.to = header(answer, "To")
        if port := re.search(r"m=audio (\d+)", answer):
            self.media_address = "127.0.0.1", int(port[1])
        self.send("ACK", body)
        return answer

    def reply(self, request, status="200 OK"):
        copied = "".join(f"{name}: {header(request, name)}\r\n" for name in ("Via", "From", "To", "Call-ID", "CSeq"))
        self.sip.send(f"SIP/2.0 {status}\r\n{copied}Content-Length: 0\r\n\r\n".encode())

    def packet(self, payload, payload_type=0, timestamp=None):
        self.sequence += 1
        head = struct.pack("!BBHII", 0x80, payload_type, self.sequence % 65536, timestamp or 160 * self.sequence, 7)
        self.rtp.sendto(head + payload, self.media_address)


@contextmanager
def caller(server, **options):
    phone = Caller(sip_port(server), **options)
    with phone.sip, phone.rtp:
        try:
            yield phone
        finally:
            phone.send("BYE")
