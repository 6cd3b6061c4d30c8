import pytest

from tests.models.upstream.mock import KEY, Mock
from tests.servers import free_port, serve

CONFIG = """
serve = ["fake-speech", "fake-ears", "big", "plain", "hasty", "jumpy", "absent"]
queue = {{ lease_s = 3 }}
models.fake-speech = {{ family = "tests.fakes", task = "speech" }}
models.fake-ears = {{ family = "tests.fakes", task = "transcription" }}
models.plain = {{ family = "upstream", url = "{url}/" }}
models.hasty = {{ family = "upstream", url = "{url}", first_token_timeout_s = 0.5 }}
models.jumpy = {{ family = "upstream", url = "{url}", stall_timeout_s = 0.4 }}
models.absent = {{ family = "upstream", url = "http://127.0.0.1:{unused_port}/v1" }}

[models.big]
family = "upstream"
url = "{url}"
model = "org/big-model"
api_key_env = "BIG_KEY"
media = ["image", "video"]
extra_body = {{ chat_template_kwargs = {{ enable_thinking = false }} }}
reasoning_body = {{ chat_template_kwargs = {{ enable_thinking = true }} }}
"""


@pytest.fixture(scope="session")
def mock():
    with Mock() as server:
        yield server


@pytest.fixture(scope="session")
def gateway(mock):
    """`big` is also the chat and vision model of the `assistant`."""
    with serve(config=CONFIG.format(url=mock.url, unused_port=free_port()), env={"BIG_KEY": KEY}) as server:
        yield server
        assert KEY not in server.log()
        assert "Traceback" not in server.log()
