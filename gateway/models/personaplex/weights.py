"""The two checkpoints' weights, as modules that only hold them."""

import re
from collections.abc import Iterable

import torch
from torch import nn

from gateway.models.codec import transformer
from gateway.models.codec.transformer import StreamingTransformer
from gateway.models.personaplex.config import STREAMS, Sizes, Stack

_STRIDES = (4, 5, 6, 8)
# Keeps the noise that random weights make from being clipped, and from hurting whoever listens.
_RANDOM_OUTPUT_GAIN = 0.03


def own_key(published: str) -> str | None:
    """The name here of a weight in either checkpoint, without the modules that only wrap another."""
    if published.endswith("._initialized"):
        return None
    wrappers = r"(\.conv(tr)?)+(?=\.(weight|bias)$)|\.(model|transformer|vq|_codebook)(?=\.)|^quantizer\."
    return re.sub(wrappers, "", transformer.own_key(published))


def adjust_random(name: str, weight: torch.Tensor) -> None:
    """Brings random weights to scales at which the model runs and its sound does not clip."""
    if name.endswith("alpha"):
        weight.add_(1)
    elif name.startswith("decoder.14."):
        weight.mul_(_RANDOM_OUTPUT_GAIN)


class Group(nn.Module):
    """A module that only holds named weights and other modules."""

    def __init__(self, **members: nn.Module | nn.Parameter) -> None:
        super().__init__()
        for name, member in members.items():
            setattr(self, name, member)


def language_weights(sizes: Sizes, steps: int) -> Group:
    """The language model's weights, as the checkpoint names them.

    A checkpoint has 8 depformer steps, or 16 if it also predicts the caller's codes.
    """
    wide, narrow, codes, words = sizes.temporal.width, sizes.depth.width, sizes.codebook_size, sizes.text_vocabulary
    return Group(
        text_emb=nn.Embedding(words + 1, wide),
        emb=nn.ModuleList(nn.Embedding(codes + 1, wide) for _ in range(STREAMS - 1)),
        transformer=_stack(sizes.temporal, None),
        out_norm=_norm(wide),
        text_linear=_linear(wide, words),
        depformer_in=nn.ModuleList(_linear(wide, narrow) for _ in range(steps)),
        depformer_text_emb=nn.Embedding(words + 1, narrow),
        depformer_emb=nn.ModuleList(nn.Embedding(codes + 1, narrow) for _ in range(steps - 1)),
        depformer=_stack(sizes.depth, steps),
        linears=nn.ModuleList(_linear(narrow, codes) for _ in range(steps)),
    )


def _stack(stack: Stack, steps: int | None) -> Group:
    """One transformer's weights.

    With `steps`, each has a gate of its own and a block of rows in the attention's matrices.
    """
    width, blocks = stack.width, steps or 1

    def gate() -> Group:
        return Group(linear_in=_linear(width, 2 * stack.gated_width), linear_out=_linear(stack.gated_width, width))

    def layer() -> Group:
        return Group(
            norm1=_norm(width),
            in_proj=_linear(width, 3 * width * blocks),
            out_proj=_linear(width, width * blocks),
            norm2=_norm(width),
            gating=nn.ModuleList(gate() for _ in range(steps)) if steps else gate(),
        )

    return Group(layers=nn.ModuleList(layer() for _ in range(stack.layers)))


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def _norm(width: int) -> Group:
    return Group(alpha=nn.Parameter(torch.ones(1, 1, width)))


def mimi_weights(sizes: Sizes) -> Group:
    """The Mimi codec's weights, as the checkpoint names them."""
    width, channels = sizes.codec.width, sizes.codec_filters
    encoder: list[nn.Module] = [nn.Conv1d(1, channels, 7)]
    decoder: list[nn.Module] = [nn.ELU(), nn.Conv1d(channels, 1, 3)]
    for stride in _STRIDES:
        encoder += [_residual(channels), nn.ELU(), nn.Conv1d(channels, 2 * channels, 2 * stride, stride)]
        decoder[:0] = [nn.ELU(), nn.ConvTranspose1d(2 * channels, channels, 2 * stride, stride), _residual(channels)]
        channels *= 2
    return Group(
        encoder=nn.ModuleList([*encoder, nn.ELU(), nn.Conv1d(channels, width, 3)]),
        encoder_transformer=StreamingTransformer(sizes.codec),
        downsample=nn.Conv1d(width, width, 4, 2, bias=False),
        rvq_first=_quantiser(sizes, range(1)),
        rvq_rest=_quantiser(sizes, range(1, sizes.stored_codebooks)),
        upsample=nn.ConvTranspose1d(width, width, 4, 2, groups=width, bias=False),
        decoder_transformer=StreamingTransformer(sizes.codec),
        decoder=nn.ModuleList([nn.Conv1d(width, channels, 7), *decoder]),
    )


def _residual(channels: int) -> Group:
    half = channels // 2
    return Group(block=nn.ModuleList([nn.ELU(), nn.Conv1d(channels, half, 3), nn.ELU(), nn.Conv1d(half, channels, 1)]))


def _quantiser(sizes: Sizes, codebooks: Iterable[int]) -> Group:
    """The weights of one residual vector quantiser."""

    def codebook() -> Group:
        sums = torch.zeros(sizes.codebook_size, sizes.code_width)
        return Group(embedding_sum=nn.Parameter(sums), cluster_usage=nn.Parameter(torch.ones(sizes.codebook_size)))

    return Group(
        input_proj=nn.Conv1d(sizes.codec.width, sizes.code_width, 1, bias=False),
        output_proj=nn.Conv1d(sizes.code_width, sizes.codec.width, 1, bias=False),
        layers=nn.ModuleList(codebook() for _ in codebooks),
    )
