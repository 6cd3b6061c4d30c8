"""The language model: Qwen3, with an embedding and a head for each codebook."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, pad
from transformers import Qwen3Config, Qwen3Model

from gateway.engine.attention import AttentionMetadata
from gateway.engine.backbones import DenseBackbone
from gateway.engine.batch import last_rows, token_positions
from gateway.engine.decoder import PagedDecoder
from gateway.engine.devices import to_device
from gateway.engine.graphs import CUDAGraphRunner
from gateway.engine.linear import compact
from gateway.engine.pages import KVPool, KVShape
from gateway.engine.sampler import choose
from gateway.models.moss.codec import Codec
from gateway.models.moss.config import LanguageConfig, Options
from gateway.models.moss.stream import MossStream
from gateway.runners.frame_speech.base import FrameNetwork

# Enough for a whole piece of English. Longer streams borrow from shorter ones.
TOKENS_PER_STREAM = 768


class LanguageWeights(nn.Module):
    """The language model's weights, under their published names."""

    def __init__(self, config: LanguageConfig) -> None:
        super().__init__()
        self.config = config
        qwen3, codes = Qwen3Config(**config.language_config), config.audio_vocab_size + 1
        self.language_model = Qwen3Model(qwen3)
        self.emb_ext = nn.ModuleList(nn.Embedding(codes, qwen3.hidden_size) for _ in range(config.n_vq))
        sizes = [qwen3.vocab_size] + [codes] * config.n_vq
        self.lm_heads = nn.ModuleList(nn.Linear(qwen3.hidden_size, size, bias=False) for size in sizes)


class MossNetwork(FrameNetwork[MossStream]):
    """MOSS's language model and codec, which make one row of codes for each stream in a step."""

    context_tokens = 8192

    def __init__(self, weights: LanguageWeights, codec: Codec, options: Options, dtype: torch.dtype) -> None:
        qwen3, config = weights.language_model, weights.config
        device, shape = qwen3.device, KVShape.of(qwen3.config, dtype)
        self.config, self.codec, self.max_streams = config, codec, codec.streams
        tokens = max(self.context_tokens, codec.streams * TOKENS_PER_STREAM)
        self.pool = KVPool(shape, tokens * shape.token_bytes, device)
        self._options = options
        self._codes = config.audio_vocab_size
        self._width = qwen3.config.hidden_size
        self._columns = torch.arange(1 + config.n_vq, device=device)
        self._text_table = qwen3.embed_tokens.weight
        self._code_table = torch.cat(list(weights.emb_ext.parameters())).to(dtype)
        self._code_offsets = self._columns[:-1] * (self._codes + 1)

        # Within speech the text head has two choices, to go on or to end, and the pad code is never drawn.
        text_head, *code_heads = weights.lm_heads.parameters()
        choices = [config.audio_assistant_gen_slot_token_id, config.audio_assistant_delay_slot_token_id]
        heads = nn.Linear(self._width, config.n_vq * self._codes + 2, bias=False, device="meta")
        stacked = torch.cat([*(head[: self._codes] for head in code_heads), text_head[choices]])
        heads.weight = nn.Parameter(stacked.to(dtype), requires_grad=False)
        self._heads = compact(heads, options.precision)

        self._backbone = DenseBackbone(qwen3, options.precision, dtype)
        self._layers = PagedDecoder(self._hidden, self.pool)
        self._sample = CUDAGraphRunner(self._sample_rows)

    def capture(self) -> None:
        streams = self.max_streams
        rows = self._columns.new_zeros(streams, len(self._columns))
        self._layers.capture(rows, rows.new_zeros(streams), self.context_tokens)
        used_codes = rows.new_zeros(streams, 2, self._codes + 1, dtype=torch.bool)
        self._sample.capture(self._code_table.new_zeros(streams, self._width), used_codes, *rows.new_zeros(2, streams))
        self.codec.capture()

    def forward(self, counts: Mapping[MossStream, int]) -> Tensor:
        device = self.pool.device
        rows = np.concatenate([each.rows[each.length : each.length + count] for each, count in counts.items()])
        hidden = self._layers.run(to_device(rows, device), to_device(token_positions(counts), device), counts)
        return last_rows(hidden, counts)

    def sample(self, states: Tensor, streams: list[MossStream]) -> list[Tensor]:
        """For each stream, 1 if it would end here and 0 if not, then a code from each codebook."""
        used_codes = to_device([each.used_codes for each in streams], states.device, bool)
        numbers = to_device([[each.seed for each in streams], [each.written for each in streams]], states.device)
        return [self._sample(states, used_codes, *numbers)]

    def decode(self, streams: list[MossStream]) -> dict[MossStream, Tensor]:
        chunks = {stream: chunk for stream in streams if (chunk := stream.due_chunk())}
        return dict(zip(chunks, self.codec.decode(list(chunks.values())), strict=True))

    def logits(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of the text head's two choices, and those of the codes: (rows, codebooks, codes)."""
        logits = self._heads(hidden).float()
        return logits[:, -2:], logits[:, :-2].unflatten(1, (-1, self._codes))

    def _hidden(self, rows: Tensor, positions: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Embeds the rows and runs the layers, in one function so that both are captured."""
        codes = embedding_bag(rows[:, 1:] + self._code_offsets, self._code_table, mode="sum")
        return self._backbone(self._text_table[rows[:, 0]].to(codes.dtype) + codes, positions, metadata)

    def _sample_rows(self, hidden: Tensor, used_codes: Tensor, seeds: Tensor, row_numbers: Tensor) -> Tensor:
        """Samples each row's choice to end and its codes, with the repetition penalty. Can be captured."""
        options, columns = self._options, self._columns
        text, codes = self.logits(hidden)
        used = used_codes[:, columns[:-1].clamp_max(1), : self._codes]
        penalised = torch.where(codes > 0, codes / options.repetition_penalty, codes * options.repetition_penalty)
        # The text head is drawn from as one more codebook, but with no nucleus.
        text = pad(text, (0, self._codes - 2), value=-torch.inf)
        scores = torch.cat([text[:, None], torch.where(used, penalised, codes)], 1).flatten(0, 1)
        drawn = choose(
            scores,
            temperatures=scores.new_full([len(scores)], options.temperature),
            top_p=scores.new_full([len(columns)], options.top_p).masked_fill(columns == 0, 1).repeat(len(hidden)),
            top_k=seeds.new_full([len(scores)], min(options.top_k, self._codes)),
            seeds=seeds[:, None].expand(-1, len(columns)).flatten(),
            positions=(row_numbers[:, None] * len(columns) + columns).flatten(),
            stage=0,
            ranking="all",
        )
        return drawn.view(len(hidden), -1)
