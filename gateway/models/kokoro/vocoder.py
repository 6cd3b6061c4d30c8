"""The half of Kokoro that turns features and pitch into samples: an iSTFTNet with a harmonic source.

Its layers normalise over the whole sentence. Given those statistics, it is a plain convolutional network
that can run in windows. Signals are (rows, channels, 1, time) and channels-last, which is twice as fast on a CPU.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gateway.media.pcm import OUTPUT_RATE
from gateway.models.kokoro.planner import STYLE_SIZE

FRAME_SAMPLES = 600
SPECTRA_PER_FRAME = 120
CONTEXT_FRAMES = 4
"""How far to either side a sample noticeably depends on its features."""

_FFT, _HOP = 20, 5
_HARMONICS = 9
_SINE_LEVEL, _VOICED_NOISE, _UNVOICED_NOISE = 0.1, 0.003, 0.1 / 3
_MIN_PITCH_HZ = 10

Normalize = Callable[["SnakeAdaIN", Tensor, int], Tensor]
"""Gives a layer's `affine` for a signal, which has lost that many of the input's frames at each end."""
_Affine = Callable[[Any, Tensor], Tensor]


class Vocoder(nn.Module):
    """Kokoro's iSTFTNet, from features and a harmonic source to samples."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        first, second, bins = width // 2, width // 4, _FFT + 2
        self.l_linear = nn.Linear(_HARMONICS, 1)
        self.ups = nn.ModuleList(
            [
                nn.ConvTranspose2d(width, first, (1, 20), (1, 10), (0, 5)),
                nn.ConvTranspose2d(first, second, (1, 12), (1, 6), (0, 3)),
            ]
        )
        self.noise_convs = nn.ModuleList([nn.Conv2d(bins, first, (1, 12), (1, 6), (0, 3)), _conv(bins, second, 1)])
        self.noise_res = nn.ModuleList([ResidualBlock(first, 7), ResidualBlock(second, 11)])
        self.resblocks = nn.ModuleList(ResidualBlock(size, kernel) for size in (first, second) for kernel in (3, 7, 11))
        self.conv_post = _conv(second, bins, 7)
        self.inverse_basis = nn.Parameter(torch.empty(bins, 1, _FFT))

    def use_float16(self) -> None:
        """Converts the residual blocks' convolutions, nearly all the work, to float16.

        Sums and statistics keep 32 bits.
        """
        for layer in self.modules():
            if isinstance(layer, _ActivatedConv):
                layer.half()

    def source(self, pitch_hz: Tensor, noise: Tensor) -> Tensor:
        """One sentence's harmonics and noise, as samples. `noise` is standard normal."""
        hop = FRAME_SAMPLES // 2
        harmonics = torch.arange(1, _HARMONICS + 1, device=pitch_hz.device)[:, None]
        # In float32, the phase of a long sentence would be noticeably rough.
        turns = ((pitch_hz.double() * harmonics / OUTPUT_RATE) % 1).cumsum(-1) * hop
        turns = functional.interpolate(turns[None], scale_factor=hop, mode="linear")[0]
        voiced = (pitch_hz > _MIN_PITCH_HZ).repeat_interleave(hop)
        weights = self.l_linear.weight[0]
        sines = weights @ (2 * torch.pi * turns.frac().float()).sin() * _SINE_LEVEL
        noise = noise * weights.norm()
        return (torch.where(voiced, sines + _VOICED_NOISE * noise, _UNVOICED_NOISE * noise) + self.l_linear.bias).tanh()

    def spectra(self, source: Tensor) -> Tensor:
        """The source's STFT: (magnitudes and phases, `SPECTRA_PER_FRAME` for each frame and one more)."""
        window = torch.hann_window(_FFT, device=source.device)
        spectrum = torch.stft(source, _FFT, _HOP, window=window, return_complex=True)
        return torch.cat([spectrum.abs(), spectrum.angle()])

    def forward(self, features: Tensor, spectra: Tensor, normalize: Normalize, context: int = 0) -> Tensor:
        """The samples after the first `context` frames. Of the last `context`, only the first frame's are made."""
        signal = self._stage(0, self._upsample(0, features), spectra, _after(0, normalize))
        # The second stage, which costs the most, sees less than a frame to either side.
        kept = min(context, 1)
        signal = _cropped(signal, (context - kept) * 20)
        spectra = _cropped(spectra, (context - kept) * SPECTRA_PER_FRAME)
        signal = self._upsample(1, signal)
        signal = torch.cat([signal[..., 1:2], signal], -1)
        signal = self._stage(1, signal, spectra, _after(context - kept, normalize))
        log_magnitude, phase = self.conv_post(functional.leaky_relu(signal))[:, :, 0].chunk(2, 1)
        magnitude, phase = log_magnitude.exp(), phase.sin()
        parts = torch.cat([magnitude * phase.cos(), magnitude * phase.sin()], 1)
        hops = (parts.mT @ self.inverse_basis[:, 0] * (_FFT / _HOP)).split(_HOP, 2)
        shifted = (functional.pad(hop.flatten(1), (_HOP * n, _FFT - _HOP * (n + 1))) for n, hop in enumerate(hops))
        samples = torch.stack(list(shifted)).sum(0)
        return _cropped(samples, _FFT // 2)[:, kept * FRAME_SAMPLES :]

    def _upsample(self, stage: int, signal: Tensor) -> Tensor:
        return self.ups[stage](functional.leaky_relu(signal, 0.1))

    def _stage(self, stage: int, signal: Tensor, spectra: Tensor, normalize: _Affine) -> Tensor:
        """Adds the source's spectra to an upsampled signal, and averages three residual blocks over it."""
        signal = self.noise_res[stage](self.noise_convs[stage](spectra), normalize).add_(signal)
        first, second, third = (block(signal, normalize) for block in self.resblocks[3 * stage : 3 * stage + 3])
        return first.add_(second).add_(third).div_(3)


class SnakeAdaIN(nn.Module):
    """Adaptive instance normalisation by the voice's style, followed by the Snake activation."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.fc = nn.Linear(STYLE_SIZE, 2 * channels)
        self.alpha = nn.Parameter(torch.empty(1, channels, 1, 1))

    def affine(self, mean: Tensor, variance: Tensor, styles: Tensor) -> Tensor:
        """The scale and then the shift of each channel."""
        scale, shift = self.fc(styles[:, :STYLE_SIZE]).chunk(2, -1)
        scale = (1 + scale) * (variance + 1e-5).rsqrt()
        return torch.cat([scale, shift - mean * scale], -1)[..., None, None]

    def forward(self, signal: Tensor, affine: Tensor) -> Tensor:
        scale, shift = affine.chunk(2, 1)
        signal = (signal * scale).add_(shift)
        return signal.addcdiv_((signal * self.alpha).sin_().square_(), self.alpha)


class _ActivatedConv(nn.Conv2d):
    """A convolution that also applies the activation before it, so that a faster form can do both in one pass."""

    def forward(self, signal: Tensor, activation: SnakeAdaIN, affine: Tensor) -> Tensor:  # type: ignore[override]
        activated = activation(signal, affine).to(self.weight.dtype)
        return super().forward(activated).float()


class ResidualBlock(nn.Module):
    def __init__(self, channels: int, kernel: int) -> None:
        super().__init__()
        self.adain1 = nn.ModuleList(SnakeAdaIN(channels) for _ in range(3))
        self.convs1 = nn.ModuleList(
            _conv(channels, channels, kernel, dilation, _ActivatedConv) for dilation in (1, 3, 5)
        )
        self.adain2 = nn.ModuleList(SnakeAdaIN(channels) for _ in range(3))
        self.convs2 = nn.ModuleList(_conv(channels, channels, kernel, 1, _ActivatedConv) for _ in range(3))

    def forward(self, signal: Tensor, normalize: _Affine) -> Tensor:
        for norm1, conv1, norm2, conv2 in zip(self.adain1, self.convs1, self.adain2, self.convs2, strict=True):
            inner = conv1(signal, norm1, normalize(norm1, signal))
            signal = conv2(inner, norm2, normalize(norm2, inner)).add_(signal)
        return signal


def _conv(inputs: int, outputs: int, kernel: int, dilation: int = 1, kind: type[nn.Conv2d] = nn.Conv2d) -> nn.Conv2d:
    return kind(inputs, outputs, (1, kernel), padding=(0, kernel // 2 * dilation), dilation=(1, dilation))


def _after(cropped_frames: int, normalize: Normalize) -> _Affine:
    """`normalize` for signals that have had that many frames cropped from each end."""
    return lambda layer, signal: normalize(layer, signal, cropped_frames)


def _cropped(signal: Tensor, margin: int) -> Tensor:
    return signal[..., margin : signal.shape[-1] - margin]
