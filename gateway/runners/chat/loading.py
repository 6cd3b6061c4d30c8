"""From a model's specification to its memory needs, its transformers model and its tokenizer."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig

from gateway.engine import awq
from gateway.engine.backbones import sliding_windows
from gateway.engine.linear import compute_dtype, layer_rules
from gateway.engine.loader import Checkpoint, Part, Size, empty_model, transformers_key_map
from gateway.engine.memory import MB, KVCacheNeeds, MemoryNeeds, allocate, weight_bytes
from gateway.engine.pages import PAGE_TOKENS, pages_for
from gateway.engine.quantization import INT8, Scheme
from gateway.runners.base import ModelSpec
from gateway.runners.chat.options import LEAST_CONTEXT_TOKENS, ChatOptions, kv_shape, runs_on_int8_kernels
from gateway.runners.chat.tokenizer import ChatTokenizer

_TEXT_LAYERS = r"^model\.((language|text)_model\.)?layers"
# The most KV cache that is worth having, beyond one whole context.
_CPU_KV_BYTES, _GPU_KV_TOKENS_PER_JOB = 400 * MB, 2048
# A job costs little besides its pages, and short ones can share even the smallest cache.
_LEAST_GPU_JOBS = 4
# On a GPU: libraries' workspaces and graphs, and a vision tower's activations.
_GRAPH_BYTES, _TOWER_BYTES = 300 * MB, 400 * MB
# Sampling holds about this many float32 copies of a reply's logits, and a layer this many of its widest output.
_LOGIT_COPIES, _LAYER_COPIES = 8, 6


def download(spec: ModelSpec) -> None:
    checkpoint = Checkpoint(spec.source, spec.random_weights)
    checkpoint.download()
    if config := checkpoint.read(AutoConfig.from_pretrained, lambda size: None):
        ChatTokenizer.load(checkpoint, config)


def has_experts(config: Any) -> bool:
    """Whether the model is a mixture of experts. On a CPU, only `int4` and `bfloat16` make experts smaller."""
    return bool(config.model_type == "qwen3_moe")


class ChatLoader:
    """Plans a chat model's memory and loads it. Holds the transformers model, which has no weights until `load`."""

    def __init__(
        self, spec: ModelSpec, options: ChatOptions, architecture: Any, random_config: Callable[[Size], Any]
    ) -> None:
        self.checkpoint = Checkpoint(spec.source, spec.random_weights)
        self.config = self.checkpoint.read(AutoConfig.from_pretrained, random_config)
        self._name, self._options, self._device = spec.name, options, torch.device(spec.device)
        self._dtype = compute_dtype(self._device, options.precision, quantizes=True)
        # On a CPU the weights may stay in their checkpoint's type, for the caller to convert a layer at a time.
        is_compacted = self._device.type == "cpu" and options.is_compacted and not has_experts(self.config)
        self._weight_dtype = (self.config.dtype or torch.float32) if is_compacted else self._dtype
        self._stock = empty_model(architecture, self.config)
        self.rules = layer_rules(self._device, options.precision, _TEXT_LAYERS)
        self.runs_on_kernels = runs_on_int8_kernels(self.config.get_text_config(), options.precision, self._device)
        if self.runs_on_kernels:
            self.rules = {}
        elif self.rules:
            self.rules = {**self.rules, r"^lm_head\.": INT8}
        self._awq_group = None if self._device.type == "cpu" else awq.group_size(self.config)

    def memory_needs(self, state_bytes: int = 0) -> MemoryNeeds:
        """What the model would take on its device.

        `state_bytes` is what each job has besides its pages. The jobs share one pool of pages.
        """
        options, text = self._options, self.config.get_text_config()
        job_bytes = state_bytes + _LOGIT_COPIES * text.vocab_size * torch.float32.itemsize
        if window := max(filter(None, sliding_windows(text)), default=0):
            shape = kv_shape(text, options.precision, self._device)
            job_bytes += window * shape.token_bytes // shape.layers
        least_bytes = job_bytes + int(getattr(options, "feature_cache_mb", 0) * MB)
        if self._device.type != "cpu":
            widest = max(text.intermediate_size, 2 * text.hidden_size) * self._dtype.itemsize
            least_bytes += _GRAPH_BYTES + _LAYER_COPIES * options.choose_prefill(self._device) * widest
            least_bytes += 0 if text is self.config else _TOWER_BYTES
        published = {_TEXT_LAYERS: Scheme(4, self._awq_group)} if self._awq_group else None
        weights = weight_bytes(self._stock, self._weight_dtype, published or self.rules)
        jobs = options.choose_max_jobs(self._device)
        kv_cache, least_jobs = self._kv_cache_needs(text, jobs), 1 if self._device.type == "cpu" else _LEAST_GPU_JOBS
        return MemoryNeeds(weights, least_bytes, job_bytes, jobs, options.max_jobs, kv_cache, least_jobs)

    def load(self, needs: MemoryNeeds | None = None, **settings: Any) -> Any:
        """Allocates, and then reads the weights."""
        self.allocate(needs)
        return self.read_weights(**settings)

    def allocate(self, needs: MemoryNeeds | None = None) -> None:
        """Fills in the options that were left to the device's memory. `needs` replaces those of a plain chat model."""
        allocation = allocate(self._name, needs or self.memory_needs(), self._device)
        self._options.max_jobs, self._options.kv_cache_mb = allocation.streams, allocation.kv_cache_bytes / MB

    def converted(self, convert: Callable[[], Part], *settings: object) -> Part:
        """Calls `convert`, unless it makes layers for the CPU's kernels and its result is on disk."""
        if not self.runs_on_kernels:
            return convert()
        return self.checkpoint.converted("chat", (self._options.precision, *settings), convert)

    def read_weights(self, **settings: Any) -> Any:
        """Fills the transformers model with the checkpoint's weights, and returns it."""
        settings |= {"key_map": transformers_key_map(self._stock), "rules": self.rules}
        self.checkpoint.load(self._stock, self._device, self._weight_dtype, **settings)
        return self._stock

    def _kv_cache_needs(self, text: Any, jobs: int) -> KVCacheNeeds:
        """The least and the most KV cache that is of use to that many jobs."""
        options = self._options
        context = options.choose_context(text.max_position_embeddings, self._device)
        if options.kv_cache_mb:
            return KVCacheNeeds(round(options.kv_cache_mb * MB), round(options.kv_cache_mb * MB))
        page_bytes = PAGE_TOKENS * kv_shape(text, options.precision, self._device).token_bytes
        least_pages = pages_for(options.context_tokens or min(context, LEAST_CONTEXT_TOKENS))
        on_cpu = self._device.type == "cpu"
        ample_pages = _CPU_KV_BYTES // page_bytes if on_cpu else pages_for(jobs * _GPU_KV_TOKENS_PER_JOB)
        most_pages = max(pages_for(context), min(ample_pages, jobs * pages_for(context)))
        return KVCacheNeeds(least_pages * page_bytes, most_pages * page_bytes)
