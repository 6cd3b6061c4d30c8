"""What people do to the page in real use: impatient clicks, odd files, and a server that changes under them."""

import pytest
from playwright.sync_api import expect

from tests.fakes import FAKES
from tests.media.samples import recording
from tests.servers import free_port, launch
from tests.web.browsing import question
from tests.web.test_call import VERY_LONG, expect_only_heard_words
from tests.web.test_speech import upload

AT_END = "log => log.scrollHeight - log.scrollTop - log.clientHeight < 2 && log.scrollTop > 0"


@pytest.mark.parametrize("transport", ["WebRTC", "WebSocket"])
def test_hanging_up_with_a_double_click_keeps_only_the_heard_words(tab, fake, transport):
    if transport == "WebSocket":
        tab.lack_webrtc()
    tab.be_patient()
    tab.page.set_viewport_size({"width": 400, "height": 600})
    tab.open(fake.url)
    tab.button("Start call").click()
    tab.enter("Type a turn", " ")
    expect(tab["#call-error"]).to_have_text("Type something first.")
    tab.enter("Type a turn", VERY_LONG)
    tab.page.get_by_role("tab", name="Chat").click()
    expect(tab["#microphone-on"]).to_be_visible()
    expect(tab[".assistant"]).to_contain_text("word99")
    tab.page.get_by_role("tab", name="Call").click()
    tab.page.wait_for_function(f"() => ({AT_END})(document.getElementById('call-log'))")
    expect(tab["#call-state"]).to_have_text("Speaking")
    tab.button("Hang up").dblclick()
    expect_only_heard_words(tab[".assistant"])
    expect(tab["#call-state"]).to_have_text("Not in a call")
    expect(tab["#microphone-on"]).to_be_hidden()


def test_the_page_follows_voices_and_an_upstream_that_change_elsewhere(tab, tmp_path):
    upstream = f'models.remote = {{ family = "upstream", url = "http://127.0.0.1:{free_port()}/v1" }}'
    options = "--port=0", f"--data-dir={tmp_path}", "--model", "fake-speech", "remote"
    with launch("serve", *options, config=FAKES + upstream) as server:
        tab.poll_often()
        tab.page.set_viewport_size({"width": 360, "height": 640})
        tab.open(server.url, "voices")
        upload(tab, "Ada", question())
        expect(tab["#clone-saved"]).to_have_text("Saved Ada.")
        expect(tab["#clone-saved"]).to_be_in_viewport()
        expect(tab.button("Save voice")).to_be_focused()
        expect(tab["#voices-list li"]).to_have_count(1)
        upload(tab, " ada", question())
        expect(tab["#clone-error"]).to_contain_text("already have a voice named Ada")

        twin = server.client.audio.voices.create(name="Ada", consent="yes", audio_sample=recording(question()))
        expect(tab["#voices-list h3"].last).to_have_text(f"Ada ({twin.id[-6:]})")
        next(tmp_path.rglob(f"{twin.id}.pcm")).write_bytes(b"")
        expect(tab["#voices-list li"].filter(has_text="Damaged")).to_have_count(1)
        next(path for path in tmp_path.rglob("voice_*.json") if path.stem != twin.id).write_bytes(b"{")
        expect(tab["#voices-list li"].filter(has_text="Damaged")).to_have_count(2)

        tab.page.get_by_role("tab", name="Workers").click()
        expect(tab["#workers-models li"].filter(has_text="remote is not ready").last).to_contain_text("Down")
        tab.page.goto("about:blank")


def test_a_transcript_that_is_cut_short_says_so_and_none_outlives_its_file(tab, studio):
    def without_its_end(route):
        reply = studio.http.post("/v1/audio/transcriptions", files={"file": sound}, data=fields)
        route.fulfill(content_type="text/event-stream", body=reply.text.rpartition("data: ")[0])

    sound, fields = recording(question()), {"model": "diarizer", "response_format": "diarized_json", "stream": True}
    tab.allow_error("status of 400")
    tab.open(studio.url, "transcribe")
    tab.button("Transcribe").click()
    expect(tab["#transcribe-error"]).to_have_text("Record or upload something first.")
    tab["#transcribe-model"].select_option("diarizer")
    tab.upload("transcribe", "talk.wav", sound)
    tab.page.route("**/transcriptions", without_its_end, times=1)
    tab.button("Transcribe").click()
    expect(tab["#transcribe-cut"]).to_contain_text("Incomplete: this transcript stops at 00:0")
    expect(tab["#transcribe-error"]).to_contain_text("The connection was lost")
    expect(tab["#transcribe-downloads button:visible"]).to_have_text(["Text"])
    assert tab.download("Text")[0] == "talk (incomplete).txt"

    tab.upload("transcribe", "broken.wav", b"Not a recording")
    tab.page.route("**/transcriptions", lambda route: None, times=1)
    tab.button("Transcribe").click()
    expect(tab.button("Stop")).to_be_focused()
    tab.button("Stop").click()
    expect(tab.button("Transcribe")).to_be_focused()
    tab.button("Transcribe").click()
    expect(tab["#transcribe-error"]).not_to_be_empty()
    for stale in ("lines li", "cut:not(:empty)", "downloads"):
        expect(tab[f"#transcribe-{stale}"]).to_be_hidden()

    tab.upload("transcribe", "talk.wma", recording(question(), "asf", "pcm_s16le"))
    tab.button("Transcribe").click()
    tab.button("Play from 00:00").click()
    expect(tab["#transcribe-error"]).to_have_text("This browser cannot play talk.wma.")
