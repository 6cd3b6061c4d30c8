"""Chat about pictures and video with MiniCPM-V 4.6, whose language model is mostly recurrent."""

from typing import Any

import torch
from transformers import MiniCPMV4_6ForConditionalGeneration, MiniCPMV4_6ImageProcessorPil

from gateway.engine.memory import MemoryNeeds
from gateway.engine.recurrent import RecurrentState
from gateway.errors import SetupError
from gateway.models.minicpm_v.config import Options, random_config
from gateway.models.minicpm_v.encoder import CropEncoder
from gateway.models.minicpm_v.model import HybridLanguageModel, HybridRunner
from gateway.models.minicpm_v.processor import VisionProcessor
from gateway.runners.base import ModelSpec
from gateway.runners.chat.loading import ChatLoader, download
from gateway.runners.chat.tokenizer import ChatTokenizer

__all__ = ["download", "load", "memory_needs"]

# The model ends a reply with either, and the published configuration names only the first.
_END_TOKENS = ("<|endoftext|>", "<|im_end|>")


def memory_needs(spec: ModelSpec) -> MemoryNeeds:
    loader = ChatLoader(spec, spec.read_options(Options), MiniCPMV4_6ForConditionalGeneration, random_config)
    return loader.memory_needs(_state_bytes(loader.config))


def load(spec: ModelSpec) -> HybridRunner:
    options = spec.read_options(Options)
    loader = ChatLoader(spec, options, MiniCPMV4_6ForConditionalGeneration, random_config)
    _check_supported(loader.config)
    tokenizer = ChatTokenizer.load(loader.checkpoint, loader.config, end_tokens=_END_TOKENS)
    # Used for its settings and its geometry. The whole processor would need torchvision.
    kind = MiniCPMV4_6ImageProcessorPil
    processor = loader.checkpoint.read(kind.from_pretrained, lambda size: kind())
    processor.downsample_mode = options.downsample or loader.config.downsample_mode
    stock = loader.load(loader.memory_needs(_state_bytes(loader.config)))
    encoder = CropEncoder(stock.model, processor, options.precision)
    encoder.warm_up()
    network = HybridLanguageModel(stock.model.language_model, stock.lm_head, options)
    runner = HybridRunner(network, tokenizer, VisionProcessor(encoder, processor, tokenizer.renderer, options))
    runner.warm_up(capture=spec.device.startswith("cuda"))
    return runner


def _state_bytes(config: Any) -> int:
    """The size of one job's recurrent state."""
    state = RecurrentState(config.text_config, 0, torch.device("meta"))
    return state.tails.nbytes + state.matrices.nbytes


def _check_supported(config: Any) -> None:
    if (text_type := config.text_config.model_type) != "qwen3_5_text":
        raise SetupError(f"The text model is a {text_type!r}, and not a dense Qwen3.5.")
    if config.merger_times != 1 or {*config.merge_kernel_size, *config.vision_config.window_kernel_size} != {2}:
        raise SetupError("The model merges patches in another way than MiniCPM-V 4.6, which is not supported.")
