"""Steps any number of chat jobs together: some encode a file, some read their prompt, the rest write a token."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from msgspec.structs import replace

from gateway.broker.messages import Chat, Event, Message, ModelInfo, Sampling, Task
from gateway.engine.batcher import Batcher
from gateway.engine.sampler import Sampler
from gateway.runners.base import Runner, RunnerStats, TaskError
from gateway.runners.chat.language_model import LanguageModel
from gateway.runners.chat.multimodal import MultiModalProcessor
from gateway.runners.chat.prompt_builder import Prompt, PromptBuilder
from gateway.runners.chat.sequence import ChatSequence
from gateway.runners.chat.tokenizer import ChatTokenizer


def checked_chat(task: Task, vocab_size: int, sampling_defaults: dict[str, Any]) -> Chat:
    """The task, with the checkpoint's own defaults for the settings that the request left out."""
    if not isinstance(task, Chat):
        raise TaskError("This model only chats.", "unsupported_task", "model")
    if unknown := [token for token in task.sampling.logit_bias if not 0 <= token < vocab_size]:
        message = f"logit_bias names token {unknown[0]}, and this model's tokens are 0 to {vocab_size - 1}."
        raise TaskError(message, "invalid_value", "logit_bias")
    defaults = {name: value for name, value in sampling_defaults.items() if name in task.sampling.unset}
    return replace(task, sampling=replace(task.sampling, **defaults))


class ChatRunner(Runner[ChatSequence]):
    """Serves chat tasks from one language model, with continuous batching."""

    sequence_type = ChatSequence
    """A family with more state for each job, or with prefixes that cannot be shared, names its own subclass."""
    may_run_ahead = True
    """Once captured, a step ends by queueing the next one's layers, which run while the host sends out its tokens."""

    def __init__(
        self, network: LanguageModel, tokenizer: ChatTokenizer, processor: MultiModalProcessor | None = None
    ) -> None:
        limits, media = network.limits, list(processor.kinds) if processor else []
        self.info = ModelInfo("chat", limits.max_jobs, media, random_weights=tokenizer.is_toy)
        self.network = network
        self._parsers = tokenizer.parsers
        self._sampling_defaults = tokenizer.sampling_defaults
        self._processor = processor
        self._prompt_builder = PromptBuilder(tokenizer.renderer, processor, limits.context_tokens)
        self._batcher = Batcher(network.pool, limits.prefill_tokens)
        self._sampler = Sampler(network.vocab_size, network.device)
        self._logits: dict[ChatSequence, torch.Tensor] = {}
        self._runs_ahead = False

    @torch.inference_mode()
    def capture(self) -> None:
        self.network.capture(self._example())
        self._sampler.capture(self.info.max_jobs)
        self._runs_ahead = self.may_run_ahead

    def warm_up_jobs(self) -> Iterable[ChatSequence]:
        return [self._example()]

    def prepare(self, task: Task, tenant: str) -> ChatSequence:
        task = checked_chat(task, self.network.vocab_size, self._sampling_defaults)
        prompt = self._prompt_builder.build(task, tenant)
        if task.prompt_only:
            task.sampling.max_tokens = 1
        return self._start(task, tenant, prompt)

    def admit(self, slot: ChatSequence) -> bool:
        return self._batcher.admit(slot)

    @torch.inference_mode()
    def step(self, slots: Sequence[ChatSequence]) -> dict[ChatSequence, list[Event]]:
        # A resumed reply may have ended already.
        events: dict[ChatSequence, list[Event]] = {sequence: [] for sequence in slots if sequence.ending}
        running = [sequence for sequence in slots if not sequence.ending]
        events |= {sequence: [] for sequence in self._encode(running)}
        if not any(sequence in self._logits for sequence in running):
            events |= self._compute(running)
        events |= (written := self._sample(running))
        if self._runs_ahead and written:
            events = self._compute(running) | events
        return {sequence: [*made, sequence.ending] if sequence.ending else made for sequence, made in events.items()}

    def release(self, slot: ChatSequence) -> None:
        self._logits.pop(slot, None)
        self._batcher.release(slot)

    def stats(self) -> RunnerStats:
        pool = self.network.pool
        hits, misses = {"prefix": self._batcher.reused_prompt_tokens}, {"prefix": self._batcher.computed_prompt_tokens}
        if self._processor:
            hits["feature"], misses["feature"] = self._processor.cache.hits, self._processor.cache.misses
        return RunnerStats(pool.used_bytes, pool.total_bytes, hits, misses)

    def _start(self, task: Chat, tenant: str, prompt: Prompt) -> ChatSequence:
        return self.sequence_type(task, tenant, prompt, self._parsers, self.network.limits.context_tokens)

    def _example(self) -> ChatSequence:
        """A tiny job, for warming up and capturing."""
        example = self._start(Chat([Message("user", ["Hello"])], Sampling(max_tokens=2, top_p=0.9)), "", Prompt([0, 0]))
        example.has_read_prompt = True  # So that it stays out of the cache's statistics.
        return example

    def _encode(self, sequences: list[ChatSequence]) -> list[ChatSequence]:
        """Encodes one chunk of the most urgent file. Returns the jobs that were waiting for it."""
        waiting = {sequence: features for sequence in sequences if (features := sequence.unencoded())}
        if not waiting or self._processor is None:
            return []
        first = next(iter(waiting.values()))
        self._processor.cache.advance(first)
        return [sequence for sequence, features in waiting.items() if features is first]

    def _compute(self, sequences: list[ChatSequence]) -> dict[ChatSequence, list[Event]]:
        """Queues the layers' work on the device, and waits for none of it."""
        ready = [each for each in sequences if not each.ending and each.unencoded() is None]
        if not (counts := self._batcher.schedule(ready)):
            return {}
        logits = self.network.logits(counts)
        for sequence, count in counts.items():
            self._batcher.advance(sequence, count)
        if logits is not None:
            self._logits |= zip((each for each in counts if not each.pending), logits, strict=True)
        return {sequence: [] for sequence in counts}

    def _sample(self, sequences: list[ChatSequence]) -> dict[ChatSequence, list[Event]]:
        """Samples a token for each sequence whose logits are ready, and returns its events."""
        if not (writing := [each for each in sequences if each in self._logits]):
            return {}
        logits = torch.stack([self._logits.pop(each) for each in writing])
        # A paused reply's row must not keep its whole batch's logits alive.
        self._logits = {each: row.clone() for each, row in self._logits.items()}
        # On a GPU, the grammars work while the layers do.
        choices = self._sampler.sample(
            logits, [each.sampling for each in writing], [each.allowed() for each in writing]
        )
        return {each: each.accept(choice) for each, choice in zip(writing, choices, strict=True)}
