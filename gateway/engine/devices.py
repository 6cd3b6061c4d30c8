"""Moves a step's small inputs and outputs between host and device, waiting for the device only once."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor


def to_device(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    """Copies values to the device, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(np.asarray(values, dtype))
    # A copy from ordinary memory would wait for the work already queued.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def to_host(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """Copies tensors from the device as NumPy arrays, with one wait for all.

    None may be bfloat16, which NumPy lacks.
    """
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    wait_for(tensors[0].device)
    return [copy.numpy() for copy in copies]


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
