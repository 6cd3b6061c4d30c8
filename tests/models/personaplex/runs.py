"""Drives the model through its interface, as a worker does."""

import hashlib
import io
import tarfile

import numpy as np
import torch

from gateway.broker.messages import FRAME_BYTES, Audio, Converse, ModelInfo, Sample, Token, Voice
from gateway.engine.loader import Checkpoint
from gateway.media.pcm import to_pcm16
from gateway.models import personaplex
from gateway.models.personaplex.network import PersonaPlex
from gateway.models.personaplex.tokenizer import Tokenizer
from gateway.runners.base import ModelSpec
from gateway.runners.duplex import DuplexRunner


def load_tiny(device="cpu", **options):
    return personaplex.load(ModelSpec("personaplex", "unused", device, "tiny", options))


def assemble(sizes, window_frames, calls, *, folder=None, tokenizer=None, voices=None):
    """A runner of sizes that no setting gives, on random weights unless there is a `folder`."""
    tokenizer, voices = tokenizer or Tokenizer.for_random_weights(sizes.text_vocabulary), voices or {}
    model = PersonaPlex(sizes, *weights(sizes, folder), tokenizer, voices, calls, window_frames)
    return DuplexRunner(model, ModelInfo("duplex", calls, voices=[Voice(name) for name in voices]))


def weights(sizes, folder=None):
    checkpoint = Checkpoint(str(folder), None if folder else "tiny")
    return personaplex.load_weights(checkpoint, sizes, torch.device("cpu"), torch.float32)


def noise(seed, frames):
    return to_pcm16(np.random.default_rng(seed).normal(0, 0.1, frames * FRAME_BYTES // 2))


def sample(pcm):
    return Sample(hashlib.sha256(pcm).hexdigest(), pcm)


def start(model, task=None, tenant=""):
    """A call that has read its prompt."""
    call = model.prepare(task or Converse("", "NATF0"), tenant)
    assert model.admit(call)
    while not call.has_read_prompt:
        model.step([call])
    return call


def run(model, *scripts, steps_apart=0):
    """Each script is a task and all that its caller says. Returns each call's events."""
    waiting = [(model.prepare(task, ""), pcm) for task, pcm in scripts]
    events, running, steps = {call: [] for call, _ in waiting}, [], 0
    while waiting or running:
        if waiting and (not running or steps >= steps_apart) and model.admit(waiting[0][0]):
            running.append(waiting[0][0])
            model.feed(*waiting.pop(0))
            steps = 0
        # Whoever comes first decides between a tick and a piece of a prompt.
        running.append(running.pop(0))
        for call, made in model.step(running).items():
            events[call] += made
        for call in [call for call in running if not model.can_step(call)]:
            running.remove(call)
            model.release(call)
        steps += 1
    return list(events.values())


def samples(events):
    return np.frombuffer(b"".join(event.pcm for event in events if isinstance(event, Audio)), "<i2").astype(int)


def words(events):
    return "".join(event.text for event in events if isinstance(event, Token))


def assert_same(actual, expected, tolerance=2):
    assert words(actual) == words(expected) != ""
    assert samples(expected).std() > 100
    np.testing.assert_allclose(samples(actual), samples(expected), rtol=0, atol=tolerance)


def pack_voices(path, voices):
    with tarfile.open(path, "w:gz") as archive:
        for name, content in voices.items():
            file = io.BytesIO()
            torch.save(content, file)
            member = tarfile.TarInfo(f"voices/{name}.pt")
            member.size = file.tell()
            archive.addfile(member, io.BytesIO(file.getvalue()))
