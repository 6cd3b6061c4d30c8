"""Runs the layers of a transformers decoder (the model without its head) on the KV pool."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from gateway.engine.attention import AttentionMetadata
from gateway.engine.experts import Experts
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
        self._norm = _Norm(model.norm.to(dtype))

    def __call__(
        self,
        embeddings: Tensor,
        positions: Tensor,
        metadata: AttentionMetadata,
        visit: Callable[[int, Tensor], None] | None = None,
    ) -> Tensor:
        """`visit` is given each layer's index and output, which it may change in place."""
        cos, sin = (each[0, :, None] for each in self._rotary(embeddings, _ids(positions)))
        sin[..., : sin.shape[-1] // 2].neg_()
        hidden = embeddings.clone()
        for index, layer in enumerate(self._layers):
            layer.add_to(hidden, cos, sin, metadata)
            if visit:
                visit(index, hidden)
        return self._norm(hidden)


class _Norm:
    def __init__(self, stock: Any) -> None:
        self._weight = stock.weight.detach().clone()
        self._epsilon = stock.variance_epsilon
        # A CPU has no fused kernel, and dividing by the vector's length takes half as many calls as `rms_norm` makes.
        self._by_length = self._weight.is_cpu and self._weight.dtype == torch.float32
        self._gain = self._weight * len(self._weight) ** 0.5
        self._least_length = torch.tensor((self._epsilon * len(self._weight)) ** 0.5)

    def __call__(self, hidden: Tensor) -> Tensor:
        if self._by_length:
            return (hidden * self._gain).div_(torch.linalg.vector_norm(hidden, 2, -1, True).hypot_(self._least_length))
        return torch.rms_norm(hidden, self._weight.shape, self._weight, self._epsilon)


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

    def gated(hidden: Tensor) -> Tensor:
        gate, up = gate_up(hidden).chunk(2, 1)
        return down(activation(gate).mul_(up))

    return gated


class _DenseLayer:
    def __init__(self, stock: Any, precision: Precision) -> None:
        attention = stock.self_attn
        self._index, self._head_size, self._scale = attention.layer_idx, attention.head_dim, attention.scaling
        self._heads, self._kv_heads = attention.config.num_attention_heads, attention.config.num_key_value_heads
        self._attention_norm = _Norm(stock.input_layernorm)
        self._qkv = joined(precision, attention.q_proj, attention.k_proj, attention.v_proj)
        self._head_norms = [_Norm(attention.q_norm), _Norm(attention.k_norm)] if hasattr(attention, "q_norm") else []
        self._out = joined(precision, attention.o_proj)
        self._mlp_norm = _Norm(stock.post_attention_layernorm)
        self._mlp = fused_mlp(stock.mlp, precision)

    def add_to(self, hidden: Tensor, cos: Tensor, signed_sin: Tensor, metadata: AttentionMetadata) -> None:
        heads, kv_heads = self._heads, self._kv_heads
        qkv = self._qkv(self._attention_norm(hidden)).view(-1, heads + 2 * kv_heads, self._head_size)
        rotated = qkv.narrow(1, 0, heads + kv_heads)
        if self._head_norms:
            for part, norm in zip(rotated.split_with_sizes((heads, kv_heads), 1), self._head_norms, strict=True):
                part.copy_(norm(part))
        swapped = rotated.roll(self._head_size // 2, 2)
        rotated.mul_(cos).addcmul_(swapped, signed_sin)
        queries, keys_values = qkv.split_with_sizes((heads, 2 * kv_heads), 1)
        hidden.add_(self._out(metadata.attend(self._index, queries, keys_values, self._scale).flatten(1)))
        hidden.add_(self._mlp(self._mlp_norm(hidden)))
