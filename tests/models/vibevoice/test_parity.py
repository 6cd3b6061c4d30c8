"""Against Microsoft's code, through recorded cases, and against transformers' `generate()`."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from transformers import VibeVoiceAcousticTokenizerFeatureExtractor, VibeVoiceForConditionalGeneration

from gateway.broker.messages import ModelInfo, Speak
from gateway.engine.features import Features
from gateway.engine.linear import compute_dtype
from gateway.media.pcm import OUTPUT_RATE, from_pcm16
from gateway.models import vibevoice
from gateway.models.vibevoice import network, solver
from gateway.models.vibevoice.codec import Codec
from gateway.models.vibevoice.network import VibeVoiceNetwork
from gateway.models.vibevoice.prompt import Prompter, Vocabulary, open_bounds
from gateway.models.vibevoice.stream import Control, VibeVoiceStream
from gateway.runners.base import ModelSpec
from gateway.runners.frame_speech.base import FrameBounds
from gateway.runners.frame_speech.generator import FrameGenerator
from gateway.runners.frame_speech.runner import FrameSpeechRunner
from tests.models.vibevoice.runs import force, generate, job_of, run, sample

CPU = torch.device("cpu")
TOLERANCE = 1e-4


def load(folder, prefill_tokens, precision="float32"):
    stock = vibevoice.load_stock(ModelSpec("mine", str(folder), options={"precision": precision}))
    vocabulary = Vocabulary.read(folder)
    network = VibeVoiceNetwork(stock, vocabulary.control_ids, 2, precision)
    prompter = Prompter(vocabulary, network, {}, open_bounds)
    model = FrameSpeechRunner(ModelInfo("speech", 2), network, prompter.start, prompter.clips)
    model.generator = FrameGenerator(network, prefill_tokens)
    return model, vocabulary.control_ids


def observe(monkeypatch, noise):
    """Makes the solver start from `noise`, and collects the stages' floats, which events would round and clip."""
    seen = defaultdict(list)
    judge, render = VibeVoiceNetwork._control_logits_rows, VibeVoiceNetwork._render_rows

    def judging(self, slots, conditions):
        seen["conditions"] += conditions
        seen["logits"] += (logits := judge(self, slots, conditions))
        return logits

    def rendering(self, slots, latents):
        seen["latents"] += latents
        seen["pcm"] += (audio := render(self, slots, latents))
        return audio

    monkeypatch.setattr(network, "starting_noise", lambda seeds, frames, size: torch.as_tensor(noise)[frames])
    monkeypatch.setattr(VibeVoiceNetwork, "_control_logits_rows", judging)
    monkeypatch.setattr(VibeVoiceNetwork, "_render_rows", rendering)
    return seen


def largest_error(seen, expected):
    """As a share of the largest expected value, where that is below 1."""
    errors = []
    for name, values in expected.items():
        actual, values = torch.stack(list(seen[name])).flatten(), torch.as_tensor(values).flatten().float()
        assert values.abs().max() > 0.01
        errors.append((actual - values).abs().max() / min(1, values.abs().max()))
    return max(errors)


@torch.inference_mode()
def golden_error(folder, monkeypatch, case):
    cases = np.load(folder / "cases.npz")
    seen = observe(monkeypatch, cases[f"{case}_noise"])
    model, control_ids = load(folder, prefill_tokens=6)
    clip, ids = Features(None), cases["prompt_ids"].tolist()
    with pytest.raises(StopIteration) as encoded:
        next(model.network.encode_voice(cases["voice_pcm"]))
    clip.layout, clip.value = ids[4:8], encoded.value.value
    tokens = [Control(control_ids.index(token)) for token in cases[f"{case}_tokens"]]
    stream = VibeVoiceStream([ids[:4], clip, ids[8:]], control_ids, "", 0, FrameBounds(0, 30))
    (outcome,) = run(model, force(stream, tokens))
    assert outcome.end.reason == "stop"
    seen["pos"], seen["neg"] = torch.stack(seen["conditions"])[[each is Control.FRAME for each in tokens]].unbind(1)
    return largest_error(seen, {name: cases[f"{case}_{name}"] for name in ("logits", "pos", "neg", "latents", "pcm")})


@pytest.mark.parametrize("case", ["one", "two"])
def test_one_segment_and_two_match_the_original_code(golden_folder, monkeypatch, case):
    assert golden_error(golden_folder, monkeypatch, case) < TOLERANCE


def keep_the_codecs_after_an_end(monkeypatch):
    monkeypatch.setattr(VibeVoiceStream, "segment_start", property(lambda _: 0, lambda *_: None), raising=False)


def keep_the_guidance_branch_after_a_start(monkeypatch):
    follow = VibeVoiceStream.record

    def following(job, logits):
        length, events = job.unprompted.length, follow(job, logits)
        job.unprompted.length = max(length, job.unprompted.length)
        return events

    monkeypatch.setattr(VibeVoiceStream, "record", following)


def solve_to_first_order(monkeypatch):
    schedule = solver.schedule

    def first_order(steps):
        plan = schedule(steps)
        plan[:, 4], plan[:, 5] = plan[:, 4] + plan[:, 5], 0
        return plan

    monkeypatch.setattr(solver, "schedule", first_order)


def forget_the_convolutions_tails(monkeypatch):
    call = Codec.__call__
    monkeypatch.setattr(Codec, "__call__", lambda self, signal, state: call(self, signal, torch.zeros_like(state)))


@pytest.mark.parametrize(
    "mistake",
    [
        keep_the_codecs_after_an_end,
        keep_the_guidance_branch_after_a_start,
        solve_to_first_order,
        forget_the_convolutions_tails,
    ],
)
def test_a_mistake_in_the_algorithm_breaks_the_match(golden_folder, monkeypatch, mistake):
    mistake(monkeypatch)
    assert golden_error(golden_folder, monkeypatch, "two") > 100 * TOLERANCE


@pytest.mark.parametrize("steps", [5, 10])
def test_the_schedule_is_the_originals(golden_folder, steps):
    cases, (times, signal, noise, *_) = np.load(golden_folder / "cases.npz"), solver.schedule(steps).T
    assert times.tolist() == cases[f"timesteps_{steps}"].tolist()
    assert noise / signal == pytest.approx(cases[f"sigmas_{steps}"][:-1], rel=1e-4)


def transformers_error(folder, monkeypatch, guidance=1.3, steps=10, precision="float32"):
    """From a task with a recording that ends within a frame, and that takes two steps to encode."""
    frames, voice = 5, sample(1.3)
    stock = VibeVoiceForConditionalGeneration.from_pretrained(folder, dtype=compute_dtype(CPU, precision))
    torch.manual_seed(0)
    seen = observe(monkeypatch, torch.stack([torch.randn(2, 16)[0] for _ in range(frames)]))
    model, control_ids = load(folder, prefill_tokens=64, precision=precision)
    job = job_of(model, Speak("Yes, it is.", "", cast=[voice], guidance_scale=guidance, steps=steps), frames)
    run(model, job)
    seen["logits"].pop()

    ids = [control_ids[Control.FRAME] if token < 0 else token for token in job.tokens[: job.prompt_tokens]]
    extract = VibeVoiceAcousticTokenizerFeatureExtractor()
    audio = extract(from_pcm16(voice.pcm), sampling_rate=OUTPUT_RATE, pad_to_multiple_of=3200).to(stock.dtype)
    torch.manual_seed(0)
    output = generate(stock, control_ids, ids, frames, guidance, steps, sample=False, **audio)
    return largest_error(seen, {"logits": torch.cat(output.logits)[:, control_ids], "pcm": output.audio[0]})


@pytest.mark.parametrize(("guidance", "steps"), [(1.3, 10), (3.0, 7)])
def test_a_cloned_voice_matches_transformers(transformers_folder, monkeypatch, guidance, steps):
    assert transformers_error(transformers_folder, monkeypatch, guidance, steps) < TOLERANCE


@pytest.mark.parametrize(("precision", "tolerance"), [("auto", 0.02), ("bfloat16", 0.2), ("int8", 0.3)])
def test_lower_precisions_stay_close_to_transformers(transformers_folder, monkeypatch, precision, tolerance):
    assert transformers_error(transformers_folder, monkeypatch, steps=3, precision=precision) < tolerance


def test_a_mistake_breaks_the_match_with_transformers(transformers_folder, monkeypatch):
    forget_the_convolutions_tails(monkeypatch)
    assert transformers_error(transformers_folder, monkeypatch, steps=3) > 100 * TOLERANCE


@pytest.mark.parametrize("part", ["encoder", "decoder"])
@torch.inference_mode()
def test_a_codec_fed_in_pieces_equals_transformers_fed_whole(transformers_folder, part):
    stock = getattr(VibeVoiceForConditionalGeneration.from_pretrained(transformers_folder).model.audio_tower, part)
    frame_steps, channels = (3200, 1) if part == "encoder" else (1, 16)
    signal = torch.randn(2, 12 * frame_steps, channels, generator=torch.Generator().manual_seed(0))
    whole = stock(signal.transpose(1, 2))[0]
    codec = Codec(stock, "float32")
    state, pieces = torch.zeros(2, codec.state_size), []
    for piece in signal.split([frames * frame_steps for frames in (1, 1, 7, 3)], 1):
        output, state = codec(piece, state)
        pieces.append(output)
    assert largest_error({part: torch.cat(pieces, 1)}, {part: whole}) < TOLERANCE


def test_starting_noise_is_standard_normal():
    noise = network.starting_noise(torch.arange(1000), torch.zeros(1000).long(), 64)
    assert [noise.mean(), noise.std(), noise.pow(4).mean()] == pytest.approx([0, 1, 3], abs=0.03, rel=0.03)
