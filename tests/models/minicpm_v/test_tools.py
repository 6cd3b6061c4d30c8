"""Calls in the tagged form of the checkpoint's template."""

import json

import jsonschema
import pytest

from gateway.broker.messages import Message, Tool, ToolCall
from gateway.runners.base import TaskError
from gateway.runners.chat.renderer import PromptRenderer
from gateway.runners.chat.tagged_calls import TAGGED
from tests.models.chat import styles
from tests.models.chat.styles import WEATHER, chat, write
from tests.models.chat.test_tools import TOOLS, assert_valid_calls
from tests.models.minicpm_v import published

NOTE = {
    "type": "object",
    "$defs": {"Mood": {"type": "string", "enum": ["calm", "7"]}},
    "properties": {
        "body": {"type": "string"},
        "title": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "mood": {"$ref": "#/$defs/Mood"},
        "stars": {"type": "integer"},
        "more": {"type": "array", "items": {"$ref": "#/properties/stars"}},
        "anything": {},
    },
    "required": ["body"],
}
STYLE = "minicpm-v"


@pytest.fixture(autouse=True)
def style(monkeypatch):
    monkeypatch.setattr(styles, "tokenizer_of", lambda _: published.tokenizer())


def test_required_calls_are_valid_from_a_random_sampler():
    replies = [write(STYLE, chat(tools=TOOLS, tool_choice="required"), seed=seed) for seed in range(8)]
    for written in replies:
        assert_valid_calls(written)
    assert {name for written in replies for name, _ in written.calls} == {tool.name for tool in TOOLS}


@pytest.mark.parametrize(
    "arguments",
    [
        {"body": 'Two\n"lines" <function=x>\n</function>\n</tool_call> 你'},
        {"body": "12", "title": "true", "mood": "7", "stars": 12},
        {"body": "null", "title": None, "more": [1, 2], "anything": {"a": 1}},
        {"body": "", "anything": "NaN"},
    ],
)
def test_arguments_come_back_as_json_with_the_types_of_their_schema(arguments):
    tools = [Tool("note", "", NOTE), WEATHER]
    wish = f"Noted.\n\n{TAGGED.write('note', arguments)}\n{TAGGED.write('get_weather', {'city': 'Oslo'})}"
    written = write(STYLE, chat(tools=tools), wish)
    assert (written.text, written.finished) == ("Noted.\n\n", "tool_calls")
    calls = [(name, json.loads(text)) for name, text in written.calls]
    assert calls == [("note", arguments), ("get_weather", {"city": "Oslo"})]


@pytest.mark.parametrize("arguments", [{}, {"town": "Oslo"}, {"city": "Llanfairpwllgwyngyll"}])
def test_a_call_that_breaks_its_schema_is_made_to_fit(arguments):
    ((_, text),) = write(STYLE, chat(tools=[WEATHER]), TAGGED.write("get_weather", arguments)).calls
    jsonschema.validate(json.loads(text), WEATHER.parameters)


def test_a_tool_that_lists_no_parameters_takes_any():
    arguments = {"a": "b", "c": [1]}
    written = write(STYLE, chat(tools=[Tool("free", "", {"type": "object"})]), TAGGED.write("free", arguments))
    assert json.loads(written.calls[0][1]) == arguments


@pytest.mark.parametrize("schema", [{"type": "strin"}, {"$ref": "#/$defs/Missing"}, {"enum": 3}, {"enum": []}, 3])
def test_a_bad_schema_is_a_task_error_that_names_the_tool(schema):
    with pytest.raises(TaskError, match="'bad'"):
        write(STYLE, chat(tools=[Tool("bad", "", {"properties": {"a": schema}, "required": ["a"]})]))


def test_earlier_calls_are_written_by_the_template_even_if_they_were_cut_short():
    calls = [ToolCall("a", "get_weather", '{"city": "Oslo"}'), ToolCall("b", "get_weather", '{"ci')]
    task = chat(Message("user", ["Hi"]), Message("assistant", [], calls), Message("tool", ["Rain"]), tools=[WEATHER])
    tokenizer = published.tokenizer()
    prompt = tokenizer.decode(PromptRenderer(tokenizer).render(task)[0])
    assert TAGGED.write("get_weather", {"city": "Oslo"}) in prompt and '{"ci\n' in prompt
    assert "You can call these functions" not in prompt


def test_a_thought_is_neither_text_nor_a_call():
    call = TAGGED.write("get_weather", {"city": "Oslo"})
    written = write(STYLE, chat(tools=[WEATHER], think=True), f"Maybe {call}</think>\n\nIt rains.")
    assert (written.reasoning, written.text, written.calls) == (f"Maybe {call}", "It rains.", [])
