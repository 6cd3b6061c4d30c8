"""The Speech and Voices tabs."""

import re
import wave
from io import BytesIO

import av
import numpy as np
from playwright.sync_api import expect

from tests.media.samples import browser_webm, recording, silence, speech
from tests.servers import wait_until
from tests.web.browsing import MARKUP, QUESTION, question


def upload(tab, name, samples):
    tab["#clone-name"].fill(name)
    tab["#clone-file"].set_input_files({"name": "me.webm", "mimeType": "audio/webm", "buffer": browser_webm(samples)})
    tab["#clone-consent"].check()
    tab.button("Save voice").click()


def test_speech_plays_as_it_streams_and_downloads_as_the_api_made_it(tab, studio):
    tab.open(studio.url, "speech")
    tab["#speech-voice"].select_option("bob")
    tab.field("Text").fill("[endless] [slow] Never done.")
    tab.button("Speak").click()
    expect(tab["#speech-state"]).to_have_text("Playing")
    expect(tab["#speech-first"]).to_contain_text("s")
    tab.button("Stop").click()
    wait_until(lambda: studio.metric("gateway_requests_total", endpoint="speech", outcome="cancelled"))

    expect(tab["#speech-cut"]).to_contain_text("Incomplete")
    expect(tab.button("Speak")).to_be_focused()
    with wave.open(BytesIO(tab.download("Download")[1])) as file:
        assert file.getnframes() > 0

    tab.field("Text").fill("One two three.")
    tab.field("Format").select_option("mp3")
    with tab.page.expect_request("**/speech") as sent:
        tab.button("Speak").click()
    expect(tab["#speech-rate"]).to_contain_text("×")
    expect(tab["#speech-cut"]).to_be_empty()
    name, content = tab.download("Download")
    with av.open(BytesIO(content)) as container:
        assert (name, container.format.name) == ("speech.mp3", "mp3")
    asked = sent.value.post_data_json
    assert (asked["model"], asked["voice"]) == ("fake-speech", "bob")
    direct = studio.http.post("/v1/audio/speech", json=asked | {"stream_format": "audio", "word_times": False}).content
    tab.field("Format").select_option("pcm")
    assert tab.download("Download") == ("speech.pcm", direct)

    tab.allow_error("status of 400")
    tab.field("Text").fill("[refuse]")
    tab.button("Speak").click()
    expect(tab["#speech-error"]).to_have_text("The fake model refuses.")
    expect(tab["#speech-note"]).to_be_empty()
    tab["#speech-model"].select_option("cloner")
    expect(tab["#speech-note"]).to_contain_text("random weights")


def test_voices_are_recorded_uploaded_designed_tried_and_deleted(tab, studio):
    # With no pause, so that any two seconds of it make a sample.
    tab.will_hear(np.tile(speech(QUESTION), 20))
    tab.open(studio.url, "voices")
    tab.button("Record").click()
    tab["#design-name"].fill("Captain")
    tab["#design-prompt"].fill("An old sailor")
    tab.button("Design voice").click()
    expect(tab["#voices-list li"]).to_contain_text(["An old sailor"])

    tab["#clone-name"].fill(MARKUP)
    tab["#clone-consent"].check()
    expect(tab["#clone-clock"]).to_have_text(re.compile(r"[2-9] s|\d\d s"))
    tab.button("Stop recording").click()
    tab.button("Save voice").click()
    expect(tab["#voices-list li"]).to_have_count(2)

    tab.allow_error("status of 400")
    upload(tab, "Uploaded", silence(2))
    expect(tab["#clone-error"]).to_contain_text("silent")
    tab.upload("clone", "long.wav", recording(silence(60)))
    tab.button("Save voice").click()
    expect(tab["#clone-error"]).to_contain_text("is 60.00 seconds long; the duration limit is 30")
    upload(tab, "Uploaded", question())
    expect(tab["#voices-list li"]).to_have_count(3)
    ids = {voice["name"]: voice["id"] for voice in studio.http.get("/v1/audio/voices").json()["data"]}
    assert sorted(tab["#voices-list h3"].all_inner_texts()) == sorted(ids) == [MARKUP, "Captain", "Uploaded"]

    with tab.page.expect_response("**/speech") as reply:
        tab.button("Try Captain").click()
    assert reply.value.ok and reply.value.request.post_data_json["voice"] == {"id": ids["Captain"]}
    tab.page.once("dialog", lambda dialog: dialog.accept())
    tab.button("Delete Captain").click()
    expect(tab["#voices-list li"]).to_have_count(2)
    assert studio.http.get(f"/v1/audio/voices/{ids['Captain']}").status_code == 404

    tab.page.get_by_role("tab", name="Speech").click()
    expect(tab["#speech-voice"]).not_to_contain_text("Uploaded")
    tab["#speech-model"].select_option("cloner")
    expect(tab["#speech-voice"]).to_contain_text("Uploaded (custom)")


def test_a_server_that_cannot_clone_says_what_to_serve(tab, fake):
    tab.open(fake.url, "voices")
    for notice in ("#voices-no-cloner", "#voices-no-designer"):
        expect(tab[notice]).to_be_visible()
        expect(tab[notice]).to_contain_text("--model fake-speech fake-ears fake-chat --model vibevoice")
