"""The commands as an operator runs them."""

import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from gateway.cli.configuration import load_config
from gateway.errors import SetupError
from tests.fakes import FAKES, RATE, WORD_S
from tests.servers import free_port, launch, serve, wait_until

WITHOUT_REDIS = {"PATH": "/nonexistent"}


def words_spoken(server, text="One two three."):
    reply = server.client.audio.speech.create(model="tts-1", voice="alloy", input=text, response_format="pcm")
    return len(reply.content) / (2 * RATE * WORD_S)


def failure_of(*arguments, config="", env=None):
    with launch(*arguments, config=config, env=env) as process:
        assert process.process.wait(120) != 0
        assert "Traceback" not in process.log()
        return process.log()


def test_serve_prints_an_example_that_works(fake, tmp_path):
    example = fake.log().partition("  curl ")[2].partition("}'")[0]
    subprocess.run(f"curl --noproxy '*' -sSf {example}}}'", shell=True, cwd=tmp_path, check=True)
    assert (tmp_path / "hello.mp3").stat().st_size > 1000


def test_serve_works_where_no_redis_is_installed():
    with serve(config=FAKES, env=WITHOUT_REDIS) as server:
        assert "run in this process" in server.log()
        assert server.children() == []
        assert words_spoken(server) == 3
        assert wait_until(lambda: server.metric("gateway_worker_batch_size_count", model="fake-speech"))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_is_left_behind(ending):
    with serve(config=FAKES) as server:
        children = server.children()
        assert len(children) == 2
        server.process.send_signal(ending)
        assert server.process.wait(20) == (-ending if ending == signal.SIGKILL else 0)
        wait_until(lambda: all(_is_gone(child) for child in children))


def _is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_serve_restarts_its_worker_and_its_redis():
    with serve(config=FAKES) as server:
        for victim in server.children():
            victim.kill()
        wait_until(lambda: server.log().count("restarts in") == 2 and server.log().count("Loaded fake-chat") == 2)
        wait_until(lambda: server.http.get("/ready").status_code == 200)
        assert words_spoken(server) == 3


def test_api_and_worker_find_each_other_and_the_api_loads_no_torch(redis_server):
    port = free_port()
    with launch("api", "--port", 0, "--redis", redis_server.url, config=FAKES) as api:
        assert [api.http.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
        with pytest.raises(openai.InternalServerError, match="No worker is ready"):
            words_spoken(api)
        models = ["--model", "fake-speech", "fake-ears", "--model", "fake-chat"]
        with launch("worker", "--redis", redis_server.url, *models, "--metrics-port", port, config=FAKES):
            wait_until(lambda: api.http.get("/ready").status_code == 200)
            assert words_spoken(api) == 3
            assert "gateway_worker_step_seconds" in httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
        assert "torch" not in Path(f"/proc/{api.process.pid}/maps").read_text()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("[limits]\nspeach_chars = 5", "speach_chars"),
        ("[queue]\nlease_s = -1", "lease_s"),
        ("serve = [", "config.toml"),
        ("defaults.chat = 'absent'", "absent"),
        ("fallbacks.piper = 'assistant'", "`fallbacks.piper` must name models"),
        (FAKES.replace('task = "chat"', 'task = "chat", colour = 1'), "colour"),
        (FAKES.replace('task = "speech"', 'task = "speech", voice_aliases = { x = "zed" }'), "zed"),
        ("serve = ['x']\nmodels.x.family = 'nothing'", "The families are"),
        (FAKES.replace('task = "chat"', 'task = "chat", device = "tpu"'), "tpu"),
    ],
)
def test_a_bad_configuration_stops_the_start_and_names_the_cause(config, cause):
    assert cause in failure_of("serve", "--port", 0, config=config, env=WITHOUT_REDIS)


def test_a_worker_that_cannot_start_stops_serve(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "novel"}')
    assert "the type 'novel'" in failure_of("serve", "--port", 0, "--model", tmp_path)


def test_a_port_in_use_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in failure_of("serve", "--port", taken.getsockname()[1])


def test_listening_beyond_loopback_needs_a_key_or_a_flag():
    assert "--allow-anonymous" in failure_of("serve", "--host", "0.0.0.0", "--port", 0)


def test_models_lists_the_catalogue():
    listing = subprocess.run([sys.executable, "-m", "gateway", "models"], capture_output=True, text=True, check=True)
    assert {"piper", "whisper-base", "assistant"} <= {line.split()[0] for line in listing.stdout.splitlines()}


def test_pull_fetches_a_model():
    with launch("pull", "piper") as pull:
        pull.wait_for_log("piper is ready")
        assert pull.process.wait(20) == 0


def test_a_bad_lexicon_is_named_when_the_file_is_read(tmp_path):
    (file := tmp_path / "gateway.toml").write_text('speech.lexicon."two words" = "x"')
    with pytest.raises(SetupError, match=r"gateway\.toml.*'two words' is not one word"):
        load_config(file)
