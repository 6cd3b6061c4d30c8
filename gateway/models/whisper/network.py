"""Whisper's encoder and decoder, on the weights of transformers' model. Each clip has a slot of keys and values."""

from collections.abc import Generator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu

from gateway.engine import batcher
from gateway.engine.attention import AttentionMetadata
from gateway.engine.batch import embed_tokens, last_rows
from gateway.engine.decoder import PagedDecoder
from gateway.engine.devices import to_device
from gateway.engine.graphs import CUDAGraphRunner, run_to_end
from gateway.engine.linear import Precision
from gateway.engine.pages import KVShape, pages_for
from gateway.models.whisper.audio_cache import AudioCache, Int8AudioCache, slot_pool

POSITIONS_PER_S = 50
# About a tenth of a second on two cores.
_CPU_STEP_FLOPS = 20e9
# With more clips, the encoder takes longer to run than to launch.
_CAPTURED_CLIPS = 2


class DecoderSequence(batcher.Sequence):
    """One pass of the decoder over the audio in a slot."""

    def __init__(self, tokens: list[int], slot: int, pages: int) -> None:
        super().__init__(tokens, "")
        self.slot = slot
        self.pages = list(range(slot * pages, (slot + 1) * pages))


def stream_bytes(config: Any, dtype: torch.dtype) -> int:
    """The size of one clip's keys and values, for its audio and its text."""
    return (config.max_source_positions + config.max_target_positions) * _kv_shape(config, dtype).token_bytes


class Network:
    """Whisper's encoder and decoder, batched over clips that each have a slot."""

    def __init__(self, stock: Any, precision: Precision, heads: Sequence[tuple[int, int]] | None, slots: int) -> None:
        """`heads` are the (layer, head) pairs that follow the audio in time."""
        config = self.config = stock.config
        self.device, self.slots = stock.device, slots
        every_head = list(product(range(config.decoder_layers), range(config.decoder_attention_heads)))
        # Distilled checkpoints may still name their teacher's. The decoder's later half then stands in.
        self._alignment_heads = heads if heads and set(heads) <= set(every_head) else every_head[len(every_head) // 2 :]
        self._shape = shape = _kv_shape(config, stock.dtype)
        self._encoder, self._decoder, self._head = stock.model.encoder, stock.model.decoder, stock.proj_out
        self._text_pages = pages_for(config.max_target_positions)
        self._paged = PagedDecoder(self._decoder_layers, slot_pool(shape, slots, self._text_pages, self.device))
        self._encoder_graphs = CUDAGraphRunner(lambda mels: run_to_end(self._encode(mels)))
        self._audio_lengths = [1] * (1 + slots)
        positions = config.max_source_positions
        self._audio = Int8AudioCache() if precision == "int8" else AudioCache(shape, slots, positions, self.device)

    def capture(self) -> None:
        embeddings = torch.zeros(self.slots, self.config.d_model, dtype=self._shape.dtype, device=self.device)
        positions = embeddings.new_zeros(self.slots, 3, dtype=torch.int64)
        self._paged.capture(embeddings, positions, self.config.max_target_positions)
        self._encoder_graphs.capture(embeddings.new_zeros(_CAPTURED_CLIPS, self.config.num_mel_bins, self._frames))

    def encode(self, mels: Tensor) -> Generator[None, None, Tensor]:
        """From (clips, bands, frames) to (clips, positions, width). A CPU pauses between layers."""
        if len(mels) <= self._encoder_graphs.max_rows and mels.shape[2] == self._frames:
            return self._encoder_graphs(mels.to(self.device))
        return (yield from self._encode(mels))

    @property
    def _frames(self) -> int:
        """How many frames a whole window's spectrogram has."""
        return 2 * self.config.max_source_positions

    def _encode(self, mels: Tensor) -> Generator[None, None, Tensor]:
        """The encoder itself, which a CPU pauses between layers."""
        encoder, width = self._encoder, self.config.d_model
        hidden = gelu(encoder.conv2(gelu(encoder.conv1(mels.to(encoder.conv1.weight))))).mT
        clips, positions, _ = hidden.shape
        hidden = hidden.contiguous() + encoder.embed_positions.weight[:positions]
        layer_flops = 4 * clips * positions * width * (2 * width + self.config.encoder_ffn_dim + positions)
        for number, layer in enumerate(encoder.layers, 1):
            own, normed = layer.self_attn, layer.self_attn_layer_norm(hidden)
            parts = (project(normed).unflatten(2, (own.num_heads, -1)) for project in _projections(own))
            hidden += own.out_proj(self._audio.attend_to_all(*parts).flatten(2))
            hidden += layer.fc2(gelu(layer.fc1(layer.final_layer_norm(hidden))))
            if hidden.is_cpu and number % max(1, _CPU_STEP_FLOPS // layer_flops) == 0:
                yield
        return encoder.layer_norm(hidden)

    def store_audio(self, slot: int, encoded: Tensor) -> Tensor:
        """Keeps what the decoder reads of one clip. Returns the alignment heads' keys (heads, positions, size)."""
        self._audio_lengths[slot] = len(encoded)
        aligned: dict[tuple[int, int], Tensor] = {}
        for index, layer in enumerate(self._decoder.layers):
            keys, values = (self._by_head(project(encoded)) for project in _projections(layer.encoder_attn)[1:])
            self._audio.store(index, slot, keys, values)
            aligned |= {pair: keys[:, pair[1]] for pair in self._alignment_heads if pair[0] == index}
        return torch.stack([aligned[pair] for pair in self._alignment_heads])

    def sequence(self, tokens: list[int], slot: int) -> DecoderSequence:
        return DecoderSequence(tokens, slot, self._text_pages)

    def decode(self, sequences: Sequence[DecoderSequence]) -> tuple[Tensor, Tensor]:
        """Reads each one's pending tokens. Returns the logits of its next, and the alignment heads' queries."""
        counts = {each: each.pending for each in sequences}
        positions = [
            (index, each.slot, self._audio_lengths[each.slot] - 1)
            for each in sequences
            for index in range(each.length, len(each.tokens))
        ]
        embeddings = embed_tokens(self._decoder.embed_tokens.weight, counts)
        output = last_rows(self._paged.run(embeddings, to_device(positions, self.device), dict(counts.items())), counts)
        for each in sequences:
            each.length = len(each.tokens)
        hidden, queries = output.tensor_split([self.config.d_model], 1)
        return self._head(hidden.contiguous()).float(), self._by_head(queries)

    def _decoder_layers(self, embeddings: Tensor, positions: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Runs the decoder, and returns its hidden states beside the alignment heads' queries.

        Each row of `positions` is a token's index, its slot, and the last position of that slot's audio.
        """
        hidden = embeddings + self._decoder.embed_positions.weight[positions[:, 0]]
        scale, asked = self._shape.head_size**-0.5, []
        for index, layer in enumerate(self._decoder.layers):
            own, cross, normed = layer.self_attn, layer.encoder_attn, layer.self_attn_layer_norm(hidden)
            queries, *keys_values = (self._by_head(project(normed)) for project in _projections(own))
            hidden += own.out_proj(metadata.attend(index, queries, torch.cat(keys_values, 1), scale).flatten(1))
            asked.append(self._by_head(cross.q_proj(layer.encoder_attn_layer_norm(hidden))))
            hidden += cross.out_proj(self._audio.attend(index, asked[-1], positions[:, 1:]).flatten(1))
            hidden += layer.fc2(gelu(layer.fc1(layer.final_layer_norm(hidden))))
        aligned = [asked[layer][:, head] for layer, head in self._alignment_heads]
        return torch.cat([self._decoder.layer_norm(hidden), *aligned], 1)

    def _by_head(self, hidden: Tensor) -> Tensor:
        return hidden.unflatten(1, (-1, self._shape.head_size))


def _projections(attention: Any) -> tuple[Any, Any, Any]:
    return attention.q_proj, attention.k_proj, attention.v_proj


def _kv_shape(config: Any, dtype: torch.dtype) -> KVShape:
    heads = config.decoder_attention_heads
    return KVShape(config.decoder_layers, heads, config.d_model // heads, dtype)
