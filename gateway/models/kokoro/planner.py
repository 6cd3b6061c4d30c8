"""The half of Kokoro that needs a whole sentence: durations, pitch, energy, and the features that the vocoder reads.

Sentences in a batch are padded at their ends. A mask is (rows, 1, time), with 1 where there is no padding.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from transformers import AlbertConfig, AlbertModel

STYLE_SIZE = 128
"""A voice is two vectors of this size: one for the sound, then one for the prosody."""
MAX_IDS = 512


@dataclass(frozen=True)
class Sizes:
    """The network's dimensions. The checkpoint has no configuration. These are the sizes of Kokoro-82M 1.0."""

    vocabulary: int = 178
    width: int = 512
    bert_width: int = 768
    bert_inner: int = 2048
    bert_layers: int = 12
    decoder_width: int = 1024


class Prosody(NamedTuple):
    """For each frame: the text's features, the pitch and the energy."""

    text: Tensor
    """(rows, width, frames): the encoding of the phoneme that each frame speaks."""
    pitch_hz: Tensor
    """(rows, 1, two for each frame), like `energy`."""
    energy: Tensor
    mask: Tensor


class Planner(nn.Module):
    """Kokoro up to its vocoder: predicts durations, pitch and energy, and from them the vocoder's features."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, inner, residual = sizes.width, sizes.decoder_width, 64
        bert = AlbertConfig(
            vocab_size=sizes.vocabulary,
            hidden_size=sizes.bert_width,
            intermediate_size=sizes.bert_inner,
            num_hidden_layers=sizes.bert_layers,
            num_attention_heads=12,
            hidden_act="gelu_pytorch_tanh",
        )
        self.bert = AlbertModel(bert, add_pooling_layer=False)
        self.bert_encoder = nn.Linear(sizes.bert_width, width)
        self.duration_lstms = nn.ModuleList(_BiLSTM(width + STYLE_SIZE, width) for _ in range(3))
        self.duration_norms = nn.ModuleList(nn.Linear(STYLE_SIZE, 2 * width) for _ in range(3))
        self.lstm = _BiLSTM(width + STYLE_SIZE, width)
        self.duration_proj = nn.Linear(width, 50)
        self.text_encoder = _TextEncoder(sizes)
        self.shared = _BiLSTM(width + STYLE_SIZE, width)
        self.F0, self.N = _contour_blocks(width), _contour_blocks(width)
        self.F0_proj, self.N_proj = nn.Conv1d(width // 2, 1, 1), nn.Conv1d(width // 2, 1, 1)
        self.F0_conv, self.N_conv = nn.Conv1d(1, 1, 3, 2, 1), nn.Conv1d(1, 1, 3, 2, 1)
        self.asr_res = nn.Conv1d(width, residual, 1)
        self.encode = _Block(width + 2, inner)
        self.decode = nn.ModuleList(_Block(inner + residual + 2, inner) for _ in range(3))
        self.decode.append(_Block(inner + residual + 2, width, upsamples=True))

    def durations(self, ids: Tensor, lengths: list[int], styles: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's length in frames, unrounded, and the states that `prosody` takes."""
        style = styles[:, STYLE_SIZE:]
        repeated = style[:, None].expand(-1, ids.shape[1], -1)
        states = self.bert_encoder(self.bert(ids, _mask(lengths, ids.device)[:, 0]).last_hidden_state)
        for lstm, norm in zip(self.duration_lstms, self.duration_norms, strict=True):
            states = lstm(torch.cat([states, repeated], -1), lengths)
            scale, shift = norm(style)[:, None].chunk(2, -1)
            states = functional.layer_norm(states, states.shape[-1:]) * (1 + scale) + shift
        states = torch.cat([states, repeated], -1)
        return self.duration_proj(self.lstm(states, lengths)).sigmoid().sum(-1), states

    def prosody(self, ids: Tensor, lengths: list[int], states: Tensor, spoken: list[Tensor], styles: Tensor) -> Prosody:
        """Predicts each frame's pitch and energy.

        `spoken` has, for each row, the index of the id that each frame speaks.
        """
        frames = [len(row) for row in spoken]
        mask, index = _mask(frames, ids.device), pad_sequence(spoken, batch_first=True)[..., None]
        shared = self.shared(states.take_along_dim(index, 1), frames).mT
        contours = []
        for blocks, projection in ((self.F0, self.F0_proj), (self.N, self.N_proj)):
            signal, signal_mask = shared, mask
            for block in blocks:
                signal, signal_mask = block(signal, signal_mask, styles[:, STYLE_SIZE:])
            contours.append(projection(signal) * signal_mask)
        text = self.text_encoder(ids, lengths).take_along_dim(index, 1).mT
        return Prosody(text, contours[0], contours[1], mask)

    def features(self, prosody: Prosody, styles: Tensor) -> Tensor:
        """The vocoder's input: (rows, width, two for each frame)."""
        style, contours = styles[:, :STYLE_SIZE], [self.F0_conv(prosody.pitch_hz), self.N_conv(prosody.energy)]
        signal, mask = self.encode(torch.cat([prosody.text, *contours], 1), prosody.mask, style)
        text = self.asr_res(prosody.text)
        for block in self.decode:
            signal, mask = block(torch.cat([signal, text, *contours], 1), mask, style)
        return signal


class _BiLSTM(nn.LSTM):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs // 2, batch_first=True, bidirectional=True)

    def forward(self, inputs: Tensor, lengths: list[int]) -> Tensor:  # type: ignore[override]
        # On a CPU, packing takes a much slower path.
        if min(lengths) == max(lengths):
            return super().forward(inputs)[0]
        packed = pack_padded_sequence(inputs, lengths, batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(super().forward(packed)[0], batch_first=True)[0]


class _TextEncoder(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.width)
        self.convs = nn.ModuleList(nn.Conv1d(sizes.width, sizes.width, 5, padding=2) for _ in range(3))
        self.norms = nn.ModuleList(nn.LayerNorm(sizes.width) for _ in range(3))
        self.lstm = _BiLSTM(sizes.width, sizes.width)

    def forward(self, ids: Tensor, lengths: list[int]) -> Tensor:
        states, mask = self.embedding(ids), _mask(lengths, ids.device)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            states = functional.leaky_relu(norm(conv(states.mT * mask).mT), 0.2)
        return self.lstm(states, lengths)


class _AdaIN(nn.Module):
    """Instance normalisation whose scale and shift come from the voice, and then the activation."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.fc = nn.Linear(STYLE_SIZE, 2 * channels)

    def forward(self, signal: Tensor, mask: Tensor, style: Tensor) -> Tensor:
        scale, shift = self.fc(style)[..., None].chunk(2, 1)
        weights = (mask / mask.sum(-1, keepdim=True)).mT
        centred = signal - signal @ weights
        scale = (1 + scale) * (centred.square() @ weights + 1e-5).rsqrt()
        return functional.leaky_relu_(torch.addcmul(shift, centred, scale), 0.2).mul_(mask)


class _Block(nn.Module):
    """A residual block of two convolutions, normalised by the voice's style. It may double the frame rate."""

    def __init__(self, inputs: int, outputs: int, *, upsamples: bool = False) -> None:
        super().__init__()
        self.norm1, self.conv1 = _AdaIN(inputs), nn.Conv1d(inputs, outputs, 3, padding=1)
        self.norm2, self.conv2 = _AdaIN(outputs), nn.Conv1d(outputs, outputs, 3, padding=1)
        self.conv1x1 = nn.Conv1d(inputs, outputs, 1, bias=False) if inputs != outputs else nn.Identity()
        self.pool = nn.ConvTranspose1d(inputs, inputs, 3, 2, 1, 1, groups=inputs) if upsamples else None

    def forward(self, signal: Tensor, mask: Tensor, style: Tensor) -> tuple[Tensor, Tensor]:
        shortcut, signal = self.conv1x1(signal), self.norm1(signal, mask, style)
        if self.pool:
            shortcut, mask = shortcut.repeat_interleave(2, -1), mask.repeat_interleave(2, -1)
            signal = self.pool(signal) * mask
        signal = self.conv2(self.norm2(self.conv1(signal), mask, style))
        return (signal + shortcut) * 0.5**0.5, mask


def _contour_blocks(width: int) -> nn.ModuleList:
    """The blocks that predict one contour: pitch or energy."""
    half = width // 2
    return nn.ModuleList([_Block(width, width), _Block(width, half, upsamples=True), _Block(half, half)])


def _mask(lengths: list[int], device: torch.device) -> Tensor:
    """(rows, 1, time), with 1 for each row's first `length` steps and 0 for its padding."""
    return (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None, None]).float().to(device)
