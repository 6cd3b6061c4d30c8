"""Compares the words of transcripts, and reads their punctuation."""

import regex

from gateway.broker.messages import Segment, Word

_NOT_SPOKEN = regex.compile(r"[^\p{L}\p{M}\p{N}]")
_SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}[\p{Pe}\p{Pf}\"']*$")
_CLAUSE_END = regex.compile(r"[\p{Terminal_Punctuation}…—–][\p{Pe}\p{Pf}\"']*$")
_TITLE_OR_INITIAL = regex.compile(r"\s*(Mr|Mrs|Ms|Dr|Prof|St|\p{Lu})\.")


def spoken_form(word: str) -> str:
    """A word without the case and punctuation on which two transcripts of it may differ."""
    return _NOT_SPOKEN.sub("", word).casefold()


def ends_sentence(word: str) -> bool:
    return bool(_SENTENCE_END.search(word)) and not _TITLE_OR_INITIAL.fullmatch(word)


def ends_clause(word: str) -> bool:
    return bool(_CLAUSE_END.search(word)) and not _TITLE_OR_INITIAL.fullmatch(word)


def with_spaces(segment: Segment) -> list[Word]:
    """A segment's words, each with the space that comes before it in the text, so that they can be joined again."""
    words, start = [], 0
    for word in segment.words:
        if (found := segment.text.find(word.text, start)) < 0:  # An upstream server's words may differ from its text.
            words.append(Word(f" {word.text}", word.start_s, word.end_s))
            continue
        end = found + len(word.text)
        words.append(Word(segment.text[start:end], word.start_s, word.end_s))
        start = end
    return words


def edit_distances(first: list[str], second: list[str]) -> list[int]:
    """How many words must be changed, added or removed to make `first` into each beginning of `second`."""
    distances = list(range(len(second) + 1))
    for count, word in enumerate(first, 1):
        before, distances = distances, [count]
        for index, other in enumerate(second):
            distances.append(min(before[index] + (word != other), before[index + 1] + 1, distances[index] + 1))
    return distances
