"""Chat about pictures and video with SmolVLM, whose encoder reads square tiles."""

from collections.abc import Generator
from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import Idefics3Config, Idefics3ForConditionalGeneration, Idefics3ImageProcessorPil

from gateway.broker.messages import Media
from gateway.engine.devices import upload
from gateway.engine.features import Encode
from gateway.engine.linear import Precision
from gateway.media.images import decode_image
from gateway.media.video import sample_frames
from gateway.models.causal_lm import SMOLLM2_SIZES
from gateway.runners.base import ModelSpec
from gateway.runners.chat.language_model import LanguageModel
from gateway.runners.chat.loading import download, load_parts
from gateway.runners.chat.multimodal import FEATURE, MediaLayout, MediaSize, MultiModalProcessor, halvings
from gateway.runners.chat.options import MB, ChatOptions, Count
from gateway.runners.chat.renderer import PromptRenderer
from gateway.runners.chat.runner import ChatRunner
from gateway.runners.chat.vision import VisionEncoder, read_processor, warm_up

__all__ = ["download", "load"]

_FRAMES_PER_S = 1
_GPU_TILES_PER_STEP = 8
_MARK = "<fake_token_around_image>"


class Options(ChatOptions):
    max_frames: Count | None = None
    feature_cache_mb: Annotated[float, msgspec.Meta(ge=0)] = 64


def load(spec: ModelSpec) -> ChatRunner:
    options = spec.read_options(Options)
    stock, tokenizer = load_parts(spec, options.precision, Idefics3ForConditionalGeneration, random_config)
    if spec.random_weights:
        side = stock.config.vision_config.image_size
        processor = Idefics3ImageProcessorPil(size={"longest_edge": 4 * side}, max_image_size={"longest_edge": side})
    else:
        processor = read_processor(Idefics3ImageProcessorPil, spec.source)
    encoder = TileEncoder(stock.model, processor, options.precision)
    network = LanguageModel.dense(stock.model.text_model, stock.lm_head, options)
    model = ChatRunner(network, tokenizer, VisionProcessor(encoder, processor, tokenizer.renderer, options))
    warm_up(model, encoder)
    return model


def random_config(spec: ModelSpec) -> Any:
    if spec.random_weights == "tiny":
        text = SMOLLM2_SIZES["tiny"]
        vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    else:
        text = SMOLLM2_SIZES["full"] | {"vocab_size": 49280, "tie_word_embeddings": False}
        vision = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    return Idefics3Config(
        text_config=text | {"model_type": "llama"},
        vision_config=vision | {"image_size": 128 if spec.random_weights == "tiny" else 512, "patch_size": 16},
        scale_factor=4,
        image_token_id=text["vocab_size"] - 1,
        pad_token_id=None,
    )


class TileEncoder(VisionEncoder):
    def __init__(self, model: Any, processor: Any, precision: Precision) -> None:
        super().__init__(model.vision_model, [model.connector], precision)
        self._connector = model.connector
        self._rescale: float = processor.rescale_factor
        self._mean, self._std = torch.tensor([processor.image_mean, processor.image_std]).to(self.device)[
            ..., None, None
        ]
        self._patches_per_side: int = self._tower.embeddings.num_patches_per_side
        self.tile_tokens: int = (self._patches_per_side // model.config.scale_factor) ** 2

    def encode_blank(self) -> None:
        side = self._tower.embeddings.image_size
        list(self.encode(np.zeros((1, 3, side, side), np.uint8)))

    def encode(self, tiles: np.ndarray) -> Generator[None, None, Tensor]:
        """Takes (tiles, 3, side, side) bytes. A CPU pauses after each half of a layer, a GPU after a few tiles."""
        on_cpu = self.device.type == "cpu"
        batch = 1 if on_cpu else _GPU_TILES_PER_STEP
        features = []
        for start in range(0, len(tiles), batch):
            if start:
                yield
            hidden = self._embed(tiles[start : start + batch])
            for layer in self._tower.encoder.layers:
                hidden = hidden + layer.self_attn(layer.layer_norm1(hidden))[0]
                if on_cpu:
                    yield
                hidden = hidden + layer.mlp(layer.layer_norm2(hidden))
                if on_cpu:
                    yield
            features.append(self._connector(self._tower.post_layernorm(hidden)).flatten(0, 1))
        return torch.cat(features)

    def _embed(self, tiles: np.ndarray) -> Tensor:
        pixels = (upload(tiles, self.device, np.uint8) * self._rescale - self._mean) / self._std
        every_patch = pixels.new_ones(len(tiles), self._patches_per_side, self._patches_per_side, dtype=torch.bool)
        return self._tower.embeddings(pixels.to(self._dtype), every_patch)


class VisionProcessor(MultiModalProcessor):
    """A picture's setting is the most tiles along its longer side, and a video's is the most frames."""

    kinds = ("image", "video")

    def __init__(self, encoder: TileEncoder, processor: Any, renderer: PromptRenderer, options: Options) -> None:
        super().__init__(int(options.feature_cache_mb * MB))
        self._encoder = encoder
        self._processor = processor
        self._words = partial(renderer.encode, special=True)
        self._side: int = processor.max_image_size["longest_edge"]
        self._max_across: int = max(1, processor.size["longest_edge"] // self._side)
        self._tile = [FEATURE] * encoder.tile_tokens

        most = options.max_frames or (8 if encoder.device.type == "cpu" else 64)
        frame_tokens = len(self._frame(99 * 3600))
        self._video_scales = [MediaSize(count * frame_tokens, count) for count in halvings(most)]
        self._image_scales = [
            MediaSize(len(self._picture(across, across) if across > 1 else self._picture()), across)
            for across in range(self._max_across, 0, -1)
        ]

    def scales(self, media: Media) -> list[MediaSize]:
        if media.kind == "video":
            return self._video_scales
        return self._image_scales if media.detail == "high" else self._image_scales[-1:]

    def read(self, media: Media, setting: int) -> tuple[MediaLayout, Encode]:
        if media.kind == "video":
            frames = sample_frames(media.data, fps=_FRAMES_PER_S, max_frames=setting, max_side=2 * self._side)
            tokens = [token for frame in frames for token in self._frame(frame.time_s)]
            tiles = self._cut([frame.image for frame in frames], do_resize=False, do_image_splitting=False)
        elif setting == 1:
            image = decode_image(media.data, max_side=self._max_across * self._side)
            tokens, tiles = self._picture(), self._cut([image], do_resize=False, do_image_splitting=False)
        else:
            image = decode_image(media.data, max_side=setting * self._side)
            # Enlarging a picture much adds tiles, which are slow, and no detail.
            across = max(2, -(-max(image.size) // self._side))
            tiles = self._cut([image], size={"longest_edge": across * self._side}, do_image_splitting=True)
            tokens = self._picture(tiles["rows"][0][0], tiles["cols"][0][0])
        return MediaLayout(tokens), partial(self._encoder.encode, tiles["pixel_values"][0])

    def _cut(self, images: list[Image.Image], **settings: Any) -> Any:
        # Tiles wait for the encoder as bytes, a quarter of their final size.
        as_bytes = {"do_rescale": False, "do_normalize": False, "do_pad": False}
        return self._processor([images], return_row_col_info=True, **as_bytes, **settings)

    def _picture(self, rows: int = 0, columns: int = 0) -> list[int]:
        """The tiles of the grid, if there is one, and then the whole picture as one tile."""
        tokens = []
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                tokens += self._words(f"{_MARK}<row_{row}_col_{column}>") + self._tile
            tokens += self._words("\n" if row < rows else "\n\n")
        return tokens + self._words(f"{_MARK}<global-img>") + self._tile + self._words(_MARK)

    def _frame(self, time_s: float) -> list[int]:
        minutes, seconds = divmod(round(time_s), 60)
        return self._words(f"\nFrame from {minutes:02}:{seconds:02}:") + self._picture()
