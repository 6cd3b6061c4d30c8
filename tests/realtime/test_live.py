"""The Live API, through the SDK. Every event is checked against the SDK's types."""

import base64
import json
from contextlib import contextmanager

import numpy as np
import openai
import pytest
from openai.types.live import ServerEvent
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter
from websockets.exceptions import ConnectionClosed

from gateway.media.pcm import from_pcm16
from gateway.realtime.core.session import AudioFormat
from gateway.realtime.formats import InputDecoder, OutputEncoder
from tests.fakes import WORD_S, pitch_hz
from tests.realtime.phone import RATE, WEATHER, Phone, quiet, voice
from tests.realtime.referee import audio_of, of
from tests.realtime.rtc import rtc_client
from tests.realtime.test_duplex import TONE
from tests.realtime.test_starter import transcribed
from tests.servers import wait_until

MODEL = "gpt-live-1.1"
STORY = " ".join(f"word{number}" for number in range(300))
_EVENT, _NESTED = TypeAdapter(ServerEvent), TypeAdapter(ResponseStreamEvent)
_OPTIONS = {"proxy": None, "max_queue": None}


class LivePhone(Phone):
    def __init__(self, socket):
        self.socket = socket
        self.events = []

    def receive(self):
        event = json.loads(self.socket.recv(timeout=60))
        _EVENT.validate_python(event)
        if event["type"] == "response.event":
            _NESTED.validate_python(event["event"])
        self.events.append(event)
        return event

    def play(self, audio):
        for start in range(0, len(audio), 4800):
            self.send("session.input_audio.append", audio=base64.b64encode(audio[start : start + 4800]).decode())

    def said(self, side="output"):
        return "".join(event["delta"] for event in of(self.events, f"{side}_transcript.delta"))

    def until_said(self, words):
        while words not in self.said():
            self.until("output_transcript.delta")

    def until_nested(self, kind):
        while (event := self.until("response.event")[-1])["event"]["type"] != kind:
            pass
        return event

    def refused(self, kind, /, **fields):
        self.send(kind, event_id="mine", **fields)
        error = self.until("error")[-1]["error"]
        assert error["client_event_id"] == "mine"
        return error


@contextmanager
def connect(server):
    with server.client.live.connect(websocket_connection_options=_OPTIONS) as connection:
        phone = LivePhone(connection._connection)
        phone.sdk = connection
        yield phone


@contextmanager
def start(server, **session):
    with connect(server) as phone:
        phone.sdk.session.start(session={"model": MODEL, **session}, event_id="first")
        phone.first = phone.until("session.started")[-1]
        yield phone


def test_a_cascade_hears_a_turn_answers_it_and_closes(fake):
    with start(fake) as phone:
        assert phone.first["client_event_id"] == "first"
        assert phone.first["session"]["audio"]["format"] == {"type": "audio/pcm", "rate": 24000}
        phone.play(voice() + quiet(1.2))
        phone.until("input_transcript.delta")
        phone.until_said("w0 w1")
        phone.sdk.session.close(event_id="last")
        closed = phone.until("session.closed")[-1]
    assert (closed["reason"], closed["client_event_id"]) == ("close_requested", "last")
    assert phone.said("input") == phone.said()
    assert all(event["start_ms"] <= event["end_ms"] for event in of(phone.events, "transcript.delta"))
    assert np.count_nonzero(from_pcm16(audio_of(phone.events))) > WORD_S * RATE


@pytest.mark.parametrize(
    ("given", "wire_format", "rate"),
    [
        ({"type": "audio/pcm", "rate": 16000}, AudioFormat(rate=16000), 16000),
        ({"type": "audio/pcma", "rate": 8000}, AudioFormat("audio/pcma"), 8000),
    ],
)
def test_other_formats_work_both_ways(fake, given, wire_format, rate):
    with start(fake, audio={"format": given, "output": {"voice": "vesper"}}) as phone:
        assert phone.first["session"]["audio"] == {"format": given, "output": {"voice": "vesper"}}
        phone.play(OutputEncoder(wire_format).push(voice() + quiet(8)))
        phone.until_said("w0")
    samples = InputDecoder(wire_format, rate).push(audio_of(phone.events))
    word = samples[np.flatnonzero(np.abs(samples) > 0.1)[0] :][: round(rate * WORD_S / 2)]
    assert np.abs(np.fft.rfft(word, rate)).argmax() == pytest.approx(pitch_hz("w0"), abs=10)


def test_a_muted_caller_is_not_heard(fake):
    with start(fake) as phone:
        phone.sdk.session.input_audio.mute(event_id="m")
        phone.play(voice() * 3 + quiet(1))
        phone.sdk.session.input_audio.unmute()
        assert of(phone.until("unmuted"), ".muted")[0]["client_event_id"] == "m"
        phone.play(voice() + quiet(1.2))
        phone.until_said("w0 w1")
    assert phone.said("input") == "w0 w1"


def test_history_instructions_and_thinking_reach_the_model_and_only_commentary_is_spoken(fake):
    history = [{"role": "user", "content": [{"type": "input_text", "text": "Earlier."}]}]
    with start(fake, instructions="First.", input=history) as phone:
        phone.sdk.session.instructions.append(content="Second.", delegation_id=None)
        phone.sdk.session.thinking.append(content="Quiet.", delegation_id=None)
        phone.sdk.session.commentary.append(content="It has shipped.", delegation_id=None)
        assert len(of(phone.until("commentary.appended"), ".appended")) == 3
        phone.until_said("shipped.")
        assert phone.said() == "It has shipped."
        phone.sdk.session.commentary.append(content="Greet the user. [history]", delegation_id=None)
        phone.until_said("Quiet.")
    assert "system: First. Second. user: Earlier. system: Quiet." in " ".join(phone.said().split())


def test_speech_over_a_reply_stops_its_audio_and_its_transcript(fake):
    with start(fake) as phone:
        phone.sdk.session.commentary.append(content=STORY, delegation_id=None)
        phone.until_said("word1")
        phone.play(voice() + quiet(1.2))
        phone.until_said("w0 w1")
    assert "word299" not in phone.said()


def test_the_model_delegates_to_the_client_whose_result_is_spoken(fake):
    with start(fake, delegation={"type": "client"}) as phone:
        assert "no delegation" in phone.refused("session.commentary.append", content="x", delegation_id="d")["message"]
        assert "responses" in phone.refused("response.create")["message"]
        # The fake model calls its tool on reading this.
        phone.sdk.session.commentary.append(content="Help the user. [call]", delegation_id=None)
        delegation = phone.until("delegation.created")[-1]["delegation"]
        assert delegation["target"] == "client"
        phone.until_said("One moment.")
        phone.sdk.session.commentary.append(content="It is sunny.", delegation_id=delegation["id"])
        phone.until_said("One moment. It is sunny.")


def test_a_responses_backend_calls_a_tool_and_its_answer_is_spoken(fake):
    backend = {"model": "gpt-5", "tools": [WEATHER]}
    with start(fake, delegation={"type": "responses", "responses": backend}) as phone:
        changes = {"type": "responses", "responses": {"tool_choice": "required"}, "acknowledgement_delay_ms": 60_000}
        phone.sdk.session.update(session={"delegation": changes})
        assert phone.until("session.updated")[-1]["session"]["delegation"]["responses"]["tools"]
        phone.play(voice() + quiet(1.2))
        delegation = phone.until("delegation.created")[-1]["delegation"]
        call = phone.until_nested("response.output_item.done")["event"]["item"]
        done = phone.until_nested("response.completed")
        assert (done["delegation_id"], done["event"]["response"]["id"]) == (delegation["id"], delegation["response_id"])
        assert (call["name"], done["event"]["response"]["output"]) == ("weather", [])
        phone.sdk.response.item.create(
            item={"type": "function_call_output", "call_id": call["call_id"], "output": "Sunny. Warm."}
        )
        phone.sdk.response.create()
        assert phone.until_nested("response.completed")["delegation_id"] == delegation["id"]
        phone.until_said("Warm.")
    assert phone.said() == "Sunny. Warm."


@pytest.mark.parametrize(
    ("session", "named"),
    [
        ({"store": True}, "forks"),
        ({"delegation": {"type": "decisions", "decisions": {}}}, "decisions"),
        ({"delegation": {"type": "responses", "responses": {"model": "nobody"}}}, "nobody"),
        ({"delegation": {"type": "responses", "responses": {"model": "", "tools": [{"type": "web_search"}]}}}, "web_"),
        ({"model": "fake-ears"}, "spoken conversation"),
        ({"audio": {"output": {"voice": "nobody"}}}, "no voice"),
    ],
)
def test_a_session_that_cannot_be_served_is_told_why(fake, session, named):
    with connect(fake) as phone:
        assert named in phone.refused("session.start", session={"model": MODEL, **session})["message"]
        with pytest.raises(ConnectionClosed):
            phone.receive()


def test_what_is_not_served_is_named_and_the_session_goes_on(fake):
    with connect(fake) as phone:
        assert phone.refused("session.input_audio.mute")["code"] == "session_not_started"
    with start(fake) as phone:
        assert "decisions" in phone.refused("decision.create")["message"]
        assert "fixtures" in phone.refused("session.output_audio.fixture.play")["message"]
        assert phone.refused("session.input_audio.append", audio="!?")["param"] == "audio"
        assert phone.refused("session.update", session={"instructions": "x"})["param"] == "session.instructions"
        assert phone.refused("session.thinking.append", content="x" * 5000)["param"] == "content"
        assert phone.refused("session.start", session={"model": MODEL})["code"] == "session_already_started"
        session_id = phone.first["session"]["id"]
        with pytest.raises(openai.BadRequestError, match="forks"):
            fake.client.live.sessions.fork(session_id, transport={"type": "webrtc", "sdp": ""})
        fake.client.live.sessions.hangup(session_id)
        assert phone.until("session.closed")[-1]["reason"] == "close_requested"


def test_over_webrtc_the_browser_has_only_its_allowed_events_and_a_sideband_has_all(fake):
    allowed = [{"type": kind} for kind in ("session.started", "error", "session.output_transcript.delta")]
    channel = {"allowed_client_events": ["session.close"], "allowed_server_events": allowed}
    with rtc_client() as client:
        session = {"model": MODEL, "client": {"data_channel": channel}}
        created = fake.client.live.create(session=session, transport={"type": "webrtc", "sdp": client.offer})
        client.accept(created.transport.sdp)
        browser = LivePhone(client)
        assert browser.receive()["session"]["id"] == created.session.id
        assert browser.refused("session.input_audio.mute")["code"] == "event_not_allowed"
        sidebands = fake.client.live.sideband
        with sidebands.connect(session_id=created.session.id, websocket_connection_options=_OPTIONS) as joined:
            backend = LivePhone(joined._connection)
            backend.until("session.started")
            client.say(voice())
            backend.until_said("w0")
            browser.until_said("w0")
            wait_until(lambda: np.abs(from_pcm16(bytes(client.heard))).max() > 0.1)
            client.close()
            assert backend.until("session.closed")[-1]["reason"] == "remote_hangup"
    assert backend.said("input") and not browser.said("input")
    assert any(base64.b64decode(event["audio"]).strip(b"\0") for event in of(backend.events, "input_audio.append"))
    assert all("start_ms" in event for event in of(backend.events, "output_audio.delta"))


def test_a_duplex_model_serves_the_session_itself(echoing):
    with start(echoing, instructions="a pirate") as phone:
        phone.play(TONE)
        phone.until_said("ann as a pirate")
        while TONE[1000:2000] not in audio_of(phone.events):
            phone.until("output_audio.delta")
        assert phone.refused("session.commentary.append", content="x")["param"] == "session.commentary.append"
        phone.play(voice() + quiet(8))
        phone.until("input_transcript.delta")


def test_the_starter_models_answer_a_question_intelligibly(starter):
    with start(starter) as phone:
        phone.play(voice() + quiet(1.2))
        phone.until("output_transcript.delta")
        assert "capital of france" in phone.said("input").lower()
    with start(starter) as phone:
        phone.sdk.session.commentary.append(content="Your order will arrive on Friday morning.", delegation_id=None)
        phone.until_said("morning.")
    assert "arrive on friday" in " ".join(transcribed(starter, audio_of(phone.events)))


def test_a_backend_can_be_allowed_no_tool(fake):
    choice = {"type": "allowed_tools", "mode": "none", "tools": [{"type": "function", "name": "weather"}]}
    backend = {"model": "gpt-5", "tools": [WEATHER], "tool_choice": choice}
    with start(fake, delegation={"type": "responses", "responses": backend}) as phone:
        phone.sdk.response.item.create(item={"type": "message", "role": "user", "content": "[call]"})
        phone.sdk.response.create()
        assert phone.until_nested("response.output_item.done")["event"]["item"]["type"] == "message"
