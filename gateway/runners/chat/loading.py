"""From a model's specification to its transformers model and its tokenizer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gateway.engine.hub import locate
from gateway.engine.linear import Precision, compute_dtype
from gateway.engine.weights import load_checkpoint, random_model
from gateway.runners.base import ModelSpec
from gateway.runners.chat.tokenizer import ChatTokenizer


def download(spec: ModelSpec) -> None:
    if not spec.random_weights:
        locate(spec.source)


def load_parts(
    spec: ModelSpec,
    precision: Precision,
    architecture: Any,
    random_config: Callable[[ModelSpec], Any],
    end_tokens: Sequence[str] = (),
) -> tuple[Any, ChatTokenizer]:
    """On a CPU the weights may be in their checkpoint's type, for the caller to convert a layer at a time."""
    device = torch.device(spec.device)
    dtype = compute_dtype(device, precision)
    if spec.random_weights:
        config = random_config(spec)
        return random_model(architecture, config, device, dtype), ChatTokenizer.toy(config.get_text_config().vocab_size)
    folder = locate(spec.source)
    compacted = device.type == "cpu" and precision not in ("float32", "bfloat16")
    model = load_checkpoint(architecture, folder, device, None if compacted else dtype)
    return model, ChatTokenizer.read(folder, model, end_tokens=end_tokens)
