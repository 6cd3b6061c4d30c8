"""Jobs as a worker drives them."""

import io
import wave

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from PIL import Image

from gateway.broker.messages import Audio, CallDelta, Media, Token, Tool
from gateway.engine.pages import BlockTable
from gateway.models.qwen3_omni.script import Script
from gateway.runners.base import TaskError
from tests.models.chat_runs import answer, ask, run
from tests.models.qwen3_omni.runs import (
    END,
    FRAME_SAMPLES,
    LAG_SAMPLES,
    assert_same,
    codes,
    film,
    load_tiny,
    samples,
    sound,
    spoken,
)
from tests.models.test_smolvlm import file, image

CROWD = [
    spoken(sound(1.5), "Well?", temperature=1, seed=1),
    ask("Only text.", max_tokens=9),
    spoken(image(2), voice="chelsie", max_tokens=2),
    spoken("word " * 30, voice="aiden", max_tokens=3, temperature=1, seed=-(2**70)),
    spoken(sound(0.7, seed=1), image(2), max_tokens=3),
]


@pytest.fixture(scope="module")
def alone(tiny):
    return [answer(tiny, task, f"alone {number}") for number, task in enumerate(CROWD)]


@pytest.fixture(scope="module")
def small():
    return load_tiny(max_jobs=3, context_tokens=400, prefill_tokens=48)


def assert_idle(model):
    assert model.stats().kv_used_bytes == 0 and model.generator.slots.free == model.info.max_jobs


def test_a_job_in_a_busy_batch_or_a_used_slot_equals_the_job_alone(small, alone):
    for outcome, expected in zip(run(small, CROWD, steps_apart=2), alone, strict=True):
        assert_same(outcome, expected)
    assert_idle(small)


def test_jobs_that_lose_their_pages_in_either_pool_go_on_unchanged(small):
    """Each pool in turn has room for both prompts, but not for both to grow."""
    tasks = [spoken(sound(1.7, seed), max_tokens=4, seed=seed) for seed in range(2)]
    expected, preempted = run(small, tasks), []
    for pool, pages in ((small.network.pool, 4), (small.talker.pool, 6)):
        ballast = BlockTable()
        assert pool.reserve(ballast, (pool.free_pages - pages) * 16)
        outcomes = run(small, tasks, tenant=str(pages))
        pool.free(ballast)
        preempted.append((outcomes[1].job.was_preempted, outcomes[1].job.speech.was_preempted))
        for outcome, unhindered in zip(outcomes, expected, strict=True):
            assert_same(outcome, unhindered)
    assert preempted == [(True, False), (False, True)]


def test_sound_starts_one_step_after_the_first_token_and_then_keeps_pace(tiny):
    job = tiny.prepare(spoken("Hi", max_tokens=6), "")
    tiny.admit(job)
    steps = [[type(event) for event in tiny.step([job])[job]] for _ in range(7)]
    tiny.release(job)
    assert steps == [[Token], *[[Audio, Token]] * 5, [Audio]]


def test_voices_and_seeds_differ_and_a_text_request_skips_the_talker(tiny, alone, monkeypatch):
    assert len(samples(alone[0])) == 3 * 4 * FRAME_SAMPLES - LAG_SAMPLES and samples(alone[0]).std() > 300
    tasks = [spoken("Hi", voice=voice.name, max_tokens=2) for voice in tiny.info.voices]
    assert len({outcome.pcm for outcome in run(tiny, [*tasks, spoken("Hi", max_tokens=2, seed=1)])}) == 4
    monkeypatch.setattr(tiny.talker, "forward", None)
    assert answer(tiny, replace(CROWD[0], voice=None)).ids == alone[0].ids


def test_a_release_at_any_point_frees_every_stage(tiny):
    for steps in range(9):
        job = tiny.prepare(spoken(image(steps), "word " * 14, max_tokens=3), "")
        tiny.admit(job)
        for _ in range(steps):
            tiny.step([job])
        tiny.release(job)
        assert_idle(tiny)
    assert job.ending and not job.speech.is_finished


def test_a_tool_call_is_not_spoken(tiny):
    tool = Tool("wave", parameters={"type": "object", "properties": {}, "additionalProperties": False})
    outcome = answer(tiny, replace(spoken("Hi", max_tokens=99), tools=[tool], tool_choice="required", only_tool="wave"))
    assert outcome.end.reason == "tool_calls" and outcome.pcm == b""
    assert [call.name for token in outcome.tokens for call in token.calls if call.name] == ["wave"]


def test_a_stop_string_is_not_spoken_and_an_empty_reply_is_silent(tiny):
    whole = answer(tiny, spoken("Hi", max_tokens=5))
    stopped = answer(tiny, spoken("Hi", max_tokens=9, stop=[whole.tokens[2].text + whole.tokens[3].text]))
    assert stopped.job.speech.script.tokens == whole.ids[:2] and codes(stopped)[:2] == codes(whole)[:2]
    empty = answer(tiny, spoken("Hi", logit_bias={END: 100}))
    assert (empty.pcm, empty.end.reason) == (b"", "stop")


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.text("ab ", max_size=3), st.integers(0, 4), st.booleans()), max_size=8))
def test_a_script_spells_the_text_that_was_sent_however_it_was_held_back_or_dropped(steps):
    spellings, held, sent = [piece for piece, _, _ in steps], "", ""

    def encode(text):
        spellings.append(text)
        return [len(spellings) - 1]

    script = Script(lambda token: spellings[token].encode(), encode)
    for token, (piece, released, is_thought) in enumerate(steps):
        held += "" if is_thought else piece
        script.add(Token(token, held[:released]), cuts_off=False)
        held, sent = held[released:], sent + held[:released]
    script.add(Token(0, calls=[CallDelta(0, "wave")]), cuts_off=False)
    script.add(Token(0, "late"), cuts_off=False)
    assert "".join(spellings[token] for token in script.tokens).lstrip() == sent.lstrip()


def test_another_reply_speaks_in_every_step_while_a_video_is_encoded(tiny):
    watcher, talker = tiny.prepare(ask(film(4, has_sound=True)), "new"), tiny.prepare(spoken("Hi", max_tokens=9), "")
    assert tiny.admit(watcher) and tiny.admit(talker)
    steps = [tiny.step([watcher, talker]) for _ in range(9)]
    assert watcher.unencoded() and all(isinstance(events[talker][0], Audio) for events in steps[1:])
    assert [watcher in events for events in steps] == [True, False, False, False, *[True] * 5]
    for job in (watcher, talker):
        tiny.release(job)


@pytest.mark.parametrize("media", [image(7), sound(2), film(1, has_sound=True)], ids=lambda media: media.kind)
def test_a_second_question_skips_decoding_and_encoding(tiny, media):
    first, before = answer(tiny, ask(media, max_tokens=2), "twice"), tiny.stats().cache_hits["feature"]
    assert answer(tiny, ask(Media(media.kind, media.digest, b""), max_tokens=2), "twice").ids == first.ids
    assert tiny.stats().cache_hits["feature"] == before + 1


def test_media_is_scaled_to_fit_the_context_and_refused_with_the_numbers_beyond_that(small):
    def features(*parts):
        return [len(shown.indexes) for shown in small.prepare(ask(*parts), "").files]

    assert features(image(0, "high", 1024, 1024), image(1, "low", 512, 512)) == [121, 121]
    (frames_and_sound,) = features(film(6, has_sound=True))
    assert 6 * 13 + 200 < frames_and_sound < 388
    with pytest.raises(TaskError, match=r"is 400 tokens.* 4\d\d tokens") as refusal:
        features(sound(16), sound(16, seed=1))
    assert refusal.value.code == "context_length_exceeded"


def test_a_recording_of_a_few_samples_is_heard(tiny):
    with wave.open(data := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes(b"\1\1" * 3)
    assert len(answer(tiny, ask(file("audio", data.getvalue()), max_tokens=1)).job.files[0].indexes) == 1


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 700), st.integers(1, 700), st.integers(16, 200), st.booleans())
def test_a_picture_of_any_shape_keeps_within_its_tokens(tiny, width, height, tokens, is_frame):
    least_pixels = min(tokens, 128) * 32 * 32 if is_frame else 3136
    _, rows, columns, _ = tiny.processor._resized([Image.new("RGB", (width, height))], least_pixels, tokens).shape
    assert rows % 32 == columns % 32 == 0 and 0 < rows * columns <= tokens * 32 * 32
