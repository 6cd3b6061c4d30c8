"""Subtitles of speech, from the times of its words."""

from collections.abc import Iterator
from typing import Literal

from gateway.broker.messages import Segment, Word
from gateway.pipelines.speech.timing import WordTimes
from gateway.text import subtitles
from gateway.text.clean import strip_markup

# No cue runs over a silence this long, such as that around a heading.
_SEGMENT_PAUSE_S = 0.6


def subtitles_of(times: list[WordTimes], form: Literal["srt", "vtt"]) -> str:
    """An SRT or VTT file of the speech. The words are as they were written, less their markup."""
    groups: list[list[Word]] = []
    for word in _words(times):
        if not groups or word.start_s - groups[-1][-1].end_s >= _SEGMENT_PAUSE_S:
            groups.append([])
        groups[-1].append(word)
    segments = [
        Segment(" ".join(word.text for word in words), words[0].start_s, words[-1].end_s, words=words)
        for words in groups
    ]
    return subtitles.srt(segments) if form == "srt" else subtitles.vtt(segments)


def _words(times: list[WordTimes]) -> Iterator[Word]:
    """Each written word with its times, without markup, and without those of an attempt that broke off."""
    for each, following in zip(times, [*times[1:], None], strict=False):
        shown, offset = each.piece.shown or each.piece.source, each.start.text_offset
        spans = each.spans()
        # A word takes the punctuation that follows it, which a tag or a space may have parted from it.
        stops = [*(start.text_offset - offset for start, _ in spans[1:]), len(shown)]
        for (start, end), stop in zip(spans, stops, strict=False):
            if following and following.cut and end.text_offset > following.cut.text_offset:
                break
            written = shown[start.text_offset - offset : stop].strip().splitlines()[0]
            if text := strip_markup(written, starts_line=False):
                yield Word(text, start.audio_s, end.audio_s)
