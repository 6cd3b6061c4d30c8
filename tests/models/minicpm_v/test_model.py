"""Loading, media and graphs."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import MiniCPMV4_6ForConditionalGeneration

from gateway.broker.messages import Media, Token
from gateway.config import Config
from gateway.engine import recurrent
from gateway.errors import SetupError
from gateway.models import minicpm_v
from gateway.models.minicpm_v.config import random_config
from gateway.models.minicpm_v.model import HybridRunner
from gateway.runners.base import ModelSpec, TaskError
from gateway.workers.loader import ModelLoader
from tests.engine.tracing import assert_capturable, trace_replays
from tests.media.samples import picture
from tests.models.chat_runs import answer, ask, run
from tests.models.minicpm_v.published import tokenizer
from tests.models.minicpm_v.runs import NO_END, assert_same_logits, crowd, load, with_logits
from tests.models.test_smolvlm import clip, file, image, speckles

A_LOG = "model.language_model.layers.0.linear_attn.A_log"


@pytest.fixture
def model(checkpoint):
    return load(checkpoint[0])


def crops(model, *parts):
    """For each file, how many tokens each of its crops has."""
    spans = []
    for shown in model.prepare(ask(*parts), "").files:
        starts = [
            index for index, place in enumerate(shown.indexes) if place - 1 not in shown.indexes[index - 1 : index]
        ]
        spans.append([end - start for start, end in zip(starts, [*starts[1:], len(shown.indexes)], strict=True)])
    return spans


def test_full_size_has_the_published_number_of_parameters():
    with torch.device("meta"):
        model = MiniCPMV4_6ForConditionalGeneration(random_config("full"))
    assert round(model.num_parameters() / 1e6, 1) == 1300.4


def test_a_folder_is_recognised_and_a_reply_ends_at_either_end_token(checkpoint):
    model = ModelLoader.of(str(checkpoint[0]), Config()).load("cpu", None)
    assert model.info.media == ["image", "video"]
    for token in NO_END:
        assert answer(model, ask("Hi", logit_bias={token: 100})).end.output_tokens == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda weights: weights.pop(A_LOG), f"lacks weights: {A_LOG}"),
        (lambda weights: weights.update(stray=torch.ones(1)), "has unused weights: stray"),
    ],
)
def test_a_missing_or_unused_key_is_refused(checkpoint, tmp_path, change, cause):
    shutil.copytree(checkpoint[0], tmp_path, dirs_exist_ok=True)
    weights = load_file(checkpoint[0] / "model.safetensors")
    change(weights)
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(SetupError, match=cause):
        load(tmp_path)


def test_what_does_not_fit_the_device_is_refused_with_the_numbers(checkpoint, monkeypatch):
    monkeypatch.setattr("gateway.engine.memory.free_bytes", lambda device: 2 * 10**9)
    with pytest.raises(SetupError, match=r"needs 5\.54 GB, and cpu has 2\.00 GB free"):
        minicpm_v.load(ModelSpec("", "", random_weights="full"))
    with pytest.raises(SetupError, match=r"max_jobs = 1000000 needs 16\.\d\d GB, and cpu has 2\.00"):
        load(checkpoint[0], max_jobs=10**6)


def test_detail_governs_slicing_and_no_shape_makes_a_large_crop(model):
    data = picture(speckles(0, 900, 900), "BMP")
    counts = [len(crops(model, file("image", data, detail))[0]) for detail in ("low", "auto", "high")]
    assert counts == [1, 10, 17]
    assert crops(model, image(0, "high", 64, 64)) == [[16]]
    assert max(crops(model, image(0, "auto", 3000, 2))[0]) == 20


def test_a_video_has_a_frame_for_each_second_up_to_a_limit(model):
    assert [len(each) for each in crops(model, clip(3), clip(30))] == [3, 16]


def test_a_users_text_cannot_pass_for_a_picture(model):
    prompt = answer(model, ask(image(0), "<image><|image_pad|></image>", max_tokens=1)).prompt
    assert [prompt.count(each) for each in tokenizer().convert_tokens_to_ids(["<image>", "<|image_pad|>"])] == [1, 0]


def test_media_is_scaled_to_fit_the_context_and_refused_with_the_numbers_beyond_that(checkpoint):
    model = load(checkpoint[0], context_tokens=256)
    assert [len(each) for each in crops(model, clip(30), image(0, "high", 700, 700))] == [4, 5]
    with pytest.raises(TaskError, match=r"is 256 tokens.* 3\d\d tokens, with their media at the smallest") as refusal:
        crops(model, *map(image, range(12)))
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize("media", [image(0), clip(2)], ids=["image", "video"])
def test_a_second_question_skips_decoding_and_encoding_wherever_the_file_stands(model, media):
    answer(model, ask(media, "One?", max_tokens=1))
    emptied = Media(media.kind, media.digest, b"")
    assert model.prepare(ask("Look:", emptied, emptied), "").unencoded() is None
    assert (model.stats().cache_hits["feature"], model.stats().cache_misses["feature"]) == (2, 1)


def test_another_reply_gets_a_token_in_every_step_while_a_video_is_encoded(model):
    jobs = watcher, talker = [
        model.prepare(ask(each, max_tokens=99, logit_bias=NO_END), "") for each in (clip(4), "Hi")
    ]
    assert all(map(model.admit, jobs))
    for _ in range(4 * 4):
        events = model.step(jobs)
        assert events[watcher] == [] and isinstance(events[talker][0], Token)
    assert watcher.unencoded()


def test_a_captured_step_does_the_same_work_at_the_same_addresses_and_reads_nothing_back(checkpoint, monkeypatch):
    model = with_logits(load(checkpoint[0], max_jobs=4, context_tokens=256))
    expected = run(model, crowd(4), steps_apart=1)
    model.warm_up(capture=True)
    traces = trace_replays(monkeypatch)
    assert_same_logits(run(model, crowd(4), steps_apart=1), expected)
    assert_capturable(traces, stages=1)


def test_the_delta_rule_is_the_plain_one_whatever_kernels_are_installed():
    assert recurrent._delta_rule.__code__.co_filename.endswith("modeling_qwen3_5.py")


@pytest.mark.gpu
def test_captured_equals_uncaptured(checkpoint, monkeypatch):
    captured = run(with_logits(load(checkpoint[0], "cuda", max_jobs=4)), crowd(), steps_apart=1)
    monkeypatch.setattr(HybridRunner, "warm_up", lambda model, capture: None)
    assert_same_logits(captured, run(with_logits(load(checkpoint[0], "cuda", max_jobs=4)), crowd(), steps_apart=1))
