"""A chat model in which each job has a slot of recurrent state as well as its pages."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from gateway.engine.devices import upload
from gateway.engine.linear import compute_dtype
from gateway.engine.pages import KVShape
from gateway.engine.recurrent import RecurrentState
from gateway.models.minicpm_v.backbone import HybridBackbone
from gateway.runners.chat.language_model import Counts, LanguageModel, take_ends
from gateway.runners.chat.options import ChatLimits, ChatOptions
from gateway.runners.chat.runner import ChatRunner
from gateway.runners.chat.sequence import ChatSequence


class HybridSequence(ChatSequence):
    def next_shareable_key(self) -> None:
        """Another job's pages are of no use without the recurrent state at their end, which is not kept."""


class HybridLanguageModel(LanguageModel):
    def __init__(self, model: Any, head: nn.Linear, options: ChatOptions) -> None:
        """Takes apart the backbone of a Qwen3.5, which may still be in its checkpoint's type."""
        config, device = model.config, head.weight.device
        dtype = compute_dtype(device, options.precision)
        backbone = HybridBackbone(model, options.precision, dtype)
        embedding, project = take_ends(model, head, options.precision)
        shape = replace(KVShape.of(config, dtype), layers=config.layer_types.count("full_attention"))
        limits = ChatLimits.choose(options, shape, config.max_position_embeddings, device)
        self.state = RecurrentState(config, limits.max_jobs, device)
        self.slots: dict[ChatSequence, int] = {}
        super().__init__(embedding, partial(backbone, self.state), project, shape, limits)

    def hidden(self, counts: Counts) -> Tensor:
        for sequence in counts:
            if not sequence.length:  # It is new, or was preempted and starts again.
                self.state.clear(self.slots[sequence])
        return super().hidden(counts)

    def positions(self, counts: Counts) -> Tensor:
        # The example for a capture has no slot.
        rows = [
            (sequence.length + more, self.slots.get(sequence, 0))
            for sequence, count in counts.items()
            for more in range(count)
        ]
        return upload(rows, self.device)


class HybridRunner(ChatRunner):
    sequence_type = HybridSequence
    network: HybridLanguageModel

    def admit(self, slot: ChatSequence) -> bool:
        free = self.network.state.free_slots
        if not free or not super().admit(slot):
            return False
        self.network.slots[slot] = free.pop()
        return True

    def release(self, slot: ChatSequence) -> None:
        self.network.state.free_slots.append(self.network.slots.pop(slot))
        super().release(slot)
