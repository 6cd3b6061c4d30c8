"""Two keys on one model, through separate API processes."""

from contextlib import ExitStack

from tests.api.calls import CHAT, refusal, send_raw, user
from tests.fakes import FAKES
from tests.servers import RedisServer, launch, wait_until

ENDLESS = {"model": "fake-chat", "messages": user("[slow] [endless]"), "stream": True}


def test_a_key_that_fills_the_worker_and_the_queue_is_refused_and_another_is_answered():
    options = {"config": FAKES + "queue.max_waiting = 3", "env": {"GATEWAY_API_KEYS": "first,second"}}
    with ExitStack() as stack:
        url = stack.enter_context(RedisServer()).url
        stack.enter_context(launch("worker", "--redis", url, "--model", "fake-chat", **options)).wait_for_log("Serving")
        busy, other = (stack.enter_context(launch("api", "--redis", url, "--port", 0, **options)) for _ in range(2))
        busy.http.headers["authorization"] = "Bearer first"
        # Fourteen of the sixteen places are for requests.
        for _ in range(14):
            stack.enter_context(send_raw(busy, CHAT, ENDLESS)).recv(1)
        for _ in range(3):
            stack.enter_context(send_raw(busy, CHAT, ENDLESS))
        wait_until(lambda: busy.metric("gateway_queue_depth", model="fake-chat") == 3)
        assert refusal(busy.http.post(CHAT, json=ENDLESS), 429)
        reply = other.client_with("second").chat.completions.create(model="fake-chat", messages=user("Hello there"))
        assert reply.choices[0].message.content == "Hello there"
