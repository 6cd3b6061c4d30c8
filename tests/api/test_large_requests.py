"""What one request may cost the API and its Redis."""

import json
import tracemalloc

import pytest
from redis import Redis

from gateway.errors import ApiError
from gateway.wire.chat import ChatRequest
from gateway.wire.decoding import decode
from tests.api.calls import CHAT, image, refusal, user
from tests.fakes import FAKES
from tests.media import samples
from tests.servers import serve, wait_until


def tool(size):
    return {"type": "function", "function": {"name": "look", "description": "a" * size}}


def test_choices_share_one_copy_of_a_large_conversation(redis_server):
    photo = samples.picture(samples.quadrants(600, 600), "BMP")
    with serve("--redis", redis_server.url, config=FAKES) as server, Redis.from_url(redis_server.url) as redis:
        before = redis.info("stats")["total_net_input_bytes"]
        reply = server.client.chat.completions.create(
            model="fake-chat",
            messages=user(image(samples.data_url(photo)), "Hi"),
            tools=[tool(1_000_000)],
            tool_choice="required",
            n=40,
        )
        assert [choice.message.tool_calls[0].function.name for choice in reply.choices] == ["look"] * 40
        assert redis.info("stats")["total_net_input_bytes"] - before < 1.5 * (1_000_000 + len(photo))
        wait_until(lambda: not redis.keys("*input:*"))


def test_tools_count_towards_the_limit_on_copies(fake):
    body = {"model": "fake-chat", "messages": user("Hi"), "tools": [tool(5_000_000)], "n": 128}
    assert refusal(fake.http.post(CHAT, json=body))["param"] == "n"


def test_plain_text_that_no_model_could_read_is_not_queued(fake):
    body = {"model": "fake-chat", "messages": user("a" * 9_000_000)}
    assert refusal(fake.http.post(CHAT, json=body))["code"] == "context_length_exceeded"


@pytest.mark.parametrize("escaped", [False, True])
def test_a_long_text_with_an_emoji_is_refused_before_it_is_decoded(escaped):
    raw = json.dumps({"messages": user("a" * 20_000_000 + "😀")}, ensure_ascii=escaped).encode()
    tracemalloc.start()
    with pytest.raises(ApiError, match="no model can read"):
        decode(raw, ChatRequest, 64)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(raw) / 4


def test_a_large_file_may_stand_beside_an_emoji_and_have_its_plus_signs_escaped():
    url = "data:image/png;base64," + "AAA+" * 2_500_000
    raw = json.dumps({"messages": user("😀", image(url), "é")}, ensure_ascii=False).replace("+", "\\u002B")
    assert len(decode(raw.encode("utf-8-sig"), ChatRequest, 64).turns()[0].parts) == 3
