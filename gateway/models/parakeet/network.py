"""Parakeet's encoder and decoder, on the weights of transformers' model."""

from collections.abc import Generator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import glu, pad, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from gateway.engine.devices import to_device
from gateway.engine.graphs import CUDAGraphRunner, run_to_end
from gateway.engine.kernels import random_like
from gateway.engine.linear import Precision, compact, compact_linears, linear_of
from gateway.engine.slots import PADDING_SLOT
from gateway.runners.transcription.transcriber import WINDOW_S

MEL_FRAMES_PER_S = 100
CANDIDATES = 48
# So many frames through one layer of the published size take about a tenth of a second on two cores.
_CPU_STEP_FRAMES = 400
# The lengths that a GPU pads to. A batch of more frames in all takes longer to run than to launch.
_CAPTURED_FRAMES = (400, 800, 1600, 3008)


def max_frames(config: Any) -> int:
    """How many frames the encoder makes of the longest clip."""
    return WINDOW_S * MEL_FRAMES_PER_S // config.encoder_config.subsampling_factor + 1


def stream_bytes(config: Any, dtype: torch.dtype) -> int:
    """The memory that one clip takes.

    Mostly the output of the first convolution, which halves both time and bands, and of the activation after it.
    """
    encoder = config.encoder_config
    pixels = WINDOW_S * MEL_FRAMES_PER_S * encoder.num_mel_bins // 4
    return 2 * pixels * encoder.subsampling_conv_channels * dtype.itemsize


class Encoder:
    """Parakeet's conformer encoder. Takes the layers out of `stock` one by one, so that no weight is held twice."""

    def __init__(self, stock: Any, precision: Precision) -> None:
        encoder, self._dtype, self.device = stock.encoder, stock.dtype, stock.device
        self.frame_s: float = encoder.config.subsampling_factor / MEL_FRAMES_PER_S
        self._factor: int = encoder.config.subsampling_factor
        distances = encoder.encode_positions(encoder.subsampling.linear.weight.new_empty(1, max_frames(stock.config)))[
            0
        ]
        self._layers = [_Layer(encoder.layers.pop(0), distances, precision) for _ in range(len(encoder.layers))]
        self._subsampling = encoder.subsampling.to(memory_format=torch.channels_last)
        self._input_scale, self._bands = encoder.input_scale, encoder.config.num_mel_bins
        self._graphs: dict[int, CUDAGraphRunner] = {}
        compact_linears(self._subsampling, precision)
        self._projector = compact(stock.encoder_projector, precision)

    def capture(self) -> None:
        bands, last = self._bands, torch.zeros(1, dtype=torch.int64, device=self.device)
        for frames in _CAPTURED_FRAMES:
            rows, graphs = (
                _CAPTURED_FRAMES[-1] // frames,
                CUDAGraphRunner(lambda *batch: run_to_end(self._encode(*batch))),
            )
            mels = torch.zeros(rows, frames, bands, dtype=self._dtype, device=self.device)
            graphs.capture(mels, last.repeat(rows), example=[random_like(mels, 1, frames, bands), last + frames // 2])
            self._graphs[frames] = graphs

    def __call__(self, mels: list[Tensor]) -> Generator[None, None, list[Tensor]]:
        """From (bands, frames) each to (fewer frames, the decoder's width) each. A CPU pauses between layers."""
        padded = pad_sequence([mel.T for mel in mels], batch_first=True).to(self.device, self._dtype)
        last, longest = to_device([mel.shape[1] - 1 for mel in mels], self.device), padded.shape[1]
        frames = next((each for each in self._graphs if longest <= each), None)
        if frames and len(mels) <= self._graphs[frames].max_rows:
            encoded = self._graphs[frames](pad(padded, (0, 0, 0, frames - longest)), last)
        else:
            encoded = yield from self._encode(padded, last)
        return [clip[: -(-mel.shape[1] // self._factor)] for clip, mel in zip(encoded, mels, strict=True)]

    def _encode(self, mels: Tensor, last: Tensor) -> Generator[None, None, Tensor]:
        """The encoder itself, which a CPU pauses between layers.

        `last` is the index of each clip's last frame. The frames after it are padding.
        """
        is_real = torch.arange(mels.shape[1], device=self.device) <= last[:, None]
        hidden, is_real = self._subsampling(mels, is_real) * self._input_scale, is_real[:, :: self._factor]
        for number, layer in enumerate(self._layers):
            if hidden.is_cpu and number % max(1, _CPU_STEP_FRAMES // is_real.numel()) == 0:
                yield
            hidden = layer(hidden, is_real)
        return self._projector(hidden)


class _Layer:
    """A conformer block. Its keys for relative positions depend on no input, and so are computed once."""

    def __init__(self, stock: Any, distances: Tensor, precision: Precision) -> None:
        attention, convolution, norm = stock.self_attn, stock.conv, stock.conv.norm
        self._stock, self._heads = stock, len(attention.bias_u)
        self._position_keys = attention.relative_k_proj(distances).unflatten(1, (self._heads, -1)).permute(1, 2, 0)
        self._position_keys = self._position_keys.contiguous() * attention.scaling
        del attention.relative_k_proj
        for name in ("pointwise_conv1", "pointwise_conv2"):
            pointwise = getattr(convolution, name)
            setattr(convolution, name, linear_of(pointwise.weight[:, :, 0], pointwise.bias))
        # The batch norm is folded into the convolution before it.
        depthwise = convolution.depthwise_conv
        gain = norm.weight.float() * (norm.running_var.float() + norm.eps).rsqrt()
        offset = norm.running_mean - (0 if depthwise.bias is None else depthwise.bias)
        self._taps = (depthwise.weight[:, 0].T * gain).to(distances.dtype).contiguous()
        self._bias = (norm.bias - offset * gain).to(distances.dtype)
        compact_linears(stock, precision)

    def __call__(self, hidden: Tensor, is_real: Tensor) -> Tensor:
        """`hidden` is (clips, frames, width), and `is_real` is False for the frames that pad a clip."""
        stock = self._stock
        hidden.add_(stock.feed_forward1(stock.norm_feed_forward1(hidden)), alpha=0.5)
        hidden.add_(self._attend(stock.norm_self_att(hidden), is_real))
        hidden.add_(self._convolve(stock.norm_conv(hidden), is_real))
        hidden.add_(stock.feed_forward2(stock.norm_feed_forward2(hidden)), alpha=0.5)
        return stock.norm_out(hidden)

    def _attend(self, hidden: Tensor, is_real: Tensor) -> Tensor:
        """Self-attention with relative positions."""
        attention, frames = self._stock.self_attn, hidden.shape[1]
        queries, keys, values = (
            project(hidden).unflatten(2, (self._heads, -1)).transpose(1, 2)
            for project in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        middle = self._position_keys.shape[2] // 2
        position_keys = self._position_keys[:, :, middle - frames + 1 : middle + frames]
        by_distance = (queries + attention.bias_v[:, None]) @ position_keys
        # Query i finds key j at column frames - 1 - i + j, so each row starts one column before the last.
        strides = *by_distance.stride()[:2], 2 * frames - 2, 1
        bias = by_distance.as_strided((*queries.shape[:3], frames), strides, frames - 1)
        bias = bias.masked_fill(~is_real[:, None, None], -torch.inf)
        mixed = scaled_dot_product_attention(queries + attention.bias_u[:, None], keys, values, bias)
        return attention.o_proj(mixed.transpose(1, 2).flatten(2))

    def _convolve(self, hidden: Tensor, is_real: Tensor) -> Tensor:
        """The conformer's convolution module, with its batch norm folded into the taps."""
        convolution, frames, reach = self._stock.conv, hidden.shape[1], len(self._taps) // 2
        gated = pad(glu(convolution.pointwise_conv1(hidden)) * is_real[..., None], (0, 0, reach, reach))
        mixed = self._bias.expand_as(hidden).clone()
        for shift, tap in enumerate(self._taps):
            mixed.addcmul_(gated[:, shift : shift + frames], tap)
        return convolution.pointwise_conv2(convolution.activation(mixed))


class Decoder:
    """The prediction network and the joint. A slot keeps a clip's encoding, and the state before its last token."""

    def __init__(self, stock: Any, precision: Precision) -> None:
        self.config, lstm = stock.config, stock.decoder.lstm
        self._embedding = stock.decoder.embedding.weight
        self._gates = [
            compact(linear_of(torch.cat([of_input, of_hidden], 1), input_bias + hidden_bias), precision)
            for of_input, of_hidden, input_bias, hidden_bias in _lstm_weights(lstm)
        ]
        self._projector = compact(stock.decoder.decoder_projector, precision)
        self._activation, self._head = stock.joint.activation, compact(stock.joint.head, precision)

    def allocate(self, slots: int) -> None:
        """Makes the per-clip tensors, for that many slots."""
        self._slots, width = slots, self.config.decoder_hidden_size
        self._audio = self._embedding.new_zeros(1 + slots, max_frames(self.config), width)
        self._states = self._embedding.new_zeros(1 + slots, len(self._gates), 2, width)
        self.step = CUDAGraphRunner(self._step)

    def capture(self) -> None:
        rows = self._audio.new_zeros(self._slots, 3, dtype=torch.int64)
        self.step.capture(rows, before_check=self._states[PADDING_SLOT].zero_)

    def start(self, slot: int, encoded: Tensor) -> None:
        """Puts an encoded clip in the slot, and resets the slot's LSTM state."""
        self._audio[slot, : len(encoded)] = encoded
        self._states[slot].zero_()

    def _step(self, rows: Tensor) -> Tensor:
        """From rows of (slot, frame, last token) to (a duration's number, the best tokens, their log-probabilities).

        The caller may go on with any of those tokens, but with a blank only if it is the best.
        """
        slots, frames, tokens = rows.T
        before, hidden, after = self._states[slots], self._embedding[tokens], []
        for layer, gates in enumerate(self._gates):
            write, forget, candidate, output = gates(torch.cat([hidden, before[:, layer, 0]], 1)).chunk(4, 1)
            cell = forget.sigmoid() * before[:, layer, 1] + write.sigmoid() * candidate.tanh()
            hidden = output.sigmoid() * cell.tanh()
            after.append(torch.stack([hidden, cell], 1))
        logits = self._head(self._activation(self._audio[slots, frames] + self._projector(hidden))).float()
        logprobs, chosen = logits[:, : self.config.vocab_size].log_softmax(1).topk(CANDIDATES)
        is_blank = (chosen[:, 0] == self.config.blank_token_id)[:, None, None, None]
        self._states.index_copy_(0, slots, torch.where(is_blank, before, torch.stack(after, 1)))
        duration = logits[:, self.config.vocab_size :].argmax(1, keepdim=True)
        return torch.cat([duration.float(), chosen.float(), logprobs], 1)


def _lstm_weights(lstm: nn.LSTM) -> list[list[Tensor]]:
    names = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
    return [[getattr(lstm, f"{name}_l{layer}") for name in names] for layer in range(lstm.num_layers)]
