"""What stands in the prompt for a picture, a recording, or a video with its sound track."""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import pad
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from gateway.broker.messages import Media
from gateway.engine.devices import to_device
from gateway.engine.features import Encode
from gateway.engine.memory import MB
from gateway.media.audio import decode_audio
from gateway.media.containers import declared_seconds, elapsed_seconds, open_container
from gateway.media.images import decode_image
from gateway.media.video import has_sound, sample_frames
from gateway.models.qwen3_omni.config import MIN_VIDEO_TOKENS, Options
from gateway.models.qwen3_omni.positions import grid_offsets, line_offsets
from gateway.models.qwen3_omni.towers import RATE, TOKENS_PER_S, AudioTower, VisionTower
from gateway.runners.chat.multimodal import FEATURE, MediaLayout, MediaSize, MultiModalProcessor, halvings
from gateway.runners.chat.options import ChatLimits
from gateway.runners.chat.renderer import PromptRenderer

_IMAGE_TOKENS = {"low": 256, "auto": 1024, "high": 4096}
_MIN_IMAGE_TOKENS = 16
_MIN_IMAGE_PIXELS = 3136
_MAX_ASPECT = 200
# Two frames make one grid of tokens, so this is two frames a second.
_PAIRS_PER_S = 1
_MIN_PAIR_TOKENS, _MAX_PAIR_TOKENS = 128, 768
_REMEMBERED_FILES = 4096


@dataclass
class OmniLayout(MediaLayout):
    """A file's tokens in the prompt, with its features' three-axis positions."""

    offsets: np.ndarray
    """Each feature's position, from that of the first."""
    has_pictures: bool
    has_sound: bool


class OmniProcessor(MultiModalProcessor):
    """Prepares pictures, video and sound for Qwen3-Omni.

    The setting of a picture or a video is the most tokens that its pixels may take. Sound has only one size.
    """

    kinds = ("image", "video", "audio")

    def __init__(
        self,
        vision_tower: VisionTower,
        audio_tower: AudioTower,
        renderer: PromptRenderer,
        options: Options,
        limits: ChatLimits,
        on_gpu: bool,
    ) -> None:
        super().__init__(int(options.feature_cache_mb * MB))
        self.vision_tower, self.audio_tower = vision_tower, audio_tower
        self._marks = partial(renderer.encode, special=True)
        self._video_tokens = options.max_video_tokens or (12288 if on_gpu else 2048)
        # Only a file whose header understates its length gets this far.
        self._max_sound_s = math.ceil(limits.context_tokens / TOKENS_PER_S)
        # A conversation shows all its files again at every turn.
        self._seconds_by_digest: Callable[[str], dict[str, float]] = lru_cache(_REMEMBERED_FILES)(lambda digest: {})

    def scales(self, media: Media) -> list[MediaSize]:
        if media.kind == "image":
            return [MediaSize(most + 2, most) for most in halvings(_IMAGE_TOKENS[media.detail], _MIN_IMAGE_TOKENS)]
        sound = math.ceil(self._seconds(media, "audio") * TOKENS_PER_S)
        if media.kind == "audio":
            return [MediaSize(sound + 3, 0)]
        pairs = self._pairs(media)
        most = min(self._video_tokens, pairs * (_MIN_PAIR_TOKENS if media.detail == "low" else _MAX_PAIR_TOKENS))
        return [MediaSize(tokens + sound + 5, tokens) for tokens in halvings(most, MIN_VIDEO_TOKENS)]

    def decode(self, media: Media, setting: int) -> tuple[MediaLayout, Encode]:
        if media.kind == "audio":
            mel = self._spectrogram(media)
            return self._layout(line_offsets(self.audio_tower.tokens(mel)), "audio"), partial(
                self.audio_tower.encode, mel
            )
        side = self.vision_tower.token_side
        if media.kind == "image":
            image = decode_image(media.data, max_side=4 * side * math.isqrt(setting))
            pairs, times_s = self._resized([image], _MIN_IMAGE_PIXELS, setting)[None], [0.0]
        else:
            pairs, times_s = self._sample(media, setting)
        seen = grid_offsets(np.array(times_s) * TOKENS_PER_S, pairs.shape[2] // side, pairs.shape[3] // side)
        if media.kind == "image" or not has_sound(media.data):
            return self._layout(seen, "vision"), partial(self.vision_tower.encode, pairs)
        mel = self._spectrogram(media)
        offsets = np.concatenate([seen, line_offsets(self.audio_tower.tokens(mel))])
        order = offsets[:, 0].argsort(kind="stable")
        return self._layout(offsets[order], "vision", "audio"), partial(self._encode_both, pairs, mel, order)

    def _layout(self, offsets: np.ndarray, *kinds: str) -> OmniLayout:
        """One placeholder for each offset, between the start and end marks of those kinds."""
        opening = self._marks("".join(f"<|{kind}_start|>" for kind in kinds))
        closing = self._marks("".join(f"<|{kind}_end|>" for kind in reversed(kinds)))
        return OmniLayout(opening + [FEATURE] * len(offsets) + closing, offsets, "vision" in kinds, "audio" in kinds)

    def _encode_both(self, pairs: np.ndarray, mel: np.ndarray, order: np.ndarray) -> Generator[None, None, Tensor]:
        """Encodes a video's sound and pictures, and interleaves their features in `order`."""
        heard = yield from self.audio_tower.encode(mel)
        yield
        seen = yield from self.vision_tower.encode(pairs)
        return torch.cat([seen, pad(heard, (0, seen.shape[1] - heard.shape[1]))])[to_device(order, seen.device)]

    def _spectrogram(self, media: Media) -> np.ndarray:
        blocks = decode_audio(media.data, max_seconds=self._max_sound_s, rate=RATE)
        return self.audio_tower.spectrogram(np.concatenate([np.zeros(0, np.float32), *blocks]))

    def _sample(self, video: Media, tokens: int) -> tuple[np.ndarray, list[float]]:
        """Pairs of a video's frames that fit in `tokens`, and the time of each pair.

        Frames shrink first. Only at their smallest size are fewer taken, spread over the whole clip.
        """
        count = max(1, min(self._pairs(video), tokens // _MIN_PAIR_TOKENS))
        pair_tokens, side = min(tokens // count, _MAX_PAIR_TOKENS), self.vision_tower.token_side
        widescreen = math.ceil(side * math.sqrt(pair_tokens * 16 / 9))
        frames = sample_frames(video.data, fps=2 * _PAIRS_PER_S, max_frames=2 * count, max_side=widescreen)
        frames += frames[-1:] * (len(frames) % 2)
        least_pixels = min(pair_tokens, _MIN_PAIR_TOKENS) * side**2
        pixels = self._resized([frame.image for frame in frames], least_pixels, pair_tokens)
        return pixels.reshape(-1, 2, *pixels.shape[1:]), [frame.time_s - frames[0].time_s for frame in frames[::2]]

    def _resized(self, images: list[Image.Image], least_pixels: int, tokens: int) -> np.ndarray:
        """The pictures, all at the size that suits the first: a whole number of tokens each way, and at most `tokens`
        in all.
        """
        side, (width, height) = self.vision_tower.token_side, images[0].size
        height, width = min(height, _MAX_ASPECT * width), min(width, _MAX_ASPECT * height)
        rows, columns = (each // side for each in smart_resize(height, width, side, least_pixels, tokens * side**2))
        # Rounding up, to the least size or to one token across, may have passed the limit.
        if rows < columns:
            columns = min(columns, tokens // rows)
        else:
            rows = min(rows, tokens // columns)
        size = columns * side, rows * side
        return np.stack([np.asarray(image.resize(size, Image.Resampling.BICUBIC)) for image in images])

    def _pairs(self, video: Media) -> int:
        """How many pairs of frames the video has at the usual rate."""
        return max(1, math.ceil(self._seconds(video, "video") * _PAIRS_PER_S))

    def _seconds(self, media: Media, track: Literal["audio", "video"]) -> float:
        """The length of the file's longest track of that kind, or 0. Decodes nothing."""
        known = self._seconds_by_digest(media.digest)
        if track not in known:
            with open_container(media.data, "audio" if media.kind == "audio" else "video") as container:
                lengths = [
                    declared_seconds(container, stream) or max(elapsed_seconds(container, stream), default=0)
                    for stream in getattr(container.streams, track)
                ]
            known[track] = max(lengths, default=0)
        return known[track]
