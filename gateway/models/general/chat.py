"""Chat through `generate()`. The gateway's own sampler picks each token, so tools and schemas work as elsewhere."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from gateway.broker.messages import Chat, Event, Message, ModelInfo, Sampling, Task
from gateway.engine.sampler import Sampler
from gateway.models.general.checkpoint import GeneralCheckpoint
from gateway.models.general.prompt import GeneralPrompts
from gateway.models.general.runner import Call, GeneralRunner
from gateway.runners.chat.prompt_builder import Prompt
from gateway.runners.chat.runner import checked_chat
from gateway.runners.chat.sequence import ChatSequence
from gateway.runners.chat.tokenizer import ChatTokenizer

_GREEDY = {"do_sample": False, "num_beams": 1}
_CPU_PREFILL_TOKENS, _GPU_PREFILL_TOKENS = 128, 2048

logger = logging.getLogger(__name__)


class GeneralChat(GeneralRunner):
    """Serves chat from any language model that transformers can generate with."""

    def __init__(self, checkpoint: GeneralCheckpoint) -> None:
        self._tokenizer = ChatTokenizer.load(checkpoint.files, checkpoint.config)
        self._context_tokens = checkpoint.context_tokens
        self._prompts = GeneralPrompts(
            checkpoint.load_processor(), self._tokenizer.renderer, self._context_tokens, checkpoint.options.audio_s
        )
        super().__init__(checkpoint)
        self.info = ModelInfo("chat", 1, list(self._prompts.placeholders))
        self._sampler = Sampler(checkpoint.config.get_text_config().vocab_size, checkpoint.device)
        self._prefill_tokens = None
        if self._reads_in_chunks():
            self._prefill_tokens = _CPU_PREFILL_TOKENS if checkpoint.device.type == "cpu" else _GPU_PREFILL_TOKENS
        else:
            logger.info("%s reads each prompt whole, so a long one holds up other models.", checkpoint.name)

    def prepare(self, task: Task, tenant: str) -> Call:
        task = checked_chat(task, self._sampler.vocab_size, self._tokenizer.sampling_defaults)
        inputs = self._prompts.inputs(task)
        if task.prompt_only:
            task.sampling.max_tokens = 1
        prompt = Prompt(inputs["input_ids"][0].tolist())
        sequence = ChatSequence(task, tenant, prompt, self._tokenizer.parsers, self._context_tokens)
        return Call(partial(self._reply, sequence, inputs, list(task.resume)))

    def warm_up_jobs(self) -> list[Call]:
        return [self.prepare(Chat([Message("user", ["Hello"])], Sampling(max_tokens=2)), "")]

    def _reply(self, sequence: ChatSequence, inputs: dict[str, Any], delivered: list[int]) -> list[Event]:
        """Generates one job's reply, sending each token as it comes. `delivered` has those of an earlier attempt."""

        def choose(logits: Tensor) -> int:
            """The next token: one that was already delivered, or else a new one, which is sent."""
            if delivered:
                return delivered.pop(0)
            logits = logits[:, : self._sampler.vocab_size]
            logits = torch.nn.functional.pad(logits, (0, self._sampler.vocab_size - logits.shape[1]), value=-torch.inf)
            (choice,) = self._sampler.sample(logits, [sequence.sampling], [sequence.allowed()])
            self.send(sequence.accept(choice))
            return choice.token

        if not sequence.ending:
            prompt_tokens = inputs["input_ids"].shape[1]
            is_long_text = len(inputs) == 2 and prompt_tokens > (self._prefill_tokens or prompt_tokens)
            self._generate(
                inputs,
                choose,
                lambda: bool(sequence.ending),
                max_new_tokens=self._context_tokens - prompt_tokens,
                prefill_chunk_size=self._prefill_tokens if is_long_text else None,
            )
        assert sequence.ending
        return [sequence.ending]

    def _generate(
        self, inputs: dict[str, Any], choose: Callable[[Tensor], int], has_ended: Callable[[], bool], **settings: Any
    ) -> None:
        """Runs `generate()` with `choose` picking every token, until `has_ended`."""

        def force(ids: Tensor, logits: Tensor) -> Tensor:
            """A logits processor that leaves `generate()` only the token that `choose` picks."""
            forced = torch.full_like(logits, -torch.inf)
            forced[0, choose(logits)] = 0
            return forced

        def stop(ids: Tensor, logits: Tensor, **_: object) -> Tensor:
            """The stopping criterion for `generate()`."""
            return torch.full((1,), has_ended(), device=ids.device)

        self.model.generate(
            **self.on_device(inputs),
            **_GREEDY,
            **settings,
            logits_processor=LogitsProcessorList([force]),
            stopping_criteria=StoppingCriteriaList([stop]),
            eos_token_id=None,
            # Compiling would stall every listener.
            disable_compile=True,
        )

    def _reads_in_chunks(self) -> bool:
        """Whether a prompt that is read in pieces gives what it does whole, as it may not in a recurrent model."""
        ids = torch.tensor([self._tokenizer.renderer.encode("One, two, three, four, five, six.", special=False)[:12]])
        inputs, seen = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, []

        def keep(logits: Tensor) -> int:
            """Notes the next token's probabilities, to compare them, and picks any token."""
            seen.append(logits.softmax(1))
            return 0

        try:
            for size in (None, 5):
                self._generate(inputs, keep, bool, max_new_tokens=1, prefill_chunk_size=size)
        except Exception:
            return False
        return bool((seen[0] - seen[1]).abs().sum() < (0.01 if self.model.dtype == torch.float32 else 0.1))
