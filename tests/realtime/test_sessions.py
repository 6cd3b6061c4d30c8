"""Connecting, settings, the beta dialect, client secrets, and clients that misbehave."""

import json
import time

import openai
import psutil
import pytest
from openai.types.beta.realtime import SessionCreateResponse, TranscriptionSession
from openai.types.realtime import ClientSecretCreateResponse
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.realtime.phone import WEATHER, Phone, append, dial, message, quiet, socket_url, voice
from tests.realtime.referee import audio_of, kinds, of, words_of
from tests.servers import wait_until


def test_a_call_opens_with_the_defaults(phone):
    assert phone.first["type"] == "session.created"
    session = phone.first["session"]
    assert (session["model"], session["output_modalities"]) == ("gpt-realtime", ["audio"])
    assert session["audio"]["output"] == {"format": {"type": "audio/pcm", "rate": 24000}, "voice": "ann", "speed": 1}
    assert session["audio"]["input"]["turn_detection"]["silence_duration_ms"] == 500
    assert phone.socket.response.headers["x-gateway-model"] == "assistant"


def test_in_an_update_absent_keeps_and_null_clears(phone):
    phone.update(instructions="Mine.", tools=[WEATHER], audio={"output": {"voice": {"id": "BOB"}}}, unknown=1)
    phone.listen(transcription={"language": "fr"}, turn_detection={"threshold": 0.7})
    session = phone.listen(turn_detection={"silence_duration_ms": 200})
    assert (session["instructions"], session["tools"], session["audio"]["output"]["voice"]) == (
        "Mine.",
        [WEATHER],
        "BOB",
    )
    assert session["audio"]["input"]["transcription"] == {"language": "fr"}
    assert session["audio"]["input"]["turn_detection"]["threshold"] == 0.7

    session = phone.update(
        tools=None, audio={"input": {"transcription": None, "turn_detection": {"type": "semantic_vad"}}}
    )
    assert session["tools"] == [] and session["audio"]["input"]["transcription"] is None
    detection = {"type": "semantic_vad", "eagerness": "auto", "create_response": True, "interrupt_response": True}
    assert session["audio"]["input"]["turn_detection"] == detection


@pytest.mark.parametrize(
    ("update", "param"),
    [
        ({"model": "nobody"}, "model"),
        ({"audio": {"output": {"voice": "nobody"}}}, "voice"),
        ({"audio": {"output": {"speed": 9}}}, "session.audio.output.speed"),
        ({"audio": {"input": {"format": {"type": "audio/pcm", "rate": 16000}}}}, "session.audio.input.format.rate"),
        ({"audio": {"input": {"transcription": {"language": "xx"}}}}, "language"),
        ({"audio": {"input": {"transcription": {"model": "nobody"}}}}, "model"),
        ({"tools": [{"type": "mcp", "server_label": "x"}]}, "session.tools[0].type"),
        ({"model": "fake-chat", "output_modalities": ["audio"]}, "modalities"),
    ],
)
def test_a_bad_update_is_named_and_changes_nothing(phone, update, param):
    assert phone.refused("session.update", session={"instructions": "New.", **update})["param"] == param
    assert phone.update() == phone.first["session"]


def test_a_default_name_in_an_update_does_not_replace_the_model_of_the_url(fake):
    with dial(fake, "fake-chat") as phone:
        session = phone.update(model="gpt-realtime-2.1")
        assert (session["model"], session["output_modalities"]) == ("fake-chat", ["text"])
        assert phone.update(model="assistant")["output_modalities"] == ["audio"]


def test_a_transcriber_as_the_model_makes_a_transcription_session(fake):
    with dial(fake, "fake-ears") as phone:
        assert phone.first["session"]["type"] == "transcription"


def test_malformed_messages_get_errors_and_the_call_goes_on(guarded):
    with dial(guarded) as phone:
        for raw in ["", "{", "[]", "null", '{"event_id": 5}', b"\xff\x00", "[" * 100_000]:
            phone.socket.send(raw)
            assert phone.receive()["error"]["type"] == "invalid_request_error"
        assert phone.refused("no.such.event")["param"] == "type"
        assert phone.refused("input_audio_buffer.append")["param"] == "audio"
        assert phone.refused("input_audio_buffer.append", audio="é!")["code"] == "invalid_base64"
        assert "1 MiB" in phone.refused("input_audio_buffer.append", audio="A" * 2**20)["message"]
        assert "64" in phone.refused("session.update", session=json.loads("[" * 70 + "]" * 70))["message"]
        assert "metadata" in phone.refused("response.create", response={"metadata": {"k": "v" * 513}})["param"]
        assert words_of(phone.ask("Half a pair: \ud83d")) == "Half a pair: \ufffd"


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"key": "wrong"}, "invalid_api_key"),
        ({"key": "ek_wrong"}, "invalid_api_key"),
        ({"model": "nobody"}, "model_not_found"),
        ({"call_id": "rtc_1"}, "call_not_found"),
    ],
)
def test_a_refused_call_is_told_why_and_closed(guarded, options, code):
    with dial(guarded, **options) as phone:
        assert phone.first["error"]["code"] == code
        with pytest.raises(ConnectionClosed, match="1008"):
            phone.receive()


def test_a_browser_opens_calls_with_a_client_secret(guarded):
    wanted = {"type": "realtime", "model": "fake-chat", "instructions": "Granted."}
    secret = guarded.client.realtime.client_secrets.create(session=wanted, expires_after={"seconds": 60})
    ClientSecretCreateResponse.model_validate(secret.to_dict())
    assert secret.expires_at == pytest.approx(time.time() + 60, abs=20)
    protocols = [f"openai-insecure-api-key.{secret.value}", "realtime", "openai-agents-sdk.0.20.0"]
    for _ in range(2):
        with connect(
            f"{socket_url(guarded)}/v1/realtime?model=gpt-realtime", subprotocols=protocols, proxy=None
        ) as socket:
            assert socket.subprotocol == "realtime"
            assert wanted.items() <= Phone(socket).receive()["session"].items()


def test_a_client_secret_opens_nothing_else(guarded):
    client = guarded.client_with(guarded.client.realtime.client_secrets.create().value)
    with pytest.raises(openai.AuthenticationError):
        client.realtime.client_secrets.create()
    with pytest.raises(openai.AuthenticationError):
        client.audio.speech.create(model="tts-1", voice="ann", input="Hi.")


def test_a_secret_is_refused_for_bad_settings(fake):
    with pytest.raises(openai.NotFoundError):
        fake.client.realtime.client_secrets.create(session={"type": "realtime", "model": "nobody"})
    with pytest.raises(openai.BadRequestError, match=r"expires_after\.seconds"):
        fake.client.realtime.client_secrets.create(expires_after={"seconds": 7201})


def test_a_beta_call_has_flat_settings_and_its_own_event_names(fake):
    with dial(fake, beta=True) as phone:
        wanted = {
            "modalities": ["text", "audio"],
            "voice": "bob",
            "output_audio_format": "g711_ulaw",
            "input_audio_transcription": {"prompt": "say:Old style."},
            "max_response_output_tokens": 50,
            "temperature": 0.6,
        }
        session = phone.update(**wanted)
        assert wanted.items() <= session.items() and not {"type", "audio"} & session.keys()
        phone.play(voice() + quiet(0.8))
        events = phone.until("response.done")
        assert [kind for kind in kinds(events) if "transcription" not in kind][3:] == [
            "conversation.item.created",
            "response.created",
            "response.output_item.added",
            "conversation.item.created",
            "response.content_part.added",
            "response.audio.done",
            "response.audio_transcript.done",
            "response.content_part.done",
            "response.output_item.done",
            "response.done",
        ]
        assert len(audio_of(events)) == 3200
        assert events[-1]["response"]["output"][0]["content"] == [{"type": "audio", "transcript": "Old style."}]

        phone.add({"type": "message", "role": "assistant", "content": [{"type": "text", "text": "Earlier."}]})
        assert "Earlier." in of(phone.ask("[history]", modalities=["text"]), "response.text.done")[0]["text"]
        forced = {"type": "function", "function": {"name": "weather"}}
        assert of(phone.respond(tools=[WEATHER], tool_choice=forced), "arguments.done")


def test_the_beta_routes_issue_secrets(guarded):
    beta = guarded.client.beta.realtime
    created = beta.sessions.create(
        voice="bob", client_secret={"expires_after": {"anchor": "created_at", "seconds": 30}}
    )
    SessionCreateResponse.model_validate(created.to_dict())
    assert created.client_secret.expires_at == pytest.approx(time.time() + 30, abs=20)
    with dial(guarded, beta=True, key=created.client_secret.value) as phone:
        assert phone.first["session"]["voice"] == "bob"

    created = beta.transcription_sessions.create(input_audio_transcription={"language": "de"})
    TranscriptionSession.model_validate(created.to_dict())
    with dial(guarded, beta=True, key=created.client_secret.value) as phone:
        assert phone.first["type"] == "transcription_session.created"
        phone.sdk.transcription_session.update(session={"turn_detection": None})
        session = phone.until("transcription_session.updated")[-1]["session"]
        assert (session["turn_detection"], session["input_audio_transcription"]) == (None, {"language": "de"})


def test_hanging_up_frees_everything_and_the_next_caller_gets_none_of_it(fake):
    wait_until(lambda: fake.metric("gateway_live_calls") == 0)
    ended = fake.metric("gateway_requests_total", endpoint="realtime", model="assistant", outcome="ok")
    with dial(fake) as phone:
        phone.add(message("[endless] [slow] private."))
        phone.send("response.create")
        wait_until(lambda: fake.metric("gateway_worker_jobs"))
        assert fake.metric("gateway_live_calls") == 1
    with dial(fake) as phone:
        assert "private" not in words_of(phone.ask("[history]"))
    wait_until(lambda: fake.metric("gateway_live_calls") == fake.metric("gateway_worker_jobs") == 0)
    assert fake.metric("gateway_requests_total", endpoint="realtime", model="assistant", outcome="ok") == ended + 2


def test_a_client_that_stops_reading_is_cut_off(guarded):
    url, headers = f"{socket_url(guarded)}/v1/realtime", {"authorization": "Bearer other"}
    with connect(url, additional_headers=headers, proxy=None, max_queue=1, close_timeout=0) as socket:
        Phone(socket).send("response.create", response={"input": [message("[endless] and on.")]})
        wait_until(lambda: guarded.metric("gateway_requests_total", endpoint="realtime", outcome="stalled"))
        wait_until(lambda: guarded.metric("gateway_live_calls") == guarded.metric("gateway_worker_jobs") == 0)
        assert "ASGI" not in guarded.log()


def test_a_temperature_that_is_given_counts_even_if_it_is_the_default(phone):
    assert "temperature" in phone.task()["sampling"]["unset"]
    assert "temperature" not in phone.task(temperature=0.7)["sampling"]["unset"]


def test_the_live_transcribers_name_turns_voice_detection_off_unless_it_is_asked_for(fake):
    with dial(fake, "gpt-live-transcribe", intent="transcription") as phone:
        assert phone.first["session"]["audio"]["input"]["turn_detection"] is None
        assert phone.listen(turn_detection={"type": "server_vad"})["audio"]["input"]["turn_detection"]
        assert phone.update()["audio"]["input"]["turn_detection"]


def test_a_call_holds_no_more_audio_than_its_limit(fake):
    api = psutil.Process(fake.process.pid)
    before, most, long = api.memory_info().rss, 0, append(b"\xff" * 9_600_000)
    with dial(fake) as phone:
        phone.listen(format={"type": "audio/pcmu"}, turn_detection=None)
        for _ in range(2):
            phone.send(long["type"], audio=long["audio"])
            assert "64 MB" in phone.refused(long["type"], audio=long["audio"])["message"]
            phone.send("input_audio_buffer.commit")
            phone.sync()
            most = max(most, api.memory_info().rss)
    assert most - before < 200e6
