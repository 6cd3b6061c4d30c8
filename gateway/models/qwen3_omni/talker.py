"""The talker's layers: from the pending inputs of some speeches to the states that their next frames are drawn from."""

from bisect import bisect_left
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gateway.engine.backbones import DenseBackbone
from gateway.engine.decoder import PagedDecoder
from gateway.engine.devices import upload
from gateway.engine.memory import require_memory
from gateway.engine.pages import PAGE_TOKENS, KVPool, KVShape
from gateway.models.qwen3_omni.speech import HEADER_TOKENS, MAX_FRAMES, Speech

# Room in the pool for each job's speech: 40 s.
_USUAL_FRAMES = 500


class Talker:
    def __init__(self, stock: Any, words: Tensor, prompt_tokens: int, max_jobs: int) -> None:
        """`words` is the thinker's embedding table, and `prompt_tokens` the size of its pool."""
        tables = [each.weight for each in (stock.model.codec_embedding, *stock.code_predictor.model.codec_embedding)]
        self._max_jobs, self._device = max_jobs, words.device
        self._words, self._project_words = words, stock.text_projection
        self.project_media = stock.hidden_projection
        # One table for all groups, after a row of zeros for an input without codes.
        self._codes = torch.cat([torch.zeros_like(tables[0][:1]), *tables])
        self._group_starts = np.cumsum([1, *map(len, tables[:-1])])
        shape = KVShape.of(stock.model.config, words.dtype)
        tokens = prompt_tokens + HEADER_TOKENS + max(MAX_FRAMES, max_jobs * _USUAL_FRAMES) + PAGE_TOKENS
        require_memory(
            self._device, tokens * shape.token_bytes, "The talker's KV cache", "Lower max_jobs or kv_cache_mb."
        )
        self.pool = KVPool(shape, tokens * shape.token_bytes, self._device)
        self._decoder = PagedDecoder(DenseBackbone(stock.model, "float32"), self.pool)

    def capture(self, context_tokens: int) -> None:
        embeddings = self._codes.new_zeros(self._max_jobs, self._codes.shape[1])
        positions = torch.zeros(self._max_jobs, 3, device=self._device)
        self._decoder.capture(embeddings, positions, context_tokens + HEADER_TOKENS + MAX_FRAMES)

    def read(self, counts: Mapping[Speech, int]) -> Tensor:
        """One row for each speech whose pending inputs are all among `counts`."""
        positions = np.concatenate([each.heard.positions.take(each.length, count) for each, count in counts.items()])
        hidden = self._decoder.run(
            self._embed(counts), upload(positions, self._device, np.float32), dict(counts.items())
        )
        ends = zip(counts.items(), accumulate(counts.values()), strict=True)
        last = [end - 1 for (speech, count), end in ends if count == speech.pending]
        return hidden if len(last) == len(hidden) else hidden[upload(last, self._device)]

    def _embed(self, counts: Mapping[Speech, int]) -> Tensor:
        inputs = [
            each for speech, count in counts.items() for each in speech.inputs[speech.length : speech.length + count]
        ]
        indexes = np.zeros((len(inputs), 1 + len(self._group_starts)), np.int64)
        for line, (word, *codes) in zip(indexes, inputs, strict=True):
            line[0] = max(0, word)
            if codes:
                line[1 : 1 + len(codes)] = codes + self._group_starts[: len(codes)]
        uploaded = upload(indexes, self._device)
        embeddings: Tensor = self._codes[uploaded[:, 1:]].sum(1) + self._project_words(self._words[uploaded[:, 0]])
        start = 0
        for speech, count in counts.items():
            first, end = (bisect_left(speech.heard.media, speech.length + more) for more in (0, count))
            if first < end:
                assert speech.media is not None
                rows = np.array(speech.heard.media[first:end]) - speech.length + start
                embeddings.index_copy_(0, upload(rows, self._device), speech.media[first:end])
            start += count
        return embeddings
