"""SIP's corners, the call API, and what keeps a listener safe."""

import json
import random
import socket
import time

import numpy as np
import openai
import pytest

from gateway.media.dtmf import KEYS, KeypadDetector
from gateway.media.pcm import to_pcm16
from gateway.realtime.core.session import AudioFormat
from gateway.realtime.formats import OutputEncoder
from tests.fakes import FAKES
from tests.media import human
from tests.media.samples import hiss
from tests.phone.caller import caller, header, sip_port, udp_socket
from tests.realtime.phone import RATE, dial, quiet, voice
from tests.realtime.referee import of, words_of
from tests.realtime.room import keypad, music
from tests.realtime.test_webrtc import sideband
from tests.servers import free_port, launch, serve, wait_until


def mu_law(pcm):
    return OutputEncoder(AudioFormat("audio/pcmu")).push(pcm + quiet(0.1))


def say(phone, pcm):
    audio = mu_law(pcm)
    for start in range(0, len(audio), 160):
        phone.packet(audio[start : start + 160])
        time.sleep(0.002)


def is_silent(bound, seconds=0.3):
    """Whether no packet comes, once those that are waiting have been read."""
    bound.settimeout(seconds)
    try:
        for _ in range(200):
            bound.recv(2000)
    except TimeoutError:
        return True
    finally:
        bound.settimeout(30)
    return False


def accepted(office, app, phone, **session):
    phone.send("INVITE", phone.offer())
    call_id = app.incoming()[0].data.call_id
    office.client.realtime.calls.accept(call_id, type="realtime", **session)
    phone.acknowledge()
    return call_id


def test_a_repeated_invite_is_one_call_and_what_is_not_acknowledged_is_repeated(office, app):
    with caller(office) as phone:
        routes = "Record-Route: <sip:a.example;lr>\r\nRecord-Route: <sip:b.example;lr>\r\n"
        phone.send("INVITE", phone.offer(), extra=f'{routes}Authorization: Digest x\r\nX-Name: "<b>Ann</b>"\r\n')
        phone.sip.send(phone.last)
        incoming = app.incoming()[0].data
        office.client.realtime.calls.accept(incoming.call_id, type="realtime")
        assert routes in phone.final()
        phone.acknowledge()
        headers = {each.name.lower(): each.value for each in incoming.sip_headers}
        assert headers["x-name"] == '"<b>Ann</b>"' and "authorization" not in headers
        office.client.realtime.calls.hangup(incoming.call_id)
        bye = phone.until("BYE")
        assert phone.until("BYE") == bye and header(bye, "Route") == "<sip:a.example;lr>"
        phone.reply(bye)
    assert app.events["/incoming"].empty()


def test_hold_stops_the_audio_and_an_offer_may_come_late(shop):
    with caller(shop) as phone:
        phone.send("INVITE")
        assert "PCMA/8000" in phone.acknowledge(phone.offer("8 0"))
        assert phone.rtp.recv(2000)[1] == 8
        wait_until(lambda: phone.packet(b"\xff" * 160) or phone.rtp.recv(2000)[1] == 0)
        assert "a=recvonly" in phone.invite(phone.offer("8", "sendonly")) and is_silent(phone.rtp)
        assert phone.invite(phone.offer("18")).startswith("SIP/2.0 488")
        assert "a=sendrecv" in phone.invite(phone.offer("0")) and phone.rtp.recv(2000)[1] == 0


@pytest.mark.parametrize("says_so", [True, False], ids=["re-INVITE", "a NAT's new port"])
def test_audio_follows_a_caller_to_another_port(shop, says_so):
    with caller(shop) as phone, udp_socket("127.0.0.1") as new:
        phone.invite()
        if says_so:
            phone.invite(phone.offer(address=new.getsockname()))
        phone.packet(b"\xff" * 160)
        phone.rtp.recv(2000)
        phone.rtp = new
        wait_until(lambda: phone.packet(b"\xff" * 160) or not is_silent(new, 0.1))


def test_an_answer_that_is_never_confirmed_ends_the_call(office, app):
    with caller(office) as phone:
        phone.send("INVITE", phone.offer())
        office.client.realtime.calls.accept(app.incoming()[0].data.call_id, type="realtime")
        while (request := phone.until("OPTIONS|BYE")).startswith("OPTIONS"):
            phone.reply(request)
        phone.reply(request)
    assert "sip.public_address" in office.log()


def test_the_report_has_the_callers_last_words_and_only_the_words_that_they_heard(office, app):
    heard = {
        "transcription": {"prompt": "say:Last words."},
        "turn_detection": {"type": "server_vad", "interrupt_response": False},
    }
    with caller(office) as phone:
        call_id = accepted(office, app, phone, audio={"input": heard})
        with sideband(office, call_id) as backend:
            backend.ask("One two. " + "And more. " * 30)
            say(phone, voice()[: 2 * RATE])
            backend.until("speech_started")
            phone.send("INFO", "5", "application/dtmf")
            backend.until("dtmf_event_received")
    _, reply, *last = (each["text"] for each in app.ended(call_id)["transcript"])
    assert len(reply.split()) < 60 and last == ["Last words.", "I pressed these keys: 5"]


@pytest.mark.parametrize(("how", "status"), [("reject", 486), ("cancel", 487), ("fail", 503), ("ignore", 480)])
def test_a_call_that_is_not_accepted_gets_a_proper_refusal(office, app, how, status):
    with caller(office) as phone:
        phone.send("INVITE", phone.offer(), extra=f"X-App: {how}\r\n")
        call_id = app.incoming()[0].data.call_id
        if how == "reject":
            with pytest.raises(openai.NotFoundError):
                office.other.client_with("stranger").realtime.calls.reject(call_id)
            with pytest.raises(openai.NotFoundError, match="nobody"):
                office.other.client.realtime.calls.accept(call_id, type="realtime", model="nobody")
            office.other.client.realtime.calls.reject(call_id, status_code=486)
        elif how == "cancel":
            phone.send("CANCEL")
        assert phone.until(r"SIP/2.0 [3-6]").startswith(f"SIP/2.0 {status}")
        with pytest.raises((openai.NotFoundError, openai.ConflictError)):
            office.client.realtime.calls.accept(call_id, type="realtime")


def test_the_live_api_accepts_hears_keys_and_transfers(office, app):
    with caller(office) as phone:
        phone.send("INVITE", phone.offer())
        realtime, live = app.incoming()
        sessions, session_id = office.other.client.live.sessions, live.data.session_id
        sessions.accept(session_id, session={"type": "live", "model": "gpt-live-1.1"})
        phone.acknowledge()
        with pytest.raises(openai.ConflictError):
            office.client.realtime.calls.accept(realtime.data.call_id, type="realtime")
        sidebands = office.other.client.live.sideband
        with sidebands.connect(session_id=session_id, websocket_connection_options={"proxy": None}) as joined:
            events = (json.loads(message) for message in joined._connection)
            assert next(events)["session"]["id"] == session_id
            phone.send("INFO", "Signal=11\r\nDuration=160\r\n", "application/dtmf-relay")
            assert next(event for event in events if "dtmf" in event["type"])["event"] == "#"
        with pytest.raises(openai.BadRequestError, match="target_uri"):
            sessions.refer(session_id, target_uri="sip:a@b>\r\nX-Evil: 1")
        sessions.refer(session_id, target_uri="tel:+14155550123")
        phone.reply(refer := phone.until("REFER"), "202 Accepted")
        phone.send("NOTIFY", "SIP/2.0 200 OK\r\n", "message/sipfrag", "Event: refer\r\n")
        phone.reply(phone.until("BYE"))
    assert header(refer, "Refer-To") == "<tel:+14155550123>" and app.ended(session_id)["reason"] == "transferred"


def test_a_transfer_that_fails_is_told_to_the_caller(shop, app):
    with caller(shop) as phone:
        phone.invite()
        say(phone, voice() + quiet(1))
        phone.reply(phone.until("REFER"), "403 Forbidden")
        is_silent(phone.rtp, 0.001)
        wait_until(lambda: len(set(phone.rtp.recv(2000)[12:])) > 5)
    while not (ended := app.ended())["tool_calls"]:
        pass
    assert "failed" in ended["tool_calls"][0]["output"] and ended["reason"] == "remote_hangup"


def test_the_model_hangs_up():
    session = 'transfers = {}\naudio.input.transcription.prompt = "say:Bye [call]"'
    with (
        serve(config=f'{FAKES}\nsip.listen = "127.0.0.1:{free_port()}"\n[sip.session]\n{session}') as server,
        caller(server) as phone,
    ):
        phone.invite()
        say(phone, voice() + quiet(1))
        phone.reply(phone.until("BYE"))
        wait_until(lambda: server.metric("gateway_live_calls") == 0)


def test_keys_come_as_events_as_info_and_as_tones_and_one_press_counts_once(office, app):
    with caller(office) as phone, sideband(office, accepted(office, app, phone)) as backend:
        backend.receive()
        for flags in (10, 10, 138, 138):
            phone.packet(bytes([1, flags, 0, 160]), 101, timestamp=9000)
        say(phone, to_pcm16(keypad("122", RATE)))
        events = [event for _ in range(3) for event in backend.until("dtmf_event_received")]
        phone.send("INFO", "#", "application/dtmf")
        events += backend.until("response.done")
    assert words_of(events).endswith(": 1 2 2 #") and not of(events, "speech_started")


def test_tones_over_a_websocket_are_keys_too(fake):
    with dial(fake) as phone:
        phone.listen(format={"type": "audio/pcma"})
        phone.play(OutputEncoder(AudioFormat("audio/pcma")).push(to_pcm16(keypad("42", RATE)) + quiet(0.5)))
        assert words_of(phone.until("response.done")).endswith(": 4 2")


@pytest.mark.parametrize("seed", range(5))
def test_every_short_key_is_heard_in_noise_however_the_audio_is_divided(seed):
    rng, tones, detector = random.Random(seed), keypad(KEYS, tone_s=0.045), KeypadDetector(16_000)
    noisy = tones * rng.uniform(0.2, 1) + hiss(len(tones) / 16_000, -45, seed=seed)
    assert "".join(map(detector.push, np.split(noisy, sorted(rng.sample(range(len(noisy)), 40))))) == KEYS


def test_speech_and_music_press_no_key():
    sounds = [human.monologue(language, 30)[0] for language in ("en", "fr", "it", "ru")] + [music(30)]
    assert [KeypadDetector(16_000).push(sound) for sound in sounds] == [""] * 5


def test_a_caller_who_vanishes_loses_the_call_but_a_silent_one_does_not(office, app):
    with caller(office) as phone:
        call_id = accepted(office, app, phone)
        phone.reply(first := phone.until("OPTIONS"))
        while header(phone.until("OPTIONS"), "CSeq") == header(first, "CSeq"):
            pass
        assert app.ended(call_id)["reason"] == "connection_lost"


def test_nothing_is_read_from_or_sent_to_an_address_that_is_not_allowed(office, app):
    with caller(office, host="127.0.0.9") as outsider, udp_socket("127.0.0.9") as bystander, caller(office) as phone:
        outsider.send("OPTIONS")
        with socket.create_connection(("127.0.0.1", sip_port(office)), 30, ("127.0.0.9", 0)) as stream:
            assert stream.recv(1) == b""
        phone.send("INVITE", phone.offer(address=bystander.getsockname()))
        office.client.realtime.calls.accept(app.incoming()[0].data.call_id, type="realtime")
        phone.acknowledge()
        bystander.sendto(b"\x80" + bytes(171), phone.media_address)
        phone.packet(b"\xff" * 160)
        assert phone.rtp.recv(2000)
        for bound in (outsider.sip, bystander):
            bound.settimeout(0.1)
            with pytest.raises(TimeoutError):
                bound.recv(1)


def test_malformed_messages_hurt_no_call(shop):
    rng = random.Random(0)
    with caller(shop) as phone, caller(shop) as other:
        phone.invite()
        other.send("INVITE", other.offer("18"))
        assert other.final().startswith("SIP/2.0 488")
        for _ in range(300):
            spoiled, at = bytearray(other.last), rng.randrange(len(other.last))
            spoiled[at : at + rng.choice([1, 5, 200])] = rng.choice([b"", b"\r\n", b"\xff", b"-1", b":", b"9" * 30])
            other.sip.send(bytes(spoiled).replace(other.id.encode(), rng.randbytes(4).hex().encode()))
            phone.rtp.sendto(
                rng.choice([b"\x80\x00", b"\x90\x65", b""]) + rng.randbytes(rng.randrange(40)), phone.media_address
            )
            time.sleep(0.002)
        phone.send("OPTIONS")
        assert phone.final().startswith("SIP/2.0 200") and not is_silent(phone.rtp, 5)
    assert "Traceback" not in shop.log()


@pytest.mark.parametrize(
    ("table", "named"),
    [
        ('webhook_url = "http://127.0.0.1:9"', "GATEWAY_WEBHOOK_SECRET"),
        ('session.greting = "Hi"', "greting"),
        ('session.transfers.desk = "0123"', "transfers"),
    ],
)
def test_a_bad_table_stops_the_start_and_is_named(redis_server, table, named):
    config = f'{FAKES}[sip]\nlisten = "127.0.0.1:{free_port()}"\n{table}'
    with launch("api", "--port=0", "--redis", redis_server.url, config=config) as api:
        assert api.process.wait(60) == 1 and named in api.log() and "Traceback" not in api.log()
