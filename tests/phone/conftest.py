import base64
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest

from gateway.config.keys import digest
from tests.fakes import FAKES
from tests.servers import RedisServer, free_port, launch, serve, wait_until

SECRET = "whsec_" + base64.b64encode(b"a secret for tests, of 32 bytes.").decode()
SECOND_PHONE_PORT = free_port()


class App(ThreadingHTTPServer):
    """Takes webhooks, and checks each with the SDK. A call with the header `X-App: fail` gets a 500."""

    def __init__(self):
        self.events, app = {"/incoming": queue.Queue(), "/ended": queue.Queue()}, self
        webhooks = openai.OpenAI(api_key="unused", webhook_secret=SECRET).webhooks

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                app.events[self.path].put(webhooks.unwrap(body, dict(self.headers)))
                self.send_response(500 if b'"value":"fail"' in body else 200)
                self.end_headers()

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def incoming(self):
        """The Realtime API's event for the next call, and the Live API's."""
        return sorted((self.events["/incoming"].get(timeout=30) for _ in range(2)), key=lambda e: e.type, reverse=True)

    def ended(self, call_id=None):
        while True:
            data = self.events["/ended"].get(timeout=30).to_dict(warnings=False)["data"]
            if call_id in (None, data["call_id"]):
                return data


@pytest.fixture(scope="package")
def any_app():
    with App() as app:
        threading.Thread(target=app.serve_forever, daemon=True).start()
        yield app
        app.shutdown()


@pytest.fixture
def app(any_app):
    any_app.events = {path: queue.Queue() for path in any_app.events}
    return any_app


@pytest.fixture(scope="package")
def office(any_app):
    """A server that gives its calls to the app, and a second API process, which is `office.other`."""
    shared = f"""{FAKES}
    keys.unused = {{ sha256 = "{digest("unused")}", tenant = "a" }}
    keys.stranger = {{ sha256 = "{digest("stranger")}", tenant = "b" }}
    """
    config = f"""{shared}
    calls = {{ webhook_url = "{any_app.url}/ended", record = true }}
    [sip]
    listen = "127.0.0.1:{free_port()}"
    allowed_networks = ["127.0.0.0/30"]
    key = "unused"
    webhook_url = "{any_app.url}/incoming"
    webhook_events = ["realtime.call.incoming", "live.transport.incoming"]
    ring_s = 4
    timeout_s = 3
    """
    with (
        RedisServer() as redis,
        launch("api", "--port=0", "--redis", redis.url, config=shared) as other,
        serve("--redis", redis.url, config=config, env={"GATEWAY_WEBHOOK_SECRET": SECRET}) as server,
    ):
        server.other = other
        wait_until(lambda: other.http.get("/ready").status_code == 200)
        yield server


@pytest.fixture(scope="package")
def shop(any_app):
    """A server whose file answers every call. Its model hears any speech as an order to call its first tool."""
    config = f"""{FAKES}
    calls.webhook_url = "{any_app.url}/ended"
    [sip]
    listen = "127.0.0.1:{free_port()}"
    [sip.session]
    greeting = "Hello from the shop."
    transfers.Oslo = "sip:phone@127.0.0.1:{SECOND_PHONE_PORT}"
    audio.input.transcription.prompt = "say:Please [call]"
    """
    with serve(config=config, env={"GATEWAY_WEBHOOK_SECRET": SECRET}) as server:
        yield server
