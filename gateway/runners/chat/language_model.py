"""A chat model's tensors: from the pending tokens of some jobs to the logits of their next."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

from torch import Tensor, nn

from gateway.engine.backbones import DenseBackbone
from gateway.engine.decoder import Backbone, PagedDecoder
from gateway.engine.devices import upload
from gateway.engine.linear import Precision, compact, compute_dtype, fuse
from gateway.engine.memory import trim_heap
from gateway.engine.pages import KVPool, KVShape
from gateway.errors import SetupError
from gateway.runners.chat.options import ChatLimits, ChatOptions
from gateway.runners.chat.sequence import ChatSequence

Counts = Mapping[ChatSequence, int]
"""How many tokens of each job a step computes, from its `length` on. Tensors hold them in this order."""


def take_ends(model: Any, head: nn.Linear, precision: Precision) -> tuple[Tensor, nn.Module]:
    """The embedding table and the head, once a backbone has taken the layers between them."""
    embedding = model.embed_tokens.weight.detach()
    if embedding.is_cpu:  # Copies, so that nothing keeps the checkpoint's file mapped.
        embedding, head = embedding.clone(), fuse(head)
    project = compact(head.to(compute_dtype(embedding.device, precision)), precision)
    trim_heap()
    return embedding, project


class LanguageModel:
    """A family with other needs overrides `embed`, `positions` or `hidden`, and brings a backbone to match.

    Whatever a backbone needs for each token, such as more axes, deeper features or the number of a slot, travels as
    more columns of the embeddings or positions, and so reaches a captured graph too.
    """

    def __init__(
        self,
        embedding: Tensor,
        backbone: Backbone,
        head: Callable[[Tensor], Tensor],
        shape: KVShape,
        limits: ChatLimits,
    ) -> None:
        self.limits = limits
        self.device = embedding.device
        self.vocab_size = len(embedding)
        self.pool = KVPool(shape, limits.kv_bytes, self.device)
        self.decoder = PagedDecoder(backbone, self.pool)
        self.head = head
        self._embedding = embedding

    @classmethod
    def dense(cls, model: Any, head: nn.Linear, options: ChatOptions) -> "LanguageModel":
        """Takes apart the backbone of a Llama, Qwen2 or Qwen3, which may still be in its checkpoint's type."""
        if model.config.model_type not in ("llama", "qwen2", "qwen3"):
            raise SetupError(f"The text model is a {model.config.model_type!r}, and not a Llama, Qwen2 or Qwen3.")
        device = head.weight.device
        dtype = compute_dtype(device, options.precision)
        backbone: Backbone
        if options.precision == "int8" and model.config.hidden_act == "silu":
            from gateway.engine.int8.backbone import Int8Backbone

            backbone = Int8Backbone(model)
        else:
            backbone = DenseBackbone(model, options.precision, dtype)
        embedding, project = take_ends(model, head, options.precision)
        shape = KVShape.of(model.config, dtype)
        limits = ChatLimits.choose(options, shape, model.config.max_position_embeddings, device)
        return cls(embedding, backbone, project, shape, limits)

    def capture(self, example: ChatSequence) -> None:
        """From now on, steps that only decode are replayed. The example gives the shapes of the inputs."""
        embeddings, positions = (
            each.new_zeros(self.limits.max_jobs, *each.shape[1:])
            for each in (self.embed({example: 1}), self.positions({example: 1}))
        )
        self.decoder.capture(embeddings, positions, self.limits.context_tokens)

    def logits(self, counts: Counts) -> Tensor | None:
        """One row for each job whose pending tokens are all among `counts`, or None if there is no such job."""
        hidden = self.hidden(counts)
        ends = zip(counts.items(), accumulate(counts.values()), strict=True)
        last = [end - 1 for (sequence, count), end in ends if count == sequence.pending]
        if not last:
            return None
        return self.head(hidden if len(last) == len(hidden) else hidden[upload(last, self.device)])

    def hidden(self, counts: Counts) -> Tensor:
        return self.decoder.run(self.embed(counts), self.positions(counts), dict(counts.items()))

    def embed(self, counts: Counts) -> Tensor:
        ids = [
            max(0, token)
            for sequence, count in counts.items()
            for token in sequence.tokens[sequence.length : sequence.length + count]
        ]
        embeddings = self._embedding[upload(ids, self.device)].to(self.pool.dtype)
        self.splice(embeddings, counts)
        return embeddings

    def splice(self, embeddings: Tensor, counts: Counts) -> None:
        """Writes the features of the jobs' files over the rows that stand for them, or over their first columns."""
        start = 0
        for sequence, count in counts.items():
            for file in sequence.files:
                first, end = (bisect_left(file.places, sequence.length + more) for more in (0, count))
                if first < end:
                    assert file.features.value is not None
                    rows = upload([place - sequence.length + start for place in file.places[first:end]], self.device)
                    features = file.features.value[first:end]
                    embeddings[:, : features.shape[1]].index_copy_(0, rows, features)
            start += count

    def positions(self, counts: Counts) -> Tensor:
        indexes = [sequence.length + more for sequence, count in counts.items() for more in range(count)]
        return upload(indexes, self.device)
