"""Through the `openai` SDK and a real worker: with tiny random weights, and on request with the published ones."""

import base64
import io
import json
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from gateway.broker.messages import FRAME_BYTES
from gateway.media.encode import encode_whole
from tests.models.personaplex.runs import noise
from tests.models.real import needs_real
from tests.realtime.phone import dial, quiet, voice
from tests.realtime.referee import audio_of, of, words_of
from tests.servers import ROOT, serve, wait_until
from tests.voices.calls import upload

NAME = "personaplex"
OPENERS = ROOT.parent / "shared/data/client-openers"


@pytest.fixture(scope="module")
def server():
    with serve("--model", NAME, "--random-weights", "tiny") as server:
        yield server


def recording(pcm):
    data = base64.b64encode(encode_whole(pcm, "wav")).decode()
    return {"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}]}


def ask(server, *messages, audio_format="wav", **options):
    audio = {"voice": "NATM1", "format": audio_format}
    options = {"modalities": ["text", "audio"], "audio": audio, "max_tokens": 5, "seed": 1} | options
    return server.client.chat.completions.create(model=NAME, messages=messages, **options)


def test_four_calls_at_once_each_receive_audio_for_as_long_as_they_send_it(server):
    def talk(number):
        with dial(server, NAME) as phone:
            phone.sdk.session.update(session={"type": "realtime", "instructions": f"You are number {number}."})
            for _ in range(20):
                phone.sdk.input_audio_buffer.append(audio=base64.b64encode(noise(number, 1)).decode())
                phone.until("audio.delta")
            return phone.referee.events

    with ThreadPoolExecutor(4) as threads:
        calls = list(threads.map(talk, range(4)))
    assert [len(audio_of(events)) for events in calls] == [20 * FRAME_BYTES] * 4
    assert all(len(of(events, "response.created")) == 1 and words_of(events) for events in calls)
    assert len({audio_of(events) for events in calls}) == 4
    # Hanging up frees the slot.
    wait_until(lambda: server.metric("gateway_worker_jobs_ended_total", outcome="cancelled") >= 4)
    wait_until(lambda: server.metric("gateway_worker_free_slots") == 8)
    wait_until(lambda: server.metric("gateway_worker_kv_used_bytes") == 0)
    assert server.metric("gateway_worker_tick_seconds_count", model=NAME) >= 20
    assert server.samples("gateway_worker_missed_ticks_total", model=NAME)


@pytest.mark.parametrize("client", ["pipecat", "livekit", "openai-python", "openai-agents-python-realtime"])
def test_a_clients_recorded_opening_holds_a_call(server, client):
    if not OPENERS.exists():
        pytest.skip("needs ../shared/data/client-openers")
    scenarios = json.loads((OPENERS / f"{client}.json").read_text())["scenarios"].values()
    events = next(each for requests in scenarios for each in requests if each["kind"] == "websocket")["events"]
    with dial(server, "gpt-realtime-2.1") as phone:
        # The rest refer to items of the call that was recorded.
        for event in events:
            if "item_id" not in event and "item_" not in str(event.get("previous_item_id")):
                phone.socket.send(json.dumps(event))
        phone.play(noise(0, 2))
        assert len(audio_of(phone.until("audio.delta") + phone.until("audio.delta"))) == 2 * FRAME_BYTES
        phone.sync()


def test_a_recording_gets_the_models_side_and_its_transcript_streamed_or_not(server):
    messages = {"role": "system", "content": "You sell tea."}, recording(noise(0, 7))
    choice = ask(server, *messages).choices[0]
    with wave.open(io.BytesIO(base64.b64decode(choice.message.audio.data))) as file:
        pcm = file.readframes(file.getnframes())
    assert (len(pcm), choice.finish_reason) == ((7 + 5) * FRAME_BYTES, "length")
    assert choice.message.audio.transcript.startswith("w")

    chunks = ask(server, *messages, audio_format="pcm16", stream=True)
    deltas = [chunk.choices[0].delta.model_dump().get("audio") or {} for chunk in chunks]
    streamed = base64.b64decode("".join(delta.get("data") or "" for delta in deltas))
    # An earlier test's call may not have left the batch yet, and that changes the rounding.
    np.testing.assert_allclose(*(np.frombuffer(each, "<i2").astype(int) for each in (streamed, pcm)), rtol=0, atol=2)
    assert ask(server, *messages, modalities=["text"]).choices[0].message.content


def test_a_custom_voice_speaks_in_calls_and_in_replies(server):
    mine = {"id": upload(server.client, "Mine").id}
    replies = [ask(server, recording(quiet(0.1)), audio={"voice": each, "format": "wav"}) for each in (mine, "NATF0")]
    assert len({reply.choices[0].message.audio.data for reply in replies}) == 2
    with dial(server, NAME) as phone:
        phone.update(audio={"output": {"voice": mine}})
        phone.send("response.create")
        phone.until("audio.delta")
        wait_until(lambda: server.metric("gateway_worker_cache_hits_total", cache="feature") == 1)


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([{"role": "user", "content": "Hello."}], {}, "only a recording"),
        ([recording(quiet(0.2))] * 2, {}, "only a recording"),
        ([recording(quiet(0.2))], {"response_format": {"type": "json_object"}, "modalities": ["text"]}, "JSON"),
        ([recording(quiet(0.2))], {"audio": {"voice": "nobody", "format": "wav"}}, "no voice 'nobody'"),
        ([{"role": "system", "content": "long " * 2000}, recording(quiet(0.2))], {}, "too long"),
    ],
)
def test_what_the_model_cannot_do_is_a_clear_error(server, messages, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        ask(server, *messages, **options)


@needs_real(NAME)
def test_the_published_weights_answer_a_spoken_question_aloud():
    role = {"role": "system", "content": "You are a friendly teacher. Answer questions clearly."}
    with serve("--model", NAME, "--model", "whisper-base") as server:
        audio = ask(server, role, recording(quiet(3) + voice()), max_tokens=200).choices[0].message.audio
        heard = server.client.audio.transcriptions.create(model="whisper-base", file=base64.b64decode(audio.data))
    assert "paris" in audio.transcript.lower()
    assert "paris" in heard.text.lower()
