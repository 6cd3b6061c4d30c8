"""A chat model in which each job has a slot of recurrent state as well as its pages."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from gateway.broker.messages import Chat, Token
from gateway.engine.devices import to_device
from gateway.engine.linear import compute_dtype
from gateway.engine.recurrent import RecurrentState
from gateway.engine.slots import PADDING_SLOT, SlotAllocator
from gateway.models.minicpm_v.backbone import HybridBackbone
from gateway.models.minicpm_v.line_breaks import LineBreaks
from gateway.runners.chat.language_model import Counts, LanguageModel, take_ends
from gateway.runners.chat.options import ChatLimits, ChatOptions, kv_shape
from gateway.runners.chat.prompt_builder import Prompt
from gateway.runners.chat.reply import ReplyParsers
from gateway.runners.chat.runner import ChatRunner
from gateway.runners.chat.sequence import ChatSequence


class HybridSequence(ChatSequence):
    """A chat job that shares no pages, since recurrent state cannot be shared, and mends escaped line breaks."""

    shared_tokens = 0
    """Another job's pages are of no use without the recurrent state at their end, which is not kept."""

    def __init__(self, task: Chat, tenant: str, prompt: Prompt, parsers: ReplyParsers, context_tokens: int) -> None:
        self._line_breaks = LineBreaks() if task.json_schema is None else None
        super().__init__(task, tenant, prompt, parsers, context_tokens)

    def _append(self, token_id: int) -> Token:
        token = super()._append(token_id)
        if self._line_breaks:
            token.text = self._line_breaks.feed(token.text, last=bool(self.ending or token.calls))
        return token


class HybridLanguageModel(LanguageModel):
    """A language model that keeps a slot of recurrent state for each job, beside the KV pool."""

    is_recurrent = True

    def __init__(self, model: Any, head: nn.Linear, options: ChatOptions) -> None:
        """Takes apart the backbone of a Qwen3.5, which may still be in its checkpoint's type."""
        config, device = model.config, model.embed_tokens.weight.device
        dtype = compute_dtype(device, options.precision, quantizes=True)
        backbone = HybridBackbone(model, options.precision, dtype)
        embedding, project = take_ends(model, head, options.precision)
        shape = kv_shape(config, options.precision, device)
        limits = ChatLimits.choose(options, shape, config.max_position_embeddings, device)
        self.state = RecurrentState(config, limits.max_jobs, device)
        self.slots = SlotAllocator(limits.max_jobs)
        super().__init__(embedding, partial(backbone, self.state), project, shape, limits)

    def reset_padding(self) -> None:
        self.state.clear(PADDING_SLOT)

    def hidden(self, counts: Counts) -> Tensor:
        for sequence in counts:
            if not sequence.length:  # It is new, or was preempted and starts again.
                self.state.clear(self.slots[sequence])
        return super().hidden(counts)

    def positions(self, counts: Counts) -> Tensor:
        # The example for a capture has no pages, and no slot.
        slots = {sequence: self.slots[sequence] if sequence.pages else PADDING_SLOT for sequence in counts}
        rows = [(each.length + more, slots[each]) for each, count in counts.items() for more in range(count)]
        return to_device(rows, self.device)


class HybridRunner(ChatRunner):
    """A chat runner that also gives each job a slot of recurrent state."""

    sequence_type = HybridSequence
    network: HybridLanguageModel

    def admit(self, slot: ChatSequence) -> bool:
        if not self.network.slots.free or not super().admit(slot):
            return False
        self.network.slots.acquire(slot)
        return True

    def release(self, slot: ChatSequence) -> None:
        self.network.slots.release(slot)
        super().release(slot)
