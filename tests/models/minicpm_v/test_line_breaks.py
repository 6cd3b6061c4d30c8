import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.models.minicpm_v.line_breaks import LineBreaks


def convert(*pieces):
    breaks = LineBreaks()
    return [breaks.feed(piece, last=index == len(pieces) - 1) for index, piece in enumerate(pieces)]


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        (r"One.\n\nTwo.\r\nThree.\r", "One.\n\nTwo.\nThree.\n"),
        (r"It costs $5.\nThanks", "It costs $5.\nThanks"),
        (r"`a\n`\nb", "`a\\n`\nb"),
        *((kept, kept) for kept in [r"```\nx```", r"$\nu$ $$\rho$$", r"\(\nabla\) \[\neq\]", r"C:\\new", "end\\"]),
    ],
)
def test_an_escaped_line_break_becomes_one_outside_code_and_formulas(written, sent):
    assert convert(written) == [sent]


def test_text_waits_only_from_a_backslash_whose_meaning_is_open():
    assert convert("It is $", "5 \\", "n", "u$ so\\", "n", "!") == ["It is $", "5 ", "", "\\nu$ so", "\n", "!"]


@settings(max_examples=1500, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(["\\", "n", "r", "\\n", "\\r", "`", "```", "$", "(", "\\)", "[", "\\]", "a"]), min_size=1)
)
def test_pieces_equal_the_whole(pieces):
    assert "".join(convert(*pieces)) == convert("".join(pieces))[0]
