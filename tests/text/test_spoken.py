import pytest

from gateway.text.reader import Reader
from gateway.text.split import Piece, Splitter


def split(text, clean=True, english=True):
    splitter = Reader(Splitter(clean=clean), "en" if english else None)
    return splitter.push(text) + splitter.flush()


def spoken(text, **options):
    return [piece.spoken for piece in split(text, **options) if piece.spoken]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("## Plan\n- **Pack** the [map](https://example.com/m) 🎒", ["Plan.", "Pack the map."]),
        ("\ufeff# Ready? #\n- [x] done", ["Ready?", "done."]),
        ("*It* _is_ ~~so~~ `good`", ["It is so good"]),
        ("See ![a cat](cat.png) [![badge](b.svg)](/c).", ["See a cat badge."]),
        ("> one\n> two\n>\n> three", ["one two", "three"]),
        ("```python\nx = f[i](y)\nprint(x)\n```\nDone", ["x = f[i](y)", "print(x)", "Done"]),
        ("| Name | Age |\n|---|:-:|\n| Ann | 7 |", ["Name, Age.", "Ann, 7."]),
        ("Above\n\n***\nBelow", ["Above", "Below"]),
        ("1. Pack\n2. Go", ["1. Pack.", "2. Go."]),
        ("zero\u200bwidth\x00 hi👩‍👩‍👧there 🇫🇷!", ["zerowidth hi there!"]),
        ("(one) [two] {three} “four” [[five]]", ["(one) [two] {three} “four” five"]),
        ("snake_case and 2 * 3", ["snake case and 2 * 3"]),
        ("<|im_end|> a<|vision_pad|>b <think>", ["im end a vision pad b think"]),
        (r"salt &amp;pepper<br>\*", ["salt &pepper *"]),
        ("这是**重点**啊", ["这是重点啊"]),
        ("Dr. Lee: $2.50, 50% in 1984", ["Dr. Lee:", "$2.50, 50% in 1984"]),
    ],
)
def test_cleaning(text, expected):
    assert spoken(text, english=False) == expected


@pytest.mark.parametrize("clean", [True, False])
@pytest.mark.parametrize("text", ["🙂", "...", " \n", "---"])
def test_nothing_speakable(text, clean):
    assert split(text, clean=clean) == [Piece(text, "")]


def test_without_cleaning_only_whitespace_changes():
    assert spoken("## Plan\n- **Pack**   $2\t🎒", clean=False) == ["## Plan", "- **Pack** $2 🎒"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("In 1984 sales rose", "In nineteen eighty-four sales rose"),
        ("1984 was good", "nineteen eighty-four was good"),
        ("1984 units", "one thousand nine hundred eighty-four units"),
        ("1905, 2005, 2024", "nineteen oh five, two thousand five, twenty twenty-four"),
        ("the 1980s and '90s", "the nineteen eighties and nineties"),
        ("$1, £1.01, €0.99", "one dollar, one pound and one penny, ninety-nine cents"),
        ("$3.00 or 5€", "three dollars or five euros"),
        ("$1.5 million, $3k", "one point five million dollars, three thousand dollars"),
        ("12.5%", "twelve point five percent"),
        ("21st", "twenty-first"),
        ("3:05, 10:00, 17:30", "three oh five, ten o'clock, seventeen thirty"),
        ("7 a.m. or 7:15pm", "seven AM or seven fifteen PM"),
        ("9-5pm", "nine to five PM"),
        ("10-20 or 1939–1945", "ten to twenty or nineteen thirty-nine to nineteen forty-five"),
        ("-5 degrees", "minus five degrees"),
        ("2 * 3", "two times three"),
        ("Jan. 5, 1984", "January fifth, nineteen eighty-four"),
        ("2024-05-01", "May first, twenty twenty-four"),
        ("555-0123", "five five five, zero one two three"),
        ("007", "zero zero seven"),
        ("9" * 20, " ".join(["nine"] * 20)),
        ("Mr. and Mrs. Lee", "Mister and Missus Lee"),
        ("On Monday Dr. Lee came", "On Monday Doctor Lee came"),
        ("St. Paul on Main St.", "Saint Paul on Main Street."),
        ("cats vs. dogs, e.g. pugs, etc.", "cats versus dogs, for example pugs, et cetera."),
        ("i.e. No. 5", "that is number five"),
        ("J. K. Lee of the U.S. Army", "J K Lee of the U-S Army"),
        ("v3.11.7, mp3, 3-2", "v3.11.7, mp3, 3-2"),
        ("https://example.com/1984?a=1", "https://example.com/1984?a=1"),
    ],
)
def test_english_readings(text, expected):
    assert " ".join(spoken(text)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("我有 3 个 iPhone。", "我有 3 个 iPhone。"),
        ("Мне 25 лет! 26?", "Мне 25 лет! 26?"),
        ("We met 3 friends in 北京.", "We met three friends in 北京."),
        ("Мне 25 лет! I am 25! 26?", "Мне 25 лет! I am twenty-five! twenty-six?"),
    ],
)
def test_numbers_are_written_out_in_english_only_among_latin_letters(text, expected):
    assert " ".join(spoken(text)) == expected
