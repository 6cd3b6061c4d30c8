"""Spoken turns: detection, barge-in, and the work that starts before a turn is over."""

import time

import numpy as np
import pytest

from gateway.media.pcm import from_pcm16
from gateway.realtime.core.session import AudioFormat
from gateway.realtime.formats import InputDecoder, OutputEncoder
from tests.fakes import WORD_S, pitch_hz
from tests.realtime.phone import ENDLESS, QUESTION, WORD_BYTES, dial, message, quiet, voice
from tests.realtime.referee import audio_of, kinds, of, words_of
from tests.servers import wait_until


def started(server, model):
    return server.metric("gateway_queue_wait_seconds_count", model=model)


def test_a_spoken_turn_gets_a_spoken_reply_in_the_documented_order(fake, phone):
    timed = fake.metric("gateway_turn_latency_seconds_count", model="assistant")
    phone.listen(hears="Good morning to you.")
    phone.play(quiet(1) + voice() + quiet(0.8))
    events = phone.until("response.done")

    assert [kind for kind in kinds(events) if "transcription" not in kind] == [
        "input_audio_buffer.speech_started",
        "input_audio_buffer.speech_stopped",
        "input_audio_buffer.committed",
        "conversation.item.added",
        "conversation.item.done",
        "response.created",
        "response.output_item.added",
        "conversation.item.added",
        "response.content_part.added",
        "response.output_audio.done",
        "response.output_audio_transcript.done",
        "response.content_part.done",
        "conversation.item.done",
        "response.output_item.done",
        "response.done",
    ]
    start, stop, committed = events[:3]
    assert start["item_id"] == stop["item_id"] == committed["item_id"]
    assert start["audio_start_ms"] == pytest.approx(1000 - 300, abs=100)
    assert stop["audio_end_ms"] == pytest.approx(1000 + len(voice()) / 48 + 500, abs=200)
    assert of(events, "transcription.completed")[0]["transcript"] == words_of(events) == "Good morning to you."
    assert len(audio_of(events)) == 4 * WORD_BYTES
    assert events[-1]["response"]["usage"]["output_tokens"] == 4
    assert phone.retrieve(start["item_id"])["content"] == [{"type": "input_audio", "transcript": words_of(events)}]
    assert fake.metric("gateway_turn_latency_seconds_count", model="assistant") == timed + 1


def test_transcripts_are_sent_only_if_asked_for(phone):
    phone.play(voice() + quiet(0.8))
    events = phone.until("response.done")
    assert words_of(events).startswith("w0")
    assert not [event for event in events if "transcription" in event["type"]]


def test_with_detection_off_the_client_commits_and_asks(phone):
    phone.listen(hears="By hand.", turn_detection=None)
    phone.play(voice() + quiet(1), piece_bytes=4801)
    assert phone.sync() == []
    phone.sdk.input_audio_buffer.commit()
    events = phone.until("transcription.completed") + phone.sync()
    assert kinds(events)[:3] == ["input_audio_buffer.committed", "conversation.item.added", "conversation.item.done"]
    assert not of(events, "response.created")
    assert of(events, "completed")[0]["usage"]["seconds"] == pytest.approx(len(voice()) / 48_000 + 1, abs=0.001)
    assert words_of(phone.respond()) == "By hand."


def test_a_commit_needs_audio(phone):
    phone.play(quiet(0.09))
    assert phone.refused("input_audio_buffer.commit")["code"] == "input_audio_buffer_commit_empty"
    phone.play(quiet(1))
    phone.send("input_audio_buffer.clear")
    phone.until("cleared")
    assert phone.refused("input_audio_buffer.commit")["code"] == "input_audio_buffer_commit_empty"


def test_a_commit_in_mid_speech_keeps_the_announced_id(phone):
    phone.play(voice())
    phone.send("input_audio_buffer.commit")
    events = phone.until("committed")
    assert [event["item_id"] for event in events] == [events[0]["item_id"]] * 3


def test_the_reply_is_made_in_the_pause_and_held_until_the_turn_ends(fake, phone):
    phone.listen(hears="Ready early.", turn_detection={"silence_duration_ms": 8000})
    models = ("fake-ears", "fake-chat", "fake-speech")
    before = [started(fake, model) for model in models]
    phone.play(voice() + quiet(0.5), piece_bytes=10**6)
    wait_until(lambda: started(fake, "fake-speech") > before[2])
    assert kinds(phone.sync()) == ["input_audio_buffer.speech_started"]

    phone.play(quiet(8))
    assert words_of(phone.until("response.done")) == "Ready early."
    # The chat model also read the conversation when the caller began to speak.
    assert [started(fake, model) - count for model, count in zip(models, before, strict=True)] == [1, 2, 1]


def test_the_early_reply_is_thrown_away_if_the_caller_goes_on(fake, phone):
    phone.listen(transcription={}, turn_detection={"silence_duration_ms": 8000})
    before = started(fake, "fake-speech")
    phone.play(voice() + quiet(0.5))
    wait_until(lambda: started(fake, "fake-speech") > before)
    phone.play(voice() + quiet(8.3))
    events = phone.until("response.done")
    assert len(of(events, "committed")) == 1
    assert words_of(events) == of(events, "transcription.completed")[0]["transcript"]
    assert len(words_of(events).split()) >= 4


@pytest.mark.parametrize("change", ["instructions", "item"])
def test_the_early_reply_is_thrown_away_if_what_it_depended_on_changes(fake, phone, change):
    phone.listen(hears="The [history]", turn_detection={"silence_duration_ms": 8000})
    before = started(fake, "fake-speech")
    phone.play(voice() + quiet(0.5))
    wait_until(lambda: started(fake, "fake-speech") > before)
    if change == "item":
        phone.add(message("Late news.", "system"))
    else:
        phone.update(instructions="Late news.")
    phone.play(quiet(8))
    assert "system: Late news." in words_of(phone.until("response.done"))


def test_only_the_reply_that_is_released_counts_in_the_times_to_first_token_and_audio(fake, phone):
    def counts():
        return [fake.metric(f"gateway_time_to_first_{what}_seconds_count") for what in ("token", "audio")]

    def speech_steps():
        return fake.metric("gateway_worker_step_seconds_count", model="fake-speech")

    phone.listen(turn_detection={"silence_duration_ms": 8000})
    before, spoken = counts(), speech_steps()
    phone.play(voice() + quiet(0.5))
    wait_until(lambda: speech_steps() > spoken)
    assert counts() == before
    phone.play(voice() + quiet(8.3))
    phone.until("response.done")
    assert counts() == [count + 1 for count in before]


def test_a_speech_model_has_nothing_to_say_about_an_idle_timeout(fake):
    with dial(fake, "fake-speech") as phone:
        phone.listen(turn_detection={"idle_timeout_ms": 100})
        phone.ask("One.")
        assert not of(phone.until("timeout_triggered") + phone.sync(), "response.created")
        assert words_of(phone.ask("Two.")) == "Two."


def test_a_noise_without_words_is_not_answered(phone):
    phone.listen(hears="")
    phone.play(voice() + quiet(0.8))
    response = phone.until("response.done")[-1]["response"]
    assert (response["status"], response["output"]) == ("completed", [])


def test_a_failed_transcription_fails_its_turn_only(phone):
    phone.listen(hears="[refuse]")
    phone.play(voice() + quiet(0.8))
    events = phone.until("response.done") + phone.sync()
    assert of(events, "transcription.failed")[0]["error"]["code"] == "refused"
    assert of(events, "response.done")[0]["response"]["status"] == "failed"
    assert words_of(phone.ask("Still here.")) == "Still here."


def test_semantic_detection_ends_a_finished_sentence_after_an_ordinary_pause(phone):
    phone.listen(hears="Book a table.", turn_detection={"type": "semantic_vad"})
    phone.play(voice() + quiet(0.8))
    assert words_of(phone.until("response.done")) == "Book a table."


def test_semantic_detection_waits_after_an_unfinished_one(fake, phone):
    phone.listen(hears="Book a table and", turn_detection={"type": "semantic_vad", "eagerness": "low"})
    before = started(fake, "fake-speech")
    phone.play(voice() + quiet(1.5))
    wait_until(lambda: started(fake, "fake-speech") > before)
    assert not of(phone.sync(), "speech_stopped")
    phone.play(quiet(8))
    stopped = phone.until("speech_stopped")[-1]
    assert stopped["audio_end_ms"] == pytest.approx(len(voice()) / 48 + 8000, abs=200)


def speak_over_a_reply(phone, hears, audio, detection="semantic_vad"):
    phone.listen(hears=hears, turn_detection={"type": detection})
    phone.add(message("[endless] One two. Three."))
    phone.send("response.create")
    phone.until("audio.delta")
    phone.play(audio + quiet(0.3))


@pytest.mark.parametrize("hears", ["Mm-hmm.", "(coughs)", ""])
def test_under_semantic_detection_a_murmur_or_a_cough_does_not_end_a_reply(fake, phone, hears):
    ended = fake.metric("gateway_key_tokens_total", model="fake-ears", direction="input")
    speak_over_a_reply(phone, hears, voice("Okay."))
    while fake.metric("gateway_key_tokens_total", model="fake-ears", direction="input") == ended:
        phone.until("audio.delta")
    phone.play(quiet(5))
    assert not of(phone.sync() + phone.referee.events, ("speech_started", "committed", "response.done"))


@pytest.mark.parametrize(
    ("hears", "spoken", "detection"),
    [("Stop.", "Okay.", "semantic_vad"), ("[endless]", QUESTION, "semantic_vad"), ("Mm-hmm.", "Okay.", "server_vad")],
    ids=["by its words", "by its length", "server_vad"],
)
def test_an_interruption_ends_a_reply(phone, hears, spoken, detection):
    speak_over_a_reply(phone, hears, voice(spoken), detection)
    events = phone.until("response.done")
    assert of(events, "speech_started") and events[-1]["response"]["status_details"]["reason"] == "turn_detected"


def test_the_same_murmur_is_a_turn_once_the_reply_has_played(phone):
    phone.listen(hears="Yes.", turn_detection={"type": "semantic_vad"})
    phone.play(voice("Okay.") + quiet(0.8))
    assert words_of(phone.until("response.done")) == "Yes."


def test_a_turns_stages_reach_the_log_the_metrics_and_a_client_that_asks(fake, phone):
    stages = ("detection", "transcription", "first_token", "first_audio")
    before = [fake.metric("gateway_turn_stage_seconds_count", stage=stage) for stage in stages]
    phone.play(voice() + quiet(0.8))
    assert "timings" not in phone.until("response.done")[-1]["response"]
    assert "report_timings" not in phone.first["session"]
    phone.update(report_timings=True)
    phone.play(voice() + quiet(0.8))
    timings = phone.until("response.done")[-1]["response"]["timings"]
    assert list(timings) == [f"{stage}_ms" for stage in (*stages, "total")]
    assert all(0 <= ms <= timings["total_ms"] for ms in timings.values())
    assert [fake.metric("gateway_turn_stage_seconds_count", stage=stage) - 2 for stage in stages] == before
    fake.wait_for_log(rf"Turn answered.*first_token_ms\W+{timings['first_token_ms']}")


def test_speech_over_a_reply_stops_it_and_frees_its_slots(fake, phone):
    phone.listen(turn_detection={"create_response": False})
    phone.add(message(ENDLESS))
    phone.send("response.create")
    phone.until("audio.delta")
    wait_until(lambda: fake.metric("gateway_worker_jobs", model="fake-chat"))
    phone.play(voice())
    phone.until("speech_started")
    events = phone.until("response.done")

    assert not audio_of(events)
    response = events[-1]["response"]
    assert response["status_details"] == {"type": "cancelled", "reason": "turn_detected"}
    assert response["output"][0]["status"] == "incomplete"
    wait_until(lambda: fake.metric("gateway_worker_jobs") == 0)


def test_without_interruption_the_turn_is_answered_after_the_reply(phone):
    phone.listen(hears="Second.", turn_detection={"interrupt_response": False})
    phone.add(message(ENDLESS))
    phone.send("response.create")
    phone.play(voice() + quiet(0.8))
    assert not of(phone.until("transcription.completed"), "response.done")
    phone.sdk.response.cancel()
    assert phone.until("response.done")[-1]["response"]["status_details"]["reason"] == "client_cancelled"
    assert words_of(phone.until("response.done")) == "Second."


def test_silence_after_a_reply_has_played_sets_off_another(phone):
    phone.listen(turn_detection={"idle_timeout_ms": 200})
    phone.play(quiet(1))
    asked = time.monotonic()
    phone.ask("One two three.")
    events = phone.until("response.done")
    assert time.monotonic() - asked >= 3 * WORD_S + 0.2
    assert kinds(events)[:2] == ["input_audio_buffer.timeout_triggered", "input_audio_buffer.committed"]
    assert events[0]["item_id"] == events[1]["item_id"]
    assert "silent" in words_of(events)


def test_a_transcription_session_transcribes_each_turn_in_order_and_never_responds(fake):
    with dial(fake, "gpt-4o-mini-transcribe", intent="transcription") as phone:
        assert phone.first["session"]["type"] == "transcription"
        phone.update(include=["item.input_audio_transcription.logprobs"])
        phone.play((voice() + quiet(0.8)) * 3, piece_bytes=10**7)
        events = [event for _ in range(3) for event in phone.until("transcription.completed")] + phone.sync()
        transcripts = of(events, "transcription.completed")
        assert [event["item_id"] for event in transcripts] == phone.referee.order
        assert all(event["transcript"] and event["logprobs"] for event in transcripts)
        assert not of(events, "response.created")
        assert "transcription session" in phone.refused("response.create")["message"]


@pytest.mark.parametrize(
    ("name", "law"), [("audio/pcmu", AudioFormat("audio/pcmu")), ("audio/pcma", AudioFormat("audio/pcma"))]
)
def test_telephone_audio_works_both_ways(phone, name, law):
    phone.update(audio={"input": {"format": {"type": name}}, "output": {"format": {"type": name}}})
    phone.listen(hears="hi")
    phone.play(OutputEncoder(law).push(quiet(1) + voice() + quiet(1)), piece_bytes=160)
    events = phone.until("response.done")
    assert events[0]["audio_start_ms"] == pytest.approx(700, abs=100)
    samples = InputDecoder(law, 8000).push(audio_of(events))
    assert len(samples) == WORD_S * 8000
    assert np.abs(np.fft.rfft(samples)).argmax() / WORD_S == pitch_hz("hi")


@pytest.mark.parametrize("model", ["fake-omni", "omni"])
def test_a_model_that_hears_gets_the_audio_and_speaks_for_itself(guarded, model):
    before = started(guarded, "fake-speech")
    with dial(guarded, model) as phone:
        assert phone.listen(hears="Only a transcript.")["audio"]["output"]["voice"] == "cy"
        phone.play(voice() + quiet(0.8))
        events = phone.until("response.done")
        events += [] if of(events, "transcription.completed") else phone.until("transcription.completed")
    assert words_of(events) == "<audio>"
    assert from_pcm16(audio_of(events)).any()
    assert of(events, "transcription.completed")[0]["transcript"] == "Only a transcript."
    assert started(guarded, "fake-speech") == before


def test_beyond_the_media_limit_older_turns_reach_such_a_model_as_text(guarded):
    with dial(guarded, "omni") as phone:
        phone.listen(hears="Words.", turn_detection=None)
        for _ in range(3):
            phone.play(voice())
            phone.send("input_audio_buffer.commit")
        phone.sync()
        assert "user: Words. user: <audio> user: <audio>" in words_of(phone.ask("[history]"))
