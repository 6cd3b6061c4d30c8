import json
import re
from contextlib import ExitStack
from pathlib import Path

import openai
import pytest
from openai.types.responses import ResponseItem, ResponsesServerEvent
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


def test_a_reference_needs_no_type_and_a_result_no_call_id(fake):
    responses = fake.client.responses
    calls = responses.create(model="gpt-5", input="[calls]", tools=[*TOOLS, TOOLS[0] | {"name": "other"}]).output
    result = {"type": "function_call_output", "output": "Rain."}
    items = [{"id": calls[0].id}, {"id": calls[-1].id, "type": None}, result | {"name": "other"}, result, result]
    reply = responses.create(model="gpt-5", input=[*items, {"role": "user", "content": "[task]"}])
    results = [message for message in json.loads(reply.output_text)["messages"] if message["role"] == "tool"]
    assert [each.get("tool_call_id") for each in results] == [calls[-1].call_id, calls[0].call_id, None]


def test_input_items_are_listed_in_pages_with_the_turns_before_them(pair):
    responses = pair[0].client_with("ann").responses
    first = responses.create(model="gpt-5", input="One.")
    second = responses.create(model="gpt-5", input="[call]", tools=TOOLS, previous_response_id=first.id)
    result = {"type": "function_call_output", "output": "Rain."}
    third = responses.create(model="gpt-5", input=[result, {"id": first.output[0].id}], previous_response_id=second.id)
    items = list(responses.input_items.list(third.id, order="asc", limit=2))
    assert [item.type for item in items] == [*["message"] * 3, "function_call", "function_call_output", "message"]
    assert [TypeAdapter(ResponseItem).validate_python(item.to_dict()).id for item in items][1] == first.output[0].id
    assert (items[0].content[0].text, items[4].call_id) == ("One.", second.output[0].call_id)
    assert list(responses.input_items.list(third.id)) == items[::-1]
    with pytest.raises(openai.BadRequestError, match="`after`"):
        responses.input_items.list(third.id, after="item_lost")
    with pytest.raises(openai.NotFoundError):
        pair[0].client_with("bob").responses.input_items.list(third.id)


def test_every_other_route_of_the_sdk_under_our_prefixes_says_that_it_is_not_served(fake):
    source = "".join(path.read_text() for path in (Path(openai.__file__).parent / "resources").rglob("*.py"))
    prefixes = "audio|chat|live|models|realtime|responses"
    call = rf'self\._(get|post|delete)\w*\(\s+(?:path_template\(\s*)?"(/(?:{prefixes})\b[^"?]*)'
    routes = set(re.findall(call, source))
    assert len(routes) > 30
    for method, path in routes:
        reply = fake.http.request(method, "/v1" + re.sub(r"\{\w+\}", "some_id", path))
        assert not re.search("unknown_url|method_not_allowed", reply.text), (method, path)
    with pytest.raises(openai.APIStatusError, match="is not served: set `truncation`"):
        fake.client.responses.compact(model="gpt-5", input="Hi")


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
