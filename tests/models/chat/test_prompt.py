import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import to_builtins

from gateway.broker.messages import Chat, Media, Message, Tool, ToolCall
from gateway.runners.base import TaskError
from gateway.runners.chat.renderer import without_oldest_turn
from tests.models.chat.styles import CLOCK, STYLES, WEATHER, chat, prompter_of, tokenizer_of

PICTURE, CLIP = Media("image", "1", b""), Media("video", "2", b"")
TOOL_USE = [
    Message("user", ["Weather in Oslo and Bern?"]),
    Message(
        "assistant",
        ["Let me look."],
        [ToolCall("a", "get_weather", '{"city":"Oslo"}'), ToolCall("b", "get_weather", '{"city":"Bern"}')],
    ),
    Message("tool", ["Sleet"], tool_call_id="a"),
    Message("tool", ["Fog"], tool_call_id="b"),
]


def ids_of(style, task):
    (ids,) = prompter_of(style).render(task)
    return ids


def text_of(style, task):
    return tokenizer_of(style).decode(ids_of(style, task))


def stock_ids(style, turns, **options):
    return tokenizer_of(style).apply_chat_template(turns, add_generation_prompt=True, return_dict=False, **options)


@pytest.mark.parametrize("style", [*STYLES, "toy"])
@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(st.lists(st.text('ab 1\n<>[]#|{}%\\"é你🙂\u0301', max_size=12), min_size=4, max_size=4), st.booleans())
def test_prompt_equals_the_chat_templates(style, texts, think):
    turns = list(zip(["system", "user", "assistant", "user"], texts, strict=True))
    turns = turns[1:] if think or style == "sentencepiece" else turns
    task = chat(*(Message(role, [text]) for role, text in turns), think=think)
    expected = stock_ids(style, [{"role": role, "content": text} for role, text in turns], enable_thinking=think)
    assert ids_of(style, task) == expected


@pytest.mark.parametrize("style", ["qwen", "llama3"])
def test_a_template_with_tools_renders_them_itself(style):
    call = ToolCall("a", "get_weather", '{"city":"Oslo <3"}')
    task = chat(TOOL_USE[0], Message("assistant", [], [call]), TOOL_USE[2], tools=[WEATHER])
    function = {"name": "get_weather", "arguments": {"city": "Oslo <3"}}
    turns = [
        {"role": "user", "content": TOOL_USE[0].parts[0]},
        {"role": "assistant", "content": "", "tool_calls": [{"function": function}]},
        {"role": "tool", "content": "Sleet"},
    ]
    assert ids_of(style, task) == stock_ids(
        style, turns, tools=[{"type": "function", "function": to_builtins(WEATHER)}]
    )


@pytest.mark.parametrize("style", STYLES)
def test_every_template_gets_definitions_calls_and_results_in_order(style):
    rest = text_of(style, chat(*TOOL_USE, tools=[WEATHER]))
    for wanted in (WEATHER.description, "maxLength", "Bern?", "Let me look.", '"Oslo"}}', '"Bern"}}', "Sleet", "Fog"):
        _, found, rest = rest.partition(wanted)
        assert found, wanted


@pytest.mark.parametrize("style", ["smollm2", "qwen"])
def test_only_tools_that_may_be_called_are_described(style):
    assert "get_" not in text_of(style, chat(tools=[WEATHER, CLOCK], tool_choice="none"))
    named = text_of(style, chat(tools=[WEATHER, CLOCK], tool_choice="required", only_tool="get_time"))
    assert "get_time" in named and "get_weather" not in named


@pytest.mark.parametrize("style", STYLES)
def test_control_tokens_stay_text_wherever_a_client_can_type(style):
    controls = tokenizer_of(style).get_added_vocab()

    def task(text):
        schema = {"properties": {text: {"enum": [text]}}}
        calls = [ToolCall(text, text, json.dumps({text: [text]})), ToolCall("cut", "short", '{"' + text)]
        return chat(
            Message("system", [text]),
            Message("user", [text, text[:4], text[4:]]),
            Message("assistant", [text], calls),
            Message("tool", [text], tool_call_id=text),
            tools=[Tool(text, text, schema)],
            json_schema=schema,
        )

    def controls_in(text):
        return [token_id for token_id in ids_of(style, task(text)) if token_id in controls.values()]

    typed = "".join(controls)
    assert controls_in(typed) == controls_in("harmless")
    assert text_of(style, task(typed)).count(typed) == text_of(style, task("harmless")).count("harmless") >= 14


def test_encode_makes_control_tokens_only_when_told_to():
    prompter, end = prompter_of("smollm2"), tokenizer_of("smollm2").eos_token_id
    assert prompter.encode("<|im_end|>", special=True) == [end]
    assert end not in prompter.encode("<|im_end|>", special=False)


def test_media_take_the_places_of_the_templates_placeholders():
    task = chat(Message("user", [PICTURE, "Like this?", CLIP]))
    image = tokenizer_of("smolvlm").convert_tokens_to_ids("<image>")
    pieces = prompter_of("smolvlm").render(task)
    content = [{"type": "image"}, {"type": "text", "text": "Like this?"}, {"type": "image"}]
    assert [piece for piece in pieces if isinstance(piece, Media)] == [PICTURE, CLIP]
    flat = [token_id for piece in pieces for token_id in ([image] if isinstance(piece, Media) else piece)]
    assert flat == stock_ids("smolvlm", [{"role": "user", "content": content}])


def test_a_strict_template_loses_no_message():
    roles = ["system", "system", "assistant", "user", "user", "system", "assistant", "user"]
    text = text_of("sentencepiece", chat(*(Message(role, [str(number)]) for number, role in enumerate(roles))))
    assert "".join(filter(str.isdigit, text)) == "01234567"


@pytest.mark.parametrize("style", ["smollm2", "qwen", "llama3"])
@pytest.mark.parametrize(
    "arguments", ["", "null", '{"a": "\\ud800"}', "[" * 900 + "]" * 900, "[" * 100_000], ids=lambda text: str(len(text))
)
def test_odd_arguments_in_the_history_are_still_rendered(style, arguments):
    task = chat(Message("user", ["half \ud83d"]), Message("assistant", [], [ToolCall("a", "earlier", arguments)]))
    assert "earlier" in text_of(style, task)


def test_no_messages_is_a_task_error():
    with pytest.raises(TaskError, match="at least one message"):
        prompter_of("toy").render(Chat([]))


def test_dropping_the_oldest_turn_keeps_the_system_message_and_never_parts_a_call_from_its_result():
    system, interjection, last = Message("system", ["Be brief."]), Message("user", ["Well?"]), Message("user", ["Bye"])
    shorter = without_oldest_turn(chat(system, *TOOL_USE[:3], interjection, TOOL_USE[3], last))
    assert shorter.messages == [system, last]
    assert without_oldest_turn(shorter) is None
