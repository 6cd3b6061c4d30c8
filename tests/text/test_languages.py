from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.text.reader import Reader
from gateway.text.readings import write_out
from gateway.text.split import Opening, Splitter

SENTENCES = {
    file.stem: [line.split(" => ") for line in file.read_text().splitlines()]
    for file in sorted(Path(__file__).with_name("sentences").glob("*.txt"))
}


def said(chunks, language):
    reader = Reader(language=language)
    pieces = [piece for chunk in chunks for piece in reader.push(chunk)] + reader.flush()
    return [piece.spoken for piece in pieces if piece.spoken]


@pytest.mark.parametrize("language", SENTENCES)
def test_ordinary_sentences_have_the_right_words_whole_and_streamed_wherever_the_first_pieces_end(language):
    assert len(SENTENCES[language]) >= 30
    wrong = {}
    for written, expected in SENTENCES[language]:
        assert " ".join(said(written, language)) == expected
        for lead in ("ho " * count for count in range(0 if written.isupper() else 6, -1, -1)):
            if (found := " ".join(said([lead + written], language))).lower() != (lead + expected).lower():
                wrong[written] = found
    assert not wrong


@pytest.mark.parametrize(
    "expected",
    [
        ["Der Termin ist am 3. Oktober. ", "Nimm z. B. ca. 3 Äpfel aus Nr. 5. ", "Danke."],
        ["Vino la Sra. Ruiz de EE. UU. ayer. ", "Gracias."],
        ["I counted to 3. ", "Then I left."],
    ],
)
def test_only_the_end_of_a_sentence_ends_one(expected):
    splitter = Splitter(opening=Opening.SENTENCE)
    assert [piece.source for piece in splitter.push("".join(expected)) + splitter.flush()] == expected


@pytest.mark.parametrize(
    ("language", "region", "written", "expected"),
    [
        ("ru", None, "Мне 25 лет, до дома 5 км.", "Мне двадцать пять лет, до дома пять км."),
        ("ru", None, "Это 3-й раз, в 14:30.", "Это 3-й раз, в 14:30."),
        ("pl", None, "Mam 21 lat i 5 €.", "Mam dwadzieścia jeden lat i pięć euro."),
        ("nl", None, "Er zijn 1.250 fietsen.", "Er zijn duizendtweehonderdvijftig fietsen."),
        ("hi", None, "कीमत 1,25,000 या 2.5 है।", "कीमत एक लाख पच्चीस हज़ार या दो दशमलव पाँच है।"),
        (
            "zh",
            None,
            "2024年3月15日，2个人付了¥1,250，涨了12%。",
            "二零二四年三月十五日，两个人付了一千二百五十元，涨了百分之十二。",
        ),
        ("ja", None, "3月15日に1,250円を払った。", "三月十五日に千二百五十円を払った。"),
        ("zh", None, "用GPT-4", "用GPT-四"),
        ("ja", None, "3.5kmです。", "三点五キロメートルです。"),
        ("pt", "PT", "Tenho 19 anos.", "Tenho dezanove anos."),
        ("es", "MX", "Mide 1,250.5 m.", "Mide mil doscientos cincuenta punto cinco metros."),
        ("en", "GB", "Press # on 3/4/2025.", "Press hash on the third of April, twenty twenty-five."),
        ("eu", None, "25 urte", "25 urte"),
        ("../x", "../", "25", "25"),
    ],
)
def test_other_languages_and_regions(language, region, written, expected):
    assert write_out(written, language, region) == expected


WORDS = sorted({word for lines in SENTENCES.values() for written, _ in lines for word in written.split()})
tokens = st.sampled_from(WORDS) | st.sampled_from([*"  0123456789.,:/-–€$%°ºª*#", "9" * 18, "000"])


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.sampled_from([*SENTENCES, "ru", "hi", "tr"]), st.lists(tokens, max_size=12).map("".join))
def test_any_mixture_is_read_and_alike_when_streamed(language, text):
    assert said(text, language) == said([text], language)
