"""Runs the layers of a transformers decoder (the model without its head) on the KV pool."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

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
    rope = config.rope_parameters
    for rope_type in [each["rope_type"] for each in ([rope] if "rope_type" in rope else rope.values())]:
        if "dynamic" in rope_type or rope_type == "longrope":
            raise SetupError(
                f"The model's rope type, {rope_type!r}, changes with a text's length, which is not supported."
            )


def sliding_windows(config: Any) -> list[int | None]:
    """Each layer's sliding window, or None for one that sees the whole context."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]


class Multipliers(NamedTuple):
    """The constants by which Granite scales its embeddings, each branch's output and its logits. 1 in other models."""

    embedding: float
    branch: float
    logits: float

    @classmethod
    def of(cls, config: Any) -> "Multipliers":
        names = "embedding_multiplier", "residual_multiplier", "logits_scaling"
        embedding, branch, divisor = (getattr(config, name, 1) for name in names)
        return cls(embedding, branch, 1 / divisor)


def mlp_of(layer: Any) -> Any:
    return layer.shared_mlp if hasattr(layer, "shared_mlp") else layer.mlp


def mlp_linears(mlp: Any) -> tuple[list[Any], Any]:
    """The linear layers that make the gate and what it lets through, and the one after them."""
    if hasattr(mlp, "input_linear"):
        return [mlp.input_linear], mlp.output_linear
    return [mlp.gate_proj, mlp.up_proj], mlp.down_proj


def _scaled(hidden: Tensor, factor: float) -> Tensor:
    return hidden if factor == 1 else hidden * factor


def _ids(positions: Tensor) -> Tensor:
    """Position ids as transformers takes them: (batch, tokens), or (axes, batch, tokens) if they have several axes."""
    return positions.movedim(0, -1).unsqueeze(-2)


class DenseBackbone:
    """Llama and its like, with fused projections and a third of the calls, which dominate a small model's step.

    Takes the layers out of `model` one by one, and converts each to `dtype` if given, so that no weight is held twice.
    A layer's MLP may be a mixture of experts.
    """

    def __init__(self, model: Any, precision: Precision, dtype: torch.dtype | None = None) -> None:
        check_supported(model.config)
        self._layers = [_DenseLayer(model.layers.pop(0).to(dtype), precision) for _ in range(len(model.layers))]
        self._rotary = model.rotary_emb
        self._epsilon = model.norm.variance_epsilon
        self._windows, self._multipliers = sliding_windows(model.config), Multipliers.of(model.config)
        last_gain = _gain(model.norm.to(dtype)) * self._multipliers.logits
        self._gains = [*(layer.attention_gain for layer in self._layers), last_gain]

    def __call__(
        self,
        embeddings: Tensor,
        positions: Tensor,
        metadata: AttentionMetadata,
        visit: Callable[[int, Tensor, Tensor], None] | None = None,
    ) -> Tensor:
        """Runs the layers, and returns the normed hidden states.

        `visit` is given each layer's index, and two tensors whose sum is its output. It may change the second.
        """
        cos, signed_sin = _angles(self._rotary, embeddings, positions)
        hidden, scale = _scaled(embeddings, self._multipliers.embedding), self._multipliers.branch
        normed = rms_norm(hidden, self._gains[0], self._epsilon)
        views = {window: metadata.within(window) for window in set(self._windows)}
        for index, layer in enumerate(self._layers):
            attended = _scaled(layer.attend(normed, cos, signed_sin, views[self._windows[index]]), scale)
            hidden, normed = add_and_norm(hidden, attended, layer.mlp_gain, self._epsilon)
            branch = _scaled(layer.mlp(normed), scale)
            if visit:
                visit(index, hidden, branch)
            hidden, normed = add_and_norm(hidden, branch, self._gains[index + 1], self._epsilon)
        return normed


class GemmaBackbone:
    """Gemma 3, which also norms each branch's output, and turns its sliding layers' heads at another rate."""

    def __init__(self, model: Any, precision: Precision, dtype: torch.dtype) -> None:
        check_supported(model.config)
        self._epsilon, self._embedding_scale = model.config.rms_norm_eps, model.config.hidden_size**0.5
        self._kinds, self._windows = model.config.layer_types, sliding_windows(model.config)
        self._rotaries = {kind: partial(model.rotary_emb, layer_type=kind) for kind in self._kinds}
        self._last_gain = _gain(model.norm.to(dtype))
        self._layers = []
        while model.layers:
            stock = model.layers.pop(0).to(dtype)
            gains = _gain(stock.pre_feedforward_layernorm), _gain(stock.post_feedforward_layernorm)
            self._layers.append((_DenseLayer(stock, precision), *gains))

    def __call__(self, embeddings: Tensor, positions: Tensor, metadata: AttentionMetadata) -> Tensor:
        angles = {kind: _angles(rotary, embeddings, positions) for kind, rotary in self._rotaries.items()}
        views = {window: metadata.within(window) for window in set(self._windows)}
        hidden, epsilon = embeddings * self._embedding_scale, self._epsilon
        for (layer, before_mlp, after_mlp), kind, window in zip(self._layers, self._kinds, self._windows, strict=True):
            attended = layer.attend(rms_norm(hidden, layer.attention_gain, epsilon), *angles[kind], views[window])
            # The norm that comes before the MLP in a Llama is here the one after attention.
            hidden, normed = add_and_norm(hidden, rms_norm(attended, layer.mlp_gain, epsilon), before_mlp, epsilon)
            hidden = hidden + rms_norm(layer.mlp(normed), after_mlp, epsilon)
        return rms_norm(hidden, self._last_gain, epsilon)


@fused
def _angles(rotary: Any, embeddings: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """For rotary embedding: the cosines, and the sines with their first half negated."""
    cos, sin = (each[0, :, None] for each in rotary(embeddings, _ids(positions)))
    size = sin.shape[-1]
    return cos, torch.where(torch.arange(size, device=sin.device) < size // 2, -sin, sin)


def _gain(norm: Any) -> Tensor:
    """An RMS norm's weights. Gemma stores how far each is from 1."""
    return norm.weight.detach() + type(norm).__name__.startswith("Gemma")


def joined(precision: Precision, *linears: Any) -> Callable[[Tensor], Tensor]:
    """Fuses linear layers: their outputs side by side, from one product for each run whose weights are stored alike."""
    runs = groupby(linears, lambda each: isinstance(each, QuantizedLinear) and (each.weight.bits, each.weight.group))
    products = [(fuse_quantized(*run) if scheme else compact(fuse(*run), precision)).forward for scheme, run in runs]
    if len(products) == 1:
        return products[0]
    return lambda inputs: torch.cat([product(inputs) for product in products], -1)


def fused_mlp(stock: Any, precision: Precision) -> Callable[[Tensor], Tensor]:
    """A transformers MLP or mixture of experts as a function, with its gate and up projections fused."""
    if hasattr(stock, "shared_expert"):
        experts, shared, share = (
            Experts(stock),
            fused_mlp(stock.shared_expert, precision),
            stock.shared_expert_gate.forward,
        )
        return lambda hidden: experts(hidden).addcmul_(shared(hidden), share(hidden).sigmoid_())
    if hasattr(stock, "experts"):
        return Experts(stock)
    inputs, output = mlp_linears(stock)
    gate_up, down = joined(precision, *inputs), joined(precision, output)
    act_fn = getattr(stock, "act_fn", None) or stock.activation
    activation = act_fn.forward
    if type(act_fn).__name__.startswith("SiLU"):
        return lambda hidden: down(swiglu(gate_up(hidden)))

    def gated(hidden: Tensor) -> Tensor:
        gate, up = gate_up(hidden).chunk(2, 1)
        return down(activation(gate).mul_(up))

    return gated


class _DenseLayer:
    """One decoder layer's attention and MLP, with fused projections."""

    def __init__(self, stock: Any, precision: Precision) -> None:
        attention = stock.self_attn
        self._index, self._head_size, self._scale = attention.layer_idx, attention.head_dim, attention.scaling
        heads, kv_heads = attention.config.num_attention_heads, attention.config.num_key_value_heads
        self.attention_gain, self.mlp_gain = _gain(stock.input_layernorm), _gain(stock.post_attention_layernorm)
        self._heads, self._epsilon = heads, attention.config.rms_norm_eps
        self._is_value = torch.arange(heads + 2 * kv_heads, device=self.mlp_gain.device)[:, None] >= heads + kv_heads
        self._head_gains = None
        if hasattr(attention, "q_norm"):
            self._head_gains = torch.stack([_gain(attention.q_norm)] * heads + [_gain(attention.k_norm)] * 2 * kv_heads)
        self._qkv = joined(precision, attention.q_proj, attention.k_proj, attention.v_proj)
        self._out = joined(precision, attention.o_proj)
        self.mlp = fused_mlp(mlp_of(stock), precision)

    def attend(self, normed: Tensor, cos: Tensor, signed_sin: Tensor, metadata: AttentionMetadata) -> Tensor:
        qkv = self._qkv(normed).view(len(normed), -1, self._head_size)
        qkv = norm_and_rotate(qkv, self._head_gains, self._epsilon, cos, signed_sin, self._is_value)
        queries, keys_values = qkv.tensor_split([self._heads], 1)
        return self._out(metadata.attend(self._index, queries, keys_values, self._scale).flatten(1))
