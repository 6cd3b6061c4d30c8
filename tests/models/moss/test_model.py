import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.broker.messages import Audio, Done, EarlierSpeech, Sample
from gateway.engine import memory
from gateway.engine.pages import PAGE_TOKENS, BlockTable, pages_for
from gateway.errors import SetupError
from gateway.models import moss
from gateway.models.moss.config import LanguageConfig
from gateway.models.moss.stream import MossStream
from gateway.runners.base import ModelSpec, TaskError
from gateway.runners.frame_speech.base import FrameBounds
from tests.models.moss.runs import assert_same_audio, load_tiny, prepare, run, samples

REQUESTS = [
    {"text": "One moment, please, while I look that up for you in the list.", "seed": 1},
    {"text": "你好。", "seed": 2**70, "language": "zh"},
    {"text": "Hi.", "seed": -1, "instructions": "A hoarse old pirate."},
    {"text": "Hi.", "seed": 4, "voice": "onyx"},
]


@pytest.fixture(scope="module")
def model():
    return load_tiny(max_jobs=3)


@pytest.fixture(scope="module")
def alone(model):
    return [samples(run(model, [prepare(model, **request)])[0]) for request in REQUESTS]


@pytest.mark.parametrize("padded", [False, True])
def test_a_job_in_a_busy_batch_or_a_used_slot_equals_the_job_alone(alone, padded):
    model = load_tiny(max_jobs=3 + 2 * padded)
    model.warm_up(capture=padded)
    together = run(model, [prepare(model, **request) for request in REQUESTS], steps_apart=5)
    for events, expected in zip(together, alone, strict=True):
        assert_same_audio(samples(events), expected)
    assert model.stats().kv_used_bytes == 0


def test_jobs_that_lose_their_pages_still_equal_the_jobs_alone(alone):
    model = load_tiny()
    jobs, pool = [prepare(model, **request) for request in REQUESTS[1:]], model.network.pool
    pool.reserve(BlockTable(), PAGE_TOKENS * (pool.free_pages - sum(pages_for(job.pending) for job in jobs)))
    for events, expected in zip(run(model, jobs), alone[1:], strict=True):
        assert_same_audio(samples(events), expected)
    assert any(job.was_preempted for job in jobs)


def test_a_cancelled_job_leaves_nothing_behind(model, alone):
    cancelled = prepare(model, seed=9)
    model.admit(cancelled)
    while not model.step([cancelled])[cancelled]:
        pass
    model.release(cancelled)
    assert model.stats().kv_used_bytes == 0
    assert_same_audio(samples(run(model, [prepare(model, **REQUESTS[3])])[0]), alone[3])


def test_the_seed_the_voice_and_the_instructions_each_change_the_audio(model, alone):
    changes = [{"seed": 5}, {"voice": "nova"}, {"instructions": "A child."}]
    for events in run(model, [prepare(model, **REQUESTS[3] | change) for change in changes]):
        assert np.abs(samples(events)[:20_000] - alone[3][:20_000]).mean() > 300


def test_a_job_that_never_chooses_to_end_is_flushed_at_the_ceiling(model, monkeypatch):
    draw = model.network.sample
    monkeypatch.setattr(model.network, "sample", lambda *inputs: [draw(*inputs)[0].index_fill(1, torch.tensor(0), 0)])
    (events,) = run(model, [prepare(model, "Good morning.")])
    *audio, done = events
    assert (done.reason, done.output_tokens) == ("length", 44)
    assert [len(event.pcm) / 3840 for event in audio] == [1, 1, 2, 2, 2, 2, 2, 2, 2, 8, 8, 8, 4]


@pytest.mark.parametrize("silent_takes", [1, 2])
def test_a_silent_take_is_tried_again_unheard_and_then_reported(model, alone, monkeypatch, silent_takes):
    job, decode = prepare(model, **REQUESTS[3] | {"seed": 3}), model.network.codec.decode
    monkeypatch.setattr(
        model.network.codec, "decode", lambda chunks: [each * (job.tries > silent_takes) for each in decode(chunks)]
    )
    (events,) = run(model, [job])
    if silent_takes == 1:
        assert_same_audio(samples(events), alone[3])
        assert isinstance(events[-1], Done)
    else:
        assert [event.code for event in events] == ["no_audio"]
    assert model.stats().kv_used_bytes == 0


def test_silence_before_speech_is_kept(model):
    job = MossStream(model.network.config, [0], 0, FrameBounds(1, 2))
    assert job.accept(np.zeros(2)) == []
    assert job.accept(np.full(1, 0.5)) == [Audio(b"\0\0\0\0\0\x40")]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 8), st.integers(0, 20), st.sets(st.integers(0, 30)))
def test_the_delay_pattern_yields_whole_frames_within_the_bounds(least, slack, rows_that_would_end):
    stream = MossStream(LanguageConfig({}, n_vq=4), [7], 0, FrameBounds(least, least + slack))
    while stream.complete_frames != stream.total_frames:
        stream.record(np.array([stream.written in rows_that_would_end, *stream.written - np.arange(4)]))
    chosen = [row + 1 for row in rows_that_would_end if least <= row + 1 <= least + slack]
    assert (stream.total_frames, stream.was_cut) == (min(chosen, default=least + slack), not chosen)
    assert stream.frame_codes(0, stream.total_frames).tolist() == [[frame] * 4 for frame in range(stream.total_frames)]
    assert (np.array(stream.rows)[:, 1:] != 1024).sum() == 4 * stream.total_frames


@pytest.mark.parametrize(
    ("fields", "code", "param"),
    [
        ({"text": " \n"}, "invalid_value", "input"),
        ({"text": "word " * 1000}, "context_length_exceeded", "input"),
        ({"instructions": "deep " * 2000}, "context_length_exceeded", "instructions"),
        ({"voice": "nobody"}, "voice_not_found", "voice"),
        ({"cast": ["alloy", "onyx"]}, "unsupported_voice", "voice"),
        ({"cast": [Sample("", b"")]}, "unsupported_voice", "voice"),
    ],
)
def test_a_task_that_cannot_be_spoken_names_its_fault(model, fields, code, param):
    with pytest.raises(TaskError) as refusal:
        prepare(model, **fields)
    assert (refusal.value.code, refusal.value.param) == (code, param)


def test_two_of_the_largest_pieces_and_half_a_surrogate_pair_are_accepted(model):
    text = "😀" * (model.info.piece_chars // 4) + "\ud83d"
    longest = EarlierSpeech(text, bytes(2 * model.network.config.n_vq * prepare(model, text).bounds.most))
    assert len(prepare(model, text, instructions="\ud83d deep", after=longest).tokens) > 5000


def test_the_full_size_has_the_published_parameters():
    language, codec = moss.empty_parts(ModelSpec("moss", "", "cpu", "full"))
    assert sum(each.numel() for each in codec.parameters()) == 887_956_480
    # Qwen3-1.7B is published as 1.4 B without embeddings. Only the rounded total, 2.1 B, is known for MOSS.
    layers, tables = 1_409_410_048, 2 * (155_648 + 16 * 1025) * 2048
    assert sum(each.numel() for each in language.parameters()) == layers + tables
    assert [each.shape.window for each in codec.transformers] == [125, 250, 500, 1000]


def test_a_model_too_large_for_its_device_fails_before_it_takes_any_memory(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 6 * 10**9)
    with pytest.raises(SetupError, match=r"max_jobs = 2 needs 10\.\d+ GB, and cpu has 6\.00 GB free"):
        moss.load(ModelSpec("moss", "", "cpu", "full", {"max_jobs": 2}))
