"""Places tokens in time, by what the decoder attended to when it chose them."""

from itertools import pairwise

import numpy as np
from torch import Tensor
from torch.nn.functional import avg_pool1d

from gateway.engine.devices import to_host
from gateway.models.whisper.network import POSITIONS_PER_S
from gateway.runners.transcription.transcriber import TimedToken

_SMOOTHED_POSITIONS = 5
# A token reaches at most this far from where it was attended to most. The rest is a pause, or speech that was skipped.
_REACH_POSITIONS = 20


def align(tokens: list[TimedToken], queries: Tensor, keys: Tensor) -> None:
    """Sets the tokens' times. `queries` (tokens + 1, heads, size) ends with that of the end of the text."""
    attention = ((queries.transpose(0, 1) @ keys.mT).float() * keys.shape[2] ** -0.5).softmax(2)
    centred = attention - attention.mean(1, keepdim=True)
    scores = (centred / centred.square().mean(1, keepdim=True).sqrt().clamp_min(1e-9)).sum(0)
    smooth = avg_pool1d(scores, _SMOOTHED_POSITIONS, 1, _SMOOTHED_POSITIONS // 2)
    smooth_scores, totals = to_host([smooth, attention.sum(0)])
    for token, total, (start, end) in zip(tokens, totals, pairwise(_edges(smooth_scores)), strict=False):
        # A few digits can stand for seconds of speech.
        if end - start > 2 * _REACH_POSITIONS and not any(map(str.isdigit, token.piece.decode("latin-1"))):
            peak = start + int(total[start:end].argmax())
            start, end = max(start, peak - _REACH_POSITIONS), min(end, peak + _REACH_POSITIONS)
        token.start_s, token.end_s = start / POSITIONS_PER_S, end / POSITIONS_PER_S


def _edges(scores: np.ndarray) -> list[int]:
    """Aligns tokens by `scores` (tokens, positions): where each starts, in order, and then the clip's end."""
    totals = np.pad(scores.cumsum(1, dtype=np.float64), ((0, 0), (1, 0)))
    # gains[t][p] + totals[t][q] is the best score of a division in which token t runs from position p to q.
    gains = [np.where(np.arange(totals.shape[1]) == 0, 0.0, -np.inf)]
    for before, total in pairwise(totals):
        gains.append(np.maximum.accumulate(gains[-1]) + before - total)
    edges = [scores.shape[1]]
    for gain in reversed(gains):
        edges.append(int(gain[: edges[-1] + 1].argmax()))
    return edges[::-1]
