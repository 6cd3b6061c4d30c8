"""Runs VibeVoice as a worker would, and as transformers does, for tests and benchmarks to compare."""

import hashlib
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import torch

from gateway.broker.messages import Audio, Done, Failed, Sample
from gateway.media.pcm import OUTPUT_RATE, to_pcm16
from gateway.models import vibevoice
from gateway.models.vibevoice.solver import schedule
from gateway.runners.base import ModelSpec
from gateway.runners.frame_speech.base import FrameBounds


def load_tiny(device="cpu", **options):
    return vibevoice.load(ModelSpec("vibevoice", "microsoft/VibeVoice-1.5B", device, "tiny", options))


def sample(seconds, seed=0):
    pcm = to_pcm16(np.random.default_rng(seed).normal(0, 0.1, int(seconds * OUTPUT_RATE)))
    return Sample(hashlib.sha256(pcm).hexdigest(), pcm)


def job_of(model, task, frames=4, tenant=""):
    job = model.prepare(task, tenant)
    job.bounds = FrameBounds(frames, frames)
    return job


def force(job, choices):
    """Replaces the model's logits by ones that make these choices."""
    record, choices = job.record, iter(choices)
    job.record = lambda logits: record(np.eye(4)[next(choices)])
    return job


@dataclass
class Outcome:
    frames: list = field(default_factory=list)
    end: Done | Failed | None = None

    @property
    def pcm(self):
        return np.frombuffer(b"".join(self.frames), "<i2").astype(int)

    def sounds_like(self, other, tolerance=1):
        """A batch's shape changes how sums are rounded, which now and then moves a sample by one."""
        return self.pcm.any() and len(self.pcm) == len(other.pcm) and abs(self.pcm - other.pcm).max() <= tolerance


def run(model, *jobs, steps_apart=0):
    """Each job arrives `steps_apart` steps after the one before, and joins once there is room."""
    outcomes = {job: Outcome() for job in jobs}
    waiting, running = list(jobs), []
    for step in range(5000):
        while waiting and (len(jobs) - len(waiting)) * steps_apart <= step and model.admit(waiting[0]):
            running.append(waiting.pop(0))
        for job, events in (model.step(running) if running else {}).items():
            outcomes[job].frames += [event.pcm for event in events if isinstance(event, Audio)]
            if events and isinstance(events[-1], Done | Failed):
                outcomes[job].end = events[-1]
                running.remove(job)
                model.release(job)
        if not waiting and not running:
            return list(outcomes.values())
    raise AssertionError("The jobs never finished.")


def say(model, task, frames=4, tenant=""):
    return run(model, job_of(model, task, frames, tenant))[0]


class Scheduler:
    """What `generate()` would otherwise take from diffusers. The golden cases check the coefficients."""

    timesteps = None

    def set_timesteps(self, num_inference_steps):
        plan = schedule(num_inference_steps)
        self.timesteps = torch.tensor(plan[:, 0]).long()
        self._coefficients, self._earlier = iter(plan[:, 1:].tolist()), 0

    def step(self, velocity, _, latent):
        signal, noise, latent_weight, estimate_weight, earlier_weight = next(self._coefficients)
        earlier, self._earlier = self._earlier, signal * latent - noise * velocity
        following = latent_weight * latent + estimate_weight * self._earlier + earlier_weight * earlier
        return SimpleNamespace(prev_sample=following)


def generate(stock, control_ids, ids, frames, guidance=1.3, steps=10, **inputs):
    """transformers' own loop, made to choose `frames` frames."""
    config = stock.config
    config.audio_bos_token_id, config.audio_eos_token_id, config.audio_token_id, config.eos_token_id = control_ids
    ids = torch.tensor([ids], device=stock.device)

    def choose_a_frame(_, scores):
        scores = torch.zeros_like(scores)
        scores[:, config.audio_token_id] = 1
        return scores

    return stock.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=frames,
        guidance_scale=guidance,
        num_diffusion_steps=steps,
        noise_scheduler=Scheduler(),
        logits_processor=[choose_a_frame],
        return_dict_in_generate=True,
        output_logits=True,
        **inputs,
    )
