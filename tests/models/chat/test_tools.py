import json
from datetime import date
from typing import Literal

import jsonschema
import pydantic
import pytest

from gateway.broker.messages import Message, Sampling, Tool, ToolCall
from gateway.runners.base import TaskError
from tests.models.chat.styles import CLOCK, WEATHER, chat, replies_of, tokenizer_of, write

GRAMMAR_STYLES = ["smollm2", "qwen", "llama3", "sentencepiece", "toy"]
OSLO, BERN = '{"city": "Oslo"}', '{"city": "B\\"}{ 你"}'


class Stop(pydantic.BaseModel):
    day: date
    nights: int = pydantic.Field(ge=1, le=30)


class Trip(pydantic.BaseModel):
    by: Literal["rail", "sea", "飛行機"]
    stops: list[Stop] = pydantic.Field(min_length=1, max_length=2)
    note: str | None = pydantic.Field(None, max_length=8)
    code: str = pydantic.Field(pattern=r"^[A-Z]{2}-[0-9]{2}$")


TOOLS = [WEATHER, CLOCK, Tool('plan "a" {trip}', parameters=Trip.model_json_schema())]


def call(style, arguments, name="get_weather"):
    if style == "llama3":
        return f'{{"name": "{name}", "parameters": {arguments}}}'
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def assert_valid_calls(written):
    assert written.finished == "tool_calls"
    assert written.calls
    for name, arguments in written.calls:
        jsonschema.validate(json.loads(arguments), {tool.name: tool.parameters for tool in TOOLS}[name])


@pytest.mark.parametrize("style", GRAMMAR_STYLES)
def test_required_calls_are_valid_from_a_random_sampler(style):
    names = set()
    for seed in range(8):
        written = write(style, chat(tools=TOOLS, tool_choice="required"), seed=seed, limit=5000)
        assert_valid_calls(written)
        assert written.text == ""
        names |= {name for name, _ in written.calls}
    assert len(names) == len(TOOLS)


@pytest.mark.parametrize("style", GRAMMAR_STYLES)
def test_a_named_tool_is_called_once(style):
    for tool in TOOLS:
        written = write(style, chat(tools=TOOLS, tool_choice="required", only_tool=tool.name))
        assert_valid_calls(written)
        assert [name for name, _ in written.calls] == [tool.name]


@pytest.mark.parametrize("style", ["smollm2", "qwen", "llama3", "sentencepiece"])
@pytest.mark.parametrize("parallel", [True, False])
def test_auto_reads_words_and_then_calls(style, parallel):
    task = chat(tools=TOOLS, parallel_tool_calls=parallel, sampling=Sampling(stop=["Oslo", "\n\n"]))
    written = write(style, task, f"I will look.\n{call(style, OSLO)}\n{call(style, BERN)}")
    assert written.text == "I will look.\n"
    assert written.calls == [("get_weather", OSLO), ("get_weather", BERN)][: 1 + parallel]
    assert written.finished == "tool_calls"


@pytest.mark.parametrize("style", ["smollm2", "qwen", "llama3"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_reply_ends_when_the_model_goes_on_with_anything_but_a_call(style, choice):
    task = chat(tools=TOOLS, tool_choice=choice)
    for after in ("\nIt is sunny.", "\n<tool_response>\n", "\n" * 50):
        written = write(style, task, call(style, OSLO) + after + call(style, BERN))
        assert (written.text, written.calls, written.finished) == ("", [("get_weather", OSLO)], "tool_calls")


def test_a_model_that_never_stops_calling_is_stopped():
    written = write("qwen", chat(tools=TOOLS), "\n".join([call("qwen", OSLO)] * 40))
    assert (len(written.calls), written.finished) == (16, "tool_calls")


def test_tags_copied_from_the_prompt_are_not_text():
    assert (
        write("smollm2", chat(tools=TOOLS), "<tool_response>\nIt rains.</tool_response></tools></tool>").text
        == "It rains."
    )


@pytest.mark.parametrize("style", ["smollm2", "qwen", "llama3"])
def test_auto_leaves_an_answer_in_words_alone(style):
    text = 'If a <tool is {"name": "hammer"}, then 1 < 2 <'
    written = write(style, chat(tools=TOOLS), text)
    assert (written.text, written.calls, written.finished) == (text, [], "stop")


@pytest.mark.parametrize("style", ["smollm2", "qwen", "llama3"])
@pytest.mark.parametrize(
    "wish",
    [
        '{"name": "get_weather", "arguments": {"city": "Oslo"}}',
        '{"name":"get_weather","parameters":{"city":"Oslo"}}',
        '```json\n{\n  "name": "get_weather",\n  "arguments": {}}\n```',
        '{"type": "function", "function": {"name": "get_weather"}}',
        '[{"name": "no_such_tool", "arguments": {}}]',
        '<tool_call>{"name": "no_such_tool"}</tool_call>',
        '<tool>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool>',
        '<tools>\n{"type": "function", "function": {"name": "get_weather"}}\n</tools>',
        '<tool name="get_weather">Oslo</tool>',
    ],
)
def test_a_badly_written_call_becomes_a_valid_one_and_never_text(style, wish):
    written = write(style, chat(tools=TOOLS, parallel_tool_calls=False), wish)
    assert_valid_calls(written)
    assert written.text == ""


@pytest.mark.parametrize("style", ["smollm2", "qwen", "llama3"])
def test_no_call_is_made_or_shown_when_none_may_be(style):
    history = [Message("assistant", [], [ToolCall("a", "get_weather", OSLO)]), Message("user", ["Again"])]
    for task in (chat(tools=TOOLS, tool_choice="none"), chat(*history)):
        written = write(style, task, "Well. " + call(style, OSLO), limit=40)
        assert written.text.startswith("Well.")
        assert not written.calls
        assert "get_weather" not in written.text and "tool_call" not in written.text


def test_a_model_with_a_token_for_calls_is_made_to_use_words_instead():
    mask = replies_of("qwen").start(chat(tools=TOOLS, tool_choice="none")).allowed()
    assert tokenizer_of("qwen").convert_ids_to_tokens((~mask).nonzero()[0].tolist()) == ["<tool_call>"]


@pytest.mark.parametrize("style", ["smollm2", "qwen", "llama3"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_that_is_cut_short_is_not_text(style, choice):
    wish = call(style, OSLO)
    for limit in range(1, len(tokenizer_of(style).encode(wish))):
        written = write(style, chat(tools=TOOLS, tool_choice=choice), wish, limit=limit)
        assert (written.text, written.finished) == ("", None)
        assert all(OSLO.startswith(arguments) for _, arguments in written.calls)


@pytest.mark.parametrize(("style", "opening"), [("qwen", "<think>\n"), ("reasoner", "")])
def test_a_model_may_think_before_what_it_owes_but_not_instead(style, opening):
    task = chat(tools=TOOLS, tool_choice="required", think=True)
    written = write(style, task, f"{opening}Oslo it is.</think>\n\n{call(style, OSLO)}")
    assert (written.reasoning, written.text, written.calls) == ("Oslo it is.", "", [("get_weather", OSLO)])
    written = write(style, chat(json_schema=WEATHER.parameters, think=True), f"{opening}Hm.</think>\n\n{OSLO}")
    assert (written.reasoning, written.text, written.finished) == ("Hm.", OSLO, "stop")
    assert write(style, task, f"{opening}No.", limit=8).finished is None


@pytest.mark.parametrize("style", GRAMMAR_STYLES)
@pytest.mark.parametrize(
    "schema",
    [Trip.model_json_schema(), {"type": "integer", "minimum": -5, "maximum": 500}, {"enum": ["<tool_call>", None]}],
    ids=["object", "integer", "enum"],
)
def test_json_fits_its_schema_from_a_random_sampler(style, schema):
    for seed in range(4):
        written = write(style, chat(json_schema=schema), seed=seed)
        assert written.finished == "stop"
        jsonschema.validate(json.loads(written.text), schema)


@pytest.mark.parametrize("style", ["smollm2", "qwen", "llama3"])
def test_with_tools_and_a_schema_the_model_chooses_one(style):
    task = chat(tools=TOOLS, json_schema={"type": "object"})
    answer = '{"name": "get_weather", "sky": [1, {}]}'
    assert write(style, task, answer).text == answer
    called = write(style, task, call(style, OSLO))
    assert (called.text, called.calls) == ("", [("get_weather", OSLO)])
    assert_valid_calls(write(style, task, call(style, '{"town": 1}')))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "strin"}, "strin"),
        ({"$ref": "#/$defs/Missing"}, "Missing"),
        ({"type": "string", "pattern": "(a"}, "unclosed group"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "'a' is unsatisfiable"),
        ({"type": "object", "properties": 3}, "properties"),
        ({"type": "object", "required": "a"}, "required"),
    ],
)
def test_a_bad_schema_is_a_task_error_that_names_the_cause(schema, cause):
    wrapped = {"type": "object", "properties": {"a": schema}, "required": ["a"]}
    tasks = {"response_format": chat(json_schema=wrapped), "tools": chat(tools=[WEATHER, Tool("bad", "", wrapped)])}
    for param, task in tasks.items():
        with pytest.raises(TaskError, match=cause) as refusal:
            replies_of("toy").start(task)
        assert (refusal.value.code, refusal.value.param) == ("invalid_schema", param)
        assert ("'bad'" in refusal.value.message) == (param == "tools")


def test_a_schema_that_only_refers_to_itself_is_a_task_error():
    with pytest.raises(TaskError, match="nothing fits"):
        write("toy", chat(json_schema={"$ref": "#"}))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tools": [Tool("list", "", {"type": "array"})]}, "'list' must be an object"),
        ({"tool_choice": "required"}, "requires a tool"),
        ({"tools": [WEATHER], "tool_choice": "required", "only_tool": "other"}, "'other'"),
    ],
)
def test_tools_that_cannot_be_called_are_task_errors(settings, cause):
    with pytest.raises(TaskError, match=cause):
        replies_of("toy").start(chat(**settings))


@pytest.mark.parametrize(
    "keywords",
    [
        {"propertyNames": {"pattern": "^[a-z]+$"}},
        {"properties": {"city": {"type": "array", "contains": {"const": 1}}}},
        {"not": {"required": ["town"]}},
        {"if": {"properties": {"city": {"const": "Oslo"}}}, "then": {"required": ["city"]}},
    ],
)
def test_what_no_grammar_can_express_is_passed_over_unless_the_schema_is_strict(keywords):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"], **keywords}

    def constraint(strict):
        return replies_of("toy").start(chat(tools=[Tool("f", "", schema, strict)], tool_choice="required"))

    assert constraint(strict=False)
    with pytest.raises(TaskError, match="tool 'f' cannot be used"):
        constraint(strict=True)
