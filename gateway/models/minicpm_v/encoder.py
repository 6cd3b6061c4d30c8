"""The vision tower. transformers' forward pass reads sizes back from the device, and attends window by window."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers.vision_utils import get_vision_nearest_position_ids

from gateway.engine.devices import to_device
from gateway.engine.linear import Precision
from gateway.runners.chat.vision import VisionEncoder


class CropEncoder(VisionEncoder):
    """MiniCPM-V's vision tower and mergers, from crops of a picture to the language model's embeddings."""

    gpu_crops_per_step = 12

    def __init__(self, model: Any, processor: Any, precision: Precision) -> None:
        self._projector = model.merger.mlp[0]
        super().__init__(model.vision_tower, [model.vision_tower.vit_merger, self._projector], processor, precision)
        self._merge_after: int | None = model.config.insert_layer_id if processor.downsample_mode == "16x" else None
        self.least_side = self.token_side = processor.patch_size * (2 if self._merge_after is None else 4)
        """How many pixels across one token covers."""

    def _stages(self, pixels: Tensor) -> Iterator[Tensor | None]:
        """Runs the tower, yielding None where it can pause and at last the features.

        `hidden` is (crops, rows, columns, width).
        """
        hidden = self._embed(pixels)
        for index, layer in enumerate(self._tower.encoder.layers):
            hidden += _attend(layer, hidden.flatten(1, 2)).view_as(hidden)
            yield None
            hidden += layer.mlp(layer.layer_norm2(hidden))
            yield None
            if index == self._merge_after:
                merger, windows = self._tower.vit_merger, _windows(hidden)
                windows = windows + _attend(merger, windows.flatten(0, 2)).view_as(windows)
                yield None
                inner = merger.act(merger.linear_1(merger.pre_norm(windows.flatten(3))))
                yield None
                hidden = merger.linear_2(inner) + windows.mean(3)
        projector = self._projector
        windows = projector.pre_norm(_windows(self._tower.post_layernorm(hidden)).flatten(3))
        yield projector.linear_2(projector.act(projector.linear_1(windows))).flatten(0, 2)

    def _embed(self, pixels: Tensor) -> Tensor:
        """Each patch's embedding, with that of its position added."""
        embeddings = self._tower.embeddings
        patches = embeddings.patch_embedding(pixels).movedim(1, 3).contiguous()
        grid = patches.shape[1:3]
        position_ids = get_vision_nearest_position_ids(torch.tensor([grid]), embeddings.num_patches_per_side)
        return patches + embeddings.position_embedding(to_device(position_ids.view(grid).numpy(), self.device))


def _attend(layer: Any, hidden: Tensor) -> Tensor:
    """A layer's self-attention within each row of `hidden` (rows, tokens, width)."""
    attention, normed = layer.self_attn, layer.layer_norm1(hidden)
    queries, keys, values = (
        project(normed).unflatten(2, (attention.num_heads, -1)).transpose(1, 2)
        for project in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    return attention.out_proj(scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2))


def _windows(grid: Tensor) -> Tensor:
    """Groups patches into 2 x 2 windows.

    From (crops, rows, columns, width) to (crops, rows / 2, columns / 2, 4, width).
    """
    return grid.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3).flatten(3, 4)
