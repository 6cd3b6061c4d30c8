"""Runs the layers of a transformers decoder (the model without its head) on the KV pool."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from gateway.engine.attention import AttentionMetadata
from gateway.engine.experts import Experts
from gateway.engine.fusion import fused
from gateway.engine.layers import add_and_norm, norm_and_rotate, rms_norm, swiglu
from gateway.engine.linear import Precision, compact, fuse, fuse_quantized
from gateway.engine.quantization import QuantizedLinear
from gateway.errors import SetupError


def check_supported(config: Any) -> None:
    """Refuses a text configuration whose attention the pool would get wrong without a sign."""
    layer_types = getattr(config, "layer_types", None)
    if "sliding_attention" in layer_types if layer_types else getattr(config, "sliding_window", None):
        raise SetupError("The model uses sliding-window attention, which is not supported.")
    rope_type = config.rope_parameters["rope_type"]
    if "dynamic" in rope_type or rope_type == "longrope":
        raise SetupError(f"The model's rope type, {rope_type!r}, changes with a text's length, which is not supported.")


def _ids(positions: Tensor) -> Tensor:
    """As transformers takes them: (batch, tokens), or (axes, batch, tokens) if they have several axes."""
    return positions.movedim(0, -1).unsqueeze(-2)


class DenseBackbone:
    """Llama, Qwen2 and Qwen3 with fused projections and a third of the calls, which dominate a small model's step.

    Takes the layers out of `model` one by one, and converts each to `dtype` if given, so that no weight is held twice.
    A layer's MLP may be a mixture of experts.
    """

    def __init__(self, model: Any, precision: Precision, dtype: torch.dtype | None = None) -> None:
        check_supported(model.config)
        self._layers = [_DenseLayer(model.layers.pop(0).to(dtype), precision) for _ in range(len(model.layers))]
        self._rotary = model.rotary_emb
        self._epsilon = model.norm.variance_epsilon
        self._gains = [*(layer.attention_gain for layer in self._layers), _gain(model.norm.to(dtype))]

    def __call__(
        self,
        embeddings: Tensor,
        positions: Tensor,
        metadata: AttentionMetadata,
        visit: Callable[[int, Tensor, Tensor], None] | None = None,
    ) -> Tensor:
        """`visit` is given each layer's index, and two tensors whose sum is its output. It may change the second."""
        cos, signed_sin = _angles(self._rotary, embeddings, positions)
        hidden, normed = embeddings, rms_norm(embeddings, self._gains[0], self._epsilon)
        for index, layer in enumerate(self._layers):
            attended = layer.attend(normed, cos, signed_sin, metadata)
            hidden, normed = add_and_norm(hidden, attended, layer.mlp_gain, self._epsilon)
            branch = layer.mlp(normed)
            if visit:
                visit(index, hidden, branch)
            hidden, normed = add_and_norm(hidden, branch, self._gains[index + 1], self._epsilon)
        return normed


@fused
def _angles(rotary: Any, embeddings: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The cosines, and the sines with their first half negated."""
    cos, sin = (each[0, :, None] for each in rotary(embeddings, _ids(positions)))
    size = sin.shape[-1]
    return cos, torch.where(torch.arange(size, device=sin.device) < size // 2, -sin, sin)


def _gain(norm: Any) -> Tensor:
    return norm.weight.detach().clone()


def joined(precision: Precision, *linears: Any) -> Callable[[Tensor], Tensor]:
    """Their outputs side by side, from one product for each run of layers whose weights are stored alike."""
    runs = groupby(linears, lambda each: isinstance(each, QuantizedLinear) and (each.weight.bits, each.weight.group))
    products = [(fuse_quantized(*run) if scheme else compact(fuse(*run), precision)).forward for scheme, run in runs]
    if len(products) == 1:
        return products[0]
    return lambda inputs: torch.cat([product(inputs) for product in products], -1)


def fused_mlp(stock: Any, precision: Precision) -> Callable[[Tensor], Tensor]:
    if hasattr(stock, "shared_expert"):
        experts, shared, share = (
            Experts(stock),
            fused_mlp(stock.shared_expert, precision),
            stock.shared_expert_gate.forward,
        )
        return lambda hidden: experts(hidden).addcmul_(shared(hidden), share(hidden).sigmoid_())
    if hasattr(stock, "experts"):
        return Experts(stock)
    gate_up, down = joined(precision, stock.gate_proj, stock.up_proj), joined(precision, stock.down_proj)
    activation = stock.act_fn.forward
    if type(stock.act_fn).__name__.startswith("SiLU"):
        return lambda hidden: down(swiglu(gate_up(hidden)))

    def gated(hidden: Tensor) -> Tensor:
        gate, up = gate_up(hidden).chunk(2, 1)
        return down(activation(gate).mul_(up))

    return gated


class _DenseLayer:
    def __init__(self, stock: Any, precision: Precision) -> None:
        attention = stock.self_attn
        self._index, self._head_size, self._scale = attention.layer_idx, attention.head_dim, attention.scaling
        heads, kv_heads = attention.config.num_attention_heads, attention.config.num_key_value_heads
        self.attention_gain, self.mlp_gain = _gain(stock.input_layernorm), _gain(stock.post_attention_layernorm)
        self._heads, self._epsilon = heads, stock.input_layernorm.variance_epsilon
        self._is_value = torch.arange(heads + 2 * kv_heads, device=self.mlp_gain.device)[:, None] >= heads + kv_heads
        self._head_gains = None
        if hasattr(attention, "q_norm"):
            self._head_gains = torch.stack([_gain(attention.q_norm)] * heads + [_gain(attention.k_norm)] * 2 * kv_heads)
        self._qkv = joined(precision, attention.q_proj, attention.k_proj, attention.v_proj)
        self._out = joined(precision, attention.o_proj)
        self.mlp = fused_mlp(stock.mlp, precision)

    def attend(self, normed: Tensor, cos: Tensor, signed_sin: Tensor, metadata: AttentionMetadata) -> Tensor:
        qkv = self._qkv(normed).view(len(normed), -1, self._head_size)
        qkv = norm_and_rotate(qkv, self._head_gains, self._epsilon, cos, signed_sin, self._is_value)
        queries, keys_values = qkv.tensor_split([self._heads], 1)
        return self._out(metadata.attend(self._index, queries, keys_values, self._scale).flatten(1))
