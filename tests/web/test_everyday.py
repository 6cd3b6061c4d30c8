"""What people do to the page in real use: impatient clicks, odd files, and a server that changes under them."""

import re
from pathlib import Path

import av
import pytest
from playwright.sync_api import expect

from tests.fakes import FAKES
from tests.media.samples import browser_webm, picture, quadrants, recording
from tests.servers import free_port, launch
from tests.web.browsing import MARKUP, question
from tests.web.test_call import LONG
from tests.web.test_chat import attach
from tests.web.test_speech import upload

PASTE = """(field, bytes) => {
    const clipboardData = new DataTransfer();
    clipboardData.setData("text/plain", "Look");
    clipboardData.items.add(new File([new Uint8Array(bytes)], "pasted.png", { type: "image/png" }));
    return field.dispatchEvent(new ClipboardEvent("paste", { clipboardData, bubbles: true, cancelable: true }));
}"""
AT_END = "log => log.scrollHeight - log.scrollTop - log.clientHeight < 2 && log.scrollTop > 0"


def downloaded(tab, link):
    with tab.page.expect_download() as download:
        tab.page.get_by_role("link", name=link).click()
    return Path(download.value.path())


@pytest.fixture
def run_code(tab, tmp_path, monkeypatch):
    """Runs what a tab shows, in a folder that holds the given files."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    def run(view, files=()):
        for name, content in dict(files).items():
            Path(name).write_bytes(content)
        expect(tab[f"#{view}-code"]).to_be_visible()
        exec(tab[f"#{view}-code pre"].text_content(), {})

    return run


def test_speech_is_highlighted_saved_in_the_chosen_format_and_shown_as_code(tab, fake, run_code):
    tab.open(fake.url, "speech")
    expect(tab.button("Speak")).to_be_enabled()
    tab.field("Text").fill("  ")
    tab.button("Speak").click()
    expect(tab["#speech-error"]).to_have_text("Type some text first.")
    tab.field("Text").fill(f'🦊 "Quoted" \\ {"again " * 30}')
    expect(tab["#speech-error"]).to_be_empty()
    expect(tab.page.get_by_role("slider", name="Speed")).to_be_visible()
    tab.field("Format").select_option("flac")
    tab.button("Speak").click()
    expect(tab["#speech-words mark"]).to_have_text("again")
    expect(tab["#speech-download"]).to_have_attribute("download", "speech.flac")
    run_code("speech")
    for file in (downloaded(tab, "Download"), "speech.flac"):
        with av.open(str(file)) as container:
            assert container.format.name == "flac"


def test_a_recording_is_transcribed_with_times_that_play_and_three_downloads(tab, fake, run_code, capsys):
    tab.open(fake.url, "transcribe")
    tab.button("Transcribe").click()
    expect(tab["#transcribe-error"]).to_have_text("Record or upload something first.")
    sound = recording(question())
    tab["#transcribe-file"].set_input_files({"name": "talk.wav", "mimeType": "audio/wav", "buffer": sound})
    tab.button("Transcribe").click()
    expect(tab["#transcribe-lines p"]).to_have_text("w0 w1")
    tab.button("Play from 00:00").click()
    tab.page.wait_for_function("() => document.getElementById('transcribe-audio').played.length")
    assert downloaded(tab, "Text").read_text() == "w0 w1\n"
    assert re.fullmatch(r"1\n00:00:00,\d{3} --> 00:00:0\d,\d{3}\nw0 w1\n\n", downloaded(tab, "SRT").read_text())
    assert re.fullmatch(r"WEBVTT\n\n00:00:00\.\d{3} --> \S+\nw0 w1\n\n", downloaded(tab, "VTT").read_text())
    run_code("transcribe", {"talk.wav": sound})
    assert "w0 w1" in capsys.readouterr().out


def test_the_microphone_is_transcribed_with_its_speaker(tab, starter):
    tab.will_hear(question(times=4))
    tab.open(starter.url, "transcribe")
    tab.button("Record").click()
    expect(tab["#transcribe-clock"]).to_have_text(re.compile(r"[5-9] s|\d\d s"))
    tab.button("Transcribe").click()
    expect(tab["#transcribe-lines"]).to_contain_text(re.compile("Speaker A.*France"))
    expect(tab["#microphone-on"]).to_be_hidden()


def test_chat_keeps_pasted_text_takes_sound_in_a_video_file_and_survives_a_double_click(tab, fake, run_code):
    tab.allow_error("status of 400")
    tab.open(fake.url, "chat")
    tab.button("Send").click()
    expect(tab["#chat-error"]).to_have_text("Type a message, or attach a file.")
    image, sound = picture(quadrants()), browser_webm(question())
    assert tab["#chat-text"].evaluate(PASTE, list(image)), "The browser must be left to insert the text"
    attach(tab, ("note.webm", "video/webm", sound))
    tab["#chat-text"].fill(f"[slow] {MARKUP}")
    tab.button("Send").dblclick()
    expect(tab[".assistant[aria-busy=false] .bubble"]).to_have_text(f"<image> w0 w1 [slow] {MARKUP}")
    expect(tab[".user"]).to_have_count(1)
    expect(tab["#chat-error"]).to_be_empty()
    run_code("chat", {"pasted.png": image, "note.webm": sound})


@pytest.mark.parametrize("transport", ["WebRTC", "WebSocket"])
def test_hanging_up_with_a_double_click_keeps_only_the_heard_words(tab, fake, transport):
    if transport == "WebSocket":
        tab.lack_webrtc()
    tab.page.set_viewport_size({"width": 400, "height": 600})
    tab.open(fake.url)
    tab.button("Start call").click()
    tab.enter("Type a turn", " ")
    expect(tab["#call-error"]).to_have_text("Type something first.")
    tab.enter("Type a turn", LONG)
    tab.page.get_by_role("tab", name="Chat").click()
    expect(tab["#microphone-on"]).to_be_visible()
    expect(tab[".assistant"]).to_contain_text("word99")
    tab.page.get_by_role("tab", name="Call").click()
    tab.page.wait_for_function(f"() => ({AT_END})(document.getElementById('call-log'))")
    tab.button("Hang up").dblclick()
    expect(tab[".assistant del"]).to_contain_text("word99")
    expect(tab["#call-state"]).to_have_text("Not in a call")
    expect(tab["#microphone-on"]).to_be_hidden()
    expect(tab["#call-code"]).to_contain_text("client.realtime.connect")


def test_the_page_follows_voices_and_an_upstream_that_change_elsewhere(tab, tmp_path):
    upstream = f'models.remote = {{ family = "upstream", url = "http://127.0.0.1:{free_port()}/v1" }}'
    options = "--port=0", f"--data-dir={tmp_path}", "--model", "fake-speech", "remote"
    with launch("serve", *options, config=FAKES + upstream) as server:
        tab.page.set_viewport_size({"width": 360, "height": 640})
        tab.open(server.url, "voices")
        upload(tab, "Ada", question())
        expect(tab["#clone-saved"]).to_have_text("Saved Ada.")
        expect(tab["#clone-saved"]).to_be_in_viewport()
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
