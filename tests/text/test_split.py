import pytest

from gateway.text.reader import Reader
from gateway.text.split import Opening, Piece, Splitter

# Two whole sentences use up the short opening pieces.
OPENING = "Hi. Yes. "


def split(text, clean=True, english=True):
    splitter = Reader(Splitter(clean=clean), "en" if english else None)
    return splitter.push(text) + splitter.flush()


def sources(text):
    return [piece.source for piece in split(text)]


def test_year_quantity_price_and_abbreviations():
    assert split("In 1984 we sold 1,984 units at $2.50. Dr. Lee left at 5 p.m.") == [
        Piece(
            "In 1984 we sold 1,984 units ",
            "In nineteen eighty-four we sold one thousand nine hundred eighty-four units",
        ),
        Piece("at $2.50. ", "at two dollars and fifty cents."),
        Piece("Dr. Lee left at 5 p.m.", "Doctor Lee left at five PM."),
    ]


@pytest.mark.parametrize(
    "expected",
    [
        ["Hello there, ", "how are you? ", "Fine, thanks, and you?"],
        ["Sure, I can help."],
        ["The quick brown fox jumps ", "over the lazy dog."],
        ["We all really wanted him seeing ", "the old house"],
        ["It works—", "most days."],
        ["It works - ", "most days."],
        ["hello. ", "how are you"],
        ["🙂 ... Hello. ", "Bye."],
        ['"Stop!" she said. ', "“Why?” ", "He left."],
        ["So did I. ", "It was 5 p.m. ", "Then we left."],
        ["Steps:\n", "1. Pack\n", "2. Go"],
        ["**Packing**\n", "Take a map."],
        ["你好，世界。", "今天天气很好！", "“好的。”", "他说"],
        ["今天天气很好，", "我们去公园吧"],
        ["天" * 14, "天" * 28, "天" * 66, "天"],
        ["यह ठीक है। ", "चलो"],
    ],
)
def test_where_pieces_end(expected):
    assert sources("".join(expected)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "We sold 1,984 at 2.50 each.",
        "Ask Dr. Lee and Mrs. Ray.",
        "Leave at 5 p.m. on Monday.",
        "Take fruit e.g. Fuji apples.",
        "The U.S. Army came.",
        "Read J. K. Rowling today.",
        "Born on May 5, 1984 here.",
        "See No. 5 now.",
        "Open https://example.com/a.b?c=1,2;d:e now.",
        "Read [this, now. And then that](https://example.com/a_(b)) first.",
        "12. Pack the map.",
    ],
)
def test_no_cut_inside(text):
    assert sources(text) == [text]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\u2028"])
def test_line_ends_close_blocks_but_not_wrapped_sentences(end):
    text = end.join(["# Title", "I met", "Alice", "", "Later", "- one that", "  wraps", "- two", "After"])
    assert [piece.spoken for piece in split(text)] == [
        "Title.",
        "I met Alice",
        "Later",
        "one that wraps.",
        "two.",
        "After",
    ]


def test_long_sentence_is_cut_at_a_clause_then_a_space_then_anywhere():
    clause = "word " * 20 + "end, "
    assert sources(OPENING + clause + "word " * 50)[2:] == [clause, "word " * 40, "word " * 10]
    assert sources("x" * 300) == ["x" * 201, "x" * 99]


def test_piece_is_released_by_the_first_character_of_the_next_word():
    splitter = Splitter()
    assert splitter.push("Hello there, ") == []
    assert splitter.push("m") == [Piece("Hello there, ", "Hello there,")]
    assert splitter.push("y friend.\n") == []
    assert splitter.push("-") == [Piece("my friend.\n", "my friend.")]


def test_a_slow_voice_opens_with_a_few_words():
    splitter = Splitter(opening=Opening.FEW_WORDS)
    text = (
        "The sky looks blue because the air scatters the short waves of sunlight far more than it does the long ones."
    )
    assert splitter.push(text[:32]) != []
    splitter.flush()
    lengths = [len(piece.spoken.split()) for piece in splitter.push(text) + splitter.flush()]
    assert 2 <= lengths[0] <= 5 and lengths[1] <= 8 and len(lengths) == 3


def test_bracket_that_is_no_link_holds_nothing_back_once_closed():
    assert Splitter().push("[An aside. More] x") == [Piece("[An aside. ", "[An aside.")]


def test_flush_starts_a_new_text():
    splitter = Splitter()
    splitter.push("```\nOne. Two. Three")
    splitter.flush()
    assert splitter.flush() == []
    assert splitter.push("Hello\nthere, y") == [Piece("Hello\nthere, ", "Hello there,")]


@pytest.mark.parametrize("unit", ["*", "[", ".", "7", " ", "[a](", "$1,", "\r\n", "> "])
def test_hostile_input_comes_out_in_bounded_pieces(unit):
    text = unit * (5000 // len(unit))
    found = sources(text)
    assert "".join(found) == text
    assert max(map(len, found)) <= 201
