"""An upstream server that refuses, stalls, drops or talks nonsense."""

import threading

import openai
import pytest

from gateway.broker.messages import Chat, Done, Message
from gateway.errors import SetupError
from gateway.models import upstream
from gateway.models.upstream.failures import CONTEXT_EXCEEDED
from gateway.runners.base import ModelSpec
from tests.api.calls import CHAT, answer, events, refusal, send_raw, user
from tests.models.upstream.mock import DONE, DROP, KEY, STALL, Status, call, delta, says
from tests.servers import wait_until


def ask(gateway, model="big", **fields):
    return gateway.http.post(CHAT, json={"model": model, "messages": user("A private question"), **fields})


@pytest.mark.parametrize(
    ("step", "status", "code", "words"),
    [
        (Status(429, {"error": {"message": "Slow down"}}), 429, "rate_limit_exceeded", "is busy: Slow down"),
        (Status(503, {"error": "Loading"}), 503, "upstream_unavailable", "is unavailable: Loading"),
        (Status(400, {"message": f"Bad {KEY}"}), 400, "upstream_refused", "refused the request: Bad [key]"),
        (Status(422, {"detail": "No top_k"}), 400, "upstream_refused", "refused the request: No top_k"),
        (Status(401, {"error": KEY[:12]}), 502, "upstream_error", "refused the gateway's key with status 401."),
        (Status(404, {"error": "No such model"}), 502, "upstream_error", "status 404: No such model"),
        (Status(500, {"error": "A private question"}), 502, "upstream_error", "status 500: A private question"),
        (Status(502, "<h1>Bad gateway</h1>" * 9999), 502, "upstream_error", "status 502."),
        (Status(307, "", {"location": "/elsewhere"}), 502, "upstream_error", "status 307."),
        (Status(200, "<h1>Sign in</h1>"), 502, "upstream_error", "did not answer with an event stream."),
        ({"error": {"message": "Out of memory"}}, 502, "upstream_error", "failed while replying: Out of memory"),
        (b'error: {"message": "Over the context size"}\n\n', 400, "context_length_exceeded", "context size"),
        (Status(400, {"error": {"message": "Too big", "code": CONTEXT_EXCEEDED}}), 400, CONTEXT_EXCEEDED, "Too big"),
        ({"error": {"message": "Too big", "code": CONTEXT_EXCEEDED}}, 400, CONTEXT_EXCEEDED, "Too big"),
        (delta("abort"), 502, "upstream_error", "failed while replying."),
        (b"data: {]\n\n", 502, "upstream_error", "not a chat completion."),
        (b"data: " + b" " * 2**23, 502, "upstream_error", "not a chat completion."),
        (call(0, arguments="{}"), 502, "upstream_error", "not a chat completion."),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failure_has_its_status_and_cause_and_is_not_retried(gateway, mock, step, status, code, words):
    mock.play([step, DONE])
    error = refusal(ask(gateway, stream=True), status)
    assert error["code"] == code
    assert error["message"].startswith("The upstream server of model 'big'") and error["message"].endswith(words)
    assert len(mock.requests) == 1
    assert "private" not in gateway.log()


@pytest.mark.parametrize(("sent", "passed"), [("7", "7"), ("Fri, 31 Dec 2100 23:59:59 GMT", "1")])
def test_a_429_says_when_to_try_again(gateway, mock, sent, passed):
    mock.play([Status(429, headers={"retry-after": sent})])
    with pytest.raises(openai.RateLimitError) as raised:
        gateway.client.responses.create(model="assistant", input="Hi")
    assert raised.value.response.headers["retry-after"] == passed


def test_a_server_that_is_down_is_a_503_that_hides_its_address(gateway):
    reply = ask(gateway, "absent")
    assert (refusal(reply, 503)["code"], reply.headers["retry-after"]) == ("upstream_unavailable", "2")
    assert "127.0.0.1" not in reply.text


@pytest.mark.parametrize(("model", "text", "limit"), [("hasty", "", "0.5 s"), ("jumpy", "So", "0.4 s")])
def test_a_stall_is_a_504_and_the_request_is_withdrawn(gateway, mock, model, text, limit):
    mock.play([delta(role="assistant", content=text), STALL])
    error = refusal(ask(gateway, model), 504)
    assert error["code"] == "upstream_timeout" and limit in error["message"]
    assert mock.hung_up.wait(10)


@pytest.mark.parametrize("ending", [[DROP], []], ids=["reset", "closed"])
def test_a_drop_in_mid_reply_ends_the_stream_with_an_error_and_repeats_nothing(gateway, mock, ending):
    mock.play([delta(content="One"), delta(content=" two"), *ending])
    *chunks, last = events(ask(gateway, stream=True))
    assert "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks) == "One two"
    assert (last["error"]["code"], len(mock.requests)) == ("upstream_disconnected", 1)


def test_a_drop_before_any_answer_is_tried_once_more(gateway, mock):
    mock.play([DROP], says("Hello"), [DROP])
    assert answer(gateway, user("Hi"), "big") == "Hello"
    assert refusal(ask(gateway), 502)["code"] == "upstream_disconnected"
    assert len(mock.requests) == 4


def test_a_drop_after_the_last_token_loses_nothing(gateway, mock):
    mock.play([delta("stop", content="Hello"), DROP])
    assert answer(gateway, user("Hi"), "big") == "Hello"


def test_a_client_that_leaves_before_the_first_token_cancels_the_request(gateway, mock):
    mock.play([STALL])
    with send_raw(gateway, CHAT, {"model": "big", "messages": user("Hi")}):
        wait_until(lambda: mock.requests)
    assert mock.hung_up.wait(10)


def test_a_lost_worker_is_replaced_before_the_first_token_and_repeats_nothing_after_it(gateway, mock):
    mock.play([delta(content="One"), STALL], [STALL], says("Whole"))
    whole = []
    unstarted = threading.Thread(target=lambda: whole.append(answer(gateway, user("Hi"), "big")))
    stream = gateway.client.chat.completions.create(model="big", messages=user("Hi"), stream=True)
    texts = filter(None, (chunk.choices[0].delta.content for chunk in stream))
    assert next(texts) == "One"
    unstarted.start()
    wait_until(lambda: len(mock.requests) == 2)
    next(child for child in gateway.children() if "--model=big" in child.cmdline()).kill()
    with pytest.raises(openai.APIError, match="cannot resume"):
        next(texts)
    unstarted.join()
    assert (whole, len(mock.requests)) == (["Whole"], 3)
    wait_until(lambda: gateway.client.models.retrieve("big").ready)


def test_a_tenant_is_not_told_of_hits_in_the_servers_shared_cache(mock):
    mock.play([delta("stop"), {"usage": {"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 8}}}])
    model = upstream.load(ModelSpec("big", "big", options={"url": mock.url}))
    job = model.prepare(Chat([Message("user", ["Hi"])]), "a tenant")
    model.admit(job)
    wait_until(lambda: model.can_step(job))
    assert model.step([job]) == {job: [Done("stop", input_tokens=9, cached_tokens=0)]}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"url": "localhost:8001"}, "must be a base URL"),
        ({"url": "http://localhost:port/v1"}, "Port"),
        ({"url": f"http://me:{KEY}@localhost/v1"}, "cannot hold a password"),
        ({"api_key_env": KEY}, "`api_key_env` names is unset"),
        ({"api_key_env": "TWO_LINES"}, "not one line"),
        ({"api_key": KEY}, "unknown field `api_key`"),
        ({"media": ["audio"]}, "media"),
    ],
)
def test_bad_settings_are_explained_without_the_key(monkeypatch, options, words):
    monkeypatch.setenv("TWO_LINES", f"{KEY}\nmore")
    with pytest.raises(SetupError, match=words) as raised:
        upstream.load(ModelSpec("big", "big", options={"url": "http://127.0.0.1/v1", **options}))
    assert KEY not in str(raised.value)
