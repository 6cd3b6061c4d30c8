import re

from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.text.reader import Reader
from gateway.text.split import Splitter

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)

FRAGMENTS = [
    *' \n\r\u2028\t.,;:!?-—*_`#>|[]()"“”$%。，你🙂\u200b',
    *["word ", "The ", "and ", "Dr. ", "p.m.", "1984", "1,984", "2.50", "1. ", "- ", "## ", "```", "---", "\r\n"],
    *["[a b](c)", "](", ' "t")', "https://a.b/c", "<|im_end|>", "x" * 150, "7" * 40],
]
WORDS = ["apple", "Berlin", "the", "and", "river", "naïve", "слово", "with"]
WRAPPERS = ["{}", "{}", "**{}**", "_{}_", "`{}`", "({})", "[{}]", "“{}”", "[{}](https://x.y/z)", "<|{}|>"]
SEPARATORS = [" ", " ", ", ", ". ", "—", " - ", "\n", "\r\n", "\n\n", "\n- ", "\n## ", "\n> ", " 🙂 ", "。", " | "]

anything = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), min_size=10, max_size=60).map("".join)
decorated_words = st.lists(st.tuples(*map(st.sampled_from, (WORDS, WRAPPERS, SEPARATORS))), max_size=40)


def split(chunks, clean=True, english=True):
    splitter = Reader(Splitter(clean=clean), "en" if english else None)
    return [piece for chunk in chunks for piece in splitter.push(chunk)] + splitter.flush()


@seeded
@given(anything, st.booleans(), st.booleans())
def test_sources_concatenate_to_the_input(text, clean, english):
    found = [piece.source for piece in split([text], clean=clean, english=english)]
    assert "".join(found) == text
    assert all(found)


@seeded
@given(anything, st.integers(2, 9))
def test_chunking_does_not_change_the_pieces(text, step):
    whole = split([text])
    assert split(list(text)) == whole
    assert split([text[start : start + step] for start in range(0, len(text), step)]) == whole


@seeded
@given(decorated_words, st.booleans())
def test_every_word_is_spoken_in_order(parts, english):
    text = "".join(wrapper.format(word) + separator for word, wrapper, separator in parts)
    said = " ".join(piece.spoken for piece in split([text], english=english))
    assert re.findall(r"\w+", said) == [word for word, _, _ in parts]


@seeded
@given(anything)
def test_without_cleaning_spoken_is_the_source_with_whitespace_collapsed(text):
    for piece in split([text], clean=False):
        speakable = any(char.isalnum() for char in piece.source)
        assert piece.spoken == (" ".join(piece.source.split()) if speakable else "")


@seeded
@given(st.lists(st.sampled_from(["apple", "river,", "Berlin", "stone.", "the hill", "with salt"]), min_size=40))
def test_pieces_start_short_and_stay_bounded(words):
    pieces = split([" ".join(words)])
    assert len(pieces[0].spoken.split()) <= 7
    assert len(pieces[1].spoken.split()) <= 14
    assert all(len(piece.source) <= 200 and not piece.spoken.endswith(" the") for piece in pieces)
