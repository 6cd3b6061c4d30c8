"""Linear layers with smaller weights. A decoding step on a CPU takes as long as reading its weights does."""

from typing import Literal

import torch
from torch import Tensor, nn

from gateway.engine.quantization import QuantizedLinear, QuantizedWeight, Rules, decoder_rules
from gateway.errors import SetupError

Precision = Literal["auto", "float32", "bfloat16", "float16", "int8", "int4"]
"""Integers, and on a CPU "float16", are how the weights of linear layers are stored. All else is as for "auto"."""

_BLOCK_OUTPUTS = 4096


def layer_rules(device: str | torch.device, precision: Precision, layers: str) -> Rules:
    """What the loader quantises, for a family that passes its layers to `compact`, which makes a CPU's int8 ones."""
    return {} if torch.device(device).type == "cpu" and precision == "int8" else decoder_rules(precision, layers)


def compute_dtype(device: str | torch.device, precision: Precision, *, quantizes: bool = False) -> torch.dtype:
    """The type to load a model in, and that of its activations. `quantizes` is whether its family can be quantised."""
    is_cpu = torch.device(device).type == "cpu"
    if not quantizes and (precision == "int4" or (precision == "int8" and not is_cpu)):
        raise SetupError(f'This model has no precision "{precision}" on {device}. Use "auto".')
    if is_cpu:
        return torch.bfloat16 if precision == "bfloat16" else torch.float32
    if precision in ("auto", "int8", "int4"):
        emulated = torch.device(device).type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
        return torch.float16 if emulated else torch.bfloat16
    dtype: torch.dtype = getattr(torch, precision)
    return dtype


def compact_linears(module: nn.Module, precision: Precision) -> None:
    """Swaps each `nn.Linear` below `module` for one with smaller weights, which has no `weight` attribute."""
    for name, child in module.named_children():
        if type(child) is nn.Linear:
            setattr(module, name, compact(child, precision))
        else:
            compact_linears(child, precision)


def compact(linear: nn.Linear, precision: Precision) -> nn.Module:
    """A CPU's float32 layer with its weights in int8 or float16, as `precision` asks.

    Any other layer is returned as it is.
    """
    if isinstance(linear, QuantizedLinear):
        return linear
    if linear.weight.device.type != "cpu" or linear.weight.dtype != torch.float32 or precision == "float32":
        return linear
    if precision == "int8":
        from gateway.engine.int8.product import Int8Linear

        return Int8Linear(linear)
    if torch.backends.quantized.engine in ("x86", "fbgemm"):
        return _HalfLinear(linear)
    if precision == "float16":
        raise SetupError('Precision "float16" needs an x86 processor with AVX2. Use "auto", "float32" or "int8".')
    return linear


def fuse_quantized(*linears: QuantizedLinear) -> QuantizedLinear:
    biases = [linear.bias for linear in linears if linear.bias is not None]
    return QuantizedLinear(
        QuantizedWeight.join([each.weight for each in linears]), torch.cat(biases) if biases else None
    )


def fuse(*linears: nn.Linear) -> nn.Linear:
    """One layer whose output is those of `linears`, side by side."""
    bias = None if linears[0].bias is None else torch.cat([linear.bias.detach() for linear in linears])
    return linear_of(torch.cat([linear.weight.detach() for linear in linears]), bias)


def linear_of(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = nn.Parameter(weight.contiguous(), requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias, requires_grad=False)
    return linear


class _HalfLinear(nn.Module):
    """A linear layer that stores float16 and multiplies in float32, which loses next to nothing."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        # Packing transposes, which takes three times as long for a matrix too large for the processor's cache.
        weights = linear.weight.detach().split(_BLOCK_OUTPUTS)
        biases = [None] * len(weights) if linear.bias is None else linear.bias.detach().split(_BLOCK_OUTPUTS)
        self._blocks = list(map(torch.ops.quantized.linear_prepack_fp16, weights, biases))

    def forward(self, inputs: Tensor) -> Tensor:
        # Looking for overrides on packed weights throws and catches a C++ exception, which costs 50 µs a call.
        with torch._C.DisableTorchFunction():
            outputs = [torch.ops.quantized.linear_dynamic_fp16(inputs, block) for block in self._blocks]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
