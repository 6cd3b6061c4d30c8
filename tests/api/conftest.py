import pytest

from tests.servers import serve

STRICT = """
serve = ["fake-speech", "fake-ears", "fake-chat", "org/fake-eyes", "one-slot", "text-only", "rambler", "narrow"]
aliases = { narrator = "fake-speech" }
models.fake-speech = { family = "tests.fakes", task = "speech" }
models.fake-ears = { family = "tests.fakes", task = "transcription" }
models.fake-chat = { family = "tests.fakes", task = "chat" }
models."org/fake-eyes" = { family = "tests.api.fakes", task = "chat" }
models.one-slot = { family = "tests.fakes", task = "speech", max_jobs = 1 }
models.text-only = { family = "tests.fakes", task = "chat", info = { media = [], random_weights = true } }
models.narrow.family = "tests.fakes"
models.narrow.task = "transcription"
models.narrow.info = { translates = false, logprobs = false, languages = {} }
models.rambler = { family = "tests.api.fakes", task = "speech" }
queue = { max_waiting = 3 }
fetch = { allowed_networks = ["127.0.0.1/32"], max_mb = 0.1, timeout_s = 2 }

[limits]
speech_input_chars = 5000
request_body_mb = 2
recording_s = 20
picture_megapixels = 1
picture_aspect = 10
video_s = 10
media_parts = 3
json_depth = 12
stalled_client_s = 2
"""


@pytest.fixture(scope="session")
def strict():
    """Fakes behind the keys "first" and "second", with small limits. Its own clients send the first key."""
    with serve(config=STRICT, env={"GATEWAY_API_KEYS": "first, second"}) as server:
        server.client = server.client_with("first")
        server.http.headers["authorization"] = "Bearer first"
        yield server


@pytest.fixture(autouse=True)
def no_unexpected_failure(request):
    """Whatever a client does, the API logs no traceback of its own."""
    servers = [request.getfixturevalue(name) for name in ("fake", "strict") if name in request.fixturenames]
    before = [len(server.log()) for server in servers]
    yield
    for server, start in zip(servers, before, strict=True):
        log = server.log()[start:]
        assert "Traceback" not in log or "The fake model raises" in log, log
