import pytest

from tests.fakes import FAKES
from tests.realtime.phone import dial
from tests.servers import serve

_MODELS = [f"--model=fake-{name}" for name in ("speech", "ears", "chat", "omni")]
_ODD_MODELS = """
models.fake-omni = { family = "tests.fakes", task = "chat", info = { media = ["audio"], voices = [{ name = "cy" }] } }
cascades.omni = { chat = "fake-omni" }
limits = { realtime_message_mib = 1, stalled_client_s = 1, media_parts = 2 }
"""


@pytest.fixture
def phone(fake):
    with dial(fake) as phone:
        yield phone


@pytest.fixture(scope="session")
def guarded():
    """The fakes behind API keys and low limits, with a chat model that hears and speaks by itself."""
    with serve(*_MODELS, config=FAKES + _ODD_MODELS, env={"GATEWAY_API_KEYS": "unused,other"}) as server:
        server.http.headers["authorization"] = "Bearer unused"
        yield server


@pytest.fixture(scope="session")
def echoing():
    """The fakes, and a duplex model that says back what it hears."""
    models = [f"--model={name}" for name in ("echo", "fake-chat", "fake-ears", "fake-speech")]
    with serve(*models, config=FAKES + 'models.echo = { family = "tests.realtime.echo" }') as server:
        yield server
