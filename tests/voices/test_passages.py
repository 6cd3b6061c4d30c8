"""How long text and scripts are dealt out to a model."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.pipelines.speech.passages import passages
from gateway.text.reader import Reader
from gateway.text.script import read_script
from tests.api.calls import SPEECH, pcm_of, pitches, refusal, user
from tests.fakes import pitch_hz
from tests.voices.calls import jobs, upload

LONG = " ".join(f"This is the {word} sentence of it." for word in ("red", "green", "blue", "grey") * 4)

words = st.sampled_from(["one", "two.", "three,", "Four?", "五。", "***", "Speaker", "six:"])
lines = st.tuples(
    st.none() | st.integers(0, 3),
    st.lists(words, max_size=12).map(" ".join),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n", "\u2028", " \n\t"]),
)


def letters(text):
    return [char for char in text if char.isalnum()]


async def deal(turns, *limits):
    return [each async for each in passages(turns, [Reader(language=None) for _ in range(4)], *limits)]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(lines, max_size=10), st.sampled_from([0, 30, 600]), st.integers(1, 4))
def test_each_word_is_said_once_in_order_by_its_own_speaker(script, max_size, max_speakers):
    text = "".join(f"{'' if label is None else f'Speaker {label}: '}{said}{end}" for label, said, end in script)
    first, speaker, expected = 0 if any(line[0] == 0 for line in script) else 1, 0, []
    for label, said, _ in script:
        speaker = speaker if label is None else label - first
        expected += [(speaker, letter) for letter in letters(said)]

    turns = read_script(text)
    dealt = asyncio.run(deal(turns, max_size, max_speakers))
    assert [(line.speaker, char) for each in dealt for line in each.lines for char in letters(line.text)] == expected
    assert "".join(each.source for each in dealt) == "".join(turn.text for turn in turns)
    assert all(len(each.speakers) <= max_speakers and each.size <= max(max_size, 200) + 10 for each in dealt)


@pytest.mark.anyio
async def test_of_a_text_being_written_the_first_piece_goes_alone_and_later_ones_take_all_there_is():
    text = asyncio.Queue()
    dealt = passages(text, [Reader()], 600, 1)
    text.put_nowait("Well then, here it is. It goes on. And")
    assert (await anext(dealt)).script == "Well then,"
    text.put_nowait(" on. ")
    text.put_nowait("Not yet")
    assert (await anext(dealt)).script == "here it is. It goes on. And on."
    text.put_nowait(" done. 好。再见。")
    text.put_nowait(None)
    assert [each.script async for each in dealt] == ["Not yet done. 好。再见。"]


def test_a_whole_text_goes_in_pieces_of_the_models_size_with_the_requests_options(studio):
    options = {"guidance_scale": 2.5, "steps": 5, "seed": 7, "language": "zh"}
    with jobs(studio) as seen:
        pcm = pcm_of(studio, LONG, model="cloner", **options)
    assert pitches(pcm) == [pitch_hz(word) for word in LONG.split()]
    assert all(90 <= len(job["text"]) <= 125 and job["text"].endswith(".") for job in seen[:-1])
    assert all(options.items() <= job.items() for job in seen)


def test_a_cascade_starts_short_and_forwards_no_language(studio):
    with jobs(studio) as seen:
        studio.client.chat.completions.create(model="cloned", modalities=["audio"], messages=user(f"Well then, {LONG}"))
    assert (seen[0]["text"], " ".join(job["text"] for job in seen[1:])) == ("Well then,", LONG)
    assert {job["language"] for job in seen} == {None}


@pytest.mark.parametrize(
    ("script", "fields", "text", "cast"),
    [
        (
            "Speaker 1: A.\r\nSpeaker 2: No.\rThe end.",
            {},
            "Speaker 1: A.\nSpeaker 2: No.\nSpeaker 2: The end.",
            "ann bob",
        ),
        ("Speaker 1: A.\nSpeaker 0: B.", {"voices": ["di", {"id": "cy"}]}, "Speaker 1: A.\nSpeaker 2: B.", "cy di"),
        ("A.\n**Speaker 2:** B.", {"voice": "bob"}, "Speaker 1: A.\nSpeaker 2: B.", "bob ann"),
        ("\ufeffspeaker 9：A.\n  SPEAKER 7 : B.", {"voices": ["cy"]}, "Speaker 1: A.\nSpeaker 2: B.", "ann cy"),
        ("Speaker 2: A.", {"voices": ["ann", "di"]}, "A.", "di"),
    ],
)
def test_a_script_reaches_the_model_with_a_voice_for_each_speaker(studio, script, fields, text, cast):
    with jobs(studio) as seen:
        pcm_of(studio, script, model="cloner", **fields)
    assert [(job["text"], job["cast"]) for job in seen] == [(text, cast.split())]


def test_a_script_mixes_custom_and_stock_voices(studio):
    upload(studio.client, "Joe")
    with jobs(studio) as seen:
        pcm_of(studio, "Hi.", voice="Joe")
        pcm_of(studio, "".join(f"Speaker {n}: Hi.\n" for n in (1, 2, 3, 4)), voices=["bob", "Joe"])
    assert seen[1]["cast"] == ["bob", *seen[0]["cast"], "ann", "cy"]


def test_a_model_with_one_speaker_takes_turns_only_if_it_is_given_voices(studio):
    script = "Speaker 1: Yes.\nSpeaker 2: No.\nNever.\nSpeaker 1: Oh."
    with jobs(studio) as seen:
        pcm_of(studio, script, model="plain", voices=["bob", "ann"])
    assert [f"{job['voice']} {job['text']}" for job in seen] == ["bob Yes.", "ann No.", "ann Never.", "bob Oh."]
    assert pitches(pcm_of(studio, script, model="plain")).count(pitch_hz("Speaker")) == 3


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": "".join(f"Speaker {n}: Hi.\n" for n in range(5))}, "input"),
        ({"voices": ["ann"] * 5}, "voices"),
        ({"voices": ["ann", "nobody"]}, "voice"),
        ({"steps": 0}, "steps"),
        ({"guidance_scale": 11}, "guidance_scale"),
    ],
)
def test_a_bad_script_or_option_is_named(studio, fields, param):
    assert refusal(studio.http.post(SPEECH, json={"model": "cloner", "input": "Hi.", **fields}))["param"] == param


def test_long_text_is_designed_once_and_then_cloned(studio):
    with jobs(studio) as seen:
        pcm = pcm_of(studio, LONG, model="designer", instructions="Hoarse.")
    assert pitches(pcm) == [pitch_hz(word) for word in LONG.split()]
    first, *rest = seen
    assert (first["model"], first["instructions"], len(rest)) == ("designer", "Hoarse.", 5)
    assert [(job["model"], job["cast"]) for job in rest] == [("cloner", rest[0]["cast"])] * 5


def test_each_designed_speaker_is_kept_from_their_first_turn_that_is_long_enough(studio):
    turns = [(1, "Hi."), (2, "lo " * 20), (1, "la " * 20), (2, "Ah."), (1, "Yes."), (2, "No."), (1, "Oh.")]
    script = "".join(f"Speaker {speaker}: {text}\n" for speaker, text in turns)
    with jobs(studio) as seen:
        pcm_of(studio, script, model="designer", voices=["ann", "bob"])
    assert [job["model"] for job in seen] == ["designer"] * 3 + ["cloner"] * 4
    assert seen[3]["cast"] == seen[5]["cast"] != seen[4]["cast"] == seen[6]["cast"]
