import io
import re

import av
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.broker.messages import Segment, Word
from gateway.text.subtitles import cues, srt, vtt


def segment(texts, lengths_s=None, pauses_s=None):
    """Each text has the space before it."""
    words, time_s = [], 0.0
    for index, text in enumerate(texts):
        time_s += pauses_s[index] if pauses_s else 0
        words.append(Word(text.strip(), time_s, time_s := time_s + (lengths_s[index] if lengths_s else 0.3)))
    return Segment("".join(texts), 0, time_s, words=words)


def spaced(text):
    return [f" {word}" for word in text.split()]


_TEXTS = st.builds(str.__add__, st.sampled_from([" ", " ", ""]), st.text("ab,.-><&語", min_size=1, max_size=50))


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.tuples(_TEXTS, st.floats(0.02, 9), st.floats(0, 2)), min_size=1, max_size=30))
def test_cues_are_short_and_in_order_and_hold_all_the_text(words):
    whole = segment(*zip(*words, strict=True))
    made = cues([whole])
    assert all(len(cue.lines) <= 2 and 0 < cue.end_s - cue.start_s <= 7.001 for cue in made)
    assert all(0 < len(line) <= 42 for cue in made for line in cue.lines)
    times_s = [round(time_s, 6) for cue in made for time_s in cue[:2]]
    assert times_s == sorted(times_s)
    assert "".join(line for cue in made for line in cue.lines).replace(" ", "") == whole.text.replace(" ", "")
    for file in (srt([whole]), vtt([whole])):
        assert file.count("-->") == len(made) and "<" not in file


def test_breaks_come_at_punctuation_or_else_at_a_pause():
    first, second = (
        "When the first boats came in that morning,",
        "the people who had waited all night walked slowly down.",
    )
    assert [" ".join(cue.lines) for cue in cues([segment(spaced(f"{first} {second}"))])] == [first, second]
    texts = spaced(f"{first[:-1]} {second}")
    made = cues([segment(texts, pauses_s=[0.5 * (text == " who") for text in texts])])
    assert [cue.lines[0].split()[0] for cue in made] == ["When", "who"]


@pytest.mark.parametrize(("write", "format"), [(srt, "srt"), (vtt, "webvtt")])
def test_ffmpeg_shows_markup_as_text(write, format):
    file = write([segment(spaced(r"<b>one</b> ---> <font color=red>two {\an8}three"))])
    with av.open(io.BytesIO(file.encode()), format=format) as container:
        (shown,) = [each.ass.decode().split(",", 8)[8] for each in container.decode(subtitles=0)]
    assert re.search(r"b>one.*/b>.*->.*font.*color=red>two.*an8.*three", shown)
    assert not re.search(r"(?<!\\)\{\\", shown)


def test_speakers_are_named_as_text_and_two_sides_may_overlap():
    segments = [segment(spaced("one two three four")), segment(spaced("yes")), segment(spaced("no"))]
    segments[1].side = segments[2].side = 1
    segments[1].words[0].start_s, segments[2].words[0] = 0.1, Word("no", 2, 2.5)
    names = ["<Ann>\n", "Bob", "Bob"]
    assert re.findall(r"(?m)^(.*[a-z].*)$", srt(segments, names)) == ["＜Ann> : one two three four", "Bob: yes", "no"]
    assert vtt(segments, names).startswith("WEBVTT\n\n00:00:00.000 --> 00:00:01.200\n<v &lt;Ann&gt; >one two")
