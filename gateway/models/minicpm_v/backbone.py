"""Qwen3.5's layers, with fused projections. Most are recurrent, and every fourth attends to the KV pool."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus
from transformers.models.qwen3_5.modeling_qwen3_5 import apply_rotary_pos_emb

from gateway.engine.attention import AttentionMetadata
from gateway.engine.backbones import check_supported, fused_mlp, joined
from gateway.engine.fusion import fused
from gateway.engine.layers import add_and_norm, rms_norm
from gateway.engine.linear import Precision
from gateway.engine.recurrent import RecurrentMetadata, RecurrentState


class HybridBackbone:
    """Qwen3.5's decoder, which mixes delta-net and attention layers.

    Takes the layers out of `model` one by one, and converts each to `dtype`, so that no weight is held twice.
    """

    def __init__(self, model: Any, precision: Precision, dtype: torch.dtype) -> None:
        check_supported(model.config)
        kinds = model.config.layer_types
        self._layers = [
            _Layer(model.layers.pop(0).to(dtype), kinds[:index].count(kind), precision)
            for index, kind in enumerate(kinds)
        ]
        self._rotary = model.rotary_emb
        self._epsilon = model.norm.eps
        self._gains = [*(layer.mixer_gain for layer in self._layers), _gain(model.norm.to(dtype))]

    def __call__(
        self, state: RecurrentState, embeddings: Tensor, positions: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        """Runs the layers. Each row of `positions` is a token's index in its job, then the job's slot in `state`."""
        indexes, slots = positions.T.contiguous()
        cos, sin = (each[0] for each in self._rotary(embeddings, indexes[None]))
        recurrent = RecurrentMetadata(state, metadata, slots)
        hidden, normed = embeddings, rms_norm(embeddings, self._gains[0], self._epsilon)
        for layer, next_gain in zip(self._layers, self._gains[1:], strict=True):
            mixer = layer.mixer
            mixed = mixer(normed, recurrent) if isinstance(mixer, _DeltaNet) else mixer(normed, cos, sin, metadata)
            hidden, normed = add_and_norm(hidden, mixed, layer.mlp_gain, self._epsilon)
            hidden, normed = add_and_norm(hidden, layer.mlp(normed), next_gain, self._epsilon)
        return normed


def _gain(norm: Any) -> Tensor:
    """An RMS norm's weights. The checkpoint stores each gain less 1."""
    return 1 + norm.weight


class _Layer:
    """One decoder layer's parts: delta-net or attention, the MLP, and their norms' weights."""

    def __init__(self, stock: Any, index: int, precision: Precision) -> None:
        """`index` counts the earlier layers of the same kind."""
        self.mixer_gain = _gain(stock.input_layernorm)
        self.mixer = (
            _DeltaNet(stock.linear_attn, index, precision)
            if hasattr(stock, "linear_attn")
            else _GatedAttention(stock.self_attn, index, precision)
        )
        self.mlp_gain = _gain(stock.post_attention_layernorm)
        self.mlp = fused_mlp(stock.mlp, precision)


class _DeltaNet:
    """A gated delta-net layer: linear attention with a state of fixed size."""

    def __init__(self, stock: Any, index: int, precision: Precision) -> None:
        self._index = index
        inputs = stock.in_proj_qkv, stock.in_proj_z, stock.in_proj_a, stock.in_proj_b
        self._in, self._widths = joined(precision, *inputs), [each.out_features for each in inputs]
        self._taps = stock.conv1d.weight[:, 0].T.float().contiguous()
        self._decay_scale = -stock.A_log.float().exp()
        self._decay_bias, self._gain = (
            each.to(torch.float32, copy=True) for each in (stock.dt_bias, stock.norm.weight)
        )
        self._epsilon = stock.norm.variance_epsilon
        self._out = joined(precision, stock.out_proj)

    def __call__(self, hidden: Tensor, recurrent: RecurrentMetadata) -> Tensor:
        inputs, gate, decay, rate = self._in(hidden).split_with_sizes(self._widths, 1)
        log_decay, rate = _decay_and_rate(decay, self._decay_scale, self._decay_bias, rate)
        mixed = recurrent.advance(self._index, inputs.float(), self._taps, log_decay, rate)
        return self._out(_norm_and_gate(mixed, self._gain, self._epsilon, gate))


@fused
def _decay_and_rate(decay: Tensor, scale: Tensor, bias: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
    """The delta rule's two gates: the log of how much state is kept, and how much is rewritten."""
    return scale * softplus(decay.float() + bias), rate.float().sigmoid()


@fused
def _norm_and_gate(mixed: Tensor, gain: Tensor, epsilon: float, gate: Tensor) -> Tensor:
    return (rms_norm(mixed, gain, epsilon) * silu(gate.float().view_as(mixed))).to(gate.dtype).flatten(1)


class _GatedAttention:
    """Attention over the KV pool, with a sigmoid gate on each head's output."""

    def __init__(self, stock: Any, index: int, precision: Precision) -> None:
        self._index, self._head_size, self._scale = index, stock.head_dim, stock.scaling
        inputs = stock.q_proj, stock.k_proj, stock.v_proj
        self._in, self._heads = joined(precision, *inputs), [each.out_features // stock.head_dim for each in inputs]
        self._norms = _gain(stock.q_norm), _gain(stock.k_norm), stock.q_norm.eps
        self._out = joined(precision, stock.o_proj)

    def __call__(self, hidden: Tensor, cos: Tensor, sin: Tensor, metadata: AttentionMetadata) -> Tensor:
        paired, keys, values = self._in(hidden).unflatten(1, (-1, self._head_size)).split_with_sizes(self._heads, 1)
        queries, gates = paired[:, 0::2], paired[:, 1::2]
        queries, keys = _norm_and_rotate(queries, keys, cos, sin, *self._norms)
        mixed = metadata.attend(self._index, queries, torch.cat([keys, values], 1), self._scale)
        return self._out((mixed * gates.sigmoid()).flatten(1))


@fused
def _norm_and_rotate(
    queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor, query_gain: Tensor, key_gain: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    return apply_rotary_pos_emb(rms_norm(queries, query_gain, epsilon), rms_norm(keys, key_gain, epsilon), cos, sin)
