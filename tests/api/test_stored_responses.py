import json
from contextlib import ExitStack

import openai
import pytest
from openai.types.responses import ResponsesServerEvent
from pydantic import TypeAdapter

from tests.api.calls import RESPONSES, refusal
from tests.api.test_responses import TOOLS
from tests.fakes import FAKES
from tests.servers import RedisServer, launch, serve, wait_until

EVENT = TypeAdapter(ResponsesServerEvent)
NO_PROXY = {"websocket_connection_options": {"proxy": None}}


@pytest.fixture(scope="module")
def pair():
    """Two API processes on one Redis, with two tenants."""
    with ExitStack() as stack:
        redis = stack.enter_context(RedisServer())
        config = FAKES + "responses = { max_mb = 0.01, tenant_mb = 0.05 }"
        options = {"config": config, "env": {"GATEWAY_REDIS_URL": redis.url, "GATEWAY_API_KEYS": "ann,bob"}}
        stack.enter_context(launch("worker", "--model", "fake-speech", "fake-ears", "fake-chat", **options))
        apis = [stack.enter_context(launch("api", "--port", 0, **options)) for _ in range(2)]
        wait_until(lambda: all(api.http.get("/ready").is_success for api in apis), 120)
        yield apis


def test_a_response_is_followed_retrieved_and_deleted_through_any_api_process_by_its_tenant_alone(pair):
    here, there = (api.client_with("ann").responses for api in pair)
    stranger = pair[0].client_with("bob").responses
    first = here.create(model="gpt-5", instructions="Once only.", input="One.")
    second = there.create(model="gpt-5", input="[history]", previous_response_id=first.id)
    assert "user: One." in second.output_text and "assistant: One." in second.output_text
    assert "Once only" not in second.output_text
    assert second.previous_response_id == first.id and there.retrieve(first.id) == first
    for attempt in (stranger.retrieve, stranger.delete):
        with pytest.raises(openai.NotFoundError):
            attempt(first.id)
    with pytest.raises(openai.BadRequestError, match="Previous response with id"):
        stranger.create(model="gpt-5", input="Hi", previous_response_id=first.id)
    there.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        here.retrieve(first.id)
    assert "user: One." in here.create(model="gpt-5", input="[history]", previous_response_id=second.id).output_text


def test_a_reference_stands_for_a_tool_call(fake):
    responses = fake.client.responses
    (call,) = responses.create(model="gpt-5", input="[call]", tools=TOOLS).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain."}
    items = [{"type": "item_reference", "id": call.id}, result, {"role": "user", "content": "[task]"}]
    sent = json.loads(responses.create(model="gpt-5", input=items).output_text)["messages"]
    assert sent[0]["tool_calls"] == [{"id": call.call_id, "name": call.name, "arguments": call.arguments}]
    with pytest.raises(openai.NotFoundError, match="Item with id"):
        responses.create(model="gpt-5", input=[{"type": "item_reference", "id": call.id[:-1] + "7"}])


def test_what_is_too_large_is_answered_but_not_stored_and_the_oldest_give_way(pair):
    responses, large = pair[0].client_with("bob").responses, [{"role": "system", "content": "x" * 11_000}]
    assert not responses.create(model="gpt-5", input=[*large, {"role": "user", "content": "Hi"}]).store
    with pytest.raises(openai.BadRequestError, match=r"0\.01 MB"):
        responses.create(model="gpt-5", input=large, store=True)
    ids = [responses.create(model="gpt-5", input="x" * 8000).id for _ in range(4)]
    assert responses.retrieve(ids[-1]).id == ids[-1]
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(ids[0])


@pytest.mark.parametrize(("setting", "words"), [("store = false", "stores no"), ("lifetime_s = 0.2", "0.2 s")])
def test_a_lost_response_says_why_it_may_be_lost(setting, words):
    with serve(config=f"{FAKES}responses.{setting}", env={"PATH": ""}) as server:
        id = server.client.responses.create(model="gpt-5", input="Hi").id
        wait_until(lambda: server.http.get(f"{RESPONSES}/{id}").status_code == 404)
        error = refusal(server.http.post(RESPONSES, json={"input": "Hi", "previous_response_id": id}))
        assert error["code"] == "previous_response_not_found" and words in error["message"]


def until(connection, *kinds):
    while (event := EVENT.validate_json(connection.recv_bytes())).type not in kinds:
        assert event.type != "error", event
    return event


def test_a_socket_follows_its_own_unstored_responses_and_runs_its_streams_side_by_side(fake):
    with fake.client.responses.connect(**NO_PROXY) as connection:
        create = connection.response.create
        create(model="gpt-5", input="[slow] [endless]", stream_id="busy")
        create(model="gpt-5", input="One.", store=False, generate=False, stream_id="main")
        warm = until(connection, "response.completed")
        assert (warm.stream_id, warm.response.output) == ("main", [])
        create(model="gpt-5", input="[history]", store=False, previous_response_id=warm.response.id, stream_id="main")
        assert "user: One." in until(connection, "response.completed").response.output_text
        create(model="gpt-5", input="Hi", previous_response_id="resp_lost", stream_id="main")
        error = until(connection, "error")
        assert (error.status, error.error.code, error.stream_id) == (400, "previous_response_not_found", "main")
    assert fake.http.get(f"{RESPONSES}/{warm.response.id}").status_code == 404
    wait_until(lambda: fake.metric("gateway_requests_total", endpoint="responses", outcome="cancelled"))
