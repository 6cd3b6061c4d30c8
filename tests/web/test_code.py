"""The code under each tab runs as it stands, and gives what the tab gave."""

import re
import wave
from io import BytesIO
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.media.samples import browser_webm, picture, quadrants, recording, speech
from tests.web.browsing import MARKUP, QUESTION, question
from tests.web.test_chat import attach

PASTE = """(field, bytes) => {
    const clipboardData = new DataTransfer();
    clipboardData.setData("text/plain", "Look");
    clipboardData.items.add(new File([new Uint8Array(bytes)], "pasted.png", { type: "image/png" }));
    return field.dispatchEvent(new ClipboardEvent("paste", { clipboardData, bubbles: true, cancelable: true }));
}"""
# A sample leaves its files for the interpreter to close, as the SDK's own do.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.fixture
def run_code(tab, tmp_path, monkeypatch, capsys):
    """Runs what a tab shows, in a folder that holds only the files that it offers. Returns what that prints."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    def run(view):
        panel = tab[f"#{view}-code"]
        expect(panel).to_be_visible()
        panel.evaluate("panel => (panel.open = true)")
        for button in panel.locator("button").all_inner_texts():
            name, content = tab.download(button)
            Path(name).write_bytes(content)
        exec(panel.locator("pre").text_content(), {})
        return capsys.readouterr().out.strip()

    return run


def frames(content):
    """The audio of a WAV file whose header tells its length."""
    with wave.open(BytesIO(content)) as file:
        audio = file.readframes(file.getnframes())
        assert len(audio) == 2 * file.getnframes() > 0
        return audio


def test_speech(tab, fake, run_code):
    tab.open(fake.url, "speech")
    expect(tab.button("Speak")).to_be_enabled()
    tab.field("Text").fill("  ")
    tab.button("Speak").click()
    expect(tab["#speech-error"]).to_have_text("Type some text first.")
    tab.field("Text").fill(f'🦊 "Quoted" \\ {"again " * 30}')
    expect(tab["#speech-error"]).to_be_empty()
    tab.field("Subtitles").select_option("vtt")
    with tab.page.expect_request("**/speech") as sent:
        tab.button("Speak").click()
    expect(tab["#speech-words mark"]).to_have_text("again")
    expect(tab["#speech-code"]).to_contain_text(f'"seed": {sent.value.post_data_json["seed"]}')
    run_code("speech")
    assert frames(Path("speech.wav").read_bytes()) == frames(tab.download("Download")[1])
    assert Path("speech.vtt").read_bytes() == tab.download("Download speech.vtt")[1]
    assert "again again" in Path("speech.vtt").read_text()
    tab.field("Format").select_option("flac")
    run_code("speech")
    assert Path("speech.flac").read_bytes() == tab.download("Download")[1]


def test_transcribe(tab, studio, run_code):
    tab.will_hear(question(times=5))
    tab.open(studio.url, "transcribe")
    tab.button("Record").click()
    expect(tab["#transcribe-clock"]).to_have_text(re.compile(r"[2-9] s|\d\d s"))
    for model, speakers in (("fake-ears", {}), ("diarizer", {"num_speakers": 1})):
        tab["#transcribe-model"].select_option(model)
        if speakers:
            tab.field("Number of speakers").fill("1")
        tab.button("Transcribe").click()
        expect(tab.button("SRT")).to_be_visible()
        heard = " ".join(tab["#transcribe-lines p"].all_inner_texts())
        assert heard.startswith("w0") and re.findall(r"w\d+", run_code("transcribe")) == heard.split()
        assert re.findall(r"w\d+", tab.download("Text")[1].decode()) == heard.split()
        for kind in ("srt", "vtt"):
            fields, file = {"model": model, "response_format": kind, **speakers}, Path("recording.wav").read_bytes()
            direct = studio.http.post("/v1/audio/transcriptions", data=fields, files={"file": file})
            assert tab.download(kind.upper()) == (f"recording.{kind}", direct.content)
    expect(tab["#transcribe-lines .tag"].first).to_have_text("Speaker A")
    expect(tab["#microphone-on"]).to_be_hidden()
    expect(tab["#transcribe-code"]).to_contain_text('"num_speakers": 1')
    tab.button("Play from 00:00").first.click()
    tab.page.wait_for_function("() => document.getElementById('transcribe-audio').played.length")


def test_chat(tab, fake, run_code):
    tab.allow_error("status of 400")
    tab.open(fake.url, "chat")
    tab.button("Send").click()
    expect(tab["#chat-error"]).to_have_text("Type a message, or attach a file.")
    for _ in range(2):
        assert tab["#chat-text"].evaluate(PASTE, list(picture(quadrants()))), "The browser must insert the text"
    attach(tab, ("note.webm", "video/webm", browser_webm(question())))
    tab["#chat-text"].fill(f"[slow] {MARKUP}")
    tab.button("Send").dblclick()
    answer = f"<image> <image> w0 w1 [slow] {MARKUP}"
    expect(tab[".assistant[aria-busy=false] .bubble"]).to_have_text(answer)
    expect(tab[".user"]).to_have_count(1)
    expect(tab["#chat-error"]).to_be_empty()
    expect(tab["#chat-text"]).to_be_focused()
    assert run_code("chat") == answer
    assert {path.name for path in Path().iterdir()} == {"pasted.png", "1-pasted.png", "note.webm"}

    tab.page.get_by_label("Speak the replies").check()
    tab.enter("Message", "Good morning.")
    expect(tab["#chat-code"]).to_contain_text("Good morning.")
    assert run_code("chat") == "Good morning." and frames(Path("reply.wav").read_bytes())


def test_calls(tab, studio, run_code):
    tab.speak_on_cue()
    tab.open(studio.url)
    tab.button("Start call").click()
    for turn in ("Hello.", 'Say "time.sleep".'):
        tab.enter("Type a turn", turn)
        expect(tab[".assistant[aria-busy=false] .bubble"].last).to_contain_text(turn)
    expect(tab["#call-code"]).to_contain_text("time.sleep")
    tab.button("Hang up").click()
    assert run_code("call") == 'Hello.\nSay "time.sleep".' and frames(Path("call.wav").read_bytes())

    tab["#call-model"].select_option("echo")
    tab["#call-voice"].select_option("bob")
    tab.field("Instructions").fill("a parrot")
    tab.button("Start call").click()
    expect(tab["#call-transport"]).not_to_be_empty()
    tab.say(speech(QUESTION)[:8000])
    expect(tab[".assistant .bubble"].first).to_have_text("bob as a parrot")
    tab.button("Hang up").click()
    assert run_code("call").startswith("bob as a parrot") and frames(Path("call.wav").read_bytes())


def test_voices_and_workers(tab, studio, run_code):
    tab.open(studio.url, "voices")
    tab["#clone-name"].fill("Cloned")
    tab.upload("clone", "me.wav", recording(question()))
    tab["#clone-consent"].check()
    tab["#design-name"].fill("Designed")
    tab["#design-prompt"].fill("An old sailor")
    for button, name in (("Save voice", "Cloned"), ("Design voice", "Designed")):
        tab.button(button).click()
        expect(tab["#voices-code"]).to_contain_text(name)
        assert studio.http.get(f"/v1/audio/voices/{run_code('voices')}").json()["name"] == name
    for voice in studio.http.get("/v1/audio/voices").json()["data"]:
        studio.http.delete(f"/v1/audio/voices/{voice['id']}")
    tab.show("Workers")
    assert {"cloner", "assistant"} <= set(run_code("workers").split())
