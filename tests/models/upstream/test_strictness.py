"""What strict and paid servers need, speech and transcription, and fallbacks."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.broker.messages import Message, ToolCall
from gateway.models.upstream.order import in_strict_order
from tests.api.calls import CHAT, CITY, RESPONSES, answer, pcm_of, pitches, refusal, user
from tests.fakes import FAKES, pitch_hz
from tests.media import human, samples
from tests.models.upstream.mock import DONE, Status, call, delta, says
from tests.realtime.phone import dial, quiet, voice
from tests.servers import free_port, serve, wait_until

TOOLS = [{"type": "function", "name": name, "parameters": CITY, "strict": name == "a"} for name in "ab"]


def test_only_what_the_client_set_is_sent(gateway, mock):
    mock.play(says("Hi"))
    gateway.client.responses.create(model="plain", input="Hi", tools=TOOLS, reasoning={"effort": "low"})
    (body,) = mock.requests
    assert not body.keys() & {"temperature", "top_p", "max_tokens", "max_completion_tokens"}
    assert body["reasoning_effort"] == "low"
    assert [tool["function"].get("strict") for tool in body["tools"]] == [True, None]


def test_a_refusal_and_a_content_filter_reach_the_client(gateway, mock):
    mock.play([delta(refusal="I can"), delta(refusal="not."), delta("content_filter"), DONE])
    (choice,) = gateway.client.chat.completions.create(model="plain", messages=user("Hi")).choices
    assert (choice.message.content, choice.message.refusal) == (None, "I cannot.")
    assert choice.finish_reason == "content_filter"
    response = gateway.client.responses.create(model="plain", input="Hi")
    assert (response.output[0].content[0].refusal, response.incomplete_details.reason) == (
        "I cannot.",
        "content_filter",
    )


def test_interleaved_calls_come_out_whole(gateway, mock):
    openings = [call(0, "x", name="a", arguments='{"a"'), call(1, "y", name="b", arguments='{"b"')]
    rest = [delta(content="Wait."), call(0, arguments=": 1}"), call(1, arguments=": 2}"), delta("tool_calls"), DONE]
    mock.play([*openings, *rest])
    first, second, words = gateway.http.post(RESPONSES, json={"model": "plain", "input": "Hi"}).json()["output"]
    assert [(each["name"], json.loads(each["arguments"])) for each in (first, second)] == [
        ("a", {"a": 1}),
        ("b", {"b": 2}),
    ]
    assert words["content"][0]["text"] == "Wait."


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.lists(st.tuples(st.sampled_from(["system", "user", "assistant", "tool"]), st.integers(0, 2)), max_size=8))
def test_any_conversation_is_put_in_strict_order_and_loses_no_text(kinds):
    messages = [
        Message(
            role,
            [f"#{index}"],
            [ToolCall(f"c{number}", "f", "{}") for number in range(count)] if role == "assistant" else [],
            f"c{count}" if role == "tool" else None,
        )
        for index, (role, count) in enumerate(kinds)
    ]
    ordered = in_strict_order(messages)
    roles = "".join(message.role[0] for message in ordered)
    assert roles.lstrip("s").startswith("u") and not any(pair in roles for pair in ("uu", "aa", "ss", "ut"))
    assert "s" not in roles[1:]
    for index, message in enumerate(ordered):
        results = ordered[index + 1 : index + 1 + len(message.tool_calls)]
        assert [each.tool_call_id for each in results] == [each.id for each in message.tool_calls]
    texts = [part for message in ordered for part in message.parts if part.startswith("#")]
    assert sorted(texts) == [f"#{index}" for index in range(len(kinds))]


def test_a_turn_of_a_call_is_one_request_and_a_call_whose_replies_all_failed_is_an_error(gateway, mock):
    mock.play([Status(500)])
    before = gateway.metric("gateway_requests_total", endpoint="realtime", outcome="error")
    with dial(gateway) as phone:
        phone.play(voice() + quiet(1))
        phone.until("response.done")
    assert [body.keys() & {"temperature", "top_p", "max_tokens"} for body in mock.requests] == [set()]
    wait_until(lambda: gateway.metric("gateway_requests_total", endpoint="realtime", outcome="error") > before)


def test_a_server_that_is_down_is_not_ready(gateway):
    assert "'absent' is not ready" in refusal(gateway.http.get("/ready"), 503)["message"]
    assert not gateway.client.models.retrieve("absent").ready
    assert gateway.client.models.retrieve("plain").ready


@pytest.fixture(scope="module")
def relay(fake, mock):
    """Its speech and transcription are those of another gateway."""
    nowhere = f"http://127.0.0.1:{free_port()}/v1"
    config = f"""{FAKES.replace("serve = [", "# [")}
        serve = ["voice", "ears", "mute", "big"]
        models.voice = {{ family = "upstream", task = "speech", url = "{fake.url}/v1", model = "tts-1" }}
        models.ears = {{ family = "upstream", task = "transcription", url = "{fake.url}/v1", model = "whisper-1" }}
        models.mute = {{ family = "upstream", task = "speech", url = "{nowhere}" }}
        models.big = {{ family = "upstream", url = "{mock.url}" }}
        fallbacks = {{ mute = "fake-speech", big = "fake-chat" }}
        cascades.assistant = {{ speech = "voice", transcriber = "ears", chat = "fake-chat" }}
    """
    with serve(config=config) as server:
        yield server


def test_speech_and_transcription_come_from_an_upstream_server(relay, fake):
    assert pitches(pcm_of(relay, "one two", model="voice", voice="onyx")) == [pitch_hz("one"), pitch_hz("two")]
    file = samples.recording(human.monologue("en", 5)[0])
    options = {"file": file, "response_format": "verbose_json", "timestamp_granularities": ["word"]}
    relayed, direct = (each.client.audio.transcriptions.create(model="whisper-1", **options) for each in (relay, fake))
    assert relayed.text.startswith("w0 w1") and relayed.language == direct.language
    assert [word.word for word in relayed.words] == relayed.text.split()
    with dial(relay) as phone:
        phone.play(voice() + quiet(1))
        phone.until("response.output_audio.delta")


def test_a_fallback_answers_when_the_model_fails_but_not_when_the_request_is_at_fault(relay, mock):
    assert pitches(pcm_of(relay, "one", model="mute", voice="onyx")) == [pitch_hz("one")]
    for status in (429, 500):
        mock.play([Status(status)])
        assert answer(relay, user("Echo"), "big") == "Echo"
    assert relay.metric("gateway_fallbacks_total", model="big") == 2
    mock.play([Status(400)])
    assert refusal(relay.http.post(CHAT, json={"model": "big", "messages": user("Hi")}))["code"] == "upstream_refused"
