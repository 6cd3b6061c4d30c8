"""Against llama.cpp's server. Start one with a small chat model and `--jinja --ctx-size 1024`, then run:

GATEWAY_TEST_REAL=upstream LLAMA_URL=http://127.0.0.1:8080 pytest tests/models/upstream/test_real_server.py
"""

import json
import os

import httpx
import pytest

from tests.api.calls import CHAT, CITY, answer, refusal, user
from tests.models.real import needs_real
from tests.realtime.phone import dial, message
from tests.servers import serve, wait_until

pytestmark = needs_real("upstream")

URL = os.environ.get("LLAMA_URL", "http://127.0.0.1:8080")
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def relay():
    with serve("--model", "big", "piper", config=f'models.big = {{ family = "upstream", url = "{URL}/v1" }}') as server:
        yield server


def test_the_reply_and_its_usage_equal_the_servers_own(relay):
    options = {"messages": QUESTION, "temperature": 0, "max_tokens": 12}
    expected = httpx.post(URL + CHAT, json=options, timeout=120, trust_env=False).json()
    reply = relay.client.chat.completions.create(model="big", **options)
    assert "Paris" in reply.choices[0].message.content
    assert reply.choices[0].message.content == expected["choices"][0]["message"]["content"]
    assert reply.usage.total_tokens == expected["usage"]["total_tokens"]
    assert relay.http.get("/ready").is_success


def test_it_streams_and_answers_again_after_a_cancel(relay):
    story = {"model": "big", "input": "Tell me a long story.", "temperature": 0}
    with relay.client.responses.create(**story, stream=True) as stream:
        assert next(event for event in stream if event.type == "response.output_text.delta").delta
    wait_until(lambda: relay.metric("gateway_worker_jobs_ended_total", model="big", outcome="cancelled"))
    assert "Paris" in answer(relay, QUESTION, "big", temperature=0, max_tokens=12)


def test_a_tool_is_called_and_its_result_is_accepted(relay):
    tool = {"type": "function", "name": "weather", "parameters": CITY, "strict": True}
    options = {"model": "big", "tools": [tool], "temperature": 0, "max_output_tokens": 80}
    first = relay.client.responses.create(input="What is the weather in Oslo?", tool_choice="required", **options)
    call = next(item for item in first.output if item.type == "function_call")
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Heavy snow."}
    second = relay.client.responses.create(input=[result], previous_response_id=first.id, tool_choice="none", **options)
    assert second.status == "completed" and second.output_text


def test_a_call_that_opens_with_a_greeting_speaks_its_answer(relay):
    greeting = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hello."}]}
    with dial(relay) as phone:
        response = {"input": [greeting, message(QUESTION[0]["content"])], "max_output_tokens": 24}
        phone.send("response.create", response=response)
        events = phone.until("response.done")
    assert "Paris" in events[-1]["response"]["output"][0]["content"][0]["transcript"]
    assert any(event["type"] == "response.output_audio.delta" for event in events)


def test_a_prompt_that_is_too_long_is_named_as_such(relay):
    reply = relay.http.post(CHAT, json={"model": "big", "messages": user("word " * 2000)})
    assert refusal(reply)["code"] == "context_length_exceeded"
