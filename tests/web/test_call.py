"""The Call tab, with a wav file as the microphone."""

import re
import signal

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.fakes import WORD_S
from tests.media.samples import speech
from tests.realtime.referee import of
from tests.servers import wait_until
from tests.web.browsing import MARKUP, PLAIN_HOST, QUESTION, milliseconds, question

LONG = " ".join(f"word{index}" for index in range(120))
# At 80 s, it outlasts any wait of a test.
VERY_LONG = " ".join(f"word{index}" for index in range(400))
COUNT_PLAYED = """() => {
    const { start } = AudioBufferSourceNode.prototype;
    window.playedS = 0;
    AudioBufferSourceNode.prototype.start = function (...times) {
        this.addEventListener("ended", () => (window.playedS += this.buffer.duration));
        start.apply(this, times);
    };
}"""
KEEP_SOCKET = "WebSocket = class extends WebSocket { constructor(...given) { window.socket = super(...given); } }"


def test_a_spoken_question_is_transcribed_answered_and_timed(tab, starter):
    tab.speak_on_cue()
    tab.be_patient()
    tab.open(starter.url)
    tab.button("Start call").click()
    expect(tab["#call-state"]).to_have_text("Listening")
    tab.say(question())
    expect(tab[".user .bubble"]).to_contain_text(re.compile("capital of France", re.IGNORECASE))
    expect(tab[".assistant .timing"]).to_be_visible()
    expect(tab[".assistant .bubble"]).to_contain_text(re.compile(r"\w"))
    names, times = tab[".stages dt"].all_inner_texts(), [*map(milliseconds, tab[".stages dd"].all_inner_texts())]
    assert names == ["End of turn", "Transcript", "Reply", "Playback"]
    assert times[0] >= 500, "The turn cannot end before its silence has"
    assert sum(times) == pytest.approx(milliseconds(tab[".total"].inner_text()), abs=25)
    expect(tab["#call-transport"]).to_have_text("WebRTC")
    expect(tab[".server-timings dt"]).to_have_text(["Detection", "Transcription", "First token", "First audio"])
    expect(tab["#call-form"]).to_be_in_viewport(ratio=1)


def expect_only_heard_words(reply):
    expect(reply).to_contain_text("Interrupted")
    expect(reply.locator("del")).to_contain_text("word")
    heard = reply.locator(".bubble span").inner_text().split()
    assert heard == VERY_LONG.split()[: len(heard)]
    assert reply.locator("del").inner_text().split()[0] == f"word{len(heard)}"


def test_over_webrtc_the_server_cuts_a_reply_that_is_spoken_over(tab, fake):
    tab.speak_on_cue()
    tab.be_patient()
    tab.open(fake.url)
    tab.button("Start call").click()
    expect(tab["#call-state"]).to_have_text("Listening")
    tab.enter("Type a turn", VERY_LONG)
    reply = tab[".assistant"].filter(has_text="word99")
    expect(reply).to_be_visible()
    expect(tab["#call-state"]).to_have_text("Speaking")
    tab.say(question())
    expect_only_heard_words(reply)
    expect(tab["#call-transport"]).to_have_text("WebRTC")


def test_over_webrtc_a_server_that_falls_behind_is_shown_and_counted_in_the_wait(tab, fake):
    tab.speak_on_cue()
    tab.be_patient()
    tab.allow_error("status of 503")
    tab.open(fake.url)
    tab.field("Noise reduction").select_option("far_field")
    with tab.page.expect_request("**/calls") as offer:
        tab.button("Start call").click()
    assert "a=candidate:" in offer.value.post_data and '"noise_reduction":{"type":"far_field"}' in offer.value.post_data
    expect(tab["#call-advice"]).to_have_text("Go ahead and speak.")
    tab.page.evaluate("() => { const begin = window.say; window.say = (file) => void begin(file); }")
    tab.say(np.tile(speech(QUESTION), 2))
    expect(tab["#call-state"]).to_have_text("Hearing you")
    fake.process.send_signal(signal.SIGSTOP)
    try:
        expect(tab["#call-trouble"]).to_contain_text(re.compile(r"The server fell \d+ s behind"))
    finally:
        fake.process.send_signal(signal.SIGCONT)
    expect(tab[".stages dt"].first).to_have_text("End of turn")
    assert milliseconds(tab[".stages dd"].first.inner_text()) > 2000
    wait_until(lambda: fake.http.get("/ready").is_success)


def test_speaking_over_a_reply_stops_it_and_keeps_only_what_was_heard(tab, fake):
    tab.speak_on_cue()
    tab.lack_webrtc()
    tab.open(fake.url)
    tab.page.evaluate(COUNT_PLAYED)
    tab.button("Start call").click()
    tab.button("Mute").click()
    expect(tab["#call-state"]).to_have_text("Muted")
    tab.enter("Type a turn", LONG)
    reply = tab[".assistant"].filter(has_text="word119")
    expect(reply).to_be_visible()
    wait_until(lambda: tab.page.evaluate("window.playedS") >= 2 * WORD_S)
    tab.button("Unmute").click()
    tab.say(question())

    expect(reply.locator("del")).to_contain_text("word119")
    expect(reply).to_contain_text("Interrupted")
    cut = of(tab.sent, "conversation.item.truncate")[0]
    heard = reply.locator(".bubble span").inner_text().split()
    assert heard and heard == LONG.split()[: len(heard)]
    assert len(heard) == pytest.approx(cut["audio_end_ms"] / 1000 / WORD_S, abs=1)
    assert not of(tab.received, "error")


def test_without_a_microphone_turns_can_be_typed_and_interrupt_a_reply(tab, fake):
    tab.page.context.clear_permissions()
    tab.be_patient()
    tab.open(fake.url)
    tab.button("Start call").click()
    expect(tab["#call-microphone"]).to_contain_text("The microphone is blocked")
    tab.enter("Type a turn", "[endless] [slow] One. Two.")
    expect(tab[".assistant .timing"]).to_be_visible()
    expect(tab["#call-transport"]).to_have_text("WebRTC")
    tab.enter("Type a turn", f"Say {MARKUP}")
    expect(tab[".user .bubble"].last).to_have_text(f"Say {MARKUP}")
    expect(tab[".assistant .bubble"].last).to_have_text(f"Say {MARKUP}")
    expect(tab["#call-latency"]).to_contain_text("Median of 2 typed turns")
    tab.enter("Type a turn", "[refuse]")
    expect(tab["#call-error"]).to_have_text("The fake model refuses.")
    tab.button("Hang up").click()
    expect(tab["#call-state"]).to_have_text("Not in a call")


def test_a_duplex_model_speaks_on_while_the_caller_does(tab, studio):
    tab.will_hear(question(times=5))
    tab.lack_webrtc()
    tab.open(studio.url)
    tab["#call-model"].select_option("echo")
    tab["#call-voice"].select_option("bob")
    tab.field("Instructions").fill("a parrot")
    tab.button("Start call").click()
    expect(tab[".assistant .bubble"].first).to_have_text("bob as a parrot")
    # The call may begin on the last sound of a question, which makes a turn with no words.
    expect(tab[".user .bubble"].filter(has_text="w0").first).to_be_visible()
    expect(tab.field("Type a turn")).to_be_disabled()
    assert of(tab.received, "audio.delta") and not of(tab.received, "error")
    assert {event["type"] for event in tab.sent} == {"session.update", "input_audio_buffer.append"}


def test_a_call_that_is_refused_says_why(tab, studio):
    tab.allow_error("status of 404")
    tab.open(studio.url)
    tab["#call-model"].select_option("echo")
    tab.field("Instructions").fill("[refuse]")
    tab.button("Start call").click()
    expect(tab["#call-error"]).to_have_text("The fake model refuses.")
    expect(tab.button("Start call")).to_be_enabled()
    expect(tab["#call-error"]).to_have_text("The fake model refuses.")


def test_an_origin_that_is_not_secure_can_still_type_and_a_lost_connection_ends_the_call(tab, studio):
    tab.lack_webrtc()
    tab.page.add_init_script(KEEP_SOCKET)
    tab.open(studio.url.replace("127.0.0.1", PLAIN_HOST))
    expect(tab["#call-microphone"]).to_contain_text("only on HTTPS or localhost")
    tab.button("Start call").click()
    tab.enter("Type a turn", "Hello.")
    expect(tab[".assistant .bubble"]).to_have_text("Hello.")
    tab.page.evaluate("socket.close()")
    expect(tab["#call-error"]).to_have_text("The connection to the server was lost.")
    expect(tab["#call-state"]).to_have_text("Not in a call")
