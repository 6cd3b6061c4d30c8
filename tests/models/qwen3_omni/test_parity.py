"""Against transformers' `generate()`, in float32."""

from copy import deepcopy

import pytest
import torch
from msgspec.structs import replace
from transformers import RepetitionPenaltyLogitsProcessor, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from gateway.broker.messages import Message
from gateway.models.qwen3_omni import predictor, processor, vocoder
from gateway.models.qwen3_omni.positions import line_offsets
from tests.models.chat_runs import answer, run
from tests.models.qwen3_omni.reference import assert_equals, generate
from tests.models.qwen3_omni.runs import LAG_SAMPLES, film, load_tiny, sound, spoken
from tests.models.test_smolvlm import image


def conversation(*turns, **settings):
    return replace(spoken(**settings, max_tokens=3, top_logprobs=0), messages=[Message(*turn) for turn in turns])


TASKS = {
    "a short word": conversation(("user", [sound(0.43)]), voice="aiden"),
    "a silent video": conversation(("user", [film(1.5), "What?"]), voice="chelsie"),
    "everything": conversation(
        ("system", ["Be brief."]),
        ("user", [image(1, width=150), sound(9.3, seed=1), "And?"]),
        ("assistant", ["Yes."]),
        ("user", ["Look:", film(2, has_sound=True), sound(1.2, seed=2)]),
    ),
}


@pytest.fixture(scope="module")
def greedy():
    return load_tiny(talker_temperature=0)


@pytest.fixture(scope="module")
def expected(stock):
    return {name: generate(stock, task, frames=8) for name, task in TASKS.items()}


def test_text_codes_and_sound_are_those_of_generate_for_any_mix_of_media_in_one_batch(greedy, expected):
    for name, outcome in zip(TASKS, run(greedy, TASKS.values(), steps_apart=1), strict=True):
        assert_equals(outcome, expected[name])


def test_a_prefix_that_is_reused_gives_the_talker_the_same_states(greedy, expected, monkeypatch):
    """The files are encoded in a GPU's longer stretches."""
    monkeypatch.setattr(greedy.processor.vision_tower, "_patches_per_step", 3072)
    monkeypatch.setattr(greedy.processor.audio_tower, "_batch", 4)
    answer(greedy, replace(TASKS["everything"], voice=None), "text first")
    outcome = answer(greedy, TASKS["everything"], "text first")
    assert outcome.end.cached_tokens > outcome.job.files[2].indexes[-1]
    assert_equals(outcome, expected["everything"])


BREAKS = {
    "tapped layer": lambda model: (model.thinker, "_tapped_layer", 1),
    "flat positions": lambda model: (processor, "grid_offsets", lambda t, h, w: line_offsets(len(t) * h * w)),
    "code groups": lambda model: (model.talker.predictor, "_embeddings", model.talker.predictor._embeddings[::-1]),
    "speaker": lambda model: (model.talker, "voice_ids", {"chelsie": 2302}),
    "vocoder's start": lambda model: (vocoder._Late, "__call__", lambda _, signal, tail: (signal, tail)),
}


@pytest.mark.parametrize("fault", BREAKS)
def test_the_comparison_fails_when_the_algorithm_is_broken(greedy, expected, fault, monkeypatch):
    monkeypatch.setattr(*BREAKS[fault](greedy))
    outcome = answer(greedy, TASKS["a silent video"], tenant=fault)
    with pytest.raises(AssertionError):
        assert_equals(outcome, expected["a silent video"])


@torch.inference_mode()
def test_frames_decoded_one_by_one_equal_one_whole_decode_beyond_the_window_and_in_a_used_slot(stock):
    streaming = vocoder.Vocoder(deepcopy(stock.code2wav), max_jobs=2)
    codes = torch.randint(2048, (2, 16, 90), generator=torch.Generator().manual_seed(0))
    slots, ahead = torch.tensor([2, 1]), torch.tensor([0, 5])
    for frame in range(5):  # The first row's slot is used before its stream starts, and the second row gets ahead.
        first = streaming(codes[:, :, frame], slots, torch.tensor([frame, frame]))
    frames = [streaming(codes[[0, 1], :, (ahead + frame).clamp_max(89)], slots, ahead + frame) for frame in range(90)]
    whole = stock.code2wav(codes)[:, 0]
    torch.testing.assert_close(torch.cat(frames, 1)[0, LAG_SAMPLES:], whole[0], atol=5e-5, rtol=0)
    torch.testing.assert_close(torch.cat([first, *frames[:85]], 1)[1], whole[1, -86 * 1920 :], atol=5e-5, rtol=0)
    assert whole.std() > 0.01 and whole.abs().max() < 1


@torch.inference_mode()
def test_first_codes_are_penalised_for_repeating_within_a_reply_only(greedy, stock):
    states = torch.randn(20, 32, generator=torch.Generator().manual_seed(0))
    best, second = stock.talker.codec_head(states)[:, :2048].topk(2).values.T
    state, slot, drawn = states[(best / second).argmin(), None], torch.tensor([1]), torch.zeros(1, 0).long()
    scores = stock.talker.codec_head(state)[:, :2048]
    for _ in range(4):
        drawn = torch.cat([drawn, RepetitionPenaltyLogitsProcessor(1.05)(drawn, scores).argmax(1, True)], 1)
    own = [int(greedy.talker.predictor(state, slot, torch.tensor([frame]), slot)[0, 0]) for frame in (0, 1, 2, 3, 0)]
    assert own == [*drawn[0].tolist(), own[0]] and len(set(own)) > 1


@pytest.mark.parametrize(("temperature", "top_p"), [(0.9, 1), (1, 0.8)])
def test_codes_are_drawn_with_the_chances_that_transformers_gives_them(temperature, top_p):
    torch.manual_seed(0)
    scores = warped = torch.randn(1, 80) * 2
    for warper in (TemperatureLogitsWarper(float(temperature)), TopKLogitsWarper(50), TopPLogitsWarper(top_p)):
        warped = warper(None, warped)
    draws = predictor.pick(scores.expand(20_000, -1), torch.empty(20_000, 80).exponential_(), temperature, top_p)
    shares, chances = draws.flatten().bincount(minlength=80) / len(draws), warped.softmax(1)[0]
    assert (shares - chances).abs().max() < 0.01 and not shares[chances == 0].any()
