"""Text chat with any Llama, Qwen2 or Qwen3 checkpoint that has a chat template."""

from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

from gateway.config.catalogue import CATALOGUE
from gateway.engine.hub import locate
from gateway.engine.loader import Size
from gateway.engine.memory import MemoryNeeds
from gateway.runners.base import ModelSpec
from gateway.runners.chat.language_model import LanguageModel
from gateway.runners.chat.loading import ChatLoader, download
from gateway.runners.chat.options import ChatOptions
from gateway.runners.chat.runner import ChatRunner
from gateway.runners.chat.tokenizer import ChatTokenizer

__all__ = ["download", "load", "memory_needs"]

SMOLLM2_SIZES = {
    "tiny": {
        "vocab_size": 320,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 8192,
    },
    "full": {
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    },
}
_MEASURED = {CATALOGUE[name].source for name in ("smollm2", "smollm2-360m", "smollm2-1.7b")}


def memory_needs(spec: ModelSpec) -> MemoryNeeds:
    return _loader(spec, spec.read_options(ChatOptions)).memory_needs()


def load(spec: ModelSpec) -> ChatRunner:
    options = spec.read_options(ChatOptions)
    if options.precision == "auto" and _suits_int8(spec):
        options.precision = "int8"
    loader = _loader(spec, options)
    tokenizer = ChatTokenizer.load(loader.checkpoint, loader.config)
    stock = loader.load()
    runner = ChatRunner(LanguageModel.dense(stock.model, stock.lm_head, options), tokenizer)
    runner.warm_up(capture=spec.device.startswith("cuda"))
    return runner


def _loader(spec: ModelSpec, options: ChatOptions) -> ChatLoader:
    return ChatLoader(spec, options, AutoModelForCausalLM, partial(random_config, source=spec.source))


def _suits_int8(spec: ModelSpec) -> bool:
    """Only where its speed and its cost in perplexity have been measured."""
    is_measured = spec.source in _MEASURED and spec.random_weights != "tiny"
    return is_measured and spec.device == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def random_config(size: Size, source: str) -> Any:
    if size == "tiny" or source == CATALOGUE["smollm2"].source:
        return LlamaConfig(**SMOLLM2_SIZES[size])
    return AutoConfig.from_pretrained(locate(source, ["config.json"], []), trust_remote_code=False)
