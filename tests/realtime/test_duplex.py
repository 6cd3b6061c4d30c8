"""Full-duplex calls through a real worker, with a model that says back what it hears."""

from contextlib import ExitStack

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed

from gateway.broker.messages import FRAME_BYTES
from gateway.realtime.core.session import AudioFormat
from gateway.realtime.formats import OutputEncoder
from gateway.realtime.responders.duplex import PAUSE_FRAMES
from tests.realtime.echo import SLOTS
from tests.realtime.phone import append, dial, message, quiet, voice
from tests.realtime.referee import audio_of, kinds, of, words_of
from tests.servers import wait_until

TONE = (8000 * np.sin(np.arange(2 * FRAME_BYTES) / 10)).astype("<i2").tobytes()


@pytest.fixture
def server(echoing):
    return echoing


@pytest.fixture
def phone(server):
    with dial(server, "echo") as phone:
        yield phone


def heard_back(phone):
    phone.play(TONE)
    return phone.until("audio.delta")


def closing_code(phone):
    with pytest.raises(ConnectionClosed) as closed:
        phone.receive()
    return closed.value.rcvd.code


def test_a_passage_of_speech_is_one_ordinary_response_that_ends_though_the_client_sends_nothing(phone):
    phone.update(instructions="a pirate", audio={"output": {"voice": "ash"}})
    phone.play(TONE, piece_bytes=1001)
    events = phone.until("response.done")
    assert kinds(events)[:2] == ["response.created", "response.output_item.added"]
    assert events[-1]["response"]["status"] == "completed"
    assert words_of(events) == "bob as a pirate"
    # A frame that misses its tick is heard at the next, after one of silence.
    assert audio_of(events).replace(bytes(FRAME_BYTES), b"").strip(b"\0") == TONE.strip(b"\0")
    assert audio_of(events).endswith(TONE[-FRAME_BYTES:] + bytes(PAUSE_FRAMES * FRAME_BYTES))
    assert of(heard_back(phone), "response.created")
    assert not of(phone.referee.events, "speech_started")


def test_the_role_can_change_until_the_model_speaks_and_then_stays_without_an_error(phone):
    phone.play(quiet(0.2))
    phone.update(instructions="first")
    phone.update(instructions="second")
    assert words_of(heard_back(phone)) == "ann as second"
    session = phone.update(instructions="third", audio={"output": {"voice": "bob"}}, tool_choice="none")
    assert (session["instructions"], session["audio"]["output"]["voice"]) == ("second", "ann")
    assert session["tool_choice"] == "none"


def test_the_caller_is_transcribed_without_any_event_that_would_stop_playback(phone):
    phone.listen(hears="hello there")
    phone.play(voice() + quiet(0.8))
    events = phone.until("transcription.completed")
    assert events[-1]["transcript"] == "hello there"
    assert not of(events, ("speech_started", "speech_stopped"))
    assert "cancelled" not in [event["response"]["status"] for event in of(events, "response.done")]


def test_every_client_event_has_its_usual_answer(phone):
    phone.add(message("Unread."))
    phone.send("response.create", response={"metadata": {"mine": "1"}})
    created = phone.until("response.created")[-1]["response"]
    delta = heard_back(phone)[-1]
    assert (created["metadata"], created["id"]) == ({"mine": "1"}, delta["response_id"])
    phone.send("response.cancel")
    assert phone.until("response.done")[-1]["response"]["status"] == "cancelled"
    phone.send("conversation.item.truncate", item_id=delta["item_id"], content_index=0, audio_end_ms=10)
    phone.until("truncated")
    phone.send("input_audio_buffer.commit")
    phone.until("committed")
    phone.send("input_audio_buffer.clear")
    phone.until("cleared")
    assert phone.respond(conversation="none")[-1]["response"]["status"] == "failed"
    assert phone.refused("response.cancel", response_id="other")["code"] == "response_cancel_not_active"


@pytest.mark.parametrize(
    ("audio", "cause"), [(append(quiet(1.2))["audio"], "real time"), ("A" * 400_000, "real time"), ("!?", "base64")]
)
def test_audio_that_cannot_be_heard_gets_an_error_and_the_call_goes_on(phone, audio, cause):
    error = phone.refused("input_audio_buffer.append", audio=audio)
    assert cause in error["message"]
    assert error["param"] == "audio"
    assert heard_back(phone)


def test_a_telephone_call_is_heard_and_answered_in_g711(phone):
    phone.update(audio={side: {"format": {"type": "audio/pcmu"}} for side in ("input", "output")})
    sent = OutputEncoder(AudioFormat("audio/pcmu")).push(TONE)
    phone.play(sent)
    loud_samples = sum(byte & 0x7F < 0x70 for byte in audio_of(phone.until("response.done")))
    assert len(sent) / 2 < loud_samples <= len(sent)


def test_a_call_can_name_its_model_after_connecting(server):
    with dial(server) as phone:
        assert words_of(phone.ask("Turns.")) == "Turns."
        phone.update(model="echo", instructions="itself")
        assert words_of(heard_back(phone)) == "ann as itself"
        phone.update(model="assistant")
        assert phone.until("response.done")[-1]["response"]["status"] == "cancelled"
        assert words_of(phone.ask("Turns again.")) == "Turns again."


def test_a_caller_beyond_capacity_is_told_to_retry_and_the_others_go_on(server):
    def figure(name):
        return server.metric(f"gateway_worker_{name}", model="echo")

    def ticks_shared_by_all():
        # From one scrape, since both figures keep growing.
        samples = server.samples("gateway_worker_batch_size_bucket", model="echo")
        at_most = {sample.labels["le"]: sample.value for sample in samples}
        return at_most["+Inf"] - at_most["2.0"]

    with ExitStack() as stack:
        phones = [stack.enter_context(dial(server, "echo")) for _ in range(SLOTS)]
        assert all(heard_back(phone) for phone in phones)
        with dial(server, "echo") as extra:
            error = extra.until("error")[-1]["error"]
            assert (error["type"], error["code"]) == ("rate_limit_error", "rate_limit_exceeded")
            assert closing_code(extra) == 1013
        assert all(phone.until("response.done") and heard_back(phone) for phone in phones)

        wait_until(lambda: (figure("live_calls"), figure("free_slots")) == (SLOTS, 0))
        wait_until(ticks_shared_by_all)
        assert figure("tick_seconds_count")
    # While the worker's last word is that it is full, a new call waits only briefly for a slot.
    wait_until(lambda: figure("free_slots") == SLOTS)
    with dial(server, "echo") as phone:
        assert heard_back(phone)


@pytest.mark.parametrize(
    ("role", "frames", "code", "close"), [("[refuse]", 0, "refused", 1008), ("[raise]", 1, "model_error", 1013)]
)
def test_a_call_that_cannot_go_on_ends_with_the_reason(phone, role, frames, code, close):
    phone.send("session.update", session={"instructions": role})
    # Nothing is sent after what ends the call, since the socket may be closed by then.
    phone.play(TONE[: frames * FRAME_BYTES])
    assert phone.until("error")[-1]["error"]["code"] == code
    assert closing_code(phone) == close
