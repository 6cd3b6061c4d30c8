import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.text.reader import Reader
from gateway.text.split import Opening, Splitter


def read(chunks, **options):
    reader = Reader(Splitter(opening=Opening.SENTENCE), **options)
    return [piece for chunk in chunks for piece in reader.push(chunk)] + reader.flush()


def say_as(kind, text):
    return f"<say-as interpret-as={kind}>{text}</say-as>"


READINGS = {
    '<speak><prosody rate="slow">Your parcel is here.</prosody></speak>': ["Your parcel is here."],
    "<p>Open the <b>red</b> door.</p><p>Go in</p>": ["Open the red door.", "Go in"],
    '<?xml version="1.0"?>\n<speak>\n  Say\n  <emphasis>\n    this\n  </emphasis>\n  now.\n</speak>': ["Say this now."],
    "<h1>Plan</h1><ul><li>Pack</li><li>Go</li></ul><!-- a. b --><script>x = 1</script>": ["Plan.", "Pack.", "Go."],
    '<a href="https://a.b/c?d=1. e">Un<i>believ</i>able</a> &amp; true<br/>too': ["Unbelievable and true too"],
    "<think>\nThe user wants 2. So:\n\n</think>\n\nIt is two.": ["It is two."],
    "Yes.<think>And I never stop": ["Yes."],
    "The <think> tag and `<script>` are words. Press <Enter>.": ["The think tag and script are words.", "Press Enter."],
    "<result>Done</result>": ["Done"],
    "x < 5, a<b and c>d": ["x less than five, a<b and c>d"],
    '<sub alias="World Wide Web">WWW</sub> and H<sub>2</sub>O': ["World Wide Web and H2O"],
    say_as('"characters"', "ab12"): ["A-B one two"],
    say_as('"digits"', "1984"): ["one nine eight four"],
    say_as('"cardinal"', "1984") + " in 1984": ["one thousand nine hundred eighty-four in nineteen eighty-four"],
    say_as('"ordinal"', "1") + " of 1": ["first of one"],
    say_as('"telephone"', "55-12"): ["five five, one two"],
    say_as('"date" format="dmy"', "3/4/2025"): ["April third, twenty twenty-five"],
    say_as('"date" format="dm"', "3.4."): ["April third"],
    "*67 people came, they say* and *so* did 2*3": ["sixty-seven people came, they say and so did two times three"],
    'Press "*" or "*", then **#**.': ['Press "star" or "star", then pound.'],
    "**One. Two.** _Three. Four._": ["One.", "Two.", "Three.", "Four."],
}


@pytest.mark.parametrize(("text", "expected"), READINGS.items())
def test_only_the_words_are_said(text, expected):
    assert [piece.spoken for piece in read([text]) if piece.spoken] == expected
    assert read(text) == read([text])


def test_a_phoneme_holds_for_its_own_word_only_and_a_voice_that_reads_letters_gets_the_word():
    text = '<phoneme ph="təˈmeɪtoʊ">tomato</phoneme>, <phoneme alphabet="ipa" ph="təˈmɑːtəʊ">tomato</phoneme>, tomato'
    piece = read([text], served=["en"])[0]
    assert [piece.phonemes.get(word) for word in piece.spoken.split(", ")] == ["təˈmeɪtoʊ", "təˈmɑːtəʊ", None]
    assert read([text])[0].spoken == "tomato, tomato, tomato"


def test_lang_holds_to_its_closing_tag_if_a_voice_speaks_it():
    text = 'Say <lang xml:lang="fr-FR">21 <b>ans</b></lang> or <lang xml:lang="de">2</lang>.'
    found = [(piece.language, piece.spoken) for piece in read(text, served=["en", "fr"]) if piece.spoken]
    assert found == [("en", "Say"), ("fr", "vingt-et-un ans"), ("en", "or"), ("en", "two")]


@pytest.mark.parametrize(
    "text",
    [
        "# One\n\nAa. Bb.\n\nC.\n\n* * *\n\nD.\n## Two\nE.\n",
        "<h1>One</h1><p>Aa. Bb.</p><p>C.</p><hr><p>D.</p><h2>Two</h2>E.",
    ],
)
def test_a_book_has_pauses(text):
    assert [piece.pause_before_s for piece in read(text) if piece.spoken] == [0, 0.8, 0, 0.4, 1.6, 1.0, 0.8]


FRAGMENTS = [*READINGS, *"<>/ \n.*\ufdd0\ufdd5", "<p>", "</p>", "<think>", "</think>", "<b", '<s lang="fr">', "</s>"]
FRAGMENTS += ["word ", "<break/>", '<phoneme ph="a">b c</phoneme>', "Москва", "\r\n"]


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join), st.integers(1, 7))
def test_any_markup_is_read_the_same_however_it_is_divided_and_keeps_its_offsets(text, step):
    whole = read([text], served=["en", "fr"])
    assert read([text[start : start + step] for start in range(0, len(text), step)], served=["en", "fr"]) == whole
    assert "".join(piece.source for piece in whole) == text
    assert all(len(piece.shown) in (0, len(piece.source)) for piece in whole)
