"""The language model: a temporal transformer from frame to frame, and a depformer across one frame's codes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention

from gateway.engine.attention import AttentionMetadata
from gateway.engine.fusion import fused
from gateway.engine.layers import swiglu
from gateway.engine.noise import uniform
from gateway.engine.quantization import QuantizedWeight
from gateway.models.personaplex.config import CODEBOOKS, STREAMS, Sizes

_NORM_EPSILON = 1e-8
_ROPE_BASE = 10_000.0
_TEXT_TOP_K, _AUDIO_TOP_K = 25, 250


class _Layer:
    """A transformer layer, in two halves around its attention.

    Adds to the hidden state in place. The depformer has one for each step, made of that step's weights.
    """

    def __init__(self, weights: Any, step: int | None = None) -> None:
        self._norm1, self._norm2 = weights.norm1.alpha.flatten(), weights.norm2.alpha.flatten()
        self._qkv, self._out, gate = weights.in_proj.weight, weights.out_proj.weight, weights.gating
        if step is not None:
            # Copies, so that the blocks of the steps that are never run can be freed.
            self._qkv, self._out = (each.chunk(len(gate))[step].clone() for each in (self._qkv, self._out))
            gate = gate[step]
        self._gate_in, self._gate_out = gate.linear_in.weight, gate.linear_out.weight

    def project(self, hidden: Tensor) -> Tensor:
        """The queries, keys and values, side by side."""
        return _product(_norm(hidden, self._norm1), self._qkv)

    def finish(self, hidden: Tensor, mixed: Tensor) -> None:
        """Adds the attention's output `mixed`, projected, and then the MLP's to `hidden` in place."""
        _add_product(hidden, mixed.flatten(1), self._out)
        _add_product(hidden, swiglu(_product(_norm(hidden, self._norm2), self._gate_in)), self._gate_out)


def _product(inputs: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
    return linear(inputs, weight) if isinstance(weight, Tensor) else weight.multiply(inputs)


def _add_product(hidden: Tensor, inputs: Tensor, weight: Tensor | QuantizedWeight) -> None:
    if isinstance(weight, Tensor):
        hidden.addmm_(inputs, weight.T)
    else:
        hidden.add_(weight.multiply(inputs))


def _norm(hidden: Tensor, alpha: Tensor) -> Tensor:
    return torch.rms_norm(hidden, alpha.shape, alpha, _NORM_EPSILON)


class Temporal:
    """The temporal transformer, which runs from frame to frame, as a backbone for the engine's decoder."""

    def __init__(self, weights: Any, sizes: Sizes) -> None:
        self._heads, self._head_size = sizes.temporal.heads, sizes.temporal.head_size
        self._layers = [_Layer(layer) for layer in weights.transformer.layers]
        self._norm = weights.out_norm.alpha.flatten()
        tables = [weights.text_emb.weight, *(each.weight for each in weights.emb)]
        self._table = torch.cat(tables)
        device = self._table.device
        self._offsets = torch.tensor(np.cumsum([0, *map(len, tables)])[:STREAMS], device=device)
        pairs = torch.arange(0, self._head_size, 2, dtype=torch.float64, device=device)
        self._frequencies = _ROPE_BASE ** -(pairs / self._head_size)

    def embed(self, columns: Tensor) -> Tensor:
        """The sum of the embeddings of each column's text id and codes."""
        return self._table[columns + self._offsets].sum(1)

    def __call__(self, embeddings: Tensor, positions: Tensor, metadata: AttentionMetadata) -> Tensor:
        heads, hidden, rotations = self._heads, embeddings.clone(), self.rotations(positions)
        for index, layer in enumerate(self._layers):
            qkv = layer.project(hidden).view(-1, 3 * heads, self._head_size)
            rotate(qkv[:, : 2 * heads], rotations)
            layer.finish(hidden, metadata.attend(index, qkv[:, :heads], qkv[:, heads:], self._head_size**-0.5))
        return _norm(hidden, self._norm)

    def rotations(self, positions: Tensor) -> Tensor:
        """The rotary embedding of each position, as complex numbers."""
        # In float64, since positions go on rising for as long as a call lasts.
        angles = positions[:, None, None] * self._frequencies
        return torch.complex(angles.cos().float(), angles.sin().float())


def rotate(vectors: Tensor, rotations: Tensor) -> None:
    """Applies rotary embedding in place. Adjacent pairs of (tokens, heads, head size) turn together."""
    turned = torch.view_as_complex(vectors.float().unflatten(2, (-1, 2))) * rotations
    vectors.copy_(torch.view_as_real(turned).flatten(2))


class Depformer:
    """The depth transformer, which samples one frame's text id and then its codes.

    Runs only the steps for the agent's codes. Those for the caller's would be overwritten by what is heard.
    """

    def __init__(self, weights: Any, sizes: Sizes) -> None:
        self._sizes = sizes
        self._text_head = weights.text_linear.weight
        self._inputs = torch.cat([each.weight for each in weights.depformer_in[:CODEBOOKS]])
        self._tables = [each.weight for each in [weights.depformer_text_emb, *weights.depformer_emb][:CODEBOOKS]]
        self._layers = [[_Layer(layer, step) for layer in weights.depformer.layers] for step in range(CODEBOOKS)]
        self._heads = [each.weight for each in weights.linears[:CODEBOOKS]]

    def __call__(self, context: Tensor, seeds: Tensor, frames: Tensor, temperatures: Tensor) -> Tensor:
        """Each row's text id and codes, from the temporal transformer's output. `temperatures` is text, then audio."""
        sizes, stack, rows = self._sizes, self._sizes.depth, len(context)
        # Adding Gumbel noise and taking the best is sampling. It is all drawn at once, to save kernel launches.
        counts = [sizes.text_vocabulary, CODEBOOKS * sizes.codebook_size]
        noises = uniform(seeds, 0, frames, sum(counts)).log_().neg_().log_().neg_().split(counts, 1)
        text_noise, audio_noise = noises[0] * temperatures[:, :1], noises[1] * temperatures[:, 1:]
        chosen = [pick(linear(context, self._text_head), text_noise, _TEXT_TOP_K)]
        cache = context.new_empty(stack.layers, 2, rows, stack.heads, CODEBOOKS, stack.head_size)
        inputs = linear(context, self._inputs).chunk(CODEBOOKS, 1)
        for step, noise in enumerate(audio_noise.chunk(CODEBOOKS, 1)):
            hidden = self._tables[step][chosen[-1]].add_(inputs[step])
            for layer, past in zip(self._layers[step], cache, strict=True):
                qkv = layer.project(hidden).view(rows, 3, stack.heads, -1).transpose(0, 1)
                past[:, :, :, step] = qkv[1:]
                keys, values = past[:, :, :, : step + 1]
                layer.finish(hidden, scaled_dot_product_attention(qkv[0, :, :, None], keys, values))
            chosen.append(pick(linear(hidden, self._heads[step]), noise, _AUDIO_TOP_K))
        return torch.stack(chosen, 1)


def pick(logits: Tensor, noise: Tensor, top_k: int) -> Tensor:
    """Samples from each row's `top_k` best logits, by adding Gumbel `noise` and taking the largest."""
    return _best_with_noise(*logits.topk(min(top_k, logits.shape[1]), sorted=False), noise)


@fused
def _best_with_noise(scores: Tensor, ids: Tensor, noise: Tensor) -> Tensor:
    return ids.gather(1, (scores + noise.gather(1, ids)).argmax(1, keepdim=True))[:, 0]
