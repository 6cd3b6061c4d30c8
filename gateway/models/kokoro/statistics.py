"""Estimates the vocoder's whole-sentence statistics, so that it can start before it has seen the sentence.

A survey runs it over a few frames that are spread over the sentence's range of energy. As windows are decoded, their
own statistics replace the survey's share. Freezing the survey's instead lets channels that are rarely active blow up.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gateway.models.kokoro.vocoder import SnakeAdaIN

EDGE_FRAMES = 3
"""The first and last frames of a sentence hold spikes that make up much of its variance, so they count exactly."""
_SNIPPETS, _SNIPPET_FRAMES = 5, 4
MIN_FRAMES = 2 * EDGE_FRAMES + _SNIPPET_FRAMES
SURVEY_FRAMES = 2 * EDGE_FRAMES + _SNIPPETS * _SNIPPET_FRAMES


def survey(energy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Chooses a few frames from which to estimate the whole sentence's statistics.

    The frames to run, and two rows of weights: for the edges' part of a mean, and for the mean of the rest.
    """
    inner = np.convolve(energy[EDGE_FRAMES:-EDGE_FRAMES], np.ones(_SNIPPET_FRAMES), "valid")
    starts = EDGE_FRAMES + inner.argsort()[((np.arange(_SNIPPETS) + 0.5) * len(inner) / _SNIPPETS).astype(int)]
    # From quiet to loud and back, since neighbours colour each other.
    starts = np.concatenate([starts[::2], starts[1::2][::-1]])
    edge = np.arange(EDGE_FRAMES)
    frames = np.concatenate(
        [edge, (starts[:, None] + np.arange(_SNIPPET_FRAMES)).ravel(), edge + len(energy) - len(edge)]
    )
    is_inner = np.pad(np.ones(_SNIPPETS * _SNIPPET_FRAMES), EDGE_FRAMES)
    return frames, np.stack([(1 - is_inner) / len(energy), is_inner / is_inner.sum()])


class Normalizer:
    """Normalises one pass of the vocoder by the moments that are `known`, plus those that it measures.

    Moments are (rows, 2, the channels of all layers in turn): weighted sums of the signal and of its square. Each row
    of `weights` (rows, parts, frames) measures one part, which counts by its `shares` (rows, parts).
    """

    def __init__(self, styles: Tensor, weights: Tensor, shares: Tensor, known: Tensor | None = None) -> None:
        self._styles = styles
        self._weights = weights
        self._shares = shares[:, :, None, None]
        self._known = known
        self._measured: list[Tensor] = []
        self._channel = 0

    def __call__(self, layer: SnakeAdaIN, signal: Tensor, cropped_frames: int) -> Tensor:
        """Measures one layer's input, and returns the scale and shift that normalise it."""
        steps, frames = signal[:, :, 0].mT, self._weights.shape[-1] - 2 * cropped_frames
        weights = self._weights[..., cropped_frames : cropped_frames + frames]
        weights = functional.interpolate(weights, steps.shape[1]) * (frames / steps.shape[1])
        self._measured.append(torch.stack([weights @ steps, weights @ steps.square()], 2))
        moments = (self._measured[-1] * self._shares).sum(1)
        if self._known is not None:
            moments += self._known[..., self._channel : self._channel + signal.shape[1]]
        self._channel += signal.shape[1]
        mean, square = moments.unbind(1)
        return layer.affine(mean, (square - mean.square()).clamp_(min=0), self._styles)

    def measured(self) -> Tensor:
        """The moments that this pass measured: (rows, parts, 2, channels)."""
        return torch.cat(self._measured, -1)
