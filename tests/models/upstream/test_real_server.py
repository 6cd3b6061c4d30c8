"""Against `transformers serve` with SmolLM2. Run it with GATEWAY_TEST_REAL=upstream and transformers[serving]."""

import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from gateway.config.catalogue import CATALOGUE
from tests.api.calls import CHAT, answer, refusal, user
from tests.models.real import needs_real
from tests.servers import START_TIMEOUT_S, free_port, serve, wait_until

pytestmark = needs_real("upstream")

MODEL = CATALOGUE["smollm2"].source
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def direct():
    port = free_port()
    command = [Path(sys.executable).with_name("transformers"), "serve", MODEL, "--host=127.0.0.1", f"--port={port}"]
    process = subprocess.Popen([*command, "--device=cpu", "--dtype=float32", "--max-model-len=256"])
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)

    def listening():
        assert process.poll() is None
        try:
            return client.get("/health").is_success
        except httpx.ConnectError:
            return False

    try:
        wait_until(listening, START_TIMEOUT_S)
        yield client
    finally:
        process.terminate()
        process.wait()


@pytest.fixture(scope="module")
def relay(direct):
    table = f'{{ family = "upstream", url = "{direct.base_url.join("/v1")}", model = "{MODEL}" }}'
    with serve("--model", "big", "piper", config=f"models.big = {table}") as server:
        yield server


def test_the_reply_and_its_usage_equal_the_servers_own(direct, relay):
    options = {"messages": QUESTION, "temperature": 0, "max_tokens": 12}
    expected = direct.post(CHAT, json={"model": MODEL, **options}).json()
    reply = relay.client.chat.completions.create(model="big", **options)
    assert "Paris" in reply.choices[0].message.content
    assert reply.choices[0].message.content == expected["choices"][0]["message"]["content"]
    assert reply.usage.total_tokens == expected["usage"]["total_tokens"]


def test_it_streams_and_answers_again_after_a_cancel(relay):
    with relay.client.responses.create(
        model="big", input="Tell me a long story.", temperature=0, stream=True
    ) as stream:
        assert next(event for event in stream if event.type == "response.output_text.delta").delta
    wait_until(lambda: relay.metric("gateway_worker_jobs_ended_total", model="big", outcome="cancelled"))
    assert "Paris" in answer(relay, QUESTION, "big", temperature=0, max_tokens=12)


def test_a_cascade_speaks_its_answer(relay):
    audio = {"voice": "alloy", "format": "wav"}
    options = {"modalities": ["text", "audio"], "audio": audio, "temperature": 0, "max_tokens": 12}
    spoken = relay.client.chat.completions.create(model="assistant", messages=QUESTION, **options).choices[0].message
    assert "Paris" in spoken.audio.transcript and len(spoken.audio.data) > 48_000


def test_a_prompt_that_is_too_long_is_named_as_such(relay):
    reply = relay.http.post(CHAT, json={"model": "big", "messages": user("word " * 400)})
    assert refusal(reply)["code"] == "context_length_exceeded"
