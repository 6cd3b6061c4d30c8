"""Parakeet as sherpa-onnx and onnx-asr run it: exported to ONNX, rounded to int8, and decoded greedily."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from huggingface_hub import cached_assets_path
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import Tensor, nn
from transformers import AutoConfig, AutoProcessor, ParakeetForTDT

from gateway.config.catalogue import CATALOGUE
from gateway.config.cpus import usable_cpus
from gateway.engine.hub import locate
from gateway.media.windows import speech_windows
from tests.media.samples import RATE, read_audio


class _Encoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder, self.projector = model.encoder, model.encoder_projector

    def forward(self, mels: Tensor) -> Tensor:
        return self.projector(self.encoder(mels).last_hidden_state)[0]


class _Step(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.decoder, self.joint = model.decoder, model.joint

    def forward(self, frame: Tensor, token: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, ...]:
        output, state = self.decoder.lstm(self.decoder.embedding(token), (hidden, cell))
        return self.joint.head(self.joint.activation(frame + self.decoder.decoder_projector(output[0, 0]))), *state


def export(source: Path, folder: Path) -> None:
    model = ParakeetForTDT.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")
    state = torch.zeros(model.config.num_decoder_layers, 1, model.config.decoder_hidden_size)
    step_inputs = {"frame": state[0, 0], "token": torch.zeros(1, 1).long(), "hidden": state, "cell": state.clone()}
    parts = {"encoder": (_Encoder(model), {"mels": torch.zeros(1, 90, 128)}), "step": (_Step(model), step_inputs)}
    for name, (part, inputs) in parts.items():
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            file, axes = f"{scratch}/{name}.onnx", {"mels": {1: "frames"}} if "mels" in inputs else {}
            torch.onnx.export(
                part, tuple(inputs.values()), file, input_names=list(inputs), dynamic_axes=axes, dynamo=False
            )
            quantize_dynamic(file, folder / f"{name}.onnx", weight_type=QuantType.QUInt8)


def onnx_int8(name: str) -> Callable[[bytes, str], str]:
    """It cannot divide a long recording itself, so it gets the gateway's windows."""
    source, folder = locate(CATALOGUE[name].source), cached_assets_path("omni-gateway", "onnx", name)
    if not (folder / "step.onnx").exists():
        export(source, folder)
    config, processor, options = (
        AutoConfig.from_pretrained(source),
        AutoProcessor.from_pretrained(source),
        onnxruntime.SessionOptions(),
    )
    options.intra_op_num_threads = usable_cpus()
    encoder, step = (onnxruntime.InferenceSession(folder / f"{part}.onnx", options) for part in ("encoder", "step"))

    def text_of(samples: np.ndarray) -> str:
        (frames,) = encoder.run(None, {"mels": processor(samples, sampling_rate=RATE)["input_features"].numpy()})
        hidden = cell = np.zeros((config.num_decoder_layers, 1, config.decoder_hidden_size), np.float32)
        tokens, place, stalled = [config.blank_token_id], 0, 0
        while place < len(frames):
            inputs = {"frame": frames[place], "token": np.array([tokens[-1:]]), "hidden": hidden, "cell": cell}
            logits, *state = step.run(None, inputs)
            token, duration = (
                logits[: config.vocab_size].argmax(),
                config.durations[logits[config.vocab_size :].argmax()],
            )
            if token != config.blank_token_id:
                tokens, (hidden, cell), stalled = [*tokens, int(token)], state, stalled + 1
            if duration or token == config.blank_token_id or stalled == config.max_symbols_per_step:
                place, stalled = place + max(1, duration), 0
        return processor.tokenizer.backend_tokenizer.decode(tokens[1:])

    return lambda file, language: " ".join(text_of(window.samples) for window in speech_windows([read_audio(file)]))
