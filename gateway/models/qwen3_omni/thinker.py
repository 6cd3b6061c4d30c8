"""The language model, which also keeps what the talker needs to know of each picture and sound."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from gateway.engine.attention import AttentionMetadata
from gateway.engine.backbones import DenseBackbone
from gateway.engine.batch import splice_features
from gateway.engine.devices import to_device
from gateway.engine.pages import PAGE_TOKENS, BlockTable, KVShape
from gateway.models.qwen3_omni.config import Options
from gateway.models.qwen3_omni.sequence import OmniSequence
from gateway.runners.chat.language_model import Counts, LanguageModel
from gateway.runners.chat.options import ChatLimits


class Thinker(LanguageModel):
    """The language model that writes the reply.

    A token's input is its embedding, then what is added after each of the first layers: zeros but for pictures.
    """

    def __init__(self, stock: Any, options: Options) -> None:
        model, head = stock.thinker.model.language_model, stock.thinker.lm_head
        table = model.embed_tokens.weight
        self._width: int = model.config.hidden_size
        self._deeper = len(stock.config.thinker_config.vision_config.deepstack_visual_indexes)
        self._tapped_layer: int = stock.config.talker_config.accept_hidden_layer - 1
        self._layers = DenseBackbone(model, "float32")
        shape = KVShape.of(model.config, table.dtype)
        limits = ChatLimits.choose(options, shape, model.config.max_position_embeddings, table.device)
        super().__init__(table, self._run_layers, head, shape, limits)
        # One row for each slot of the pool, so that a prefix which is reused brings its states along.
        self._taps = table.new_empty(len(self.pool.layers[0]), self._width)

    def embed(self, counts: Counts) -> Tensor:
        ids = [
            max(0, token)
            for sequence, count in counts.items()
            for token in sequence.tokens[sequence.length : sequence.length + count]
        ]
        inputs = pad(self.embedding[to_device(ids, self.device)], (0, self._deeper * self._width))
        return splice_features(inputs, counts)

    def positions(self, counts: Counts) -> Tensor:
        parts = [
            sequence.positions.take(sequence.length, count)
            for sequence, count in counts.items()
            if isinstance(sequence, OmniSequence)
        ]
        return to_device(np.concatenate(parts), self.device, np.float32)

    def states(self, row: BlockTable, indexes: list[int]) -> Tensor:
        """The tapped layer's output at positions that the row has computed and still holds."""
        pages, within = np.divmod(np.array(indexes, np.int64), PAGE_TOKENS)
        return self._taps[to_device(np.array(row.pages)[pages] * PAGE_TOKENS + within, self.device)]

    def _run_layers(self, inputs: Tensor, positions: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Runs the layers, adding the pictures' deeper features and keeping one layer's output for the talker."""
        embeddings, *deeper = torch.split(inputs, self._width, 1)

        def visit(index: int, hidden: Tensor, branch: Tensor) -> None:
            """After a layer: keeps its output if the talker reads it, and adds that depth's picture features."""
            if index == self._tapped_layer:
                self._taps.index_copy_(0, metadata.slot_mapping, hidden + branch)
            if index < len(deeper):
                branch.add_(deeper[index])

        return self._layers(embeddings, positions, metadata, visit)
