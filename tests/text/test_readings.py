import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.errors import ApiError
from gateway.text.blends import read_blend
from gateway.text.breaks import check_breaks
from gateway.text.lexicon import Lexicon
from gateway.text.reader import Reader
from gateway.text.readings import write_out
from gateway.text.split import Opening, Splitter

WHOLE = Opening.SENTENCE
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)

READINGS = {
    "World War II and World War I ended": "World War two and World War one ended",
    "Henry VIII met Pope John Paul II": "Henry the eighth met Pope John Paul the second",
    "Chapter IV of Rocky III": "Chapter four of Rocky three",
    "Tell Henry I MIX the part I like": "Tell Henry I MIX the part I like",
    "(202) 555-0143": "two zero two, five five five, zero one four three",
    "4155550132": "four one five, five five five, zero one three two",
    "+44 20 7946 0958": "plus four four, two zero, seven nine four six, zero nine five eight",
    "Your code is 482913": "Your code is four eight two, nine one three",
    "PIN: 1984": "PIN: one nine eight four",
    "25000 or 12500 people": "twenty-five thousand or twelve thousand five hundred people",
    "$5-10 million": "five to ten million dollars",
    "$50k-$80k": "fifty thousand to eighty thousand dollars",
    "¥1,200": "twelve hundred yen",
    "$9.99/month": "nine dollars and ninety-nine cents per month",
    "£20/hr or $5/person": "twenty pounds per hour or five dollars per person",
    "12 ft by 1 ft": "twelve feet by one foot",
    "15 km/h at -5°C": "fifteen kilometers per hour at minus five degrees Celsius",
    "5-10kg and 100 MB/s": "five to ten kilograms and one hundred megabytes per second",
    "1/2 cup and ¾ tsp": "half a cup and three quarters of a teaspoon",
    "1 1/2 cups or 2½ lb": "one and a half cups or two and a half pounds",
    "open 24/7 and rated 9/10": "open twenty-four seven and rated nine out of ten",
    "3/14/2025": "March fourteenth, twenty twenty-five",
    "25 Dec 2025": "the twenty-fifth of December, twenty twenty-five",
    "Mon-Fri": "Monday to Friday",
    "the Sun sat on 3/4": "the Sun sat on March fourth",
    "x < 5 and y>=2": "x less than five and y greater than or equal to two",
    "~10 minutes": "about ten minutes",
    "user_name and/or 2+2 = 4": "user name and or two plus two equals four",
}


def read(text, **options):
    reader = Reader(**options)
    return reader.push(text) + reader.flush()


def said(text, **options):
    return " ".join(piece.spoken for piece in read(text, **options) if piece.spoken)


@pytest.mark.parametrize(("text", "expected"), READINGS.items())
def test_a_reading_is_the_same_wherever_the_first_pieces_end(text, expected):
    for count in range(15):
        lead = "so " * count
        assert said(f"{lead}{text} then go home now") == f"{lead}{expected} then go home now"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3/4/2025", "the third of April, twenty twenty-five"),
        ("3/14/2025", "the fourteenth of March, twenty twenty-five"),
        ("on the 25th of Dec", "on the twenty-fifth of December"),
    ],
)
def test_a_british_voice_says_the_day_first(text, expected):
    assert said(text, regions={"en": "GB"}) == expected


FRAGMENTS = [*READINGS, *"0123456789/-.,: $<>~½", "Dec ", " km", '<break time="1s"/>', "<break", "北京", "да", "nginx"]


@seeded
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join), st.integers(1, 7))
def test_any_text_is_read_the_same_however_it_is_divided_and_none_of_it_is_lost(text, step):
    options = {"lexicon": Lexicon({"nginx": "/ɛndʒɪn/", "km": "clicks"}), "served": ["en", "ru"]}
    reader = Reader(**options)
    pieces = [piece for start in range(0, len(text), step) for piece in reader.push(text[start : start + step])]
    assert pieces + reader.flush() == read(text, **options)
    assert "".join(piece.source for piece in read(text, **options)) == text


def test_the_lexicon_respells_whole_words_and_keeps_a_word_with_phonemes_from_the_readings():
    lexicon = Lexicon({"nginx": "engine x", "US": "you ess", "user_id": "user I D", "C++": "see plus", "II": "/'i:/"})
    (piece,) = read("NGINX/nginxy us US user_id C++ War II", lexicon=lexicon, splitter=Splitter(opening=WHOLE))
    assert piece.spoken == "engine x nginxy us you ess user I D see plus War II"
    assert piece.phonemes == {"II": "ˈiː"}


@pytest.mark.parametrize(
    "entry", [{"two words": "x"}, {"": "x"}, {"a": " "}, {"a": "/b"}, {"a": "/]]/"}, {"a" * 65: "b"}]
)
def test_a_bad_entry_is_named(entry):
    with pytest.raises(ValueError, match=repr(next(iter(entry)))[:20]):
        Lexicon(entry)


@seeded
@given(st.dictionaries(st.text(max_size=5), st.text(max_size=5), max_size=3), st.text(max_size=20))
def test_any_lexicon_is_refused_or_can_be_applied(entries, text):
    try:
        lexicon = Lexicon(entries)
    except ValueError:
        return
    text = f"{text} {' '.join(entries)}"
    assert "".join(piece.source for piece in read(text, lexicon=lexicon)) == text


@pytest.mark.parametrize(
    ("tag", "seconds"),
    [('<break time="500ms"/>', 0.5), ("<BREAK time='1.5s' />", 1.5), ("<break time=“2s”>", 2), ("<break/>", 0.5)],
)
def test_a_break_is_a_piece_of_silence(tag, seconds):
    check_breaks(tag)
    assert [(piece.spoken, piece.silence_s) for piece in read(f"a{tag}b")] == [("a", None), ("", seconds), ("b", None)]


@pytest.mark.parametrize("text", ['<break time="11s"/>', '<break time="soon"/>', '<break time="10s"/>' * 61])
def test_a_whole_text_with_a_bad_break_is_refused_and_a_stream_is_held_to_the_limits(text):
    with pytest.raises(ApiError, match="break"):
        check_breaks(text)
    silences_s = [piece.silence_s for piece in read(text)]
    assert max(silences_s) <= 10 and sum(silences_s) <= 600


@pytest.mark.parametrize(
    ("served", "expected"),
    [
        (["en"], [("en", "Visit Bei Jing or Moskva, then go.")]),
        (["en", "ru"], [("en", "Visit Bei Jing or"), ("ru", "Москва,"), ("en", "then go.")]),
    ],
)
def test_another_script_goes_to_a_voice_that_reads_it_or_is_romanised(served, expected):
    pieces = read("Visit 北京 or Москва, then go.", served=served, splitter=Splitter(opening=WHOLE))
    assert [(piece.language, piece.spoken) for piece in pieces] == expected


def test_han_among_kana_is_japanese():
    languages = [piece.language for piece in read("Say 東京です. Say 北京.", served=["en", "zh", "ja"])]
    assert languages == ["en", "ja", "en", "zh"]


@pytest.mark.parametrize(
    ("text", "language"),
    [
        ("Hello.", "en"),
        ("Excellent question!", "en"),
        ("Pizza, pasta, salad.", "en"),
        ("Oui, bien sûr. Il y a 3 tables.", "fr"),
        ("Hola, tengo una mesa para usted.", "es"),
    ],
)
def test_only_clear_evidence_changes_the_language(text, language):
    pieces = read(text, detected=["en", "es", "fr", "it", "pt"], ahead=text)
    assert {piece.language for piece in pieces} == {language}
    assert ("3" in text) == ("trois" in pieces[-1].spoken)


def test_blends():
    assert read_blend("a(3) + b") == [("a", 0.75), ("b", 0.25)]
    assert not any(map(read_blend, ["a(0)", "a+", "a(-1)+b", "a(1e9)", "+".join("abcdefghi")]))


@pytest.mark.parametrize("text", ["John Lennon sang.", "Chapter Introduction", "the book Is good", "Mary Visits us"])
def test_a_word_that_only_begins_like_a_roman_numeral_is_left_alone(text):
    assert write_out(text) == text


def test_a_fifth_of_a_portion_is_a_fraction_and_not_a_score():
    assert write_out("Add 1/5 cup, rated 4/5") == "Add a fifth of a cup, rated four out of five"
