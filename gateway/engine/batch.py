"""A step's tensors. They hold `counts[sequence]` rows of each sequence in turn, from its `length` on."""

from bisect import bisect_left
from collections.abc import Mapping
from itertools import accumulate

from torch import Tensor

from gateway.engine.batcher import AnySequence
from gateway.engine.devices import upload


def embed_tokens(table: Tensor, counts: Mapping[AnySequence, int]) -> Tensor:
    """A negative token stands for a row of features, which `splice_features` fills in."""
    tokens = [token for each, count in counts.items() for token in each.tokens[each.length : each.length + count]]
    return table[upload([max(0, token) for token in tokens], table.device)]


def token_positions(counts: Mapping[AnySequence, int]) -> list[int]:
    return [each.length + more for each, count in counts.items() for more in range(count)]


def splice_features(embeddings: Tensor, counts: Mapping[AnySequence, int]) -> Tensor:
    """Writes each sequence's features over the rows that stand for them, or over their first columns."""
    start = 0
    for sequence, count in counts.items():
        for places, features in sequence.features():
            first, end = (bisect_left(places, sequence.length + more) for more in (0, count))
            if first < end:
                assert features is not None
                rows = upload([place - sequence.length + start for place in places[first:end]], embeddings.device)
                embeddings[:, : features.shape[1]].index_copy_(0, rows, features[first:end])
        start += count
    return embeddings


def last_rows(rows: Tensor, counts: Mapping[AnySequence, int]) -> Tensor:
    """The last row of each sequence that has no token pending after this step."""
    ends = zip(counts.items(), accumulate(counts.values()), strict=True)
    last = [end - 1 for (sequence, count), end in ends if count == sequence.pending]
    return rows if len(last) == len(rows) else rows[upload(last, rows.device)]
