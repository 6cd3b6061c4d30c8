import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from gateway.broker.messages import Speak
from gateway.models.vibevoice.prompt import CONTROL_TOKENS, Vocabulary, open_bounds, read_script
from gateway.runners.base import TaskError

START, END = 151652, 151653
TASK = [15226, 279, 1467, 3897, 553, 5257, 21326, 1119, 8806, 2550, 11, 34888, 279, 12460, 7743, 315, 1817, 19511]
TASK += [18601, 624]
TASK_WORDS = (
    " Transform| the| text| provided| by| various| speakers| into| speech| output|,| utilizing| the| distinct| voice"
    "| of| each| respective| speaker|.\n"
)
# Qwen2.5's ids for the words of one prompt.
WORDS = dict(zip(TASK_WORDS.split("|"), TASK, strict=True)) | {" Voice": 27930, " input": 1946, ":\n": 510}
WORDS |= {" Speaker": 29073, " ": 220, "0": 15, "1": 16, ":": 25, "\n": 198, " Text": 2918, " Speech": 38741}
WORDS |= dict(zip(CONTROL_TOKENS, [START, END, 151654, 151643], strict=True))


def test_a_prompt_has_the_published_token_ids():
    tokenizer = Tokenizer(models.WordLevel(WORDS))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?[A-Za-z]+|\d| ?[^\s\w]+\n*|\s+"), "isolated")
    tokenizer.add_special_tokens(list(CONTROL_TOKENS))
    parts = Vocabulary(tokenizer.to_str()).prompt(["first", "second"], [(0, "the text."), (1, "each voice.")])
    first, second = [29073, 220, 15, 25], [29073, 220, 16, 25]
    assert parts == [
        [*TASK, 27930, 1946, 510, *first, START],
        "first",
        [END, 198, *second, START],
        "second",
        [END, 198, 2918, 1946, 510, *first, 279, 1467, 624, *second, 1817, 7743, 624, 38741, 2550, 510, START],
    ]


def test_control_tokens_typed_as_text_stay_text(tiny):
    text = "".join(CONTROL_TOKENS) + "<|im_end|>"
    typed, plain = (tiny.prepare(Speak(each, "john"), "").tokens for each in (text, "x" * len(text)))
    assert len(typed) == len(plain)
    assert [token for token in typed if token > 255] == [token for token in plain if token > 255]


def test_a_line_without_a_label_goes_on_with_its_speaker():
    script = "Prologue\nspeaker 2 : It’s me.\r\n\n  Still me.\nSpeaker 1:\nMine: Speaker 2: too"
    assert read_script(script, 2) == [(0, "Prologue"), (1, "It's me."), (1, "Still me."), (0, "Mine: Speaker 2: too")]


def test_with_one_voice_a_label_is_read_out():
    assert read_script("Speaker 2: hello", 1) == [(0, "Speaker 2: hello")]


@pytest.mark.parametrize("label", ["Speaker 0:", "Speaker 3:"])
def test_a_speaker_without_a_voice_is_named(label):
    with pytest.raises(TaskError, match=label):
        read_script(f"Speaker 1: a\n{label} b", 2)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.text("ab 1:.\n\r\u2028好")), min_size=1))
def test_no_word_of_a_script_is_lost_or_changes_speaker(turns):
    lines = read_script("".join(f"Speaker {speaker + 1}: x{text}\n" for speaker, text in turns), 4)
    expected = [(speaker, word) for speaker, text in turns for word in f"x{text}".split()]
    assert [(speaker, word) for speaker, text in lines for word in text.split()] == expected


def test_a_piece_is_prompted_with_just_the_voices_that_speak_in_it(tiny):
    piece = Speak("Speaker 4: a\nSpeaker 2: b", "", cast=["ljspeech", "john", "john-low", "cori"])
    same = Speak("Speaker 1: a\nSpeaker 2: b", "", cast=["cori", "john"])
    assert tiny.prepare(piece, "").tokens == tiny.prepare(same, "").tokens


@pytest.mark.parametrize(("text", "slow_reading_s"), [("word " * 100, 60), ("7" * 100, 50), ("好" * 100, 40), ("I", 2)])
def test_the_limit_leaves_room_for_a_slow_reading(text, slow_reading_s):
    assert slow_reading_s < open_bounds([(0, text)]).most / 7.5 < 2.5 * slow_reading_s
