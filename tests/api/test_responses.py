import json

import msgspec
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from gateway.broker.messages import CallDelta, Done, Token
from gateway.wire.response_events import ResponseBuilder
from gateway.wire.responses import ResponsesRequest
from tests.api.calls import CITY, RESPONSES, events, refusal
from tests.media.samples import data_url, picture, quadrants

TOOLS = [{"type": "function", "name": name, "parameters": CITY, "strict": True} for name in ("weather", "time")]
EVENT = TypeAdapter(ResponseStreamEvent)


def checked(raw_events):
    parsed = [EVENT.validate_python(event) for event in raw_events]
    assert [event.sequence_number for event in parsed] == list(range(len(parsed)))
    return parsed


def whole(server, input, **fields):
    reply = server.http.post(RESPONSES, json={"model": "gpt-4.1", "input": input, **fields})
    assert reply.status_code == 200, reply.text
    return Response.model_validate(reply.json())


def streamed(server, input, **fields):
    return checked(events(server.http.post(RESPONSES, json={"input": input, "stream": True, **fields})))[-1].response


def assembled(server, input, model="gpt-4.1", **options):
    with server.client.responses.stream(model=model, input=input, **options) as stream:
        return stream.get_final_response()


@pytest.mark.parametrize("ask", [whole, streamed, assembled])
def test_a_text_reply(fake, ask):
    response = ask(fake, "[history] hi", instructions="Be brief.", metadata={"a": "b"}, top_logprobs=1)
    assert (response.status, response.output_text) == ("completed", "system: Be brief. user: [history] hi")
    assert (response.model, response.metadata, response.usage.total_tokens) == ("assistant", {"a": "b"}, 10)
    assert "".join(each.token for each in response.output[0].content[0].logprobs) == response.output_text


def test_events_come_in_order_and_are_named(fake):
    reply = fake.http.post(RESPONSES, json={"input": "one two", "stream": True})
    types = [event.type for event in checked(events(reply))]
    assert [name.removeprefix("response.") for name in types] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.delta", "output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    assert [line[7:] for line in reply.text.splitlines() if line.startswith("event: ")] == types


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_reply_cut_at_its_limit_is_incomplete(fake, ask):
    response = ask(fake, "one two three", max_output_tokens=2)
    assert (response.status, response.output[0].status, response.output_text) == ("incomplete", "incomplete", "one two")
    assert response.incomplete_details.reason == "max_output_tokens"


@pytest.mark.parametrize("ask", [whole, streamed, assembled])
def test_function_calls_and_their_outputs_make_a_round_trip(fake, ask):
    calls = ask(fake, "[calls]", tools=TOOLS).output
    assert [(call.name, call.arguments, call.status) for call in calls] == [
        (name, '{"city":"Oslo"}', "completed") for name in ("weather", "time")
    ]
    history = [
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Checking."}]},
        *(call.to_dict() for call in calls),
        {"type": "function_call_output", "call_id": calls[0].call_id, "output": "[task]"},
    ]
    said, result = json.loads(ask(fake, history, tools=TOOLS).output_text)["messages"]
    assert (said["parts"], [call["id"] for call in said["tool_calls"]]) == (["Checking."], [c.call_id for c in calls])
    assert (result["role"], result["tool_call_id"]) == ("tool", calls[0].call_id)


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "time"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "time"}]},
    ],
)
def test_a_named_tool_is_called(fake, choice):
    response = whole(fake, "Hi.", tools=TOOLS, tool_choice=choice)
    assert ([call.name for call in response.output], response.tool_choice.to_dict()) == (["time"], choice)


def test_format_truncation_and_effort_reach_the_model(fake):
    text = {"format": {"type": "json_schema", "name": "city", "schema": CITY}}
    task = json.loads(whole(fake, "[task]", text=text, truncation="auto", reasoning={"effort": "low"}).output_text)
    assert (task["json_schema"], task["drop_oldest"], task["think"]) == (CITY, True, True)


def test_null_means_the_default_for_every_optional_field(fake):
    nulls = dict.fromkeys(openai.types.responses.response_create_params.ResponseCreateParamsStreaming.__annotations__)
    assert whole(fake, **nulls | {"input": "Hi."}).output_text == "Hi."


def test_a_picture_is_seen_and_reasoning_is_an_item_of_its_own(strict):
    content = [
        {"type": "input_text", "text": "[think]"},
        {"type": "input_image", "image_url": data_url(picture(quadrants())), "detail": "auto"},
    ]
    response = assembled(strict, [{"role": "user", "content": content}], "org/fake-eyes")
    assert [(item.type, item.content[0].text) for item in response.output] == [
        ("reasoning", "Let me look."),
        ("message", "red-green-blue-yellow"),
    ]


def test_a_failure_in_mid_stream_fails_the_response_and_makes_the_sdk_raise(strict):
    body = {"model": "org/fake-eyes", "input": "[falter]", "stream": True}
    *_, failed, error = checked(events(strict.http.post(RESPONSES, json=body)))
    assert (failed.response.status, failed.response.output_text, error.code) == ("failed", "nothing", "faltered")
    with pytest.raises(openai.APIError, match="falters"):
        list(strict.client.responses.create(**body))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"conversation": {"id": "conv_1"}}, "conversation"),
        ({"background": True}, "background"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]}, "file_id"),
        ({"input": None}, "input"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
    ],
)
def test_what_needs_conversations_files_or_hosted_tools_is_refused_by_name(fake, fields, param):
    error = refusal(fake.http.post(RESPONSES, json={"input": "Hi.", **fields}))
    assert error["param"].endswith(param)
    assert param in error["message"]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.text("ab", max_size=2), st.text("cd", max_size=2)), max_size=5), st.integers(0, 2))
def test_every_item_is_opened_once_filled_by_its_deltas_and_closed_once(pairs, call_count):
    tokens = [Token(0, text, reasoning) for text, reasoning in pairs]
    tokens += [Token(0, calls=[CallDelta(i, "f", "{"), CallDelta(i, None, "}")]) for i in range(call_count)]
    builder = ResponseBuilder(ResponsesRequest(), "model")
    sent = checked([msgspec.to_builtins(event) for step in [*tokens, Done()] for event in builder.add(step)])
    response = sent[-1].response
    assert response.output_text == "".join(text for text, _ in pairs)
    for index, item in enumerate(response.output):
        own = [event for event in sent if getattr(event, "output_index", None) == index]
        assert [event for event in own if "output_item" in event.type] == [own[0], own[-1]]
        assert own[-1].item == item
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == text
