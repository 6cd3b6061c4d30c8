"""Writes timed words as SubRip or WebVTT cues that a person has time to read."""

import html
import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise, zip_longest
from typing import NamedTuple

from msgspec.structs import replace

from gateway.broker.messages import Segment, Word
from gateway.text.words import ends_clause, ends_sentence, with_spaces

LINE_CHARS = 42
CUE_S = 7.0
# A shorter cue stays up for this long, unless the next one is due.
_READING_S = 1.0
# A pause this long is as good a place for a break as a comma.
_CLEAR_PAUSE_S = 0.4
# In the search for the best breaks, a break in mid-phrase costs 1.
_CUE_COST, _CLAUSE_COST = 0.3, 0.1
_UNPRINTABLE = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")


class Cue(NamedTuple):
    """One subtitle: its lines, and when it shows."""

    start_s: float
    end_s: float
    lines: list[str]
    speaker: str = ""
    side: int = 0


def srt(segments: list[Segment], speakers: Sequence[str] = ()) -> str:
    """The segments as a SubRip file.

    It has no escapes, so what a player would take for markup becomes a character that looks the same.
    """

    def inert(line: str) -> str:
        """The line, with nothing that a player would take for markup or a time."""
        return re.sub("-{2,}>", "->", line).replace("<", "＜").replace("{", "｛")

    # Nor has it a field for the speaker, so a name goes before the words wherever the speaker changes.
    changes = (name if name != before else "" for before, name in pairwise(["", *speakers]))
    named = [_with_name(segment, name) for segment, name in zip_longest(segments, changes)]
    blocks = ([str(number), _span(cue, ","), *map(inert, cue.lines)] for number, cue in enumerate(cues(named), 1))
    return "".join("\n".join(block) + "\n\n" for block in blocks)


def vtt(segments: list[Segment], speakers: Sequence[str] = ()) -> str:
    """The segments as a WebVTT file."""

    def block(cue: Cue) -> str:
        voice = f"<v {html.escape(_UNPRINTABLE.sub(' ', cue.speaker), quote=False)}>" if cue.speaker else ""
        text = "\n".join(html.escape(line, quote=False) for line in cue.lines)
        return f"{_span(cue, '.')}\n{voice}{text}\n\n"

    return "WEBVTT\n\n" + "".join(map(block, cues(segments, speakers)))


def cues(segments: list[Segment], speakers: Sequence[str] = ()) -> list[Cue]:
    """Divides the segments into subtitles.

    No cue runs from one segment into the next. Cues overlap only where two sides of a recording speak at once.
    """
    made = [
        cue._replace(speaker=speaker or "", side=segment.side)
        for segment, speaker in zip_longest(segments, speakers)
        for cue in _best_cues(list(_short_words(segment)))
    ]
    if any(cue.side for cue in made):
        made.sort(key=lambda cue: cue.start_s)

    def end_s(cue: Cue, following: Cue | None) -> float:
        """When a cue goes: late enough to be read, and before the next one of its channel."""
        due_s = math.inf if not following else following.start_s
        latest_s = max(due_s, cue.end_s) if following and following.side != cue.side else due_s
        return min(max(cue.end_s, cue.start_s + _READING_S), cue.start_s + CUE_S, latest_s)

    return [cue._replace(end_s=end_s(cue, following)) for cue, following in zip_longest(made, made[1:])]


def _with_name(segment: Segment, name: str | None) -> Segment:
    """The segment with the speaker's name before its words."""
    if not (name and segment.words):
        return segment
    first, *rest = segment.words
    words = [replace(first, text=f"{name}: {first.text}"), *rest]
    return replace(segment, text=f"{name}: {segment.text.lstrip()}", words=words)


def _short_words(segment: Segment) -> Iterator[Word]:
    """A segment's words, each with the space before it.

    One that does not fit a line is cut, and its time shared out.
    """
    for word in with_spaces(segment):
        text = _UNPRINTABLE.sub(" ", word.text).rstrip()
        pieces = [text] if 0 < len(text) <= LINE_CHARS else re.findall(rf" ?\S{{1,{LINE_CHARS}}}", text)
        each_s = (word.end_s - word.start_s) / max(1, len(pieces))
        for index, piece in enumerate(pieces):
            yield Word(piece, word.start_s + index * each_s, word.start_s + (index + 1) * each_s)


def _best_cues(words: list[Word]) -> list[Cue]:
    """Divides words into cues, with the fewest and the most natural breaks, and among those the most even."""
    # For each number of words, the least cost of showing them, and the last cue with the word that it starts at.
    costs, last_cues = [0.0], {}
    for end in range(1, len(words) + 1):
        options = []
        for start in reversed(range(end)):
            lines = _lines(words[start:end])
            if not lines or (end - start > 1 and words[end - 1].end_s - words[start].start_s > CUE_S):
                break
            fullness = sum(map(len, lines)) / (2 * LINE_CHARS)
            cost = costs[start] + _CUE_COST * (1 + fullness**2 / 2) + _break_cost(words, end)
            options.append((cost, start, Cue(words[start].start_s, words[end - 1].end_s, lines)))
        cost, start, cue = min(options)
        costs.append(cost)
        last_cues[end] = start, cue
    chosen, end = [], len(words)
    while end:
        end, cue = last_cues[end]
        chosen.append(cue)
    return chosen[::-1]


def _lines(words: list[Word]) -> list[str]:
    """Lays words out on one or two lines, or none if they do not fit."""
    text = "".join(word.text for word in words)
    if len(text.strip()) <= LINE_CHARS:
        return [text.strip()]
    options, cut = [], 0
    for count, word in enumerate(words[:-1], 1):
        cut += len(word.text)
        top, bottom = text[:cut].strip(), text[cut:].strip()
        if max(len(top), len(bottom)) <= LINE_CHARS:
            options.append((_break_cost(words, count) + 2 * abs(len(top) - len(bottom)) / LINE_CHARS, [top, bottom]))
    return min(options)[1] if options else []


def _break_cost(words: list[Word], count: int) -> float:
    """How unnatural a break is after the first `count` words, from 0 to 1."""
    last = words[count - 1]
    if count == len(words) or ends_sentence(last.text):
        return 0
    pause = (words[count].start_s - last.end_s) / _CLEAR_PAUSE_S
    return _CLAUSE_COST if ends_clause(last.text) else min(1, max(_CLAUSE_COST, 1 - pause))


def _span(cue: Cue, decimal_mark: str) -> str:
    """A cue's line of times."""

    def clock(seconds: float) -> str:
        ms = round(1000 * seconds)
        return f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}{decimal_mark}{ms % 1000:03}"

    return f"{clock(cue.start_s)} --> {clock(cue.end_s)}"
