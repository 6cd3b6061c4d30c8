"""Each large family takes its steps as on a GPU: in bfloat16, with padded batches, and away from the host."""

import importlib

import numpy as np
import pytest
import torch

from gateway.broker.messages import Audio, Converse, Failed, Speak, Token
from gateway.config.catalogue import CATALOGUE
from gateway.runners.base import ModelSpec
from tests.engine.stand_in import stand_in_gpu
from tests.models.chat_runs import ask
from tests.models.personaplex.runs import noise, sample
from tests.models.qwen3_omni.runs import film, sound, spoken
from tests.models.test_smolvlm import clip, image

VOICE = sample(noise(0, 10))
SAMPLED = {"max_tokens": 3, "temperature": 1, "top_p": 0.9, "presence_penalty": 1, "top_logprobs": 2}
TASKS = {
    "vibevoice": lambda: [Speak("Hi.", "john", steps=2), Speak("Hello.", "", cast=[VOICE], steps=2)],
    "moss-voicegen": lambda: [Speak("Hi.", "alloy"), Speak("Hello there.", "alloy")],
    "qwen3-omni": lambda: [spoken(sound(1), **SAMPLED), spoken(film(1, has_sound=True), max_tokens=3)],
    "minicpm-v": lambda: [ask(image(0), "What?", **SAMPLED), ask(clip(1), max_tokens=3)],
    "personaplex": lambda: [Converse("Be brief.", "NATF0"), Converse("", VOICE)],
}


def load(name, device, size="tiny"):
    family = importlib.import_module(f"gateway.models.{CATALOGUE[name].family}")
    model = family.load(ModelSpec(name, CATALOGUE[name].source, device, size, {"max_jobs": 3, "precision": "bfloat16"}))
    if device != "cuda":
        model.warm_up(capture=True)
    return model


def first_events(model, tasks):
    """Steps the jobs together until each has made something twice."""
    made = {model.prepare(task, ""): [] for task in tasks}
    assert all(map(model.admit, made))
    wanted = Audio if model.info.voices else Token
    for job in made if model.info.task == "duplex" else ():
        model.feed(job, noise(1, 9))
    for _ in range(200):
        running = [job for job, events in made.items() if sum(isinstance(each, wanted) for each in events) < 2]
        if not running:
            return [event for events in made.values() for event in events]
        for job, events in model.step(running).items():
            made[job] += events
            assert not any(isinstance(each, Failed) for each in events), events
    raise AssertionError(f"The jobs made too little: {made}")


@pytest.mark.parametrize("name", TASKS)
def test_nothing_mixes_devices_or_types_or_depends_on_a_value_that_was_not_downloaded(name):
    with stand_in_gpu():
        assert first_events(load(name, "meta"), TASKS[name]())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", TASKS)
def test_bfloat16_gives_finite_logits_and_sound(name, device):
    events = first_events(load(name, device), TASKS[name]())
    logprobs = [each.logprob.logprob for each in events if isinstance(each, Token) and each.logprob]
    samples = np.frombuffer(b"".join(each.pcm for each in events if isinstance(each, Audio)), "<i2")
    assert np.isfinite(logprobs).all()
    assert logprobs if name == "minicpm-v" else samples.std() > 30


@pytest.mark.parametrize("other", [torch.ones(2, 2), torch.ones(2, 2, dtype=torch.bfloat16, device="meta")])
def test_the_stand_in_refuses_another_device_or_type(other):
    with stand_in_gpu(), pytest.raises(AssertionError, match="mixes"):
        torch.ones(2, 2, device="meta") @ other
