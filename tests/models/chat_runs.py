"""Drives a chat model as a worker does."""

from dataclasses import dataclass, field

import torch

from gateway.broker.messages import Audio, Chat, Done, Failed, Message, Sampling, Token
from gateway.engine.loader import Checkpoint, empty_model


def ask(*parts, max_tokens=12, temperature=0.0, **sampling):
    return Chat([Message("user", list(parts))], Sampling(max_tokens=max_tokens, temperature=temperature, **sampling))


@dataclass
class Outcome:
    job: object
    tokens: list = field(default_factory=list)
    end: Done | Failed | None = None
    pcm: bytes = b""

    @property
    def prompt(self):
        return self.job.tokens[: self.job.input_tokens]

    @property
    def ids(self):
        return [token.id for token in self.tokens]

    @property
    def text(self):
        return "".join(token.text for token in self.tokens)

    @property
    def logprobs(self):
        return [token.logprob.logprob for token in self.tokens if token.logprob]


def run(model, tasks, *, steps_apart=0, tenant=""):
    """Each task arrives `steps_apart` steps after the one before, and joins once there is room."""
    outcomes = [Outcome(model.prepare(task, tenant)) for task in tasks]
    waiting, running = list(enumerate(outcomes)), {}
    for step in range(20_000):
        while waiting and waiting[0][0] * steps_apart <= step and model.admit(waiting[0][1].job):
            outcome = waiting.pop(0)[1]
            running[outcome.job] = outcome
        for job, events in (model.step(list(running)) if running else {}).items():
            running[job].tokens += [event for event in events if isinstance(event, Token)]
            running[job].pcm += b"".join(event.pcm for event in events if isinstance(event, Audio))
            if events and isinstance(events[-1], Done | Failed):
                running.pop(job).end = events[-1]
                model.release(job)
        if not waiting and not running:
            return outcomes
    raise AssertionError("The jobs never finished.")


def answer(model, task, tenant=""):
    return run(model, [task], tenant=tenant)[0]


def assert_equals_generate(outcome, reference, max_tokens, **inputs):
    """The prompt, the greedy tokens and their log-probabilities are those of `generate()`. Returns its logits."""
    prompt = inputs["input_ids"][0].tolist()
    placeholder = getattr(reference.config, "image_token_id", None)
    assert [placeholder if token < 0 else token for token in outcome.prompt] == prompt
    output = reference.generate(
        **inputs, max_new_tokens=max_tokens, do_sample=False, return_dict_in_generate=True, output_logits=True
    )
    assert outcome.ids == output.sequences[0, len(prompt) :].tolist()
    logprobs = torch.cat(output.logits).log_softmax(1)
    for token, expected in zip(outcome.tokens, logprobs, strict=True):
        assert token.logprob is None or abs(token.logprob.logprob - expected[token.id]) < 1e-3
    assert outcome.logprobs
    return torch.cat(output.logits)


def random_model(architecture, config):
    """transformers' model with seeded weights, to save as a checkpoint and to compare with."""
    model = empty_model(architecture, config)
    Checkpoint("", "tiny").load(model, torch.device("cpu"), torch.float32)
    return model
