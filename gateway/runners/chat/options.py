"""The settings of a chat model, and the limits that follow from them on a device."""

from dataclasses import dataclass
from typing import Annotated

import msgspec
import torch

from gateway.engine.linear import Precision
from gateway.engine.memory import free_bytes, require_memory
from gateway.engine.pages import PAGE_TOKENS, KVShape, pages_for
from gateway.errors import SetupError

Count = Annotated[int, msgspec.Meta(ge=1)]

MB = 10**6
_CPU_KV_BYTES = 400 * MB
# The rest is for activations, graphs, and the models that load afterwards.
_GPU_KV_SHARE = 0.3


class ChatOptions(msgspec.Struct, forbid_unknown_fields=True):
    """What is left out is chosen to suit the device."""

    precision: Precision = "auto"
    max_jobs: Count | None = None
    context_tokens: Annotated[int, msgspec.Meta(ge=PAGE_TOKENS)] | None = None
    kv_cache_mb: Annotated[float, msgspec.Meta(gt=0)] | None = None
    prefill_tokens: Count | None = None
    """How much of the waiting prompts one step reads. More reads them sooner, and holds other replies up for longer."""


@dataclass(frozen=True)
class ChatLimits:
    max_jobs: int
    context_tokens: int
    kv_bytes: int
    prefill_tokens: int

    @classmethod
    def choose(cls, options: ChatOptions, shape: KVShape, trained_tokens: int, device: torch.device) -> "ChatLimits":
        """For a model whose weights are already on the device. The pool always holds one whole context."""
        on_cpu = device.type == "cpu"
        max_jobs = options.max_jobs or (16 if on_cpu else 128)
        context = options.context_tokens or min(trained_tokens, 8192 if on_cpu else 32768)
        if context > trained_tokens:
            raise SetupError(f"context_tokens is {context:,}, and the model has only {trained_tokens:,} positions.")
        page_bytes = shape.token_bytes * PAGE_TOKENS
        context_bytes = pages_for(context) * page_bytes
        if options.kv_cache_mb is None:
            affordable = _CPU_KV_BYTES if on_cpu else int(free_bytes(device) * _GPU_KV_SHARE)
            kv_bytes = max(context_bytes, min(affordable, max_jobs * context_bytes))
        else:
            kv_bytes = int(options.kv_cache_mb * MB)
        if kv_bytes < context_bytes:
            raise SetupError(
                f"A context of {context:,} tokens needs {context_bytes / MB:,.1f} MB of KV cache, and kv_cache_mb is "
                f"{options.kv_cache_mb:g}. Raise it, or lower context_tokens."
            )
        require_memory(device, kv_bytes, "The KV cache", "Lower context_tokens or kv_cache_mb.")
        return cls(max_jobs, context, kv_bytes, options.prefill_tokens or (64 if on_cpu else 2048))
