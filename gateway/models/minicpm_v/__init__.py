"""Chat about pictures and video with MiniCPM-V 4.6, whose language model is mostly recurrent."""

from typing import Any

from transformers import MiniCPMV4_6ForConditionalGeneration, MiniCPMV4_6ImageProcessorPil

from gateway.errors import SetupError
from gateway.models.minicpm_v.config import Options, random_config
from gateway.models.minicpm_v.encoder import CropEncoder
from gateway.models.minicpm_v.model import HybridLanguageModel, HybridRunner
from gateway.models.minicpm_v.processor import VisionProcessor
from gateway.runners.base import ModelSpec
from gateway.runners.chat.loading import download, load_parts
from gateway.runners.chat.vision import read_processor, warm_up

__all__ = ["download", "load"]

# The model ends a reply with either, and the published configuration names only the first.
_END_TOKENS = ("<|endoftext|>", "<|im_end|>")


def load(spec: ModelSpec) -> HybridRunner:
    options = spec.read_options(Options)
    architecture = MiniCPMV4_6ForConditionalGeneration
    stock, tokenizer = load_parts(spec, options.precision, architecture, random_config, _END_TOKENS)
    _check_supported(stock.config)
    processor = _processor(spec, options.downsample or stock.config.downsample_mode)
    encoder = CropEncoder(stock.model, processor, options.precision)
    network = HybridLanguageModel(stock.model.language_model, stock.lm_head, options)
    model = HybridRunner(network, tokenizer, VisionProcessor(encoder, processor, tokenizer.renderer, options))
    warm_up(model, encoder)
    return model


def _check_supported(config: Any) -> None:
    if (text_type := config.text_config.model_type) != "qwen3_5_text":
        raise SetupError(f"The text model is a {text_type!r}, and not a dense Qwen3.5.")
    if config.merger_times != 1 or {*config.merge_kernel_size, *config.vision_config.window_kernel_size} != {2}:
        raise SetupError("The model merges patches in another way than MiniCPM-V 4.6, which is not supported.")


def _processor(spec: ModelSpec, downsample_mode: str) -> Any:
    """Used for its settings and its geometry. The whole processor would need torchvision."""
    if spec.random_weights:
        return MiniCPMV4_6ImageProcessorPil(downsample_mode=downsample_mode)
    return read_processor(MiniCPMV4_6ImageProcessorPil, spec.source, downsample_mode=downsample_mode)
