"""The decoder of MOSS-Audio-Tokenizer: frames of codes in, samples out, exactly as if the clip were decoded whole."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, linear
from torch.nn.utils.parametrizations import weight_norm

from gateway.engine.devices import to_device
from gateway.engine.graphs import CUDAGraphRunner
from gateway.engine.linear import Precision, compact_linears
from gateway.models.codec.transformer import StreamingTransformer, TransformerShape, own_key
from gateway.models.moss.config import CodecConfig, QuantiserConfig, TransformerConfig

SHORT_CHUNK_FRAMES = 2
LONG_CHUNK_FRAMES = 8
# Bounds the memory that a call's activations take. This many rows already keep a GPU busy.
_MAX_CALL_ROWS = 64


def codec_key(published: str) -> str | None:
    """The name here of a checkpoint's weight, or None for the encoder's, which are not used."""
    return None if published.startswith("encoder.") else own_key(published)


def adjust_random(name: str, weight: Tensor) -> None:
    """Scales down random weights that would put the samples far beyond full scale."""
    if name.startswith("decoder") and name.endswith(("scale", "output_proj.weight")):
        weight.mul_(0.3 if name.endswith("scale") else 0.05)


class CodecWeights(nn.Module):
    """Everything in the checkpoint but the encoder, under its published names."""

    def __init__(self, config: CodecConfig) -> None:
        super().__init__()
        self.quantizer = _Quantiser(config.quantizer_kwargs)
        self.decoder = nn.ModuleDict()
        window_frames = config.sampling_rate / config.downsample_rate * config.causal_transformer_context_duration
        self.steps: list[_Stage | int] = []
        """Transformers, and the factors by which their outputs unfold in time."""
        rate = 1
        for index, part in enumerate(config.decoder_kwargs):
            if isinstance(part, TransformerConfig):
                stage = self.decoder[str(index)] = _Stage(part, int(window_frames * rate), LONG_CHUNK_FRAMES * rate)
                self.steps.append(stage)
            else:
                rate *= part.patch_size
                self.steps.append(part.patch_size)

    @property
    def transformers(self) -> list[StreamingTransformer]:
        return [step.transformer for step in self.steps if isinstance(step, _Stage)]


class Chunk(NamedTuple):
    """The next frames of the stream in `slot`, which counts from 1."""

    slot: int
    first_frame: int
    codes: np.ndarray


class Codec:
    """Decodes chunks of codes to samples, for many streams at once."""

    def __init__(self, weights: CodecWeights, codebooks: int, streams: int, precision: Precision) -> None:
        self.streams = streams
        self._table = weights.quantizer.folded(codebooks)
        self._device = self._table.device
        self._offsets = torch.arange(codebooks, device=self._device) * (len(self._table) // codebooks)
        self._steps = weights.steps
        self._max_rows = min(streams, _MAX_CALL_ROWS)
        self._graphs = {frames: CUDAGraphRunner(self._samples) for frames in (SHORT_CHUNK_FRAMES, LONG_CHUNK_FRAMES)}
        # Rounding to 8 bits is too coarse for a waveform.
        compact_linears(weights.decoder, "float32" if precision == "float32" else "auto")
        for transformer in weights.transformers:
            transformer.allocate(streams, self._device)

    def capture(self) -> None:
        for frames, graphs in self._graphs.items():
            codes = self._offsets.new_zeros(self._max_rows, frames, len(self._offsets))
            graphs.capture(codes, *codes.new_zeros(2, self._max_rows))

    def decode(self, chunks: Sequence[Chunk]) -> list[Tensor]:
        """The samples of each chunk, on the device."""
        samples: dict[int, Tensor] = {}
        short = [chunk for chunk in chunks if len(chunk.codes) <= SHORT_CHUNK_FRAMES]
        long = [chunk for chunk in chunks if len(chunk.codes) > SHORT_CHUNK_FRAMES]
        for frames, alike in ((SHORT_CHUNK_FRAMES, short), (LONG_CHUNK_FRAMES, long)):
            for start in range(0, len(alike), self._max_rows):
                batch = alike[start : start + self._max_rows]
                for chunk, row in zip(batch, self._decode_padded(batch, frames), strict=True):
                    samples[chunk.slot] = row[: len(chunk.codes)].flatten()
        return [samples[chunk.slot] for chunk in chunks]

    def _decode_padded(self, batch: Sequence[Chunk], frames: int) -> Tensor:
        """Decodes chunks as one batch, each padded to `frames`."""
        codes = np.zeros((len(batch), frames, len(self._offsets)), np.int64)
        for row, chunk in zip(codes, batch, strict=True):
            row[: len(chunk.codes)] = chunk.codes
        slots_and_frames = to_device(
            [[chunk.slot for chunk in batch], [chunk.first_frame for chunk in batch]], self._device
        )
        return self._graphs[frames](to_device(codes, self._device), *slots_and_frames)

    def _samples(self, codes: Tensor, slots: Tensor, starts: Tensor) -> Tensor:
        """The decoder itself, from codes to (rows, frames, samples). Can be captured."""
        rows, frames, _ = codes.shape
        hidden = embedding_bag((codes + self._offsets).flatten(0, 1), self._table, mode="sum").view(rows, frames, -1)
        for step in self._steps:
            if isinstance(step, _Stage):
                hidden = step.output_proj(step.transformer(step.input_proj(hidden), slots, starts))
            else:
                hidden, starts = hidden.unflatten(2, (-1, step)).transpose(2, 3).flatten(1, 2), starts * step
        return hidden.view(rows, frames, -1)


class _Stage(nn.Module):
    """One of the decoder's transformers, with its input and output projections."""

    def __init__(self, config: TransformerConfig, window: int, max_chunk: int) -> None:
        def projection(inputs: int, outputs: int) -> nn.Module:
            return nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)

        super().__init__()
        sizes = config.d_model, config.num_layers, config.num_heads, config.dim_feedforward
        self.input_proj = projection(config.input_dimension, config.d_model)
        self.transformer = StreamingTransformer(TransformerShape(*sizes, window, max_chunk, config.max_period))
        self.output_proj = projection(config.d_model, config.output_dimension)


def _pointwise(inputs: int, outputs: int) -> nn.Conv1d:
    convolution: nn.Conv1d = weight_norm(nn.Conv1d(inputs, outputs, 1))
    return convolution


class _Codebook(nn.Module):
    def __init__(self, config: QuantiserConfig) -> None:
        super().__init__()
        self.in_proj = _pointwise(config.rvq_dim, config.codebook_dim)
        self.codebook = nn.Embedding(config.codebook_size, config.codebook_dim)
        self.out_proj = _pointwise(config.codebook_dim, config.rvq_dim)

    def forward(self) -> Tensor:
        """Every entry, projected."""
        return linear(self.codebook.weight, self.out_proj.weight[..., 0], self.out_proj.bias)


class _Quantiser(nn.Module):
    def __init__(self, config: QuantiserConfig) -> None:
        super().__init__()
        self.input_proj = _pointwise(config.input_dim, config.rvq_dim)
        self.quantizers = nn.ModuleList(_Codebook(config) for _ in range(config.num_quantizers))
        self.output_proj = _pointwise(config.rvq_dim, config.output_dim)

    def folded(self, codebooks: int) -> Tensor:
        """One table for the first `codebooks`, end to end. All is linear, so a frame's latent is a sum of its rows."""
        entries = torch.cat([codebook() for codebook in list(self.quantizers)[:codebooks]])
        assert self.output_proj.bias is not None
        return linear(entries, self.output_proj.weight[..., 0], self.output_proj.bias / codebooks)
