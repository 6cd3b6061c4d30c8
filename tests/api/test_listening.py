"""Whole recordings through the starter transcriber: every word, at a player's times, and who said it."""

import re

import numpy as np
import pytest
from openai.types.audio import TranscriptionDiarized

from tests.api.calls import TRANSCRIPTIONS, refusal
from tests.media import human, samples
from tests.models.whisper_runs import words_of

DIARIZE = {"model": "gpt-4o-transcribe-diarize", "response_format": "diarized_json", "chunking_strategy": "auto"}


@pytest.fixture
def hear(starter):
    return lambda file, **options: starter.client.audio.transcriptions.create(
        file=file, **{"model": "whisper-1", **options}
    )


@pytest.fixture
def recordings(jfk):
    return jfk.parent / "recordings"


def cue_text(subtitles):
    return " ".join(re.findall(r"-->.*\n((?:.+\n)+)", subtitles))


def test_speech_after_the_models_last_word_is_in_every_format(hear, recordings):
    file = recordings / "last-sentence.flac"
    text = hear(file).text
    assert re.search(r"World War .* million.* in red.* 15", text)
    assert hear(file, response_format="verbose_json").text == text
    assert "".join(event.delta for event in hear(file, stream=True) if hasattr(event, "delta")) == text
    assert cue_text(hear(file, response_format="srt")).split() == text.split()


def test_a_sentence_that_is_also_the_prompt_is_kept(hear, recordings):
    said = "Hello, welcome to my lecture. Today we will talk about rivers and lakes."
    for prompt in ("Hello, welcome to my lecture.", said):
        assert words_of(hear(recordings / "prompted.flac", prompt=prompt).text) == words_of(said)


@pytest.mark.parametrize(("name", "starts_s"), [("gap.webm", [0, 12.2]), ("late-sound.mkv", [4, 6.2])])
def test_times_are_those_that_a_player_shows(hear, recordings, name, starts_s):
    segments = hear(recordings / name, response_format="verbose_json").segments
    assert [segment.start for segment in segments] == pytest.approx(starts_s, abs=0.3)


def test_stereo_with_an_inverted_channel_is_heard(hear, recordings, jfk):
    assert words_of(hear(recordings / "opposed.flac").text) == words_of(hear(jfk).text)


@pytest.mark.parametrize("pause_s", [0.5, 3], ids=["within a window", "between windows"])
def test_each_language_is_written_in_its_own(hear, pause_s):
    (english, first), (italian, second) = human.monologue("en", 9), human.monologue("it", 6)
    result = hear(samples.recording(np.concatenate([english, samples.silence(pause_s), italian])))
    errors, count = human.word_errors(f"{first} {second}", result.text)
    assert errors <= 0.2 * count
    assert {language.code for language in result.languages} == {"en", "it"}


def test_the_language_is_one_of_those_that_the_client_lists(hear):
    italian = samples.recording(next(human.sentences("it"))[0][: 3 * samples.RATE])
    assert hear(italian, languages=["en", "it"]).languages[0].code == "it"
    assert hear(italian, languages=["es", "pt"]).languages[0].code in ("es", "pt")


def test_three_speakers_are_told_apart_and_those_known_are_named(hear):
    sound, turns = human.conversation(["en", "fr", "ru"], 8, seed=1)
    # As large as a browser's recording of it, which is more than a form's other fields may hold.
    reference = samples.recording(human.monologue("fr", 12, seed=5)[0][: 9 * samples.RATE], rate=48000, layout="stereo")
    known = {"known_speaker_names": ["A"], "known_speaker_references": [samples.data_url(reference, "audio/wav")]}
    result = hear(samples.recording(sound), **DIARIZE, **known)
    TranscriptionDiarized.model_validate(result.to_dict())
    labelled = [(each.speaker, each.start, each.end) for each in result.segments]
    assert human.share_right(labelled, turns) >= 0.9
    assert {each[0] for each in labelled} == {"A", "B", "C"}
    start_s, end_s = next(turn[1:] for turn in turns if turn[0] == "fr")
    assert {speaker for speaker, first_s, last_s in labelled if start_s < (first_s + last_s) / 2 < end_s} == {"A"}
    assert " ".join(each.text for each in result.segments) == result.text


def test_one_voice_keeps_one_label_through_a_meeting(hear, recordings):
    segments = hear(recordings / "meeting.m4a", **DIARIZE, language="en").segments
    assert {each.speaker for each in segments} == {"A", "B", "C"}
    assert {each.speaker for each in segments if each.start < 11} == {"A"}


@pytest.fixture(scope="module")
def both_talk():
    """One side starts while the other is in mid-sentence."""
    first = samples.speech("I would like to change the address on my account before the weekend.")
    return [np.concatenate([samples.silence(1.5), samples.speech("Sorry, could you repeat that?", "john")]), first]


@pytest.mark.parametrize("make", [samples.with_channels, samples.with_tracks])
def test_each_channel_or_track_is_heard_whole_and_in_order_of_time(hear, both_talk, make):
    said = "I would like to change the address on my account before the weekend. Sorry, could you repeat that?"
    *deltas, done = hear(make(both_talk), stream=True, language="en")
    assert words_of(done.text) == words_of(said)
    assert "".join(each.delta for each in deltas) == done.text


def test_the_sides_are_the_speakers_with_word_times_and_in_subtitles(hear, both_talk):
    file = samples.with_channels(both_talk)
    first, second = hear(file, **DIARIZE, timestamp_granularities=["word"], language="en").to_dict()["segments"]
    assert (first["speaker"], second["speaker"]) == ("A", "B") and second["start"] < first["end"]
    assert (second["words"][0]["word"], second["words"][0]["start"]) == ("Sorry,", pytest.approx(1.5, abs=0.3))
    srt = hear(file, response_format="srt", language="en", extra_body={"num_speakers": 2})
    assert re.findall(r"(?m)^(\w): (\w+)", srt) == [("A", "I"), ("B", "Sorry")]


def test_streamed_speakers_equal_the_whole_reply(hear):
    parts = [
        samples.speech("Where did I leave the keys?"),
        samples.silence(0.2),
        samples.speech("They are on the kitchen table.", "john"),
    ]
    file = samples.recording(np.concatenate(parts))
    *events, done = hear(file, stream=True, **DIARIZE)
    deltas, segments, whole = events[::2], events[1::2], hear(file, **DIARIZE)
    assert [each.to_dict() for each in segments] == [each.to_dict() for each in whole.segments]
    assert [each.speaker for each in segments] == ["A", "B"]
    assert [each.segment_id for each in deltas] == [each.id for each in segments]
    assert "".join(each.delta for each in deltas) == done.text == whole.text


@pytest.mark.parametrize(
    ("names", "references", "cause"),
    [
        (["Ann"], [], "one for each"),
        (["Ann", "Ann"], ["", ""], "one for each"),
        (["Ann", "Ann"], [1, 1], "name of their own"),
        (list("abcde"), [1] * 5, "at most 4"),
        (["Ann"], ["data:audio/wav;base64,AAAA"], "not audio"),
        (["Ann"], [11], "limit is 10.5"),
        (["Ann"], [3], "has no speech"),
    ],
)
def test_a_bad_reference_is_refused_with_its_cause(starter, names, references, cause):
    """A number stands for that many seconds of silence."""
    urls = [
        each if isinstance(each, str) else samples.data_url(samples.recording(samples.silence(each)))
        for each in references
    ]
    fields = {**DIARIZE, "known_speaker_names[]": names, "known_speaker_references[]": urls}
    error = refusal(
        starter.http.post(TRANSCRIPTIONS, files={"file": samples.recording(samples.silence(1))}, data=fields)
    )
    assert cause in error["message"] and error["param"].startswith("known_speaker")
