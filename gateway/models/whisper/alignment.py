"""Places text in time: segments by their timestamp tokens, and tokens by what the decoder attends to."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gateway.models.whisper.network import POSITIONS_PER_S
from gateway.models.whisper.vocabulary import Vocabulary

_MEDIAN_POSITIONS = 7


def split_segments(tokens: list[int], vocabulary: Vocabulary, end_s: float) -> Iterator[tuple[list[int], float, float]]:
    """Each segment's tokens, start and end. Text that no timestamp closes runs to the end of the clip."""
    start_s, held = 0.0, []
    for token in tokens:
        held.append(token)
        if token >= vocabulary.first_timestamp:
            time_s = min((token - vocabulary.first_timestamp) / POSITIONS_PER_S, end_s)
            if min(held) < vocabulary.end:
                yield held, start_s, time_s
                held = []
            start_s = time_s
    if held and min(held) < vocabulary.end:
        yield held, start_s, end_s


def token_edges_s(attention: Tensor) -> list[float]:
    """From [head, token, position], the time at which each token starts, in order, and then the clip's end."""
    deviation = attention.std(1, keepdim=True, correction=0).clamp_min(1e-9)
    scores = functional.pad((attention - attention.mean(1, keepdim=True)) / deviation, (_MEDIAN_POSITIONS // 2,) * 2)
    smooth = torch.stack([head.unfold(-1, _MEDIAN_POSITIONS, 1).median(-1).values for head in scores]).sum(0)
    totals = np.pad(smooth.cpu().numpy().cumsum(1, dtype=np.float64), ((0, 0), (1, 0)))
    # gains[t][p] + totals[t][q] is the best score of a division in which token t runs from position p to q.
    gains = [np.where(np.arange(totals.shape[1]) == 0, 0.0, -np.inf)]
    for before, total in pairwise(totals):
        gains.append(np.maximum.accumulate(gains[-1]) + before - total)
    edges = [attention.shape[-1]]
    for gain in reversed(gains):
        edges.append(int(gain[: edges[-1] + 1].argmax()))
    return [edge / POSITIONS_PER_S for edge in reversed(edges)]
