"""What the families that add a vision tower to a chat model share."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import nn

from gateway.engine.hub import locate
from gateway.engine.linear import Precision, compact_linears, compute_dtype
from gateway.errors import SetupError
from gateway.runners.chat.runner import ChatRunner


class VisionEncoder(ABC):
    def __init__(self, tower: Any, mergers: list[nn.Module], precision: Precision) -> None:
        """`mergers` are the parts, inside the tower or after it, that join patches into tokens."""
        self.device: torch.device = tower.device
        self._dtype = compute_dtype(self.device, precision)
        # A layer at a time, so that the whole tower is never held in float32.
        for part in (*tower.encoder.layers, *mergers):
            compact_linears(part.to(self._dtype), precision)
        self._tower = tower.to(self._dtype)

    @abstractmethod
    def encode_blank(self) -> None:
        """Runs the whole encoder once, on its smallest input."""


def read_processor(kind: Any, source: str, **settings: Any) -> Any:
    folder = locate(source)
    try:
        return kind.from_pretrained(folder, **settings)
    except (OSError, ValueError) as error:
        raise SetupError(f"Could not read the image processor's settings in {folder}: {error}") from None


@torch.inference_mode()
def warm_up(model: ChatRunner, encoder: VisionEncoder) -> None:
    """A CPU has no kernels to load, so running its encoder would only delay the start."""
    if on_gpu := encoder.device.type == "cuda":
        encoder.encode_blank()
    model.warm_up(capture=on_gpu)
