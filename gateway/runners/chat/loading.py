"""From a model's specification to its memory needs, its transformers model and its tokenizer."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig

from gateway.engine.linear import compute_dtype
from gateway.engine.loader import Checkpoint, Size, empty_model, transformers_key_map
from gateway.engine.memory import MemoryNeeds, plan_streams, weight_bytes
from gateway.runners.base import ModelSpec
from gateway.runners.chat.options import MB, ChatOptions, kv_shape


def download(spec: ModelSpec) -> None:
    Checkpoint(spec.source, spec.random_weights).download()


class ChatLoader:
    """Holds the transformers model, which has no weights until `load`."""

    def __init__(
        self, spec: ModelSpec, options: ChatOptions, architecture: Any, random_config: Callable[[Size], Any]
    ) -> None:
        self.checkpoint = Checkpoint(spec.source, spec.random_weights)
        self.config = self.checkpoint.read(AutoConfig.from_pretrained, random_config)
        self._name, self._options, self._device = spec.name, options, torch.device(spec.device)
        self._dtype = compute_dtype(self._device, options.precision)
        # On a CPU the weights may stay in their checkpoint's type, for the caller to convert a layer at a time.
        is_compacted = self._device.type == "cpu" and options.precision not in ("float32", "bfloat16")
        self._weight_dtype = (self.config.dtype or torch.float32) if is_compacted else self._dtype
        self._stock = empty_model(architecture, self.config)

    def memory_needs(self, state_bytes: int = 0) -> MemoryNeeds:
        """`state_bytes` is what each job has besides its pages. The jobs share one pool of pages."""
        options, text = self._options, self.config.get_text_config()
        context = options.choose_context(text.max_position_embeddings, self._device)
        kv_bytes = int((options.kv_cache_mb or 0) * MB) or context * kv_shape(text, self._dtype).token_bytes
        jobs = options.choose_max_jobs(self._device)
        advice = "Lower context_tokens or kv_cache_mb, or use a smaller model or another device."
        weights = weight_bytes(self._stock, self._weight_dtype)
        return MemoryNeeds(weights, kv_bytes + state_bytes, state_bytes, jobs, options.max_jobs, advice)

    def load(self, state_bytes: int = 0, **settings: Any) -> Any:
        self._options.max_jobs = plan_streams(self._name, self.memory_needs(state_bytes), self._device)
        key_map = transformers_key_map(self._stock)
        self.checkpoint.load(self._stock, self._device, self._weight_dtype, key_map=key_map, **settings)
        return self._stock
