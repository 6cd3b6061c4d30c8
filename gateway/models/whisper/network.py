"""Whisper's encoder and decoder, on the weights of transformers' model. Each clip has a slot of keys and values."""

from collections.abc import Generator, Sequence
from itertools import groupby, product
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, scaled_dot_product_attention

from gateway.engine import batcher
from gateway.engine.attention import AttentionGroup, AttentionMetadata
from gateway.engine.batch import embed_tokens, last_rows
from gateway.engine.decoder import PagedDecoder
from gateway.engine.devices import upload
from gateway.engine.linear import Precision, compact_linears
from gateway.engine.pages import PAGE_TOKENS, KVPool, KVShape, pages_for

POSITIONS_PER_S = 50
# About a tenth of a second on two cores.
_CPU_STEP_FLOPS = 12e9


class DecoderSequence(batcher.Sequence):
    """One pass of the decoder over the audio in a slot."""

    def __init__(self, tokens: list[int], slot: int, pages: int) -> None:
        super().__init__(tokens, "")
        self.slot = slot
        self.pages = list(range(slot * pages, (slot + 1) * pages))


def stream_bytes(config: Any, dtype: torch.dtype) -> int:
    return (config.max_source_positions + config.max_target_positions) * _kv_shape(config, dtype).token_bytes


class Network:
    def __init__(self, stock: Any, precision: Precision, heads: Sequence[tuple[int, int]] | None, slots: int) -> None:
        """`heads` are the (layer, head) pairs that follow the audio in time."""
        config = self.config = stock.config
        self.device, self.slots = stock.device, slots
        every_head = list(product(range(config.decoder_layers), range(config.decoder_attention_heads)))
        # Distilled checkpoints may still name their teacher's. The decoder's later half then stands in.
        self._alignment_heads = heads if heads and set(heads) <= set(every_head) else every_head[len(every_head) // 2 :]
        self._shape = shape = _kv_shape(config, stock.dtype)
        compact_linears(stock, precision)
        self._encoder, self._decoder, self._head = stock.model.encoder, stock.model.decoder, stock.proj_out
        self.text_pages, audio_pages = pages_for(config.max_target_positions), pages_for(config.max_source_positions)
        text, self._audio = (
            KVPool(shape, ((1 + slots) * pages - 1) * PAGE_TOKENS * shape.token_bytes, self.device)
            for pages in (self.text_pages, audio_pages)
        )
        self._audio_table = torch.arange((1 + slots) * audio_pages, device=self.device).view(1 + slots, -1)
        self._audio_lengths = [1] * (1 + slots)
        self._paged = PagedDecoder(self._decoder_layers, text)

    def capture(self) -> None:
        embeddings = torch.zeros(self.slots, self.config.d_model, dtype=self._shape.dtype, device=self.device)
        self._paged.capture(embeddings, self._audio_table.new_zeros(self.slots, 3), self.config.max_target_positions)

    def encode(self, mels: Tensor) -> Generator[None, None, Tensor]:
        """From (clips, bands, frames) to (clips, positions, width). A CPU pauses between layers."""
        encoder, width = self._encoder, self.config.d_model
        hidden = gelu(encoder.conv2(gelu(encoder.conv1(mels.to(encoder.conv1.weight))))).mT
        positions = hidden.shape[1]
        hidden = hidden.contiguous() + encoder.embed_positions.weight[:positions]
        layer_flops = 4 * positions * width * (2 * width + self.config.encoder_ffn_dim + positions)
        for number, layer in enumerate(encoder.layers, 1):
            hidden = layer(hidden, None)
            if hidden.is_cpu and number % max(1, _CPU_STEP_FLOPS // layer_flops) == 0:
                yield
        return encoder.layer_norm(hidden)

    def store_audio(self, slot: int, encoded: Tensor) -> None:
        """Keeps the keys and values that the decoder reads of one clip."""
        self._audio_lengths[slot] = len(encoded)
        for index, layer in enumerate(self._decoder.layers):
            self._stored_audio(index, slot).copy_(self._keys_values(layer.encoder_attn, encoded))

    def decode(self, sequences: Sequence[DecoderSequence]) -> tuple[Tensor, Tensor]:
        """Reads each one's pending tokens. Returns the logits of its next, and the alignment heads' queries."""
        counts = {each: each.pending for each in sequences}
        positions = [
            (index, each.slot, self._audio_lengths[each.slot] - 1)
            for each in sequences
            for index in range(each.length, len(each.tokens))
        ]
        embeddings = embed_tokens(self._decoder.embed_tokens.weight, counts)
        output = last_rows(self._paged.run(embeddings, upload(positions, self.device), dict(counts.items())), counts)
        for each in sequences:
            each.length = len(each.tokens)
        hidden, queries = output.tensor_split([self.config.d_model], 1)
        return self._head(hidden.contiguous()).float(), queries

    def attention(self, slot: int, queries: Tensor, positions: int) -> Tensor:
        """(heads, tokens, positions): how each alignment head spreads each token over the start of the audio."""
        keys = torch.stack([self._stored_audio(layer, slot)[:positions, head] for layer, head in self._alignment_heads])
        scores = queries.unflatten(1, (len(keys), -1)).transpose(0, 1) @ keys.mT
        return (scores.float() * self._shape.head_size**-0.5).softmax(-1)

    def _decoder_layers(self, embeddings: Tensor, positions: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Each row of `positions` is a token's index, its slot, and the last position of that slot's audio."""
        indexes, slots, last = positions.T.contiguous()
        hidden = embeddings + self._decoder.embed_positions.weight[indexes]
        scale, queries = self._shape.head_size**-0.5, []
        for index, layer in enumerate(self._decoder.layers):
            own, normed = layer.self_attn, layer.self_attn_layer_norm(hidden)
            mixed = metadata.attend(index, self._by_head(own.q_proj(normed)), self._keys_values(own, normed), scale)
            hidden += own.out_proj(mixed.flatten(1))
            queries.append(self._by_head(layer.encoder_attn.q_proj(layer.encoder_attn_layer_norm(hidden))))
            hidden += layer.encoder_attn.out_proj(self._attend_to_audio(index, queries[-1], slots, last).flatten(1))
            hidden += layer.fc2(gelu(layer.fc1(layer.final_layer_norm(hidden))))
        aligned = [queries[layer][:, head] for layer, head in self._alignment_heads]
        return torch.cat([self._decoder.layer_norm(hidden), *aligned], 1)

    def _attend_to_audio(self, layer: int, queries: Tensor, slots: Tensor, last: Tensor) -> Tensor:
        if not queries.is_cpu:
            group = AttentionGroup(slice(None), self._audio_table[slots], last, 1, queries.dtype)
            return group.attend(queries, self._audio.layers[layer], self._shape.head_size**-0.5)
        # A CPU would have to gather the pages, so it reads each clip where it lies.
        counts = [(slot, len(list(run))) for slot, run in groupby(slots.tolist())]
        mixed = []
        for (slot, _), part in zip(counts, queries.split([count for _, count in counts]), strict=True):
            keys, values = self._stored_audio(layer, slot).transpose(0, 1)[None].chunk(2, 1)
            mixed.append(scaled_dot_product_attention(part.transpose(0, 1)[None], keys, values)[0].transpose(0, 1))
        return torch.cat(mixed)

    def _stored_audio(self, layer: int, slot: int) -> Tensor:
        return self._audio.layers[layer].unflatten(0, (1 + self.slots, -1))[slot, : self._audio_lengths[slot]]

    def _keys_values(self, attention: Any, hidden: Tensor) -> Tensor:
        return self._by_head(torch.cat([attention.k_proj(hidden), attention.v_proj(hidden)], 1))

    def _by_head(self, hidden: Tensor) -> Tensor:
        return hidden.unflatten(1, (-1, self._shape.head_size))


def _kv_shape(config: Any, dtype: torch.dtype) -> KVShape:
    heads = config.decoder_attention_heads
    return KVShape(config.decoder_layers, heads, config.d_model // heads, dtype)
