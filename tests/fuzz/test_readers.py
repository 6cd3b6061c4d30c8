"""The readers of offers and of a model's text, called directly. An offer is only parsed, so nothing is sent."""

from contextlib import suppress

from gateway.errors import ApiError
from gateway.realtime.transports.webrtc import _read_offer
from gateway.runners.chat.scanner import Scanner
from tests.fuzz.inputs import damaged, fuzzed

OFFER = """v=0
o=- 1 1 IN IP4 127.0.0.1
s=-
t=0 0
a=group:BUNDLE 0 1
m=audio 9 UDP/TLS/RTP/SAVPF 96
c=IN IP4 127.0.0.1
a=mid:0
a=rtpmap:96 opus/48000/2
a=fmtp:96 minptime=10
a=candidate:1 1 udp 2130706431 127.0.0.1 9 typ host
a=ice-ufrag:abcd
a=ice-pwd:abcdefghijklmnopqrstuv
a=fingerprint:sha-256 AA:BB
a=setup:actpass
m=application 9 UDP/DTLS/SCTP webrtc-datachannel
a=mid:1
a=sctp-port:5000
a=setup:actpass""".splitlines()


def test_the_offer_that_is_damaged_is_a_good_one():
    assert len(_read_offer("\r\n".join(OFFER))[1]) == 1


@fuzzed(400)
def test_an_offer_is_read_or_refused(rng):
    lines = [line for line in OFFER for _ in range(rng.choice([1] * 30 + [0, 2]))]
    lines.insert(rng.randrange(len(lines)), lines.pop(rng.randrange(len(lines))))
    lines = [damaged(rng, line.encode()).decode(errors="replace") if rng.random() < 0.05 else line for line in lines]
    with suppress(ApiError):
        description, candidates = _read_offer("\r\n".join(lines))
        assert all(each.component == 1 for each in candidates) and "a=candidate" not in str(description)


@fuzzed(400)
def test_a_scanner_finds_the_same_string_however_the_text_is_divided(rng):
    def text(most):
        return "".join(rng.choices("<a>", k=rng.randint(1, most)))

    wanted, pieces, scanner, before = [text(4), text(4)], [text(3) for _ in range(6)], Scanner(), ""
    whole = Scanner().feed("".join(pieces), wanted, last=True)
    for count, piece in enumerate(pieces, 1):
        passed, found, _ = scanner.feed(piece, wanted, last=count == len(pieces))
        before += passed
        if found:
            break
    assert (before, found) == whole[:2]
