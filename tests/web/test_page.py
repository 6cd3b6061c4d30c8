"""The page as a whole: its files, keys, the fleet's state, and the keyboard."""

import re
import signal

from playwright.sync_api import expect

from gateway.config.keys import digest
from tests.fakes import FAKES
from tests.servers import free_port, launch, serve

FITS = "document.documentElement.scrollWidth <= innerWidth"
# Not a valid subprotocol name.
KEY = "c2VjcmV0/key=="
KEYED = f"""{FAKES}
keys.narrow = {{ sha256 = "{digest("narrow")}", tenant = "narrow", models = ["fake-speech"] }}
keys.typist = {{ sha256 = "{digest("typist/(1)")}", tenant = "t", models = ["fake-chat"], requests_per_minute = 2 }}
"""


def test_only_the_pages_own_files_are_served_and_under_a_strict_policy(fake):
    page = fake.http.get("/")
    assert page.headers["content-type"].startswith("text/html")
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy and "http" not in policy
    for name in ("nothing.js", "%2e%2e/app.py", "styles", "%00"):
        assert fake.http.get(f"/playground/files/{name}").json()["error"]["code"] == "unknown_url"


def give_key(tab, key):
    tab.page.get_by_label("API key").fill(key)
    tab.button("Continue").click()


def change_key(tab, key):
    tab.button("Change key").click()
    give_key(tab, key)
    expect(tab["#key-form"]).to_be_hidden()


def without_candidates(route):
    reply = route.fetch()
    route.fulfill(response=reply, body=re.sub(r"a=candidate.*\n", "", reply.text()))


def test_the_page_asks_for_a_key_and_follows_the_server_from_loading_to_gone_and_back(tab, redis_server):
    tab.allow_error("status of 401|net::ERR_")
    tab.be_patient()
    tab.poll_often()
    tab.page.set_viewport_size({"width": 360, "height": 640})
    options = {"config": KEYED, "env": {"GATEWAY_API_KEYS": KEY}}
    api_command = "api", "--port", free_port(), "--redis", redis_server.url
    with launch(*api_command, **options) as api:
        assert api.http.get("/playground/overview").status_code == 401
        tab.open(api.url)
        for key, error in (("  ", "Type or paste"), ("sk–1", "U+2013"), ("wrong", "does not know that key")):
            give_key(tab, key)
            expect(tab["#key-error"]).to_contain_text(error)
        give_key(tab, f"\u200b{KEY}\u00a0")
        expect(tab["#health"]).to_have_text("Waiting for 3 models")
        expect(tab["#call-note"]).to_contain_text("Waiting for a worker to load fake-speech")
        expect(tab.button("Start call")).to_be_disabled()

        models = "fake-speech", "fake-ears", "fake-chat"
        with launch("worker", "--redis", redis_server.url, "--model", *models, **options) as worker:
            expect(tab["#health"]).to_have_text("Ready")
            expect(tab[".load"]).to_have_count(3)
            header = tab["header"].bounding_box()["height"]
            tab.button("Start call").click()
            expect(tab["#call-state"]).to_have_text("Listening")
            assert all(tab[line].bounding_box()["height"] < 30 for line in ("h1", "#call-state"))
            assert tab["[role=tablist]"].bounding_box()["height"] < 50
            assert tab.page.evaluate(FITS) and tab["header"].bounding_box()["height"] == header

            change_key(tab, "narrow")
            expect(tab["#microphone-on"]).to_be_hidden()
            expect(tab["#call-state"]).to_have_text("Not in a call")
            expect(tab["#call-note"]).to_have_text("This API key may not use any chat model.")
            expect(tab[".load"]).to_have_count(1)

            change_key(tab, KEY)
            tab.button("Start call").click()
            tab.enter("Type a turn", "[endless] [slow] One. Two.")
            expect(tab["#call-state"]).to_have_text("Speaking")
            worker.process.kill()
        expect(tab["#call-state"]).to_have_text("Waiting for a model")
        stopped = "The worker that ran fake-ears, fake-chat, fake-speech has stopped. Waiting for another."
        expect(tab["#call-trouble"]).to_have_text(stopped)
        expect(tab["#health"]).to_have_text("3 models down")
        expect(tab["#workers-models .state"]).to_have_text(["Down"] * 4)
        tab.enter("Type a turn", "Anyone?")
        expect(tab[".user .bubble"].last).to_have_text("Anyone?")
        api.process.kill()
    expect(tab["#server-error"]).to_contain_text("The server cannot be reached.")
    expect(tab["#workers-models .state"]).to_have_text(["Offline"] * 4)
    expect(tab["#call-state"]).to_have_text("Reconnecting…")
    tab.button("Hang up").click()
    tab.button("Start call").click()
    expect(tab["#call-error"]).to_have_text("The server cannot be reached.")
    expect(tab["#call-microphone"]).to_be_empty()
    expect(tab["#microphone-on"]).to_be_hidden()
    expect(tab[".user .bubble"].last).to_have_text("Anyone?")
    with launch(*api_command, **options):
        expect(tab["#server-error"]).to_be_empty()
        expect(tab["#call-error"]).to_be_empty()
        tab.page.goto("about:blank")


def test_a_limited_key_gets_the_call_that_it_can_have_and_a_revoked_one_ends_its_call(tab):
    tab.allow_error("status of 401")
    tab.poll_often()
    with serve(config=KEYED) as server:
        tab.page.route("**/v1/realtime/calls", without_candidates)
        tab.open(server.url)
        give_key(tab, "typist/(1)")
        expect(tab["#call-advice"]).to_have_text("This API key may not use a transcriber, so you can only type.")
        tab.button("Start call").click()
        tab.enter("Type a turn", "Within two requests.")
        expect(tab[".assistant .bubble"]).to_have_text("Within two requests.")
        expect(tab["#call-transport"]).to_have_text("WebSocket")
        expect(tab["#call-error"]).to_be_empty()

        (server.folder / "config.toml").write_text(KEYED.replace(digest("typist/(1)"), digest("another")))
        server.process.send_signal(signal.SIGHUP)
        expect(tab["#key-form"]).to_be_visible()
        expect(tab["#call-state"]).to_have_text("Not in a call")
        tab.page.goto("about:blank")


def test_workers_show_their_load_and_models_their_abilities_and_whether_they_are_asleep(tab, studio):
    def state_of(model):
        return tab["#workers-models li"].filter(has=tab[f"h3:text-is('{model}')"]).locator(".state")

    tab.poll_often()
    request = {"model": "designer", "input": "[endless] [slow] Busy.", "response_format": "pcm"}
    with studio.http.stream("POST", "/v1/audio/speech", json=request):
        tab.open(studio.url, "workers")
        expect(tab[".load"].filter(has_text="designer")).to_contain_text("1 of 16 jobs")
    cloner = tab["#workers-models li"].filter(has_text="cloner")
    expect(cloner.locator("span, p")).to_have_text(["Random weights", "Speech · clones voices", "0 queued", "Ready"])

    expect(state_of("sleeper")).to_have_text("Asleep")
    expect(state_of("drowsy")).to_have_text("Partly asleep")
    tab.show("Speech")
    tab["#speech-model"].select_option("sleeper")
    expect(tab["#speech-note"]).to_contain_text("Asleep: sleeper.")
    tab.button("Speak").click()
    expect(tab["#speech-note"]).to_be_empty()
    expect(state_of("sleeper")).to_have_text("Ready")


def test_every_view_is_reached_by_keyboard_labelled_and_fits_a_phone(tab, studio):
    tab.page.set_viewport_size({"width": 340, "height": 700})
    tab.open(studio.url, "workers")
    expect(tab["#health"]).to_have_text("Ready")
    tab.page.keyboard.press("Tab")
    for name in ("Call", "Speech", "Transcribe", "Voices", "Chat", "Workers"):
        tab.page.keyboard.press("ArrowRight")
        expect(tab.page.get_by_role("tab", name=name, selected=True)).to_be_focused()
        tree = tab.page.get_by_role("tabpanel", name=name).aria_snapshot()
        roles = {line.split()[1].rstrip(":") for line in tree.splitlines() if '"' not in line}
        assert not roles & {"button", "checkbox", "combobox", "progressbar", "slider", "textbox"}, tree
        assert tab.page.evaluate(FITS)
    tab.page.get_by_role("link", name="API docs").click()
    expect(tab["#SpeechRequest"]).to_contain_text("8000, 16000, 22050, 24000, 32000, 44100, 48000")
    for shown in ("audio_sample form required", "intent query", "Authorization: Bearer KEY", "text.append"):
        expect(tab["body"]).to_contain_text(shown)
    assert tab.page.evaluate(FITS)
