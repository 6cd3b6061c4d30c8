"""The settings of a chat model, and the limits that follow from them on a device."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec
import torch

from gateway.engine.backbones import sliding_windows
from gateway.engine.linear import Precision, compute_dtype
from gateway.engine.memory import MB
from gateway.engine.pages import PAGE_TOKENS, KVShape, pages_for
from gateway.errors import SetupError

Count = Annotated[int, msgspec.Meta(ge=1)]

LEAST_CONTEXT_TOKENS = 2048
_INT8_TYPES = ("llama", "qwen2", "qwen3", "mistral", "granite", "granitemoehybrid")


class ChatOptions(msgspec.Struct, forbid_unknown_fields=True):
    """A chat model's settings. What is left out is chosen to suit the device."""

    precision: Precision = "auto"
    max_jobs: Count | None = None
    context_tokens: Annotated[int, msgspec.Meta(ge=PAGE_TOKENS)] | None = None
    kv_cache_mb: Annotated[float, msgspec.Meta(gt=0)] | None = None
    prefill_tokens: Count | None = None
    """How much of the waiting prompts one step reads. More reads them sooner, and holds other replies up for longer."""

    @property
    def is_compacted(self) -> bool:
        """Whether, on a CPU, the family converts its layers itself once they are loaded."""
        return self.precision not in ("float32", "bfloat16")

    def choose_max_jobs(self, device: torch.device) -> int:
        return self.max_jobs or (16 if device.type == "cpu" else 128)

    def choose_prefill(self, device: torch.device) -> int:
        """The most prompt tokens in one step."""
        return self.prefill_tokens or (64 if device.type == "cpu" else 2048)

    def choose_context(self, trained_tokens: int, device: torch.device) -> int:
        """The context's length in tokens. Raises if more is asked for than the model was trained on."""
        context = self.context_tokens or min(trained_tokens, 8192 if device.type == "cpu" else 32768)
        if context > trained_tokens:
            raise SetupError(f"context_tokens is {context:,}, and the model has only {trained_tokens:,} positions.")
        return context


def runs_on_int8_kernels(config: Any, precision: Precision, device: torch.device) -> bool:
    """Whether all of a text model's layers run on the CPU's kernels.

    If not, `int8` or `int4` is for its products alone.
    """
    if precision not in ("int8", "int4") or device.type != "cpu" or config.model_type not in _INT8_TYPES:
        return False
    is_plain = config.hidden_act == "silu" and not any(sliding_windows(config))
    return is_plain and KVShape.of(config, torch.float32).head_size % PAGE_TOKENS == 0


def kv_shape(config: Any, precision: Precision, device: torch.device) -> KVShape:
    """The shape of the model's keys and values. Recurrent layers keep nothing in the pool."""
    is_int8 = runs_on_int8_kernels(config, precision, device)
    dtype = torch.bfloat16 if is_int8 else compute_dtype(device, precision, quantizes=True)
    recurrent = (getattr(config, "layer_types", None) or []).count("linear_attention")
    return replace(KVShape.of(config, dtype), layers=config.num_hidden_layers - recurrent)


@dataclass(frozen=True)
class ChatLimits:
    """A chat model's limits, once its settings and its device's memory are known."""

    max_jobs: int
    context_tokens: int
    kv_bytes: int
    prefill_tokens: int

    @classmethod
    def choose(cls, options: ChatOptions, shape: KVShape, trained_tokens: int, device: torch.device) -> "ChatLimits":
        """The limits, from settings that the memory plan has filled in.

        The default context is no longer than the cache holds.
        """
        assert options.kv_cache_mb is not None
        kv_bytes, context = round(options.kv_cache_mb * MB), options.choose_context(trained_tokens, device)
        page_bytes = shape.token_bytes * PAGE_TOKENS
        if not options.context_tokens:
            context = min(context, max(LEAST_CONTEXT_TOKENS, kv_bytes // page_bytes * PAGE_TOKENS))
        if kv_bytes < (context_bytes := pages_for(context) * page_bytes):
            raise SetupError(
                f"A context of {context:,} tokens needs {context_bytes / MB:,.1f} MB of KV cache, and kv_cache_mb is "
                f"{options.kv_cache_mb:g}. Raise it, or lower context_tokens."
            )
        return cls(options.choose_max_jobs(device), context, kv_bytes, options.choose_prefill(device))
