import shutil

import pytest
from playwright.sync_api import expect

from tests.fakes import FAKES
from tests.servers import serve
from tests.web.browsing import PLAIN_HOST, Tab, chromium

PATIENCE_MS = 60_000
STUDIO = f"""{FAKES}
access.hosts = ["{PLAIN_HOST}"]
models.echo = {{ family = "tests.realtime.echo" }}
models.cloner = {{ family = "tests.fakes", task = "speech", info = {{ clones = true, random_weights = true }} }}
models.diarizer = {{ family = "tests.fakes", task = "transcription", info = {{ voiceprints = true }} }}
models.sleeper = {{ family = "tests.fakes", task = "speech", idle_s = 600 }}
models.designer = {{ family = "tests.fakes", task = "speech", info = {{ designs = true }} }}
cascades.drowsy = {{ chat = "fake-chat", speech = "sleeper" }}
"""

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="session")
def studio():
    """The fakes, with models that clone voices, design them, tell speakers apart, sleep, and hold full-duplex calls."""
    more = "echo", "cloner", "designer", "diarizer", "sleeper"
    with serve("--model", "fake-speech", "fake-ears", "fake-chat", *more, config=STUDIO) as server:
        yield server


@pytest.fixture(scope="package")
def microphone(tmp_path_factory):
    return tmp_path_factory.mktemp("web") / "microphone.wav"


# Playwright keeps an event loop running in this thread, so it must end before other packages' asynchronous tests.
@pytest.fixture(scope="package")
def browser(microphone):
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("needs chromium on PATH")
    with chromium(path, microphone) as browser:
        yield browser


@pytest.fixture
def tab(browser, microphone):
    """Fails the test if the console has an error, or a request leaves loopback."""
    with browser.new_context(permissions=["microphone"], reduced_motion="reduce") as context:
        context.set_default_timeout(PATIENCE_MS)
        tab = Tab(context.new_page(), microphone)
        yield tab
        tab.check()
