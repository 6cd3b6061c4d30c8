"""A whole backbone of Llama's kind on the CPU kernels, with no call to torch between its layers."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gateway.engine.attention import AttentionMetadata
from gateway.engine.backbones import Multipliers, check_supported, mlp_linears, mlp_of
from gateway.engine.int8.attention import attend, store
from gateway.engine.int8.int4_product import Int4Linear
from gateway.engine.int8.product import Int8Linear
from gateway.engine.int8.rows import gated, rms_norm_rows, rotate
from gateway.engine.linear import fuse

Groups = list[tuple[np.ndarray, np.ndarray, np.ndarray]]
"""For each attention group: its tokens by row, its page table, and each row's past."""


class Int8Backbone:
    """A decoder's layers on the CPU's integer kernels.

    Takes the layers out of `model` one by one, so that no weight is held twice.
    """

    def __init__(self, model: Any, input_power: Mapping[nn.Module, Tensor]) -> None:
        """Weights get 4 bits if `input_power` has their layer, with the usual mean square of each of its inputs."""
        check_supported(model.config)
        self._layers = [_Layer(model.layers.pop(0), input_power) for _ in range(len(model.layers))]
        self._rotary = model.rotary_emb
        multipliers, (gain, epsilon) = Multipliers.of(model.config), _norm(model.norm)
        self._embedding_scale, self._norm = np.float32(multipliers.embedding), (gain * multipliers.logits, epsilon)

    def __call__(self, embeddings: Tensor, positions: Tensor, metadata: AttentionMetadata) -> Tensor:
        cos, sin = (each[0].numpy() for each in self._rotary(embeddings, positions[None]))
        hidden = embeddings.numpy() * self._embedding_scale
        slot_mapping, numbers = metadata.slot_mapping.numpy(), torch.arange(len(embeddings))
        groups = [
            (numbers[each.tokens].view(-1, each.count).numpy(), each.table.numpy(), each.past.numpy())
            for each in metadata.groups
        ]
        for layer, stored in zip(self._layers, metadata.pool.layers, strict=True):
            layer.add_to(hidden, cos, sin, stored.view(torch.uint16).numpy(), slot_mapping, groups)
        return torch.from_numpy(rms_norm_rows(hidden, *self._norm))


class _Layer:
    """One decoder layer, on NumPy arrays."""

    def __init__(self, stock: Any, input_power: Mapping[nn.Module, Tensor]) -> None:
        def product(*linears: nn.Linear, scale: float = 1) -> Callable[[np.ndarray], np.ndarray]:
            """The layers fused, scaled and quantised, as one function."""
            joined, power = fuse(*linears).float(), input_power.get(linears[0])
            for weight in joined.parameters() if scale != 1 else ():
                weight.mul_(scale)
            for each in linears:
                del each.weight
            return (Int8Linear(joined) if power is None else Int4Linear(joined, power)).apply_to

        attention, (gate_up, down) = stock.self_attn, mlp_linears(mlp_of(stock))
        branch = Multipliers.of(attention.config).branch
        self._heads, self._kv_heads = attention.config.num_attention_heads, attention.config.num_key_value_heads
        self._head_size, self._scale = attention.head_dim, attention.scaling
        self._attention_norm, self._mlp_norm = _norm(stock.input_layernorm), _norm(stock.post_attention_layernorm)
        self._head_norms = [_norm(attention.q_norm), _norm(attention.k_norm)] if hasattr(attention, "q_norm") else []
        self._qkv, self._gate_up = product(attention.q_proj, attention.k_proj, attention.v_proj), product(*gate_up)
        self._out, self._down = product(attention.o_proj, scale=branch), product(down, scale=branch)

    def add_to(
        self,
        hidden: np.ndarray,
        cos: np.ndarray,
        sin: np.ndarray,
        stored: np.ndarray,
        slot_mapping: np.ndarray,
        groups: Groups,
    ) -> None:
        """Runs the layer's attention and MLP, and adds both to `hidden` in place."""
        heads, rotated, size = self._heads, self._heads + self._kv_heads, self._head_size
        qkv = self._qkv(rms_norm_rows(hidden, *self._attention_norm)).reshape(len(hidden), -1, size)
        for part, norm in zip((qkv[:, :heads], qkv[:, heads:rotated]), self._head_norms, strict=False):
            part[:] = rms_norm_rows(part.copy().reshape(-1, size), *norm).reshape(part.shape)
        rotate(qkv, rotated, cos, sin)
        store(qkv[:, heads:], stored, slot_mapping)
        mixed = np.empty((len(hidden), heads, size), np.float32)
        for group in groups:
            attend(qkv, self._scale, stored, *group, mixed)
        hidden += self._out(mixed.reshape(len(hidden), -1))
        hidden += self._down(gated(self._gate_up(rms_norm_rows(hidden, *self._mlp_norm))))


def _norm(stock: Any) -> tuple[np.ndarray, float]:
    """An RMS norm's weights and epsilon."""
    return stock.weight.detach().float().numpy().copy(), stock.variance_epsilon
