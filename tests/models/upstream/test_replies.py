"""What an upstream server is sent, and what becomes of its replies."""

import base64
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from tests.api.calls import CHAT, CITY, answer, image, pitches, refusal, user, video
from tests.fakes import pitch_hz
from tests.media import samples
from tests.models.upstream.mock import DONE, DROP, KEY, STALL, Status, call, delta, says
from tests.realtime.phone import dial

TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "time")]


def complete(gateway, **options):
    return gateway.client.chat.completions.create(**{"model": "big", "messages": user("Hi")} | options)


def test_a_plain_request_carries_the_key_and_only_standard_fields(gateway, mock):
    usage = {"prompt_tokens": 9, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 8}}
    mock.play([delta(content="Hé"), b": comment\n\n", delta("length", content="llo"), {"usage": usage}, DONE])
    reply = complete(gateway, seed=7)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Héllo", "length")
    assert (reply.usage.total_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (13, 8)
    assert (mock.path, mock.headers["authorization"]) == ("/v1/chat/completions", f"Bearer {KEY}")
    assert mock.requests[0] == {
        "model": "org/big-model",
        "messages": [{"role": "user", "content": "Hi"}],
        "stream": True,
        "stream_options": {"include_usage": True},
        "seed": 7,
        "chat_template_kwargs": {"enable_thinking": False},
    }


def test_the_clients_own_key_is_not_passed_on_and_connections_are_reused(gateway, mock):
    mock.play(says("Hello"))
    complete(gateway, model="plain")
    first = mock.peer
    complete(gateway, model="plain")
    assert (mock.requests[0]["model"], mock.headers["authorization"], mock.peer) == ("plain", None, first)


def test_sampling_schemas_and_reasoning_are_passed_on(gateway, mock):
    mock.play([delta(reasoning_content="Hm"), delta(reasoning="m."), *says("{}")])
    options = {"temperature": 0, "max_tokens": 5, "stop": ["x"], "logit_bias": {"3": -9}, "presence_penalty": 1}
    options["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": CITY}}
    message = complete(gateway, reasoning_effort="high", **options).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hmm.", "{}")
    assert {key: mock.requests[0][key] for key in options} == options
    assert mock.requests[0]["chat_template_kwargs"] == {"enable_thinking": True}


def test_each_token_of_a_chunk_keeps_its_logprob(gateway, mock):
    tokens = [{"token": "a", "logprob": -1}, {"token": "?", "bytes": [98], "logprob": -2}]
    mock.play([delta("stop", {"content": [{**each, "top_logprobs": [each]} for each in tokens]}, content="ab")])
    choice = complete(gateway, logprobs=True, top_logprobs=1).choices[0]
    assert choice.message.content == "ab"
    assert [(each.token, each.top_logprobs[0].logprob) for each in choice.logprobs.content] == [("a", -1), ("b", -2)]


def test_text_reaches_the_client_while_the_server_is_still_writing(gateway, mock):
    heard = threading.Event()
    mock.play([delta(content="One"), heard, delta(content=" two"), STALL])
    with complete(gateway, stream=True) as stream:
        texts = filter(None, (chunk.choices[0].delta.content for chunk in stream))
        assert next(texts) == "One"
        heard.set()
        assert next(texts) == " two"
    assert mock.hung_up.wait(10)


def test_requests_run_at_the_same_time_and_get_their_own_long_replies(gateway, mock):
    together = threading.Barrier(12, timeout=20)

    def script(request):
        together.wait()
        return says(*[request["messages"][0]["content"]] * 200)

    mock.play(script)
    with ThreadPoolExecutor(12) as pool:
        replies = pool.map(lambda number: answer(gateway, user(f"{number},"), "big"), range(12))
        assert list(replies) == [f"{number}," * 200 for number in range(12)]


@pytest.mark.parametrize(
    "calls",
    [
        [call(0, "a", name="weather"), call(0, arguments="{"), call(0, arguments="}"), call(1, "b", name="time")],
        [call(0, "a", name="weather", arguments="{}"), call(0, "b", name="time")],
        [call(None, "a", name="weather"), call(None, "a", name="weather", arguments="{}"), call(5, name="time")],
    ],
    ids=["in pieces", "one index", "repeated name"],
)
def test_tool_calls_are_read_however_the_server_numbers_them(gateway, mock, calls):
    mock.play([*calls, delta("stop"), DONE])
    choice = complete(gateway, tools=TOOLS).choices[0]
    assert [each.function.name for each in choice.message.tool_calls] == ["weather", "time"]
    assert (choice.message.tool_calls[0].function.arguments, choice.finish_reason) == ("{}", "tool_calls")


@pytest.mark.parametrize(
    ("choice", "sent", "shown"),
    [("auto", "auto", ["weather", "time"]), ("none", None, []), (TOOLS[1], "required", ["time"])],
)
def test_the_server_is_shown_only_the_tools_that_it_may_call(gateway, mock, choice, sent, shown):
    mock.play(says("Hello"))
    complete(gateway, tools=TOOLS, tool_choice=choice)
    assert mock.requests[0].get("tool_choice") == sent
    assert [tool["function"]["name"] for tool in mock.requests[0].get("tools", [])] == shown


def test_a_tool_round_trip_through_responses(gateway, mock):
    mock.play([call(0, "a", name="weather", arguments='{"city": "Oslo"}'), delta("tool_calls")], says("Cold."))
    options = {"model": "big", "tools": [{"type": "function", "name": "weather", "parameters": CITY}]}
    asked = gateway.client.responses.create(input="Weather?", **options).output[0]
    result = {"type": "function_call_output", "call_id": asked.call_id, "output": "-3"}
    history = [{"role": "user", "content": "Weather?"}, asked, result]
    assert gateway.client.responses.create(input=history, **options).output_text == "Cold."
    _, called, answered = mock.requests[1]["messages"]
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    assert called["tool_calls"] == [{"id": asked.call_id, "type": "function", "function": function}]
    assert answered == {"role": "tool", "content": "-3", "tool_call_id": asked.call_id}


def test_pictures_and_video_frames_arrive_as_upright_jpegs(gateway, mock):
    mock.play(says("Squares."))
    picture = samples.data_url(samples.picture(samples.quadrants(), "WEBP", orientation=6))
    clip = samples.data_url(samples.video([samples.quadrants()] * 20))
    assert answer(gateway, user("What?", image(picture), video(clip))) == "Squares."
    parts = mock.requests[0]["messages"][0]["content"]
    assert [part.get("text") for part in parts] == ["What?", None, "At 0.0 s:", None, "At 1.0 s:", None]
    for part in parts[1::2]:
        sent = Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])), formats=["JPEG"])
        assert samples.corner_colours(sent) == samples.corner_colours(samples.quadrants())
    unseen = gateway.http.post(CHAT, json={"model": "plain", "messages": user(image(picture))})
    assert refusal(unseen)["code"] == "unsupported_modality"


def test_a_cascade_speaks_the_servers_reply(gateway, mock):
    mock.play(says("Red ", "green."))
    reply = complete(
        gateway, model="assistant", modalities=["text", "audio"], audio={"voice": "ash", "format": "pcm16"}
    )
    assert pitches(base64.b64decode(reply.choices[0].message.audio.data)) == [pitch_hz("red"), pitch_hz("green")]


def test_a_call_outlives_the_servers_failure_and_cancels_its_request(gateway, mock):
    mock.play([delta(content="Half"), DROP], [delta(content="One two. And then"), STALL], says("Back again."))
    with dial(gateway) as phone:
        failed = phone.ask("First")[-1]["response"]
        assert (failed["status"], failed["status_details"]["error"]["code"]) == ("failed", "upstream_disconnected")
        phone.send("response.create")
        phone.until("output_audio.delta")
        phone.send("response.cancel")
        assert phone.until("response.done")[-1]["response"]["status"] == "cancelled"
        assert mock.hung_up.wait(10)
        assert phone.ask("Third")[-1]["response"]["output"][0]["content"][0]["transcript"] == "Back again."


def test_a_call_that_outgrows_the_context_loses_its_oldest_turns_and_a_request_is_refused(gateway, mock):
    too_long = [Status(400, {"error": {"message": "This model's maximum context length is 8 tokens."}})]
    mock.play(lambda request: too_long if len(request["messages"]) > 4 else says("Yes."))
    with dial(gateway) as phone:
        phone.update(instructions="Agree.")
        assert [phone.ask(text)[-1]["response"]["status"] for text in "abcd"] == ["completed"] * 4
    assert [message["content"] for message in mock.requests[-1]["messages"]] == ["Agree.", "c", "Yes.", "d"]
    refused = gateway.http.post(
        CHAT, json={"model": "big", "messages": [*user("Hi"), {"role": "assistant", "content": "Yes."}] * 3}
    )
    assert refusal(refused)["code"] == "context_length_exceeded"


def test_upstream_models_have_their_own_worker_without_torch_and_announce_no_secret(gateway, mock):
    (worker,) = [child for child in gateway.children() if "--model=big" in child.cmdline()]
    assert "--model=fake-speech" not in worker.cmdline()
    assert not [mapped.path for mapped in worker.memory_maps() if "libtorch" in mapped.path]
    public = json.dumps([gateway.http.get(path).text for path in ("/v1/models", "/metrics")])
    assert KEY not in public and mock.url not in public
