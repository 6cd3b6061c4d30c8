"""transformers' model of the whole family, from a checkpoint or with random weights, and its tokenizer."""

from typing import Any

import torch
from transformers import Qwen3OmniMoeConfig, Qwen3OmniMoeForConditionalGeneration
from transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe import Qwen3OmniMoeThinkerModel

from gateway.engine.hub import locate
from gateway.engine.linear import compute_dtype
from gateway.engine.loader import Checkpoint
from gateway.engine.memory import require_memory
from gateway.engine.pages import KVShape
from gateway.engine.weights import count_parameters, load_checkpoint, random_model
from gateway.errors import SetupError
from gateway.models.qwen3_omni.options import Options
from gateway.models.qwen3_omni.sizes import random_config, random_tokenizer
from gateway.runners.base import ModelSpec
from gateway.runners.chat.options import MB
from gateway.runners.chat.tokenizer import ChatTokenizer

# Left as it is, a thinker makes the whole model ignore the talker's and the vocoder's unused keys.
Qwen3OmniMoeThinkerModel._keys_to_ignore_on_load_unexpected = None

# Activations, graphs, and the talker's and the vocoder's state.
_GPU_WORKING_BYTES = 4000 * MB
_USUAL_CONTEXT_TOKENS = 32768
# The template would put an empty thought before each reply, which the talker was not trained to follow.
_NO_EMPTY_THOUGHT = "{%- set enable_thinking = true -%}"


def load_stock(spec: ModelSpec, options: Options) -> tuple[Any, ChatTokenizer]:
    device = torch.device(spec.device)
    dtype = compute_dtype(device, options.precision)
    config = random_config(spec.random_weights) if spec.random_weights else _read_config(spec.source)
    _require_room(config, options, device, dtype)
    checkpoint, prefix = Checkpoint(spec.source, spec.random_weights), _NO_EMPTY_THOUGHT * config.enable_audio_output
    tokenizer = ChatTokenizer.load(checkpoint, config, prefix, toy=random_tokenizer)
    if spec.random_weights:
        return random_stock(config, device, dtype), tokenizer
    folder = locate(spec.source)
    try:
        stock = load_checkpoint(Qwen3OmniMoeForConditionalGeneration, folder, device, dtype)
    except RuntimeError as error:
        if "CONVERSION" not in str(error):
            raise
        raise SetupError(
            f"The experts' weights in {folder} could not be joined: some are missing or misshapen."
        ) from None
    return stock, tokenizer


def random_stock(config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """A token's embedding outweighs what the layers add, or deep layers would send every token to the same experts."""
    stock = random_model(Qwen3OmniMoeForConditionalGeneration, config, device, dtype)
    for module in stock.modules():
        if isinstance(module, torch.nn.Embedding):
            module.weight.mul_(module.embedding_dim**0.5)
    for backbone in (stock.thinker.model.language_model, stock.talker.model):
        for layer in backbone.layers:
            layer.self_attn.o_proj.weight.div_(len(backbone.layers) ** 0.5)
            for weight in layer.mlp.experts.parameters():
                weight.mul_(weight.shape[1] ** 0.5)  # They were scaled as if an expert's matrix were one row.
    for weight in stock.code2wav.decoder[-1].parameters():
        weight.div_(200)  # Or most samples would be clipped.
    return stock


def _read_config(source: str) -> Any:
    """Alone, so that a device which is too small is found out before 70 GB are downloaded."""
    folder = locate(source, ["config.json"], [])
    try:
        return Qwen3OmniMoeConfig.from_pretrained(folder)
    except (OSError, ValueError) as error:
        raise SetupError(f"Could not read the configuration in {folder}: {error}") from None


def _require_room(config: Any, options: Options, device: torch.device, dtype: torch.dtype) -> None:
    needed = count_parameters(Qwen3OmniMoeForConditionalGeneration, config) * dtype.itemsize
    if device.type == "cuda":
        token_bytes = KVShape.of(config.get_text_config(), dtype).token_bytes
        kv_bytes = (options.kv_cache_mb or 0) * MB or (options.context_tokens or _USUAL_CONTEXT_TOKENS) * token_bytes
        needed += int(kv_bytes + options.feature_cache_mb * MB) + _GPU_WORKING_BYTES
    advice = "It is meant for one GPU of 80 GB. context_tokens, kv_cache_mb and feature_cache_mb can save a few GB."
    require_memory(device, needed, "Qwen3-Omni", advice)
