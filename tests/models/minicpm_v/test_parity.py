"""Against transformers' processor and `generate()`, and in a crowd against alone."""

import pytest
import torch

from gateway.engine import recurrent
from gateway.media.video import sample_frames
from gateway.models.minicpm_v import encoder, model
from gateway.runners.chat.sequence import ChatSequence
from tests.media.samples import picture
from tests.models.chat_runs import answer, ask, assert_equals_generate, run
from tests.models.minicpm_v.published import stock_inputs, write_checkpoint
from tests.models.minicpm_v.runs import assert_same_logits, crowd, load, with_logits
from tests.models.test_smolvlm import clip, file, speckles

QUESTION = {"type": "text", "text": "Compare."}


def assert_parity(served, reference, files, inputs):
    outcome = answer(with_logits(served), ask(*files, QUESTION["text"], max_tokens=5, top_logprobs=0))
    expected = assert_equals_generate(outcome, reference, 5, **inputs)
    assert expected.std() > 0.5
    torch.testing.assert_close(torch.stack(outcome.job.logits), expected, atol=1e-3, rtol=0)


def pictures(sizes, detail="auto", **settings):
    images = [speckles(seed, *size) for seed, size in enumerate(sizes)]
    inputs = stock_inputs([*({"type": "image"} for _ in images), QUESTION], images, **settings)
    return [file("image", picture(each, "BMP"), detail) for each in images], inputs


@pytest.mark.parametrize(
    ("sizes", "detail", "most_slices"),
    [([], "auto", 9), ([(64, 64), (450, 350)], "auto", 9), ([(350, 750)], "low", 1), ([(750, 700)], "high", 36)],
)
def test_pictures_equal_transformers(checkpoint, sizes, detail, most_slices):
    folder, reference = checkpoint
    assert_parity(load(folder, prefill_tokens=150), reference, *pictures(sizes, detail, max_slice_nums=most_slices))


def test_the_published_crop_size_the_finer_mode_and_shared_key_heads_equal_transformers(tmp_path):
    reference = write_checkpoint(tmp_path, 448, linear_num_value_heads=4, linear_value_head_dim=12)
    files, inputs = pictures([(300, 200)], downsample_mode="4x", scale_resolution=448)
    assert_parity(
        load(tmp_path, downsample="4x", prefill_tokens=200), reference, files, {**inputs, "downsample_mode": "4x"}
    )


def test_a_video_equals_its_frames_in_transformers(checkpoint):
    (folder, reference), video = checkpoint, clip(3)
    frames = [frame.image for frame in sample_frames(video.data, fps=1, max_frames=3)]
    content = [{"type": "text", "text": "<|image_pad|>" * 3}, QUESTION]
    assert_parity(load(folder), reference, [video], stock_inputs(content, frames, use_image_id=False))


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (encoder, "_windows", lambda whole: lambda grid: whole(grid).flip(3)),
        (recurrent, "l2norm", lambda whole: lambda values: 0.99 * whole(values)),
    ],
)
def test_parity_fails_when_the_algorithm_is_broken(checkpoint, monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken(getattr(owner, name)))
    with pytest.raises(AssertionError):
        assert_parity(load(checkpoint[0]), checkpoint[1], *pictures([(64, 64)]))


@pytest.fixture(scope="module")
def alone(checkpoint):
    """Each in a slot that was never used, with its prompt read whole."""
    served = with_logits(load(checkpoint[0], prefill_tokens=999))
    served.network.slots.acquire(object())  # The warm-up used it.
    outcomes = []
    for task in crowd():
        outcomes.append(answer(served, task))
        served.network.slots.acquire(object())
    return outcomes


@pytest.mark.parametrize(
    ("options", "steps_apart"),
    [({"prefill_tokens": 999}, 0), ({"prefill_tokens": 37}, 2), ({"prefill_tokens": 23, "max_jobs": 2}, 0)],
    ids=["prompts together", "joining", "slots reused"],
)
def test_jobs_in_a_crowd_have_the_logits_that_they_have_alone(checkpoint, alone, options, steps_apart):
    served = with_logits(load(checkpoint[0], **options))
    assert_same_logits(run(served, crowd(), steps_apart=steps_apart), alone)
    assert served.network.slots.free == served.info.max_jobs and served.stats().kv_used_bytes == 0


def test_a_preempted_job_rebuilds_its_state(checkpoint, alone):
    served = with_logits(load(checkpoint[0], context_tokens=256, kv_cache_mb=0.28))
    outcomes = run(served, crowd())
    assert any(outcome.job.was_preempted for outcome in outcomes)
    assert_same_logits(outcomes, alone)


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (recurrent.RecurrentState, "clear", lambda state, slot: None),
        (model.HybridSequence, "shared_tokens", ChatSequence.shared_tokens),
    ],
)
def test_stale_or_missing_state_would_be_noticed(checkpoint, alone, monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    served = with_logits(load(checkpoint[0]))
    with pytest.raises(AssertionError):
        assert_same_logits([answer(served, crowd()[0]) for _ in range(2)], [alone[0]] * 2)


@pytest.mark.parametrize("precision", ["auto", "bfloat16"])
def test_other_precisions_stay_close(checkpoint, alone, precision):
    outcome = answer(with_logits(load(checkpoint[0], precision=precision)), crowd(max_tokens=2)[2])
    assert torch.cosine_similarity(outcome.job.logits[0], alone[2].job.logits[0], 0) > 0.98
