"""The vision and audio encoders, run a short chunk at a time on transformers' own layers."""

from collections.abc import Generator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, scaled_dot_product_attention
from transformers import WhisperFeatureExtractor
from transformers.vision_utils import get_vision_interpolation_indices_and_weights, get_vision_position_ids

from gateway.engine.devices import to_device
from gateway.engine.graphs import CUDAGraphRunner

RATE = 16000
TOKENS_PER_S = 13

_FRAMES_PER_S = 100
# The convolutions halve time thrice.
_FRAMES_PER_TOKEN = 8
_GPU_PATCHES_PER_STEP = 3072
_GPU_WINDOWS_PER_STEP = 4


class VisionTower:
    """The vision encoder.

    A token's row is its embedding, then what is added to it after each of the thinker's first layers.
    """

    def __init__(self, tower: Any) -> None:
        self._tower = tower
        self._patches_per_step = _GPU_PATCHES_PER_STEP if tower.device.type == "cuda" else 0
        """How many go through all the layers in one chunk. The least is one layer of one pair."""
        self.token_side: int = tower.patch_size * tower.spatial_merge_size

    def encode(self, pairs: np.ndarray) -> Generator[None, None, Tensor]:
        """Encodes pairs of frames.

        Takes (pairs, 2 frames, height, width, 3) bytes, or 1 frame for a still. Each pair attends to itself only.
        """
        tower = self._tower
        rows, columns = (side // tower.patch_size for side in pairs.shape[2:4])
        batch = max(1, self._patches_per_step // (rows * columns))
        layers_per_step = max(1, len(tower.blocks) * self._patches_per_step // (rows * columns))
        features = []
        for start in range(0, len(pairs), batch):
            part = pairs[start : start + batch]
            hidden, rotations = self._embed(part, torch.tensor([[len(part), rows, columns]]))
            bounds = torch.arange(len(part) + 1) * rows * columns
            deeper: list[Tensor] = []
            for index, block in enumerate(tower.blocks):
                if (start or index) and index % layers_per_step == 0:
                    yield
                hidden = block(hidden, cu_seqlens=bounds, position_embeddings=rotations)
                if index in tower.deepstack_visual_indexes:
                    deeper.append(tower.merger_list[len(deeper)](hidden))
            features.append(torch.cat([tower.merger(hidden), *deeper], 1))
        return torch.cat(features)

    def _embed(self, pairs: np.ndarray, grid: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """The patches' embeddings, and their rotary cosines and sines."""
        tower, device = self._tower, self._tower.device
        side, merge, projection = tower.patch_size, tower.spatial_merge_size, tower.patch_embed.proj
        pixels = (to_device(pairs, device, np.uint8) / 127.5 - 1).to(tower.dtype).expand(-1, 2, -1, -1, -1)
        # The patches of one token are adjacent, and a patch is (colour, frame, row, column).
        cut = pixels.unflatten(3, (-1, merge, side)).unflatten(2, (-1, merge, side))
        patches = cut.permute(0, 2, 5, 3, 6, 8, 1, 4, 7).flatten(5).flatten(0, 4)
        indexes, weights = get_vision_interpolation_indices_and_weights(
            grid, tower.num_grid_per_side, tower.interpolation_mode, tower.interpolation_align_corners, merge
        )
        learned = (tower.pos_embed(to_device(indexes, device)) * to_device(weights, device, np.float32)[..., None]).sum(
            1
        )
        hidden = linear(patches, projection.weight.flatten(1), projection.bias) + learned.to(tower.dtype)
        return hidden, tower.rotary_emb(hidden, to_device(get_vision_position_ids(grid, merge), device))


class AudioTower:
    """The audio encoder.

    Sound is convolved a second at a time and attends within windows of 8 s, so every window has the same shape.
    """

    def __init__(self, tower: Any) -> None:
        self._tower = tower
        self._window_s: int = tower.n_window_infer // _FRAMES_PER_S
        self._batch = _GPU_WINDOWS_PER_STEP if tower.device.type == "cuda" else 1
        self._extractor = WhisperFeatureExtractor(feature_size=tower.num_mel_bins)
        self._encode_windows = CUDAGraphRunner(self._windows)

    def capture(self) -> None:
        shape = self._batch, self._window_s, self._tower.num_mel_bins, _FRAMES_PER_S
        mel = torch.zeros(shape, device=self._tower.device)
        self._encode_windows.capture(mel, *mel.new_zeros(2, self._batch, dtype=torch.int64))

    def spectrogram(self, samples: np.ndarray) -> np.ndarray:
        """The log-mel spectrogram, (bands, frames). Safe on side threads."""
        samples = np.pad(samples, (0, max(0, self._extractor.n_fft - len(samples))))
        mel: np.ndarray = self._extractor(samples, sampling_rate=RATE, padding=True, truncation=False).input_features[0]
        return mel

    def tokens(self, mel: np.ndarray) -> int:
        """How many tokens the encoder makes of a spectrogram."""
        seconds, rest = divmod(mel.shape[1], _FRAMES_PER_S)
        return int(seconds * TOKENS_PER_S + -(-rest // _FRAMES_PER_TOKEN))

    def encode(self, mel: np.ndarray) -> Generator[None, None, Tensor]:
        """Encodes a spectrogram a few windows at a time, pausing between them."""
        (bands, frames), tokens, device = mel.shape, self.tokens(mel), self._tower.device
        padded = np.pad(mel, ((0, 0), (0, -frames % (self._window_s * _FRAMES_PER_S))))
        windows = padded.reshape(bands, -1, self._window_s, _FRAMES_PER_S).transpose(1, 2, 0, 3)
        last_tokens = tokens - 1 - np.arange(len(windows)) * self._window_s * TOKENS_PER_S
        features = []
        for start in range(0, len(windows), self._batch):
            if start:
                yield
            part, last = (each[start : start + self._batch] for each in (windows, last_tokens))
            lengths = to_device([last, [frames] * len(last)], device)
            features.append(self._encode_windows(to_device(part, device, np.float32), *lengths).flatten(0, 1))
        return torch.cat(features)[:tokens].clone()

    def _windows(self, mel: Tensor, last_tokens: Tensor, clip_frames: Tensor) -> Tensor:
        """The encoder itself, on a batch of windows whose padding is masked. Can be captured."""
        tower, rows = self._tower, len(mel)
        hidden = mel.to(tower.dtype).flatten(0, 1)[:, None]
        for halvings, convolution in enumerate((tower.conv2d1, tower.conv2d2, tower.conv2d3), 1):
            hidden = gelu(convolution(hidden))
            # A clip under a second long ends where it ends. In a longer one, the last second is filled up.
            inside = torch.arange(hidden.shape[3], device=mel.device) * 2**halvings < clip_frames[:, None]
            hidden.unflatten(0, (rows, -1)).mul_(inside[:, None, None, None])
        hidden = tower.conv_out(hidden.permute(0, 3, 1, 2).flatten(2))
        hidden = (hidden + tower.positional_embedding(TOKENS_PER_S).to(hidden.dtype)).view(rows, -1, hidden.shape[2])
        heard = (torch.arange(hidden.shape[1], device=mel.device) <= last_tokens[:, None])[:, None, None]
        for layer in tower.layers:
            attention, normed = layer.self_attn, layer.self_attn_layer_norm(hidden)
            queries, keys, values = (
                project(normed).unflatten(2, (attention.num_heads, -1)).transpose(1, 2)
                for project in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            mixed = scaled_dot_product_attention(queries, keys, values, heard)
            hidden = hidden + attention.out_proj(mixed.transpose(1, 2).flatten(2))
            hidden = hidden + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden))))
        output: Tensor = tower.proj2(tower.act(tower.proj1(tower.ln_post(hidden))))
        return output
