"""Draws a frame's 16 codes: the first from the talker's head, and each of the others from one pass of the predictor."""

from typing import Any

import torch
from torch import Tensor

from gateway.engine.attention import AttentionGroup, AttentionMetadata
from gateway.engine.backbones import DenseBackbone
from gateway.engine.fusion import fused
from gateway.engine.noise import uniform
from gateway.engine.pages import PAGE_TOKENS, KVPool, KVShape

# The maker's values.
_TOP_K = 50
_REPETITION_PENALTY = 1.05
_FIRST_TOP_P, _LATER_TOP_P = 1, 0.8
# The thinker draws at stage 0.
_NOISE_STAGE = 1


class Predictor:
    """The code predictor, which samples all of a frame's codes from the talker's hidden state."""

    def __init__(self, talker: Any, max_jobs: int, temperature: float, may_stop: bool) -> None:
        predictor = talker.code_predictor
        self._heads = [talker.codec_head, *predictor.lm_head]
        self._embeddings = [talker.model.codec_embedding, *predictor.model.codec_embedding]
        self._sizes = [head.out_features for head in self._heads]
        self._temperature = temperature
        device, shape = talker.device, KVShape.of(predictor.config, talker.dtype)
        self._forbidden = torch.arange(self._sizes[0], device=device) >= predictor.vocab_size
        self._forbidden[talker.config.codec_eos_token_id] = not may_stop
        self._drawn = torch.zeros(max_jobs + 1, self._sizes[0], dtype=torch.bool, device=device)
        self._backbone = DenseBackbone(predictor.model, "float32")
        # A frame's passes fill one page, and nothing outlasts the frame, so row r of any batch has page r.
        self._pool = KVPool(shape, max_jobs * PAGE_TOKENS * shape.token_bytes, device)
        self._pages = torch.arange(max_jobs, device=device)[:, None]
        self._positions = torch.arange(PAGE_TOKENS, device=device)[:, None].repeat(1, max_jobs)
        self._slot_mapping = self._positions + self._pages.T * PAGE_TOKENS

    def __call__(self, hidden: Tensor, slots: Tensor, frames: Tensor, seeds: Tensor) -> Tensor:
        """(rows, groups) codes from the talker's states. Can be captured."""
        delays = uniform(seeds, _NOISE_STAGE, frames, sum(self._sizes)).log_().neg_().split(self._sizes, 1)
        codes = [self._first_code(hidden, slots, frames, delays[0])]
        for group in range(1, len(self._heads)):
            embedded = self._embeddings[group - 1](codes[-1])
            inputs = torch.cat([hidden[:, None], embedded], 1) if group == 1 else embedded
            scores = self._heads[group](self._pass(inputs, group + 1)).float()
            codes.append(pick(scores, delays[group], 1 if self._temperature else 0, _LATER_TOP_P))
        return torch.cat(codes, 1)

    def _first_code(self, hidden: Tensor, slots: Tensor, frames: Tensor, delays: Tensor) -> Tensor:
        """Samples the frame's first code from the talker's head, with a penalty on those that the slot has used."""
        drawn, scores = self._drawn[slots] & (frames > 0)[:, None], self._heads[0](hidden).float()
        penalised = torch.minimum(scores * _REPETITION_PENALTY, scores / _REPETITION_PENALTY)
        scores = torch.where(drawn, penalised, scores).masked_fill_(self._forbidden, -torch.inf)
        code = pick(scores, delays, self._temperature, _FIRST_TOP_P)
        self._drawn.index_copy_(0, slots, drawn.scatter_(1, code, True))
        return code

    def _pass(self, inputs: Tensor, end: int) -> Tensor:
        """One pass of the predictor's layers.

        `inputs` (rows, count, width) are the positions just before `end`. Returns the last one's output.
        """
        rows, count, _ = inputs.shape
        positions, slot_mapping = (
            each[end - count : end, :rows].T.flatten() for each in (self._positions, self._slot_mapping)
        )
        group = AttentionGroup(
            slice(None), self._pages[:rows], self._positions[end - count, :rows], count, inputs.dtype
        )
        return self._backbone(inputs.flatten(0, 1), positions, AttentionMetadata(self._pool, slot_mapping, [group]))[
            count - 1 :: count
        ]


def pick(scores: Tensor, delays: Tensor, temperature: float, top_p: float) -> Tensor:
    """Samples a code for each row, (rows, 1), by a race among the likeliest with exponential `delays`.

    A frame samples 16 times. The engine's sampler, with settings for each row, would launch far more kernels.
    """
    if not temperature:
        return scores.argmax(1, keepdim=True)
    return _race(*scores.topk(_TOP_K), delays, temperature, top_p)


@fused
def _race(best: Tensor, codes: Tensor, delays: Tensor, temperature: float, top_p: float) -> Tensor:
    """Applies temperature and top-p to the `best` scores, and picks the code of largest probability over delay."""
    chances = (best if temperature == 1 else best / temperature).softmax(1)
    if top_p < 1:
        chances.masked_fill_(chances.cumsum(1).sub_(chances) >= top_p, 0)
    return codes.gather(1, chances.div_(delays.gather(1, codes)).argmax(1, keepdim=True))
