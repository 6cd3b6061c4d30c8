"""A step's tensors. They hold `counts[sequence]` rows of each sequence in turn, from its `length` on."""

from bisect import bisect_left
from collections.abc import Mapping
from itertools import accumulate

from torch import Tensor

from gateway.engine.batcher import AnySequence
from gateway.engine.devices import to_device


def embed_tokens(table: Tensor, counts: Mapping[AnySequence, int]) -> Tensor:
    """The embedding of each token of the step.

    A negative token stands for a row of features, which `splice_features` fills in.
    """
    tokens = [token for each, count in counts.items() for token in each.tokens[each.length : each.length + count]]
    return table[to_device([max(0, token) for token in tokens], table.device)]


def token_positions(counts: Mapping[AnySequence, int]) -> list[int]:
    return [each.length + more for each, count in counts.items() for more in range(count)]


def splice_features(embeddings: Tensor, counts: Mapping[AnySequence, int]) -> Tensor:
    """Writes each sequence's features over the rows that stand for them, or over their first columns."""
    start = 0
    for sequence, count in counts.items():
        for indexes, features in sequence.features():
            first, end = (bisect_left(indexes, sequence.length + more) for more in (0, count))
            if first < end:
                assert features is not None
                rows = to_device([index - sequence.length + start for index in indexes[first:end]], embeddings.device)
                embeddings[:, : features.shape[1]].index_copy_(0, rows, features[first:end])
        start += count
    return embeddings


def last_rows(rows: Tensor, counts: Mapping[AnySequence, int]) -> Tensor:
    """Selects the last row of each sequence that has no token pending after this step."""
    ends = zip(counts.items(), accumulate(counts.values()), strict=True)
    last = [end - 1 for (sequence, count), end in ends if count == sequence.pending]
    return rows if len(last) == len(rows) else rows[to_device(last, rows.device)]
