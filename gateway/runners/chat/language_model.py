"""A chat model's tensors: from the pending tokens of some jobs to the logits of their next."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gateway.config.catalogue import FAMILY_OF_MODEL_TYPE
from gateway.engine.backbones import DenseBackbone, GemmaBackbone, sliding_windows
from gateway.engine.batch import embed_tokens, last_rows, splice_features, token_positions
from gateway.engine.decoder import Backbone, PagedDecoder
from gateway.engine.devices import to_device
from gateway.engine.linear import Precision, compact, compute_dtype
from gateway.engine.memory import trim_heap
from gateway.engine.pages import KVPool, KVShape
from gateway.errors import SetupError
from gateway.runners.chat.options import ChatLimits, ChatOptions, kv_shape, runs_on_int8_kernels
from gateway.runners.chat.rounding import input_power
from gateway.runners.chat.sequence import ChatSequence

Counts = Mapping[ChatSequence, int]
"""How many tokens of each job a step computes, from its `length` on. Tensors hold them in this order."""


def take_ends(model: Any, head: nn.Linear, precision: Precision) -> tuple[Tensor, nn.Module]:
    """The embedding table and the head, once a backbone has taken the layers between them."""
    embedding = model.embed_tokens.weight.detach()
    project = compact(head.to(compute_dtype(embedding.device, precision, quantizes=True)), precision)
    trim_heap()
    return embedding, project


class DenseParts(NamedTuple):
    """A text model in the form in which it runs."""

    embedding: Tensor
    backbone: Backbone
    head: nn.Module

    @classmethod
    def take(cls, model: Any, head: nn.Linear, precision: Precision, passage: list[int]) -> "DenseParts":
        """Takes apart `model`, which may still be in its checkpoint's type. `int4` is fitted to `passage`."""
        if FAMILY_OF_MODEL_TYPE.get(model.config.model_type) != "causal_lm":
            raise SetupError(f'The text model is a {model.config.model_type!r}, which needs family = "general".')
        device = model.embed_tokens.weight.device
        backbone: Backbone
        if runs_on_int8_kernels(model.config, precision, device):
            from gateway.engine.int8.backbone import Int8Backbone

            backbone = Int8Backbone(model, input_power(model, passage) if precision == "int4" else {})
            precision = "int8"
        else:
            kind = GemmaBackbone if model.config.model_type == "gemma3_text" else DenseBackbone
            backbone = kind(model, precision, compute_dtype(device, precision, quantizes=True))
        embedding, project = take_ends(model, head, precision)
        return cls(embedding, backbone, project)


class LanguageModel:
    """A decoder with its embeddings, head and KV pool.

    A family with other needs overrides `embed`, `positions` or `hidden`, and brings a backbone to match.

    Whatever a backbone needs for each token, such as more axes, deeper features or the number of a slot, travels as
    more columns of the embeddings or positions, and so reaches a captured graph too.
    """

    is_recurrent = False

    def __init__(
        self,
        embedding: Tensor,
        backbone: Backbone,
        head: Callable[[Tensor], Tensor],
        shape: KVShape,
        limits: ChatLimits,
        dtype: torch.dtype | None = None,
        *,
        has_windows: bool = False,
    ) -> None:
        """`dtype` is the activations' type, if it is not the KV cache's."""
        self.dtype = dtype or shape.dtype
        self.limits = limits
        self.device = embedding.device
        self.vocab_size = len(embedding)
        self.pool = KVPool(shape, limits.kv_bytes, self.device)
        # A sliding layer copies a window for each row of a graph, where each token of a prompt would be a row.
        self.decoder = PagedDecoder(backbone, self.pool, captures_prompts=not (self.is_recurrent or has_windows))
        self.head = head
        self.embedding = embedding

    @classmethod
    def dense(cls, parts: DenseParts, config: Any, options: ChatOptions) -> "LanguageModel":
        """The model for a dense decoder's parts, with the limits that `options` set."""
        device = parts.embedding.device
        shape = kv_shape(config, options.precision, device)
        limits = ChatLimits.choose(options, shape, config.max_position_embeddings, device)
        dtype = compute_dtype(device, options.precision, quantizes=True)
        return cls(*parts, shape, limits, dtype, has_windows=any(sliding_windows(config)))

    def capture(self, example: ChatSequence) -> None:
        """From now on, steps are replayed where they can be. The example gives the shapes of the inputs."""
        embeddings, positions = (
            each.new_zeros(self.limits.max_jobs, *each.shape[1:])
            for each in (self.embed({example: 1}), self.positions({example: 1}))
        )
        self.decoder.capture(embeddings, positions, self.limits.context_tokens, self.reset_padding)

    def reset_padding(self) -> None:
        """Clears the state, other than keys and values, that padding rows have written."""

    def logits(self, counts: Counts) -> Tensor | None:
        """One row for each sequence whose pending tokens are all among `counts`, or None if there is no such row."""
        last = last_rows(self.hidden(counts), counts)
        return self.head(last) if len(last) else None

    def hidden(self, counts: Counts) -> Tensor:
        """Runs the layers on the step's tokens, and returns their hidden states."""
        return self.decoder.run(self.embed(counts), self.positions(counts), dict(counts.items()))

    def embed(self, counts: Counts) -> Tensor:
        return splice_features(embed_tokens(self.embedding, counts).to(self.dtype), counts)

    def positions(self, counts: Counts) -> Tensor:
        return to_device(token_positions(counts), self.device)
