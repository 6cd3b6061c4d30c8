"""Cuts pictures and video into the crops that the encoder reads, and lays out their tokens."""

from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from gateway.broker.messages import Media
from gateway.engine.features import Encode
from gateway.engine.memory import MB
from gateway.media.images import decode_image
from gateway.media.video import sample_frames
from gateway.models.minicpm_v.config import Options
from gateway.models.minicpm_v.encoder import CropEncoder
from gateway.runners.chat.multimodal import FEATURE, MediaLayout, MediaSize, MultiModalProcessor, halvings
from gateway.runners.chat.renderer import PromptRenderer
from gateway.runners.chat.vision import FRAMES_PER_S


class VisionProcessor(MultiModalProcessor):
    """Prepares pictures and video for MiniCPM-V.

    A picture's setting is the most slices, of which 1 means none. A video's is the most frames.
    """

    kinds = ("image", "video")

    def __init__(self, encoder: CropEncoder, processor: Any, renderer: PromptRenderer, options: Options) -> None:
        super().__init__(int(options.feature_cache_mb * MB))
        self._encoder = encoder
        self._processor = processor
        self._words = partial(renderer.encode, special=True)
        self._side: int = processor.scale_resolution
        self._geometry = processor.scale_resolution, processor.patch_size, processor.downsample_mode
        # A crop's sides are rounded to whole tokens.
        self._max_crop_tokens = int((self._side / encoder.token_side + 0.5) ** 2)

        whole = len(self._marked("image", self._max_crop_tokens))
        part = len(self._marked("slice", self._max_crop_tokens) + self._words("\n"))
        slices = {"low": 1, "auto": min(processor.max_slice_nums, options.max_slices), "high": options.max_slices}
        self._image_scales = {
            detail: [MediaSize(whole + count * part * (count > 1), count) for count in halvings(most)]
            for detail, most in slices.items()
        }
        frames = options.max_frames or (16 if encoder.device.type == "cpu" else 128)
        self._video_scales = [MediaSize(count * whole, count) for count in halvings(frames)]

    def scales(self, media: Media) -> list[MediaSize]:
        return self._video_scales if media.kind == "video" else self._image_scales[media.detail]

    def label(self, media: Media, number: int) -> list[int]:
        numbered = media.kind == "image" and self._processor.use_image_id
        return self._words(f"<image_id>{number}</image_id>") if numbered else []

    def decode(self, media: Media, setting: int) -> tuple[MediaLayout, Encode]:
        if media.kind == "video":
            frames = sample_frames(media.data, fps=FRAMES_PER_S, max_frames=setting, max_side=2 * self._side)
            crops = [self._overview(frame.image) for frame in frames]
            tokens = [token for crop in crops for token in self._marked("image", self._tokens_of(crop))]
        else:
            # Enough for the slices to lie in one line.
            image = decode_image(media.data, max_side=2 * max(2, setting) * self._side)
            crops, lines = [self._overview(image)], self._slices(image, setting)
            tokens = self._marked("image", self._tokens_of(crops[0]))
            for index, line in enumerate(lines):
                tokens += self._words("\n") * (index > 0) + self._marked("slice", self._tokens_of(line[0])) * len(line)
                crops += line
        return MediaLayout(tokens), partial(self._encoder.encode, crops)

    def _overview(self, image: Image.Image) -> np.ndarray:
        """The whole picture, resized to one crop."""
        size = self._processor.find_best_resize(image.size[::-1], *self._geometry, allow_upscale=True)
        return self._resized(image, *size)

    def _slices(self, image: Image.Image, most: int) -> list[list[np.ndarray]]:
        """The picture cut into at most `most` crops, row by row. Empty for one that the overview shows in full."""
        grid = self._processor.get_sliced_grid(image.size[::-1], most, self._side)
        if grid is None:
            return []
        rows, columns = grid
        height, width = self._processor.get_refine_size(image.size[::-1], grid, *self._geometry, allow_upscale=True)
        pixels = self._resized(image, height // rows, width // columns, rows, columns)
        return [np.hsplit(line, columns) for line in np.vsplit(pixels, rows)]

    def _resized(self, image: Image.Image, height: int, width: int, rows: int = 1, columns: int = 1) -> np.ndarray:
        """The picture resized to a grid of crops of that size.

        A very thin crop is shortened, or its cost would have no bound.
        """
        side = self._encoder.token_side
        longest = self._max_crop_tokens // (min(height, width) // side) * side
        size = min(width, longest) * columns, min(height, longest) * rows
        return np.asarray(image.resize(size, Image.Resampling.BICUBIC))

    def _tokens_of(self, crop: np.ndarray) -> int:
        return crop.shape[0] * crop.shape[1] // self._encoder.token_side**2

    def _marked(self, tag: str, features: int) -> list[int]:
        """That many feature placeholders, between an opening and a closing tag."""
        return self._words(f"<{tag}>") + [FEATURE] * features + self._words(f"</{tag}>")
