"""A tab of the playground that records what it sends, and everything that it should not do."""

import base64
import json
import re
from contextlib import contextmanager
from urllib.parse import urlsplit

import numpy as np
from playwright.sync_api import sync_playwright

from tests.media.samples import recording, silence, speech

QUESTION = "What is the capital of France?"
MARKUP = "<img src=x onerror=alert(1)> <b>&amp;</b>"
# Chromium resolves this name, and no other, to loopback. Unlike localhost, it is not a secure origin.
PLAIN_HOST = "playground.test"
STAY_ON_LOOPBACK = [
    "--disable-background-networking",
    "--disable-component-update",
    # The first three send multicast packets. The others load two hidden pages for each window.
    "--disable-features=WebRtcHideLocalIpsWithMdns,MediaRouter,DialMediaRouteProvider,"
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup",
    "--allow-loopback-in-peer-connection",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP {PLAIN_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

OWN_MICROPHONE = """
    navigator.mediaDevices.getUserMedia = async () => {
        const context = new AudioContext({ sampleRate: 48000 });
        const microphone = context.createMediaStreamDestination();
        const quiet = new ConstantSourceNode(context, { offset: 0 });
        quiet.connect(microphone);
        quiet.start();
        window.say = async (file) => {
            const bytes = Uint8Array.from(atob(file), (each) => each.charCodeAt(0));
            const source = new AudioBufferSourceNode(context, { buffer: await context.decodeAudioData(bytes.buffer) });
            source.connect(microphone);
            source.start();
            await new Promise((resolve) => (source.onended = resolve));
        };
        return microphone.stream;
    };"""


def question(times=1):
    return np.concatenate([silence(0.4), speech(QUESTION), silence(0.8)] * times)


def milliseconds(text):
    number, unit = text.split()
    return float(number) * {"ms": 1, "s": 1000}[unit]


@contextmanager
def chromium(path, microphone):
    """Headless, with the wav file at `microphone` as its microphone."""
    flags = [
        *STAY_ON_LOOPBACK,
        "--deny-permission-prompts",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={microphone}%noloop",
    ]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=flags) as browser:
        yield browser


class Tab:
    def __init__(self, page, microphone):
        self.page = page
        self.sent, self.received = [], []
        self._microphone = microphone
        self._urls, self._errors, self._expected = [], [], []
        self.will_hear(silence(0.1))
        page.on("request", lambda request: self._urls.append(request.url))
        page.on("websocket", self._watch)
        page.on("pageerror", lambda error: self._errors.append(error.stack))
        page.on("console", lambda line: line.type == "error" and self._errors.append(line.text))

    def will_hear(self, samples):
        """What the microphone plays, once, each time that it is opened."""
        self._microphone.write_bytes(recording(samples, rate=48_000))

    def speak_on_cue(self):
        """The microphone is silent, but for what `say` is given."""
        self.page.add_init_script(OWN_MICROPHONE)

    def say(self, samples):
        """Returns when it has been said."""
        self.page.evaluate("file => say(file)", base64.b64encode(recording(samples, rate=48_000)).decode())

    def be_patient(self):
        """A call neither gives up on WebRTC nor hangs up early, however busy the machine is."""
        self._set_times("call/(links|call)", "GATHER|ROUTE|HANDSHAKES|LEAVING", 600_000)

    def poll_often(self):
        """The page learns of a change on the server sooner."""
        self._set_times("overview", "POLL|CHECK_VOICES", 300)

    def lack_webrtc(self):
        """Only a WebSocket's events are recorded in `sent` and `received`."""
        self.page.add_init_script("delete window.RTCPeerConnection")

    def open(self, url, view="call"):
        self.page.goto(f"{url}/#/{view}")

    def __getitem__(self, selector):
        return self.page.locator(selector)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def field(self, label):
        """In the open view."""
        return self.page.get_by_role("tabpanel").get_by_label(re.compile(f"^{label}"))

    def enter(self, label, text):
        self.field(label).and_(self["input, textarea"]).fill(text)
        self.page.keyboard.press("Enter")

    def show(self, view):
        self.page.get_by_role("tab", name=view).click()

    def upload(self, form, name, content):
        self[f"#{form}-file"].set_input_files({"name": name, "mimeType": "", "buffer": content})

    def download(self, button):
        """The name and the content of the file that a button saves."""
        with self.page.expect_download() as download:
            self.button(button).click()
        return download.value.suggested_filename, download.value.path().read_bytes()

    def allow_error(self, pattern):
        """Chromium logs every request that fails."""
        self._expected.append(pattern)

    def check(self):
        errors = [error for error in self._errors if not any(re.search(each, error) for each in self._expected)]
        assert not errors, errors
        hosts = {urlsplit(url.removeprefix("blob:")).hostname for url in self._urls if not url.startswith("data:")}
        assert hosts <= {"127.0.0.1", PLAIN_HOST}

    def _set_times(self, modules, constants, ms):
        def rewrite(route):
            reply = route.fetch()
            source, count = re.subn(rf"({constants})_MS = [\d_]+", rf"\1_MS = {ms}", reply.text())
            assert count, f"{route.request.url} has none of {constants}"
            route.fulfill(response=reply, body=source)

        self.page.route(re.compile(rf"/{modules}\.js"), rewrite)

    def _watch(self, socket):
        self._urls.append(socket.url)
        socket.on("framesent", lambda frame: self.sent.append(json.loads(frame)))
        socket.on("framereceived", lambda frame: self.received.append(json.loads(frame)))
