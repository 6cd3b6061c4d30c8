"""Text that is far beyond the context is refused or dropped without being tokenised."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.broker.messages import Message, Tool, ToolCall
from gateway.runners.base import TaskError
from gateway.runners.chat.prompt_builder import PromptBuilder
from gateway.runners.chat.text_encoder import TextEncoder
from tests.models.chat.styles import chat, prompter_of

CONTEXT = 4096
HUGE = "word " * 400_000
HELLO = Message("user", ["Hello"])


def build(task, context=CONTEXT):
    return PromptBuilder(prompter_of("smollm2"), None, context).build(task, "").tokens


@pytest.fixture
def read(monkeypatch):
    """The length of each text that is tokenised."""
    lengths, plain = [], TextEncoder.plain
    monkeypatch.setattr(TextEncoder, "plain", lambda self, text: lengths.append(len(text)) or plain(self, text))
    return lengths


@pytest.mark.parametrize(
    "task",
    [
        chat(Message("user", [HUGE])),
        chat(Message("user", [HUGE]), drop_oldest=True),
        chat(Message("system", [HUGE]), HELLO, drop_oldest=True),
        chat(*[Message("user", [""])] * 20_000),
        chat(HELLO, Message("assistant", [], [ToolCall("a", "f", HUGE)])),
        chat(tools=[Tool("f", HUGE)]),
        chat(json_schema={"description": HUGE}),
    ],
)
def test_huge_text_is_refused_after_little_more_than_a_context(read, task):
    with pytest.raises(TaskError, match="maximum context length is 4096") as refusal:
        build(task)
    assert refusal.value.code == "context_length_exceeded" and sum(read) < 24 * CONTEXT


def test_a_huge_old_turn_is_dropped_unread(read):
    assert build(chat(Message("user", [HUGE]), Message("assistant", ["No."]), HELLO, drop_oldest=True)) == build(chat())
    assert sum(read) < 24 * CONTEXT


@settings(derandomize=True, deadline=None, database=None, max_examples=10)
@given(
    st.lists(st.sampled_from([" international", " " * 70, "=" * 90, "\n", " understanding"]), min_size=2, max_size=6)
)
def test_a_text_that_only_just_fits_is_never_refused(words):
    task = chat(Message("user", ["".join(words) * 300]))
    (tokens,) = prompter_of("smollm2").render(task)
    assert build(task, len(tokens) + 1) == tokens
