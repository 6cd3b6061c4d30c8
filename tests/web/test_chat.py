"""The Chat tab."""

from playwright.sync_api import expect

from tests.media.samples import picture, quadrants, recording, video
from tests.web.browsing import MARKUP, question


def attach(tab, *files):
    tab["#chat-files"].set_input_files([{"name": name, "mimeType": kind, "buffer": data} for name, kind, data in files])


def test_attachments_reach_the_model_and_stay_in_the_history(tab, fake):
    tab.open(fake.url, "chat")
    expect(tab["#chat-takes"]).to_have_text("Takes text, recordings, pictures and video.")
    attach(
        tab,
        ("a.png", "image/png", picture(quadrants())),
        ("b.webm", "video/webm", video([quadrants()] * 3, "webm", "libvpx")),
        ("c.wav", "audio/wav", recording(question())),
        ("spare.png", "image/png", picture(quadrants())),
        ("notes.txt", "text/plain", b"Hello"),
    )
    expect(tab["#chat-error"]).to_have_text("notes.txt is not a picture, a video or a recording.")
    tab.button("Remove spare.png").click()
    tab.enter("Message", MARKUP)
    answer = tab[".assistant[aria-busy=false] .bubble"]
    expect(answer).to_contain_text("<image> <video> w0")
    expect(answer).to_contain_text(MARKUP)
    expect(tab[".user :is(img, video, audio)"]).to_have_count(3)
    tab.enter("Message", "[history]")
    expect(answer.nth(1)).to_contain_text(f"{MARKUP} assistant: <image>")
    tab.button("New chat").click()
    tab.enter("Message", "[history]")
    expect(answer).to_have_text("user: [history]")


def test_a_reply_can_be_spoken_and_stopped(tab, fake):
    tab.open(fake.url, "chat")
    tab.page.get_by_label("Speak the replies").check()
    tab.enter("Message", "Good morning.")
    expect(tab[".assistant"]).to_contain_text("First audio")
    tab.enter("Message", "[endless] [slow] On and on.")
    expect(tab[".assistant .bubble"].nth(1)).to_contain_text("[endless]")
    tab.button("Stop").click()
    expect(tab[".assistant"].nth(1)).to_contain_text("Stopped")
    expect(tab["#chat-error"]).to_be_empty()
    expect(tab["#chat-text"]).to_be_focused()
    expect(tab["#chat-code"]).to_contain_text("On and on.")
    tab.button("New chat").click()
    expect(tab["#chat-code"]).to_be_hidden()


def test_a_message_that_is_refused_is_given_back(tab, fake):
    tab.allow_error("status of 400")
    tab.open(fake.url, "chat")
    expect(tab.button("Send")).to_be_enabled()
    attach(tab, ("good.png", "image/png", picture(quadrants())), ("broken.png", "image/png", b"Not a picture"))
    tab.enter("Message", "What is this?")
    expect(tab["#chat-error"]).to_contain_text("broken.png: ")
    expect(tab["#chat-text"]).to_have_value("What is this?")
    expect(tab.button("Remove broken.png")).to_be_visible()
    expect(tab[".message"]).to_have_count(0)
