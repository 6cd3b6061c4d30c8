"""Gated delta-net over many rows at once. In place of keys and values, each row has a state of fixed size in a slot.

A step's tokens lie end to end, and state must not flow from one row into the next. So they are dealt out into
rectangles, a line for each row, whose padding leaves the state as it was.
"""

import inspect
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu
from transformers.models.qwen3_5.modeling_qwen3_5 import l2norm, torch_chunk_gated_delta_rule

from gateway.engine.attention import AttentionGroup, AttentionMetadata
from gateway.engine.fusion import fused

_CHUNK_TOKENS = 64


def _undecorated(function: Any) -> Any:
    """The plain torch function inside transformers' wrappers for it."""
    if isinstance(function, torch.nn.Module):  # Where the package `kernels` is installed.
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


# Without the wrapper that warns, or swaps in flash-linear-attention, whose kernels are made for 16-bit inputs.
_delta_rule = _undecorated(torch_chunk_gated_delta_rule)


class RecurrentState:
    """For each layer and slot, the convolution's last inputs and a matrix per head. Slot 0 is for padding rows."""

    def __init__(self, config: Any, slots: int, device: torch.device) -> None:
        """From a transformers text configuration."""
        heads, key_size = config.linear_num_value_heads, config.linear_key_head_dim
        channels = 2 * config.linear_num_key_heads * key_size + heads * config.linear_value_head_dim
        every = config.layer_types.count("linear_attention"), 1 + slots
        tails = torch.Size([*every, config.linear_conv_kernel_dim - 1, channels])
        matrices = torch.Size([*every, heads, key_size, config.linear_value_head_dim])
        self.tails, self.matrices = (torch.zeros(shape, device=device) for shape in (tails, matrices))

    def clear(self, slot: int) -> None:
        self.tails[:, slot].zero_()
        self.matrices[:, slot].zero_()


@dataclass
class _PaddedRows:
    """Rows of a step padded to one length: their tokens' indexes, their slots, and which tokens are real."""

    tokens: Tensor
    """(rows, width): indexes into the step's tokens, padded on the right with -1."""
    slots: Tensor
    real: Tensor
    tail: Tensor
    """(rows, tail length, 1): where each row's new tail lies, within its old tail followed by its tokens."""

    @classmethod
    def of(cls, groups: list[AttentionGroup], slots: Tensor, tail_length: int) -> "_PaddedRows":
        indexes, width = torch.arange(len(slots), device=slots.device), max(group.count for group in groups)
        lines = [pad(indexes[each.tokens].view(-1, each.count), (0, width - each.count), value=-1) for each in groups]
        tokens = torch.cat(lines)
        real = (tokens >= 0)[..., None]
        tail = real.sum(1, keepdim=True) + torch.arange(tail_length, device=slots.device)[:, None]
        return cls(tokens, slots[tokens[:, 0]], real, tail)


class RecurrentMetadata:
    """For one step, which tokens advance which slot. `slots` has one entry for each token."""

    def __init__(self, state: RecurrentState, metadata: AttentionMetadata, slots: Tensor) -> None:
        self._state = state
        self._slots = slots
        # Rows of about the same length go together, so that padding at most doubles the work.
        alike: dict[int, list[AttentionGroup]] = defaultdict(list)
        for group in metadata.groups:
            chunks = (group.count - 1) // _CHUNK_TOKENS
            alike[0 if group.count == 1 else 1 + chunks.bit_length()].append(group)
        self._only_decodes = list(alike) == [0]
        tail_length = state.tails.shape[2]
        self._rectangles = [
            _PaddedRows.of(each, slots, tail_length) for each in alike.values() if not self._only_decodes
        ]

    def advance(self, layer: int, inputs: Tensor, taps: Tensor, log_decay: Tensor, rate: Tensor) -> Tensor:
        """Runs one delta-net layer on the step's tokens, and updates each row's state.

        Returns (tokens, heads, value size). All is float32.

        `inputs` (tokens, channels) are queries, keys and values before their convolution with `taps` (kernel,
        channels). `log_decay` and `rate` (tokens, heads) say how much of the state fades, and how much is rewritten.
        """
        if self._only_decodes:
            return self._one_token(layer, self._slots, inputs, taps, log_decay, rate)
        # The extra row, at index -1, takes the padding's results.
        outputs = inputs.new_empty(len(inputs) + 1, rate.shape[1], self._state.matrices.shape[-1])
        for each in self._rectangles:
            if each.tokens.shape[1] == 1:
                at = each.tokens[:, 0]
                outputs[at] = self._one_token(layer, each.slots, inputs[at], taps, log_decay[at], rate[at])
            else:
                at = each.tokens
                outputs[at] = self._chunks(
                    layer, each, inputs[at], taps, log_decay[at] * each.real, rate[at] * each.real
                )
        return outputs[:-1]

    def _one_token(
        self, layer: int, slots: Tensor, inputs: Tensor, taps: Tensor, log_decay: Tensor, rate: Tensor
    ) -> Tensor:
        """The recurrent update for rows that each have one token."""
        tails, matrices = self._state.tails[layer], self._state.matrices[layer]
        window = torch.cat([tails.index_select(0, slots), inputs[:, None]], 1)
        tails.index_copy_(0, slots, window[:, 1:])
        outputs, after = _delta_step(window, taps, matrices, slots, log_decay, rate)
        matrices.index_copy_(0, slots, after)
        return outputs

    def _chunks(
        self, layer: int, rows: _PaddedRows, inputs: Tensor, taps: Tensor, log_decay: Tensor, rate: Tensor
    ) -> Tensor:
        """The chunked update for rows that have several tokens."""
        tails, matrices = self._state.tails[layer], self._state.matrices[layer]
        window = torch.cat([tails.index_select(0, rows.slots), inputs], 1)
        tails.index_copy_(0, rows.slots, window.take_along_dim(rows.tail, 1))
        convolved = torch.zeros_like(inputs)
        for shift, tap in enumerate(taps):
            convolved.addcmul_(window.narrow(1, shift, inputs.shape[1]), tap)
        before = matrices.index_select(0, rows.slots)
        outputs, after = _delta_rule(
            *_heads(convolved, matrices), g=log_decay, beta=rate, initial_state=before, output_final_state=True
        )
        matrices.index_copy_(0, rows.slots, after)
        return outputs


@fused
def _delta_step(
    window: Tensor, taps: Tensor, matrices: Tensor, slots: Tensor, log_decay: Tensor, rate: Tensor
) -> tuple[Tensor, Tensor]:
    """One token's outputs, and the matrices after it."""
    queries, keys, values = (each[:, :, None] for each in _heads((window * taps).sum(1), matrices))
    matrix = matrices.index_select(0, slots).mul_(log_decay.exp()[..., None, None])
    matrix.addcmul_(keys.mT, (values - keys @ matrix) * rate[..., None, None])
    return (queries @ matrix)[:, :, 0] * keys.shape[-1] ** -0.5, matrix


def _heads(convolved: Tensor, matrices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Splits the convolution's output into heads.

    Queries and keys of length 1, and values. Each is (..., heads, size).
    """
    heads, key_size, value_size = matrices.shape[1:]
    activated, value_width = silu(convolved), heads * value_size
    queries_keys = l2norm(activated[..., :-value_width].unflatten(-1, (2, -1, key_size)))
    if (sharing := heads // queries_keys.shape[-2]) > 1:
        queries_keys = queries_keys.repeat_interleave(sharing, -2)
    queries, keys = queries_keys.unbind(-3)
    return queries, keys, activated[..., -value_width:].unflatten(-1, (heads, value_size))
