"""Tiny models, tasks for them, and what they made."""

from functools import partial

import numpy as np
import torch
from msgspec.structs import replace
from transformers import Qwen3OmniMoeForConditionalGeneration

from gateway.engine.loader import Checkpoint, empty_model
from gateway.models import qwen3_omni
from gateway.models.qwen3_omni.config import adjust_random, random_config, random_tokenizer
from gateway.runners.base import ModelSpec
from tests.media.samples import hiss, recording, video
from tests.models.chat_runs import ask
from tests.models.test_smolvlm import file, speckles

TOKENIZER = random_tokenizer()
END = TOKENIZER.eos_token_id
FRAME_SAMPLES, LAG_SAMPLES = 1920, 555


def load_tiny(device="cpu", folder=None, **options):
    """Each speech keeps the talker's `states`, since a small error in them seldom changes a code."""
    model = qwen3_omni.load(ModelSpec("omni", str(folder), device, None if folder else "tiny", options))
    if model.talker:
        read = model.talker.forward

        def watched(counts):
            states = read(counts)
            sounding = [speech for speech, count in counts.items() if count == speech.pending]
            for speech, state in zip(sounding, states, strict=True):
                vars(speech).setdefault("states", []).append(state)
            return states

        model.talker.forward = watched
    return model


def random_stock(config, device, dtype):
    stock = empty_model(Qwen3OmniMoeForConditionalGeneration, config)
    Checkpoint("", "tiny").load(stock, device, dtype, adjust_random=partial(adjust_random, config))
    return stock


def stock_tiny():
    """transformers' model with the weights of `load_tiny`."""
    stock = random_stock(random_config("tiny"), torch.device("cpu"), torch.float32)
    # Without it, `generate()` fails on a prompt with both sound and pictures.
    stock.talker.config.audio_config = stock.thinker.config.audio_config
    return stock


def spoken(*parts, voice="ethan", max_tokens=4, **sampling):
    sampling.setdefault("logit_bias", {END: -100})
    return replace(ask(*parts, max_tokens=max_tokens, **sampling), voice=voice)


def sound(seconds, seed=0):
    return file("audio", recording(hiss(seconds, -20, slope=seed % 3, seed=seed)))


def film(seconds, *, has_sound=False, detail="auto"):
    frames = map(speckles, range(round(2 * seconds)))
    return file("video", video(frames, fps=2, sound=hiss(seconds, -20) if has_sound else None), detail)


def codes(outcome):
    """Each frame's 16 codes. All but the last frame's went back into the talker."""
    speech = outcome.job.speech
    frames = [list(each[1:]) for each in speech.inputs if len(each) == 17]
    return frames if speech.has_stopped or not speech.frames else [*frames, speech._last_codes]


def samples(outcome):
    return np.frombuffer(outcome.pcm, "<i2").astype(int)


def assert_same(actual, expected, tolerance=2):
    assert actual.ids == expected.ids and actual.end.reason == expected.end.reason
    assert len(actual.pcm) == len(expected.pcm)
    if expected.job.speech:
        torch.testing.assert_close(actual.job.speech.states, expected.job.speech.states, atol=1e-4, rtol=0)
        assert codes(actual) == codes(expected)
        assert np.abs(samples(actual) - samples(expected)).max() <= tolerance
