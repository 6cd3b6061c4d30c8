"""The language model: Qwen3, with an embedding and a head for each codebook."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, pad
from transformers import Qwen3Model

from gateway.engine.attention import AttentionMetadata
from gateway.engine.backbones import DenseBackbone
from gateway.engine.decoder import PagedDecoder
from gateway.engine.devices import upload
from gateway.engine.graphs import CUDAGraphRunner
from gateway.engine.linear import compact
from gateway.engine.noise import as_int64
from gateway.engine.pages import KVPool
from gateway.engine.sampler import choose
from gateway.models.moss.config import LanguageConfig, Options
from gateway.models.moss.take import Take


class LanguageWeights(nn.Module):
    """The checkpoint, under its published names."""

    def __init__(self, config: LanguageConfig) -> None:
        super().__init__()
        qwen3, codes = config.qwen3(), config.audio_vocab_size + 1
        self.language_model = Qwen3Model(qwen3)
        self.emb_ext = nn.ModuleList(nn.Embedding(codes, qwen3.hidden_size) for _ in range(config.n_vq))
        sizes = [qwen3.vocab_size] + [codes] * config.n_vq
        self.lm_heads = nn.ModuleList(nn.Linear(qwen3.hidden_size, size, bias=False) for size in sizes)


class Network:
    def __init__(self, weights: LanguageWeights, config: LanguageConfig, options: Options, pool: KVPool) -> None:
        qwen3, device, dtype = weights.language_model, pool.device, pool.dtype
        self.pool = pool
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

        # Its frequencies are not in the checkpoint, so they are still on the meta device.
        qwen3.rotary_emb = type(qwen3.rotary_emb)(qwen3.config).to(device)
        self._backbone = DenseBackbone(qwen3, options.precision, dtype)
        self._decoder = PagedDecoder(self._hidden, pool)
        self._replay: CUDAGraphRunner | None = None

    def capture(self, max_rows: int, context_tokens: int) -> None:
        rows = self._columns.new_zeros(max_rows, len(self._columns))
        self._decoder.capture(rows, rows.new_zeros(max_rows), context_tokens)
        hidden = self._code_table.new_zeros(max_rows, self._width)
        used_codes = rows.new_zeros(max_rows, 2, self._codes + 1, dtype=torch.bool)
        self._replay = CUDAGraphRunner(self._draw, [hidden, used_codes, *rows.new_zeros(2, max_rows)])

    def read(self, counts: Mapping[Take, int]) -> Tensor:
        """Computes each take's next `counts[take]` rows. Returns the last state of those that thereby catch up."""
        device = self.pool.device
        rows = np.concatenate([take.rows[take.length : take.length + count] for take, count in counts.items()])
        positions = [position for take, count in counts.items() for position in range(take.length, take.length + count)]
        hidden = self._decoder.run(upload(rows, device), upload(positions, device), dict(counts.items()))
        caught_up = [count == take.pending for take, count in counts.items()]
        if sum(caught_up) == len(rows):
            return hidden
        return hidden[upload(np.cumsum(list(counts.values()))[caught_up] - 1, device)]

    def draw(self, hidden: Tensor, takes: Sequence[Take]) -> Tensor:
        """For each take, 1 if it would end here and 0 if not, then a code from each codebook."""
        device = self.pool.device
        used_codes = upload([take.used_codes for take in takes], device, bool)
        numbers = upload([[as_int64(take.seed) for take in takes], [take.written for take in takes]], device)
        return (self._replay or self._draw)(hidden, used_codes, *numbers)

    def logits(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Of the text head's two choices, and of the codes: (rows, codebooks, codes)."""
        logits = self._heads(hidden).float()
        return logits[:, -2:], logits[:, :-2].unflatten(1, (-1, self._codes))

    def _hidden(self, rows: Tensor, positions: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Embeds here, so that the embedding is captured with the layers."""
        codes = embedding_bag(rows[:, 1:] + self._code_offsets, self._code_table, mode="sum")
        return self._backbone(self._text_table[rows[:, 0]].to(codes.dtype) + codes, positions, metadata)

    def _draw(self, hidden: Tensor, used_codes: Tensor, seeds: Tensor, row_numbers: Tensor) -> Tensor:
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
            truncating=True,
        )
        return drawn.view(len(hidden), -1)
