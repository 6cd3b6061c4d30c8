"""Calls from real telephones: Debian's baresip and SIPp."""

import shutil
import subprocess
from io import BytesIO

import av
import numpy as np
import pytest

from gateway.media.pcm import to_pcm16
from tests.fakes import WORD_S, pitch_hz
from tests.models.real import needs_real
from tests.phone.caller import sip_port
from tests.phone.conftest import SECOND_PHONE_PORT
from tests.phone.softphone import softphone
from tests.realtime.phone import RATE, WEATHER, message, quiet, voice
from tests.realtime.referee import of, words_of
from tests.realtime.test_starter import transcribed
from tests.realtime.test_webrtc import STORY, sideband
from tests.servers import free_port, serve, wait_until


def dial(phone, server, options=""):
    phone.do("dial", f"sip:shop@127.0.0.1:{sip_port(server)}{options}")


def has_heard(phone, words):
    """Whether any of the words' tones has come. A busy softphone drops packets, so short pieces count."""
    heard, size = phone.heard(), round(WORD_S * RATE) // 4
    pieces = heard[: len(heard) // size * size].reshape(-1, size)
    tones = np.exp(2j * np.pi * np.outer(np.arange(size) / RATE, [pitch_hz(word) for word in words.split()]))
    return bool((abs(pieces @ tones) > 0.08 * size).any())


@pytest.mark.parametrize(("codec", "options"), [("g711", ""), ("g722", ";transport=tcp"), ("opus", "")])
def test_a_spoken_question_is_answered_and_the_app_hangs_up(office, app, codec, options):
    with softphone(quiet(0.5) + voice(), codec) as phone:
        dial(phone, office, options)
        call_id = app.incoming()[0].data.call_id
        heard = {"input": {"transcription": {"prompt": "say:Open today?"}}}
        office.other.client.realtime.calls.accept(call_id, type="realtime", audio=heard)
        wait_until(lambda: has_heard(phone, "today"))
        office.other.client.realtime.calls.hangup(call_id)
        phone.until("CALL_CLOSED")
    ended = app.ended(call_id)
    assert ended["transcript"][0] == {"role": "user", "text": "Open today?"} and ended["reason"] == "close_requested"
    assert ended["usage"]["fake-chat"] and office.other.http.get(ended["recording"]).status_code == 401

    def fetch(method, key):
        return office.http.request(method, ended["recording"], headers={"authorization": f"Bearer {key}"})

    with av.open(BytesIO(fetch("GET", "unused").content)) as file:
        sides = np.concatenate([frame.to_ndarray() for frame in file.decode(audio=0)], 1)
    caller, assistant = (np.flatnonzero(abs(side) > 0.1) for side in sides)
    assert caller[-1] < assistant[0]
    statuses = [fetch(*each).status_code for each in [("GET", "stranger"), ("DELETE", "unused"), ("GET", "unused")]]
    assert statuses == [404, 204, 404]


def test_barge_in_a_key_press_a_tool_call_and_the_caller_hangs_up(office, app):
    with softphone(quiet(5) + voice()) as phone:
        dial(phone, office)
        call_id = app.incoming()[0].data.call_id
        office.client.realtime.calls.accept(call_id, type="realtime", tools=[WEATHER])
        with sideband(office.other, call_id) as backend:
            backend.add(message(STORY))
            backend.send("response.create")
            events = backend.until("truncated")
            assert of(events, "speech_started") and 0 < events[-1]["audio_end_ms"] < 100 * WORD_S * 1000
            backend.until("output_audio_buffer.stopped")

            phone.do("sndcode", "5#")
            events = backend.until("response.done")
            assert [event["event"] for event in of(events, "dtmf_event_received")] == ["5", "#"]
            assert words_of(events) == "I pressed these keys: 5 #" and not of(events, "speech_started")

            call = backend.ask("[call]")[-1]["response"]["output"][0]
            backend.add({"type": "function_call_output", "call_id": call["call_id"], "output": "Sunny."})
            backend.respond()
            wait_until(lambda: has_heard(phone, "Sunny"))
            phone.do("hangup")
    ended = app.ended(call_id)
    assert ended["reason"] == "remote_hangup"
    assert ended["tool_calls"] == [{"name": "weather", "arguments": '{"city":"Oslo"}', "output": "Sunny."}]


def test_with_no_app_the_caller_is_greeted_and_the_model_transfers_them_to_a_second_phone(shop, app):
    with softphone(quiet(4) + voice()) as phone, softphone(port=SECOND_PHONE_PORT) as second:
        dial(phone, shop)
        wait_until(lambda: has_heard(phone, "Hello from the shop"))
        second.until("CALL_ESTABLISHED")
        while not (ended := app.ended())["tool_calls"]:  # An earlier test's call may be reported late.
            pass
    assert (ended["reason"], ended["tool_calls"][0]["name"]) == ("transferred", "transfer_call")
    assert ended["transcript"][0] == {"role": "assistant", "text": "Hello from the shop."}


@pytest.mark.parametrize("transport", ["u1", "t1"], ids=["UDP", "TCP"])
def test_sipp_makes_ten_calls(shop, transport, tmp_path):
    if not shutil.which("sipp"):
        pytest.skip("needs Debian's sip-tester")
    own = f"-i 127.0.0.1 -p {free_port()} -mi 127.0.0.1 -ci 127.0.0.1 -t {transport}"
    command = f"sipp 127.0.0.1:{sip_port(shop)} -sn uac -m 10 -d 300 -nostdin -timeout 60 -timeout_error {own}"
    run = subprocess.run(command.split(), capture_output=True, text=True, cwd=tmp_path)
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr
    wait_until(lambda: shop.metric("gateway_live_calls") == 0)


@needs_real("phone")
def test_the_starter_models_answer_the_phone_intelligibly():
    config = f'[sip]\nlisten = "127.0.0.1:{free_port()}"\nsession.greeting = "Good morning, this is the bakery."'
    with serve(config=config) as server, softphone(quiet(5) + voice()) as phone:
        dial(phone, server)
        wait_until(lambda: "paris" in transcribed(server, to_pcm16(phone.heard()) + quiet(1)), 90)
        assert "bakery" in transcribed(server, to_pcm16(phone.heard()))
