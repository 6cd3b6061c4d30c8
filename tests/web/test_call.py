"""The Call tab, with a wav file as the microphone."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.fakes import WORD_S
from tests.media.samples import silence
from tests.realtime.referee import of
from tests.servers import wait_until
from tests.web.browsing import MARKUP, PLAIN_HOST, milliseconds, question

LONG = " ".join(f"word{index}" for index in range(120))
# In the same click, since a second one could come after the microphone's first word.
MUTE_AT_START = """start => start.addEventListener("click", () => document.getElementById("call-mute").click())"""
COUNT_PLAYED = """() => {
    const { start } = AudioBufferSourceNode.prototype;
    window.playedS = 0;
    AudioBufferSourceNode.prototype.start = function (...times) {
        this.addEventListener("ended", () => (window.playedS += this.buffer.duration));
        start.apply(this, times);
    };
}"""


def test_a_spoken_question_is_transcribed_answered_and_timed(tab, starter):
    # The file plays from when the microphone opens, and the page hears it only once its worklet has loaded.
    tab.will_hear(np.concatenate([silence(2), question()]))
    tab.open(starter.url)
    tab.button("Start call").click()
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


def test_over_webrtc_the_server_cuts_a_reply_that_is_spoken_over(tab, fake):
    tab.will_hear(question(times=20))
    tab.open(fake.url)
    tab.button("Start call").evaluate(MUTE_AT_START)
    tab.button("Start call").click()
    expect(tab["#call-state"]).to_have_text("Muted")
    tab.enter("Type a turn", LONG)
    reply = tab[".assistant"].filter(has_text="word99")
    expect(tab["#call-state"]).to_have_text("Speaking")
    expect(reply).to_be_visible()
    tab.button("Unmute").click()
    expect(reply.locator("del")).to_contain_text("word99")
    expect(reply).to_contain_text("Interrupted")
    expect(tab["#call-transport"]).to_have_text("WebRTC")


def test_where_udp_does_not_get_through_the_call_falls_back_to_a_websocket(tab, fake):
    def without_candidates(route):
        reply = route.fetch()
        route.fulfill(response=reply, body=re.sub(r"a=candidate.*\n", "", reply.text()))

    tab.page.route("**/v1/realtime/calls", without_candidates)
    tab.open(fake.url)
    tab.button("Start call").click()
    tab.enter("Type a turn", "Hello.")
    expect(tab[".assistant .bubble"]).to_have_text("Hello.")
    expect(tab["#call-transport"]).to_have_text("WebSocket")
    expect(tab["#call-error"]).to_be_empty()


def test_speaking_over_a_reply_stops_it_and_keeps_only_what_was_heard(tab, fake):
    tab.will_hear(question(times=20))
    tab.lack_webrtc()
    tab.open(fake.url)
    tab.page.evaluate(COUNT_PLAYED)
    tab.button("Start call").evaluate(MUTE_AT_START)
    tab.button("Start call").click()
    expect(tab["#call-state"]).to_have_text("Muted")
    tab.enter("Type a turn", LONG)
    reply = tab[".assistant"].filter(has_text="word119")
    expect(reply).to_be_visible()
    wait_until(lambda: tab.page.evaluate("window.playedS") >= 2 * WORD_S)
    tab.button("Unmute").click()

    expect(reply.locator("del")).to_contain_text("word119")
    expect(reply).to_contain_text("Interrupted")
    # The microphone goes on, and may interrupt later replies too.
    cut = of(tab.sent, "conversation.item.truncate")[0]
    heard = reply.locator(".bubble span").inner_text().split()
    assert heard and heard == LONG.split()[: len(heard)]
    assert len(heard) == pytest.approx(cut["audio_end_ms"] / 1000 / WORD_S, abs=1)
    assert not of(tab.received, "error")


@pytest.mark.parametrize("transport", ["WebRTC", "WebSocket"])
def test_without_a_microphone_turns_can_be_typed_and_interrupt_a_reply(tab, fake, transport):
    tab.page.context.clear_permissions()
    if transport == "WebSocket":
        tab.lack_webrtc()
    tab.open(fake.url)
    tab.button("Start call").click()
    expect(tab["#call-microphone"]).to_contain_text("The microphone is blocked")
    tab.enter("Type a turn", "[endless] [slow] One. Two.")
    expect(tab[".assistant .timing"]).to_be_visible()
    expect(tab["#call-transport"]).to_have_text(transport)
    tab.enter("Type a turn", MARKUP)
    expect(tab[".user .bubble"].last).to_have_text(MARKUP)
    expect(tab[".assistant .bubble"].last).to_have_text(MARKUP)
    expect(tab["#call-latency"]).to_contain_text("Median of 2 typed turns")
    tab.enter("Type a turn", "[refuse]")
    expect(tab["#call-error"]).to_have_text("The fake model refuses.")
    tab.button("Hang up").click()
    expect(tab["#call-state"]).to_have_text("Not in a call")
    assert not of(tab.received, "error")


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
    assert {event["type"] for event in tab.sent} == {"input_audio_buffer.append"}


def test_a_call_that_is_refused_says_why(tab, studio):
    tab.open(studio.url)
    tab["#call-model"].select_option("echo")
    tab.field("Instructions").fill("[refuse]")
    tab.button("Start call").click()
    expect(tab["#call-error"]).to_have_text("The fake model refuses.")
    expect(tab.button("Start call")).to_be_enabled()
    expect(tab["#call-error"]).to_have_text("The fake model refuses.")


def test_an_origin_that_is_not_secure_is_explained_and_can_still_type(tab, studio):
    tab.open(studio.url.replace("127.0.0.1", PLAIN_HOST))
    expect(tab["#call-microphone"]).to_contain_text("only on HTTPS or localhost")
    tab.button("Start call").click()
    tab.enter("Type a turn", "Hello.")
    expect(tab[".assistant .bubble"]).to_have_text("Hello.")
