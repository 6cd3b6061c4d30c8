"""What the families that add a vision tower to a chat model share."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gateway.engine.devices import to_device
from gateway.engine.linear import Precision, compact_linears, compute_dtype

FRAMES_PER_S = 1


class VisionEncoder(ABC):
    """Encodes crops, which are (height, width, 3) bytes. They never attend to each other, so they can be batched."""

    gpu_crops_per_step: int
    least_side: int

    def __init__(self, tower: Any, mergers: list[nn.Module], settings: Any, precision: Precision) -> None:
        """`mergers` join patches into tokens, inside the tower or after it. `settings` is the image processor."""
        self.device: torch.device = tower.device
        self._dtype = compute_dtype(self.device, precision, quantizes=True)
        # A layer at a time, so that the whole tower is never held in float32.
        for part in (*tower.encoder.layers, *mergers):
            compact_linears(part.to(self._dtype), precision)
        self._tower = tower.to(self._dtype)
        mean, std = torch.tensor([settings.image_mean, settings.image_std]).to(self.device)
        self._gain, self._offset = settings.rescale_factor / std, -mean / std

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Runs the encoder once on a GPU. A CPU has no kernels to load, so that would only delay the start."""
        if self.device.type == "cuda":
            list(self.encode([np.zeros((self.least_side, self.least_side, 3), np.uint8)]))

    def encode(self, crops: Sequence[np.ndarray]) -> Generator[None, None, Tensor]:
        """Encodes the crops into features. A CPU pauses after each half of a layer, and a GPU after a few crops."""
        on_cpu = self.device.type == "cpu"
        per_step = 1 if on_cpu else self.gpu_crops_per_step
        features = []
        for start in range(0, len(crops), per_step):
            if start:
                yield
            for _, alike in groupby(crops[start : start + per_step], np.shape):
                pixels = to_device(np.stack(list(alike)), self.device, np.uint8) * self._gain + self._offset
                for result in self._stages(pixels.to(self._dtype).movedim(3, 1)):
                    if result is not None:
                        features.append(result)
                    elif on_cpu:
                        yield
        return torch.cat(features)

    @abstractmethod
    def _stages(self, pixels: Tensor) -> Iterator[Tensor | None]:
        """Runs the encoder.

        Takes (crops, 3, height, width). Yields None wherever it can pause, and at last the features.
        """
