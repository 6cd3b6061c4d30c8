"""Reads Kokoro's weights out of its ONNX graph, under the names that the torch network has."""

import re
from collections.abc import Iterator
from pathlib import Path

import onnx
import torch
from onnx.numpy_helper import to_array
from torch import Tensor

# In order. The exporter keeps the names of most biases, and names a folded weight only by the node that reads it.
_RENAMES = [
    (r"^decoder\.decoder\.generator\.(m_source\.|stft\.istft\.stft\.)?", "vocoder."),
    (r"^(decoder\.decoder|encoder\.predictor|encoder)\.", "planner."),
    (r"text_encoder\.lstms\.([024])\.", lambda match: f"duration_lstms.{int(match[1]) // 2}."),
    (r"text_encoder\.lstms\.([135])\.fc\.", lambda match: f"duration_norms.{int(match[1]) // 2}."),
    (r"cnn\.(\d)\.(cnn\.\d\.)?0\.", r"convs.\1."),
    (r"cnn\.(\d)\.1\.gamma", r"norms.\1.weight"),
    (r"cnn\.(\d)\.1\.beta", r"norms.\1.bias"),
    (r"asr_res\.(asr_res\.)?0\.", "asr_res."),
    (r"linear_layer\.", ""),
    (r"alpha([12])\.(\d)$", r"adain\1.\2.alpha"),
]


def read_weights(path: Path) -> dict[str, Tensor]:
    weights = {}
    for name, weight in _named_weights(onnx.load(path).graph):
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)  # type: ignore[call-overload]
        is_planar = name.startswith("vocoder.") and weight.ndim == 3 and not name.endswith("basis")
        weights[name] = weight[:, :, None] if is_planar else weight
    del weights["vocoder.window_sum"]
    return weights


def _named_weights(graph: onnx.GraphProto) -> Iterator[tuple[str, Tensor]]:
    """Each weight in the ONNX graph, named after its module and laid out as torch has it."""
    stored = {weight.name: torch.tensor(to_array(weight)) for weight in graph.initializer}
    for name in [name for name in stored if name.startswith(("encoder.", "decoder."))]:
        yield name, stored.pop(name)
    for node in graph.node:
        module = ".".join(node.name.split("/")[1:-1])
        if node.op_type == "LSTM":
            yield from _lstm_weights(module, *(stored[name] for name in node.input[1:4]))
        elif node.op_type in ("Conv", "ConvTranspose", "MatMul") and node.input[1] in stored:
            weight = stored.pop(node.input[1])
            yield f"{module}.weight", weight.T.contiguous() if node.op_type == "MatMul" else weight


def _lstm_weights(module: str, inputs: Tensor, hidden: Tensor, biases: Tensor) -> Iterator[tuple[str, Tensor]]:
    """An ONNX LSTM's weights under torch's names, with the gates in torch's order."""
    for direction, suffix in enumerate(("l0", "l0_reverse")):
        parts = inputs[direction], hidden[direction], *biases[direction].chunk(2)
        for kind, weight in zip(("weight_ih", "weight_hh", "bias_ih", "bias_hh"), parts, strict=True):
            input_gate, output_gate, forget_gate, cell = weight.chunk(4)
            yield f"{module}.{kind}_{suffix}", torch.cat([input_gate, forget_gate, cell, output_gate])
