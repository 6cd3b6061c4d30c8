"""The talker's layers, then the predictor and the vocoder: from the pending inputs of some speeches to a frame each."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gateway.broker.messages import Voice
from gateway.engine.backbones import DenseBackbone
from gateway.engine.batch import last_rows, splice_features
from gateway.engine.decoder import PagedDecoder
from gateway.engine.devices import to_device
from gateway.engine.graphs import CUDAGraphRunner
from gateway.engine.pages import PAGE_TOKENS, KVPool, KVShape
from gateway.models.qwen3_omni.predictor import Predictor
from gateway.models.qwen3_omni.speech import HEADER_TOKENS, MAX_FRAMES, Pace, Speech
from gateway.models.qwen3_omni.thinker import Thinker
from gateway.models.qwen3_omni.vocoder import Vocoder
from gateway.runners.frame_speech.base import FrameNetwork

# Room in the pool for each job's speech: 40 s.
_USUAL_FRAMES = 500
# The first is the maker's default.
_KNOWN_VOICES = [Voice("ethan", gender="male"), Voice("chelsie", gender="female"), Voice("aiden", gender="male")]


class Talker(FrameNetwork[Speech]):
    """The model that turns the thinker's text into frames of speech."""

    def __init__(self, stock: Any, thinker: Thinker, temperature: float, pace: Pace) -> None:
        self.config, self.pace = stock.config, pace
        self.voice_ids: dict[str, int] = stock.config.talker_config.speaker_id
        known = {voice.name: voice for voice in _KNOWN_VOICES if voice.name in self.voice_ids}
        self.voices = [*known.values(), *(Voice(name) for name in self.voice_ids if name not in known)]
        self.max_streams = streams = thinker.limits.max_jobs
        self.context_tokens = thinker.limits.context_tokens + HEADER_TOKENS + MAX_FRAMES

        talker, self._device = stock.talker, thinker.device
        self._words = stock.thinker.model.language_model.embed_tokens.weight
        self._project_words, self.project_media = talker.text_projection, talker.hidden_projection
        tables = [each.weight for each in (talker.model.codec_embedding, *talker.code_predictor.model.codec_embedding)]
        # One table for all groups, after a row of zeros for an input without codes.
        self._codes = torch.cat([torch.zeros_like(tables[0][:1]), *tables])
        self._group_starts = np.cumsum([1, *map(len, tables[:-1])])

        shape = KVShape.of(talker.model.config, thinker.pool.dtype)
        tokens = len(thinker.pool.layers[0]) + HEADER_TOKENS + max(MAX_FRAMES, streams * _USUAL_FRAMES) + PAGE_TOKENS
        self.pool = KVPool(shape, tokens * shape.token_bytes, self._device)
        self._layers = PagedDecoder(DenseBackbone(talker.model, "float32"), self.pool)
        self.predictor = Predictor(talker, streams, temperature, may_stop=not pace.is_exact)
        self.vocoder = Vocoder(stock.code2wav, streams)
        self._predict, self._vocode = CUDAGraphRunner(self.predictor), CUDAGraphRunner(self.vocoder)

    def capture(self) -> None:
        rows = self.max_streams
        hidden = self._codes.new_zeros(rows, self._codes.shape[1])
        codes = hidden.new_zeros(rows, len(self._group_starts), dtype=torch.int64)
        self._layers.capture(hidden.clone(), hidden.new_zeros(rows, 3, dtype=torch.float32), self.context_tokens)
        self._predict.capture(hidden, *codes.new_zeros(3, rows))
        self._vocode.capture(codes, *codes.new_zeros(2, rows))

    def forward(self, counts: Mapping[Speech, int]) -> Tensor:
        positions = np.concatenate([each.heard.positions.take(each.length, count) for each, count in counts.items()])
        hidden = self._layers.run(self._embed(counts), to_device(positions, self._device, np.float32), counts)
        return last_rows(hidden, counts)

    def sample(self, states: Tensor, streams: list[Speech]) -> list[Tensor]:
        """Samples each stream's codes, and decodes them to audio at once."""
        numbers = [(each.slot, each.frames, each.seed) for each in streams]
        slots, frames, seeds = to_device(list(zip(*numbers, strict=True)), self._device)
        codes = self._predict(states, slots, frames, seeds)
        return [codes, self._vocode(codes, slots, frames)]

    def _embed(self, counts: Mapping[Speech, int]) -> Tensor:
        """The talker's inputs: each word's projection plus its codes' embeddings, with media features spliced in."""
        inputs = [row for each, count in counts.items() for row in each.inputs[each.length : each.length + count]]
        indexes = np.zeros((len(inputs), 1 + len(self._group_starts)), np.int64)
        for line, (word, *codes) in zip(indexes, inputs, strict=True):
            line[0] = max(0, word)
            if codes:
                line[1 : 1 + len(codes)] = codes + self._group_starts[: len(codes)]
        uploaded = to_device(indexes, self._device)
        embeddings = self._codes[uploaded[:, 1:]].sum(1) + self._project_words(self._words[uploaded[:, 0]])
        return splice_features(embeddings, counts)
