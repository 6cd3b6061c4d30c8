"""Keeps a long call inside the attention window, without losing its voice and role.

When the window is full, the oldest part of the conversation is dropped, and the prompt's keys are turned forward by
as many positions. The prompt then seems to come just before what is left, and no distance exceeds those of training.
"""

from collections.abc import Sequence

from gateway.engine.devices import upload
from gateway.engine.pages import PAGE_TOKENS, BlockTable, KVPool, pages_for
from gateway.models.personaplex.call import Call
from gateway.models.personaplex.language import Temporal, rotate

# Each turn rounds the prompt's keys once more, so a call makes few, large ones.
_DROPPED_SHARE = 0.25


def slide(calls: Sequence[Call], pool: KVPool, temporal: Temporal) -> None:
    sources: list[int] = []
    targets: list[int] = []
    shifts: list[int] = []
    for call in calls:
        row, pinned = call.row, pages_for(len(call.row.tokens))
        dropped = max(1, int(_DROPPED_SHARE * (len(row.pages) - pinned)))
        places = range(pinned * PAGE_TOKENS)
        sources += map(row.place, places)
        # Other calls may share the prompt's pages, so the turned keys go to new ones.
        pool.free(BlockTable(row.pages[: pinned + dropped]))
        prompt = BlockTable()
        pool.reserve(prompt, len(places))
        row.pages[: pinned + dropped] = prompt.pages
        row.length -= dropped * PAGE_TOKENS
        call.forgotten_frames += dropped * PAGE_TOKENS
        targets += map(row.place, places)
        shifts += [dropped * PAGE_TOKENS] * len(places)
    source, target, shift = upload([sources, targets, shifts], pool.device)
    rotations = temporal.rotations(shift)
    for layer in pool.layers:
        # All are read before any is written, since a new page may be one that was just freed.
        moved = layer[source]
        rotate(moved[:, : layer.shape[1] // 2], rotations)
        layer.index_copy_(0, target, moved)
