import random
from itertools import cycle, repeat

import numpy as np
import pytest
from msgspec.structs import replace

from gateway.broker.messages import Done, Sample, Speak, Transcribe
from gateway.errors import MediaError
from gateway.models.vibevoice.prompt import open_bounds
from gateway.models.vibevoice.stream import Control
from gateway.runners.base import TaskError
from tests.models.vibevoice.runs import force, job_of, run, sample, say

START, END, FRAME, EOS = Control
HELLO = Speak("Hello there.", "john", seed=7, steps=5)


def choosing(model, task, choices):
    job = model.prepare(task, "")
    job.bounds = open_bounds([(0, task.text)])
    return force(job, choices)


def test_audio_leaves_a_frame_a_step(tiny):
    job = job_of(tiny, HELLO, frames=3)
    assert tiny.admit(job)
    while job.choice is None:
        assert tiny.step([job]) == {job: []}
    (first,), (second,), (third, done) = (tiny.step([job])[job] for _ in range(3))
    tiny.release(job)
    assert [len(event.pcm) for event in (first, second, third)] == [6400] * 3
    assert done == Done("stop", job.prompt_tokens, job.cached_tokens, 3)


def test_jobs_in_a_busy_batch_and_in_reused_seats_equal_themselves_alone(tiny):
    def jobs():
        chance = random.Random(0)
        for index in range(9):
            cast = chance.sample(["john", "cori", sample(1.2, seed=index % 2)], chance.randint(1, 2))
            task = Speak("Speaker 1: " + "a" * chance.randint(1, 60) + "\nSpeaker 2: b", "", seed=index, cast=cast)
            task = replace(task, guidance_scale=chance.uniform(0, 3), steps=chance.choice([1, 3, 5, 7, 11]))
            between = [END, START] if index % 2 else []
            yield choosing(tiny, task, [*[FRAME] * chance.randint(1, 4), *between, FRAME, FRAME, END, EOS])

    together = run(tiny, *jobs(), steps_apart=1)
    assert all(run(tiny, job)[0].sounds_like(outcome) for job, outcome in zip(jobs(), together, strict=True))
    assert tiny.stats().kv_used_bytes == 0


def test_a_long_job_does_not_drift_in_a_batch(tiny):
    task = replace(HELLO, text="long " * 20, steps=2)
    _, batched = run(tiny, job_of(tiny, replace(task, seed=1), 45), job_of(tiny, task, 45))
    assert batched.sounds_like(say(tiny, task, 45))


@pytest.mark.parametrize(
    "change",
    [{"seed": 8}, {"seed": -(2**70)}, {"guidance_scale": 2}, {"steps": 4}, {"voice": "cori"}, {"text": "Bye."}],
    ids=str,
)
def test_each_setting_changes_the_audio(tiny, change):
    assert not say(tiny, replace(HELLO, **change), 2).sounds_like(say(tiny, HELLO, 2))


@pytest.mark.parametrize(
    ("change", "code", "param"),
    [
        ({"guidance_scale": -1}, "invalid_value", "guidance_scale"),
        ({"guidance_scale": float("nan")}, "invalid_value", "guidance_scale"),
        ({"steps": 0}, "invalid_value", "steps"),
        ({"steps": 51}, "invalid_value", "steps"),
        ({"voice": "nobody"}, "voice_not_found", "voice"),
        ({"cast": ["john"] * 5}, "invalid_value", "voice"),
        ({"text": " \n"}, "invalid_value", "input"),
        ({"text": "word " * 2000}, "context_length_exceeded", "input"),
    ],
)
def test_a_bad_task_names_its_fault(tiny, change, code, param):
    with pytest.raises(TaskError) as error:
        tiny.prepare(replace(HELLO, **change), "")
    assert (error.value.code, error.value.param) == (code, param)


def test_it_only_speaks(tiny):
    with pytest.raises(TaskError, match="only speaks"):
        tiny.prepare(Transcribe(b""), "")


@pytest.mark.parametrize(
    ("voice", "cause"), [(Sample("a", bytes(96_000)), "silent"), (Sample("b", b""), "0.0 s"), (sample(61), "61.0 s")]
)
def test_an_unusable_sample_says_why(tiny, voice, cause):
    with pytest.raises(MediaError, match=cause):
        tiny.prepare(replace(HELLO, cast=[voice]), "")


@pytest.mark.parametrize("choices", [repeat(FRAME), cycle([FRAME, END, START])])
def test_a_model_that_never_stops_is_cut_off(tiny, choices):
    (outcome,) = run(tiny, choosing(tiny, Speak("no", "john", steps=1), choices))
    assert outcome.end.reason == "length"
    assert 10 < outcome.end.output_tokens == len(outcome.frames) <= 32


@pytest.mark.parametrize("choices", [[EOS], cycle([END, START])])
def test_a_run_without_audio_is_a_failure(tiny, choices):
    assert run(tiny, choosing(tiny, Speak("no", "john"), choices))[0].end.code == "no_audio"


def test_left_to_itself_the_model_follows_its_logits(tiny, monkeypatch):
    logits = iter(np.eye(4)[[FRAME, FRAME, END, START, FRAME, EOS]])
    monkeypatch.setattr(
        "gateway.runners.frame_speech.generator.to_host",
        lambda tensors: [next(logits)[None], *(each.numpy() for each in tensors[1:])],
    )
    job = tiny.prepare(HELLO, "")
    job.bounds = open_bounds([(0, HELLO.text)])
    assert len(run(tiny, job)[0].frames) == 3


def test_a_voice_is_encoded_and_read_once_for_each_tenant(tiny):
    task, before = replace(HELLO, cast=[sample(4, seed=10)]), tiny.stats()
    first, other_text = say(tiny, task, 2, "a"), say(tiny, replace(task, text="Another piece."), 2, "a")
    again, other_tenant = say(tiny, task, 2, "a"), say(tiny, task, 2, "b")
    after = tiny.stats()
    assert after.cache_misses["feature"] - before.cache_misses["feature"] == 2
    assert after.cache_hits["feature"] - before.cache_hits["feature"] == 2
    assert first.end.cached_tokens == other_tenant.end.cached_tokens == 0
    assert other_text.end.cached_tokens > first.end.input_tokens - 64
    assert again.sounds_like(first)


def test_two_samples_of_one_length_do_not_share_a_prefix(tiny):
    first, second = (say(tiny, replace(HELLO, cast=[sample(4, seed)]), 2) for seed in (20, 21))
    assert not first.sounds_like(second)


@pytest.mark.parametrize("steps", range(5))
def test_a_job_cancelled_at_any_stage_leaves_nothing_behind(tiny, steps):
    task = replace(HELLO, cast=[sample(2, seed=30 + steps)])
    job = job_of(tiny, task, frames=20)
    assert tiny.admit(job)
    for _ in range(steps):
        tiny.step([job])
    tiny.release(job)
    assert tiny.stats().kv_used_bytes == 0
    assert say(tiny, task, 2).sounds_like(say(tiny, task, 2, "elsewhere"))


def test_a_job_waits_for_pages_rather_than_run_out_of_them(tiny):
    first, second = (choosing(tiny, replace(HELLO, text="7" * 1500), []) for _ in range(2))
    assert tiny.admit(first)
    assert not tiny.admit(second)
    tiny.release(first)
    assert tiny.admit(second)
    tiny.release(second)
