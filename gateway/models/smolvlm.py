"""Chat about pictures and video with SmolVLM, whose encoder reads square tiles."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import Idefics3Config, Idefics3ForConditionalGeneration, Idefics3ImageProcessorPil

from gateway.broker.messages import Media
from gateway.config.catalogue import CATALOGUE
from gateway.engine.features import Encode
from gateway.engine.linear import Precision
from gateway.engine.loader import Size
from gateway.engine.memory import MB, MemoryNeeds
from gateway.media.images import decode_image
from gateway.media.video import sample_frames
from gateway.models.causal_lm import SMOLLM2_SIZES
from gateway.runners.base import ModelSpec
from gateway.runners.chat.language_model import DenseParts, LanguageModel
from gateway.runners.chat.loading import ChatLoader, download
from gateway.runners.chat.multimodal import FEATURE, MediaLayout, MediaSize, MultiModalProcessor, halvings
from gateway.runners.chat.options import ChatOptions, Count
from gateway.runners.chat.renderer import PromptRenderer
from gateway.runners.chat.rounding import PASSAGE
from gateway.runners.chat.runner import ChatRunner
from gateway.runners.chat.tokenizer import ChatTokenizer
from gateway.runners.chat.vision import FRAMES_PER_S, VisionEncoder

__all__ = ["download", "load", "memory_needs"]

_MARK = "<fake_token_around_image>"


class Options(ChatOptions):
    max_frames: Count | None = None
    feature_cache_mb: Annotated[float, msgspec.Meta(ge=0)] = 64


def memory_needs(spec: ModelSpec) -> MemoryNeeds:
    return ChatLoader(spec, _options(spec), Idefics3ForConditionalGeneration, random_config).memory_needs()


def load(spec: ModelSpec) -> ChatRunner:
    options = _options(spec)
    loader = ChatLoader(spec, options, Idefics3ForConditionalGeneration, random_config)
    tokenizer = ChatTokenizer.load(loader.checkpoint, loader.config)
    processor = loader.checkpoint.read(Idefics3ImageProcessorPil.from_pretrained, _random_processor)
    loader.allocate()

    def convert() -> tuple[TileEncoder, DenseParts]:
        stock, passage = loader.read_weights(), tokenizer.renderer.encode(PASSAGE, special=False)
        encoder = TileEncoder(stock.model, processor, "int8" if loader.runs_on_kernels else options.precision)
        return encoder, DenseParts.take(stock.model.text_model, stock.lm_head, options.precision, passage)

    encoder, parts = loader.converted(convert)
    encoder.warm_up()
    network = LanguageModel.dense(parts, loader.config.text_config, options)
    runner = ChatRunner(network, tokenizer, VisionProcessor(encoder, processor, tokenizer.renderer, options))
    runner.warm_up(capture=spec.device.startswith("cuda"))
    return runner


def _options(spec: ModelSpec) -> Options:
    """The model's settings. On a CPU, int8 is the default for the one checkpoint whose loss has been measured."""
    options = spec.read_options(Options)
    is_measured = spec.source == CATALOGUE["smolvlm"].source and spec.random_weights != "tiny"
    if options.precision == "auto" and spec.device == "cpu" and is_measured:
        options.precision = "int8"
    return options


def _random_processor(size: Size) -> Any:
    side = random_config(size).vision_config.image_size
    return Idefics3ImageProcessorPil(size={"longest_edge": 4 * side}, max_image_size={"longest_edge": side})


def random_config(size: Size) -> Any:
    if size == "tiny":
        text = SMOLLM2_SIZES["tiny"]
        vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    else:
        text = SMOLLM2_SIZES["full"] | {"vocab_size": 49280, "tie_word_embeddings": False}
        vision = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    return Idefics3Config(
        text_config=text | {"model_type": "llama"},
        vision_config=vision | {"image_size": 128 if size == "tiny" else 512, "patch_size": 16},
        scale_factor=4,
        image_token_id=text["vocab_size"] - 1,
        pad_token_id=None,
    )


class TileEncoder(VisionEncoder):
    """SmolVLM's vision tower and connector, from square tiles to the language model's embeddings."""

    gpu_crops_per_step = 8

    def __init__(self, model: Any, processor: Any, precision: Precision) -> None:
        super().__init__(model.vision_model, [model.connector], processor, precision)
        self._connector = model.connector
        self._patches_per_side: int = self._tower.embeddings.num_patches_per_side
        self.least_side = self._tower.embeddings.image_size
        self.tile_tokens: int = (self._patches_per_side // model.config.scale_factor) ** 2

    def _stages(self, pixels: Tensor) -> Iterator[Tensor | None]:
        every_patch = pixels.new_ones(len(pixels), self._patches_per_side, self._patches_per_side, dtype=torch.bool)
        hidden = self._tower.embeddings(pixels, every_patch)
        for layer in self._tower.encoder.layers:
            hidden = hidden + layer.self_attn(layer.layer_norm1(hidden))[0]
            yield None
            hidden = hidden + layer.mlp(layer.layer_norm2(hidden))
            yield None
        yield self._connector(self._tower.post_layernorm(hidden)).flatten(0, 1)


class VisionProcessor(MultiModalProcessor):
    """Prepares pictures and video for SmolVLM.

    A picture's setting is the most tiles along its longer side, and a video's is the most frames.
    """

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

    def decode(self, media: Media, setting: int) -> tuple[MediaLayout, Encode]:
        if media.kind == "video":
            frames = sample_frames(media.data, fps=FRAMES_PER_S, max_frames=setting, max_side=2 * self._side)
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
        return MediaLayout(tokens), partial(self._encoder.encode, np.moveaxis(tiles["pixel_values"][0], 1, 3))

    def _cut(self, images: list[Image.Image], **settings: Any) -> Any:
        """Has the image processor cut pictures into tiles, left as bytes."""
        # Tiles wait for the encoder as bytes, a quarter of their final size.
        as_bytes = {"do_rescale": False, "do_normalize": False, "do_pad": False}
        return self._processor([images], return_row_col_info=True, **as_bytes, **settings)

    def _picture(self, rows: int = 0, columns: int = 0) -> list[int]:
        """A picture's prompt tokens: the tiles of its grid, if there is one, and then the whole picture as one tile."""
        tokens = []
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                tokens += self._words(f"{_MARK}<row_{row}_col_{column}>") + self._tile
            tokens += self._words("\n" if row < rows else "\n\n")
        return tokens + self._words(f"{_MARK}<global-img>") + self._tile + self._words(_MARK)

    def _frame(self, time_s: float) -> list[int]:
        """The prompt tokens of one video frame, with its time."""
        minutes, seconds = divmod(round(time_s), 60)
        return self._words(f"\nFrame from {minutes:02}:{seconds:02}:") + self._picture()
