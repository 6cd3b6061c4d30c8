"""The page as a whole: its files, keys, the fleet's state, and the keyboard."""

from playwright.sync_api import expect

from gateway.config.keys import digest
from tests.fakes import FAKES
from tests.servers import launch

# Not a valid subprotocol name.
KEY = "c2VjcmV0/key=="
KEYED = f"""{FAKES}
keys.narrow = {{ sha256 = "{digest("narrow")}", tenant = "narrow", models = ["fake-speech"] }}
"""


def test_only_the_pages_own_files_are_served_and_under_a_strict_policy(fake):
    page = fake.http.get("/")
    assert page.headers["content-type"].startswith("text/html")
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy and "http" not in policy
    for name in ("nothing.js", "%2e%2e/app.py", "styles", "%00"):
        assert fake.http.get(f"/playground/files/{name}").json()["error"]["code"] == "unknown_url"


def test_the_page_asks_for_a_key_and_follows_the_server_from_loading_to_gone(tab, redis_server):
    tab.allow_error("status of 401|net::ERR_")
    options = {"config": KEYED, "env": {"GATEWAY_API_KEYS": KEY}}
    with launch("api", "--port", 0, "--redis", redis_server.url, **options) as api:
        assert api.http.get("/playground/overview").status_code == 401
        tab.open(api.url)
        tab.page.get_by_label("API key").fill("wrong")
        tab.button("Continue").click()
        expect(tab["#key-error"]).to_have_text("The server does not know that key.")
        tab.page.get_by_label("API key").fill(KEY)
        tab.button("Continue").click()
        expect(tab["#health"]).to_have_text("Waiting for 3 models")
        expect(tab["#call-note"]).to_contain_text("Waiting for a worker to load fake-speech")
        expect(tab.button("Start call")).to_be_disabled()

        with launch(
            "worker", "--redis", redis_server.url, "--model", "fake-speech", "fake-ears", "fake-chat", **options
        ):
            expect(tab["#health"]).to_have_text("Ready")
            narrow = api.http.get("/playground/overview", headers={"authorization": "Bearer narrow"})
            assert "fake-speech" in narrow.text and "fake-ears" not in narrow.text
            for key, note in (("narrow", "This API key may not use any chat model."), (KEY, "")):
                tab.button("Change key").click()
                tab.page.get_by_label("API key").fill(key)
                tab.button("Continue").click()
                expect(tab["#key-form"]).to_be_hidden()
                expect(tab["#call-note"]).to_have_text(note)
            tab.button("Start call").click()
            tab.enter("Type a turn", "Hello.")
            expect(tab[".assistant .bubble"]).to_have_text("Hello.")
            api.process.kill()
            expect(tab["#call-error"]).to_have_text("The connection to the server was lost.")
    expect(tab["#server-error"]).to_contain_text("The server cannot be reached.")
    tab.button("Start call").click()
    expect(tab["#call-error"]).to_have_text("The server cannot be reached.")
    expect(tab[".assistant .bubble"]).to_have_text("Hello.")
    tab.page.get_by_role("tab", name="Workers").click()
    expect(tab["#workers-models .state"]).to_have_text(["Offline"] * 4)
    expect(tab[".load"]).to_have_count(0)


def test_workers_show_their_load_and_models_their_abilities(tab, studio):
    request = {"model": "designer", "input": "[endless] [slow] Busy.", "response_format": "pcm"}
    with studio.http.stream("POST", "/v1/audio/speech", json=request):
        tab.open(studio.url, "workers")
        expect(tab[".load"].filter(has_text="designer")).to_contain_text("1 of 16 jobs")
    cloner = tab["#workers-models li"].filter(has_text="cloner")
    expect(cloner.locator("span, p")).to_have_text(["Random weights", "Speech · clones voices", "0 queued", "Ready"])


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
        assert tab.page.evaluate("document.documentElement.scrollWidth <= innerWidth")
