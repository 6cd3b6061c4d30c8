"""Calls over WebRTC, and the backends that join them. Every packet stays on loopback."""

import asyncio
import re
import socket
from contextlib import ExitStack, contextmanager

import numpy as np
import openai
import pytest
from aioice import stun
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from gateway.config import IceServer, WebRtc
from gateway.config.keys import digest
from gateway.media.opus import OpusDecoder, OpusEncoder
from gateway.media.pcm import Resampler, from_pcm16, to_pcm16
from gateway.realtime.sideband import MAX_SIDEBANDS
from gateway.realtime.transports.ice import bind_address, may_probe
from gateway.realtime.transports.webrtc import WebRtcTransport
from tests.fakes import FAKES, WORD_S, pitch_hz
from tests.media import human
from tests.realtime.phone import RATE, WEATHER, Phone, message, socket_url, voice
from tests.realtime.referee import kinds, of, words_of
from tests.realtime.rtc import dial_webrtc, rtc_client
from tests.servers import RedisServer, free_port, launch, serve, wait_until

STORY = " ".join(f"word{number}" for number in range(100))


@pytest.fixture(scope="module")
def fleet():
    """Two API processes on one Redis. The first has a single UDP port."""
    port = free_port()
    config = f"""{FAKES}
    webrtc.timeout_s = 3
    keys.unused = {{ sha256 = "{digest("unused")}", tenant = "a", concurrency = 1 }}
    keys.colleague = {{ sha256 = "{digest("colleague")}", tenant = "a" }}
    keys.stranger = {{ sha256 = "{digest("stranger")}", tenant = "b" }}
    """
    with (
        RedisServer() as redis,
        launch("api", "--port=0", "--redis", redis.url, config=config) as other,
        serve("--redis", redis.url, config=f"{config}webrtc.ports = [{port}, {port}]") as host,
    ):
        host.udp_port, host.redis = port, redis
        yield host, other


@pytest.fixture
def host(fleet):
    yield fleet[0]
    wait_until(lambda: fleet[0].metric("gateway_live_calls") == 0)
    wait_until(lambda: is_free(fleet[0].udp_port))


def is_free(port):
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


@contextmanager
def sideband(server, call_id, key="unused"):
    options = {"proxy": None, "max_queue": None}
    with server.client_with(key).realtime.connect(call_id=call_id, websocket_connection_options=options) as joined:
        yield Phone(joined._connection)


def any_offer():
    with rtc_client() as client:
        return client.offer


def post_offer(server, offer, key="unused"):
    headers = {"authorization": f"Bearer {key}", "content-type": "application/sdp"}
    return server.http.post("/v1/realtime/calls", content=offer, headers=headers)


def test_a_spoken_turn_is_answered_on_the_media_track(fake):
    with dial_webrtc(fake, {"audio": {"input": {"transcription": {"prompt": "say:hello hello hello"}}}}) as phone:
        assert set(re.findall(r"a=candidate:\S+ 1 udp \d+ (\S+)", phone.answer)) == {"127.0.0.1"}
        phone.socket.say(voice())
        events = phone.until("output_audio_buffer.stopped")
        wait_until(lambda: np.count_nonzero(np.abs(from_pcm16(bytes(phone.socket.heard))) > 0.05) > WORD_S * RATE)
        heard = from_pcm16(bytes(phone.socket.heard))
    assert words_of(events) == "hello hello hello"
    assert [kind for kind in kinds(events) if "output_audio_buffer" in kind] == [
        "output_audio_buffer.started",
        "output_audio_buffer.stopped",
    ]
    assert not of(events, "output_audio.delta")
    assert np.abs(np.fft.rfft(heard)).argmax() * RATE / len(heard) == pytest.approx(pitch_hz("hello"), abs=10)


def test_human_speech_is_understood_though_a_twentieth_of_its_packets_are_lost(starter):
    heard = {"transcription": {"language": "en"}, "turn_detection": {"create_response": False}}
    with dial_webrtc(starter, {"audio": {"input": heard}}, loss=0.05) as phone:
        samples, text = next(clip for clip in human.sentences("en") if 2.5 < len(clip[0]) / 16_000 < 4)
        phone.socket.say(to_pcm16(Resampler(16_000, RATE).push(samples)))
        assert human.word_errors(text, phone.until("transcription.completed")[-1]["transcript"])[0] <= 1


def test_a_bare_offer_with_a_client_secret_gets_the_secrets_session(guarded):
    secret = guarded.client.realtime.client_secrets.create(session={"type": "realtime", "instructions": "Sell tea."})
    with rtc_client() as client:
        assert post_offer(guarded, client.offer, "wrong").status_code == 401
        reply = post_offer(guarded, client.offer, secret.value)
        assert (reply.status_code, reply.headers["content-type"]) == (201, "application/sdp")
        client.accept(reply.text)
        assert Phone(client).receive()["session"]["instructions"] == "Sell tea."
        with sideband(guarded, reply.headers["location"].rpartition("/")[2], secret.value) as refused:
            assert refused.receive()["error"]["code"] == "invalid_api_key"


@pytest.mark.parametrize("how", ["speech", "clear"])
def test_the_server_cuts_a_reply_that_has_been_written_but_not_played(fake, how):
    with dial_webrtc(fake, {"audio": {"input": {"turn_detection": {"create_response": False}}}}) as phone:
        item_id = phone.ask(STORY)[-1]["response"]["output"][0]["id"]
        wait_until(lambda: np.count_nonzero(np.abs(from_pcm16(bytes(phone.socket.heard))) > 0.05) > 2 * WORD_S * RATE)
        phone.socket.say(voice()) if how == "speech" else phone.send("output_audio_buffer.clear")
        events = phone.until("truncated")
        kept = phone.retrieve(item_id)["content"][0]["transcript"].split()
    assert len(of(events, "output_audio_buffer.cleared")) == 1
    assert 2 <= len(kept) < 100
    assert len(kept) == pytest.approx(events[-1]["audio_end_ms"] / 1000 / WORD_S, abs=1)


def test_a_backend_joins_through_another_process_answers_a_tool_call_and_hangs_up(fleet, host):
    other = fleet[1]
    with dial_webrtc(host) as phone, sideband(other, phone.call_id) as backend:
        assert backend.receive()["session"]["id"] == phone.first["session"]["id"]
        backend.update(tools=[WEATHER])
        phone.add(message("[call]"))
        phone.send("response.create")
        call = backend.until("response.done")[-1]["response"]["output"][0]
        backend.add({"type": "function_call_output", "call_id": call["call_id"], "output": "Sunny."})
        backend.send("response.create")
        assert words_of(phone.until("output_audio_buffer.stopped")) == "Sunny."

        with pytest.raises(openai.NotFoundError):
            other.client_with("stranger").realtime.calls.hangup(phone.call_id)
        with sideband(other, phone.call_id, "stranger") as refused:
            assert refused.receive()["error"]["code"] == "call_not_found"
        other.client.realtime.calls.hangup(phone.call_id)
        with pytest.raises(ConnectionClosed):
            backend.until("never")
        wait_until(lambda: phone.socket.state == "closed")


def test_a_call_without_a_data_channel_is_run_by_a_limited_number_of_sidebands(host):
    with dial_webrtc(host, channel=False) as phone, ExitStack() as stack:
        backends = [stack.enter_context(sideband(host, phone.call_id)) for _ in range(MAX_SIDEBANDS)]
        assert all(backend.receive()["type"] == "session.created" for backend in backends)
        with sideband(host, phone.call_id) as extra:
            assert extra.receive()["error"]["code"] == "limit_exceeded"
        backends[0].ask("Hello.")
        assert words_of(backends[1].until("output_audio_buffer.stopped")) == "Hello."


def test_a_call_holds_its_quota_and_port_until_its_peer_has_vanished(host):
    calls = host.metric("gateway_requests_total", endpoint="realtime")
    with dial_webrtc(host) as phone, rtc_client() as second:
        assert f" 127.0.0.1 {host.udp_port} typ host" in phone.answer
        assert "1 requests and calls at once" in post_offer(host, second.offer).json()["error"]["message"]
        assert "no free UDP port" in post_offer(host, second.offer, "colleague").json()["error"]["message"]
        assert host.metric("gateway_live_calls") == 1
        phone.socket.vanish()
        wait_until(lambda: host.metric("gateway_requests_total", endpoint="realtime") == calls + 1)
        # This peer never connects, which ends its call too.
        wait_until(lambda: post_offer(host, second.offer).status_code == 201)


def test_an_offer_does_not_make_the_server_send_to_an_address_that_is_not_allowed(fake):
    with socket.socket(type=socket.SOCK_DGRAM) as bystander, rtc_client() as client:
        bystander.bind(("127.0.0.1", 0))
        listed = f"a=candidate:1 1 udp 2130706432 127.0.0.1 {bystander.getsockname()[1]} typ host\r\n"
        client.accept(post_offer(fake, client.offer.replace("a=candidate", f"{listed}a=candidate")).text)
        assert Phone(client).receive()["type"] == "session.created"
        with pytest.raises(BlockingIOError):
            bystander.recv(1, socket.MSG_DONTWAIT)


@pytest.mark.parametrize(
    ("host", "allowed", "verdict"),
    [
        ("93.184.216.34", [], True),
        ("2606:2800:220:1::1", [], True),
        ("10.1.2.3", ["10.0.0.0/8"], True),
        *[(host, ["172.16.0.0/12"], False) for host in ("10.1.2.3", "127.0.0.1", "169.254.1.1", "100.64.0.1", "::1")],
        *[(host, [], False) for host in ("::ffff:10.0.0.1", "fe80::1", "224.0.0.251", "0.0.0.0", "a.local", "0x7f.1")],
    ],
)
def test_only_public_and_allowed_addresses_are_probed(host, allowed, verdict):
    assert may_probe(host, "0.0.0.0", allowed) == verdict
    assert may_probe(host, "127.0.0.1", allowed) == (verdict and bool(allowed))


def test_media_leaves_loopback_only_for_a_configured_public_address():
    assert bind_address("127.0.0.1", None) == bind_address("127.0.0.1", "127.0.0.1") == "127.0.0.1"
    assert bind_address("172.18.0.4", None) == "172.18.0.4"
    assert bind_address("127.0.0.1", "203.0.113.7") == bind_address("172.18.0.4", "127.0.0.1") == "0.0.0.0"


@pytest.mark.anyio
async def test_a_configured_stun_server_and_public_address_each_give_a_candidate():
    class Stun(asyncio.DatagramProtocol):
        def datagram_received(self, data, sender):
            reply = stun.Message(stun.Method.BINDING, stun.Class.RESPONSE, stun.parse_message(data).transaction_id)
            reply.attributes["XOR-MAPPED-ADDRESS"] = "127.0.0.3", 4000
            server.sendto(bytes(reply), sender)

    server, _ = await asyncio.get_running_loop().create_datagram_endpoint(Stun, ("127.0.0.1", 0))
    ice_server = IceServer(f"stun:127.0.0.1:{server.get_extra_info('sockname')[1]}")
    peer = WebRtcTransport(WebRtc(public_address="127.0.0.2", ice_servers=[ice_server]))
    answer = await peer.answer(await asyncio.to_thread(any_offer), "127.0.0.1")
    await peer.close()
    server.close()
    assert set(re.findall(r"(\S+) \d+ typ (\w+)", answer)) == {("127.0.0.2", "host"), ("127.0.0.3", "srflx")}


def test_a_bad_offer_is_told_its_fault(fake):
    offer = any_offer()
    faults = {
        "required": "",
        "session description": "v=0\r\nm=audio",
        "one audio section": "hello",
        "video": offer.replace("m=audio", "m=video"),
        "Opus": offer.replace("opus/", "other/"),
        "BUNDLE": offer.replace("a=group:BUNDLE", "a=group:LS"),
        "cannot be answered": re.sub(r"a=ice-(pwd|ufrag).*\n", "", offer),
        "limit": offer + "a=x\r\n" * 20_000,
    }
    for cause, bad in faults.items():
        reply = post_offer(fake, bad)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "sdp")
        assert cause in reply.json()["error"]["message"]
    with dial_webrtc(fake) as phone, pytest.raises(openai.BadRequestError, match="SIP"):
        fake.client.realtime.calls.reject(phone.call_id)


@pytest.mark.parametrize("path", ["/v1/nothing", "/v1/models"])
def test_a_websocket_to_an_unknown_path_gets_the_404_envelope(fake, path):
    with pytest.raises(InvalidStatus) as refused:
        connect(socket_url(fake) + path, proxy=None)
    assert refused.value.response.status_code == 404
    assert b'"code":"unknown_url"' in refused.value.response.body


def test_lost_packets_are_concealed_and_late_ones_dropped():
    tone, encoder, decoder = to_pcm16(np.sin(np.arange(RATE) / 10) / 3), OpusEncoder(), OpusDecoder()
    packets = [(65_520 + number, encoder.encode(tone[number * 960 :][:960])) for number in range(50)]
    packets.insert(32, packets.pop(30))
    heard = from_pcm16(b"".join(decoder.decode(number % 65_536, packet) for number, packet in packets))
    assert len(heard) == pytest.approx(48_000, abs=480)
    assert heard[30 * 960 : 31 * 960].std() > 0.1


def test_an_offer_with_any_one_line_missing_is_answered_or_told_its_fault(host):
    lines = any_offer().splitlines(keepends=True)
    for index, line in enumerate(lines):
        reply = post_offer(host, "".join(lines[:index] + lines[index + 1 :]), "colleague")
        assert reply.status_code in (201, 400), line
        if reply.status_code == 201:
            host.client.realtime.calls.hangup(reply.headers["location"].rpartition("/")[2])
        wait_until(lambda: is_free(host.udp_port))


def test_a_sideband_that_sends_while_redis_is_down_is_told_so_and_stays(fleet, host):
    with dial_webrtc(host) as phone, sideband(fleet[1], phone.call_id) as backend:
        backend.receive()
        host.redis.stop()
        try:
            assert backend.refused("session.update", session={})["code"] == "broker_unavailable"
        finally:
            host.redis.start()
        wait_until(lambda: all(api.http.get("/ready").status_code == 200 for api in fleet))
        assert backend.update(instructions="Back.")["instructions"] == "Back."
