"""Replays a function as a CUDA graph, since launching a step's kernels takes several times longer than running them."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gateway.engine.fallbacks import fall_back
from gateway.engine.fusion import fusing
from gateway.engine.kernels import compare, random_like, runs_kernels

_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)


class CUDAGraphRunner:
    """Calls `function` as it is until `capture`. After that, pads each batch to one of a few sizes and replays it.

    The function must not read anything back to the host, and rows of zeros must do no harm. Without CUDA it runs
    padded but uncaptured.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function
        self._buffers: Sequence[Tensor] = ()
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    @property
    def is_captured(self) -> bool:
        return bool(self._buffers)

    @property
    def max_rows(self) -> int:
        """0 unless it is captured."""
        return len(self._buffers[0]) if self._buffers else 0

    @torch.inference_mode()
    def capture(self, *buffers: Tensor, before_check: Callable[[], object] = lambda: None) -> None:
        """Takes zeros, one tensor for each argument, with as many rows as the largest batch.

        One padding row is then run both ways. If anything fails, the function stays uncaptured. `before_check` is
        called before each of the two runs, to clear what state a padding row keeps.
        """
        example = [random_like(row, *row.shape).abs() if row.is_floating_point() else row for row in _first(buffers)]
        self._buffers, self._filled_rows = buffers, 0
        self._buckets = [rows for rows in _BUCKETS if rows < len(buffers[0])] + [len(buffers[0])]
        try:
            before_check()
            with fusing(runs_kernels(buffers[0])):
                expected = self.function(*_first(example))
                self._record()
            before_check()
            compare(self(*example), expected)
        except Exception as error:
            self._buffers, self._graphs = (), {}
            named = getattr(self.function, "func", self.function)
            fall_back(f"the graph of {getattr(named, '__qualname__', type(named).__name__)}", error)

    @torch.inference_mode()
    def __call__(self, *inputs: Tensor) -> Tensor:
        """An input narrower than its buffer leaves the rest of its rows as they were."""
        if not self._buffers:
            return self.function(*inputs)
        rows = len(inputs[0])
        for buffer, values in zip(self._buffers, inputs, strict=True):
            buffer[tuple(map(slice, values.shape))] = values
            if rows < self._filled_rows:
                buffer[rows : self._filled_rows].zero_()
        self._filled_rows = rows
        bucket = self._buckets[bisect_left(self._buckets, rows)]
        if not self._graphs:
            return self._run(bucket)[:rows]
        graph, output = self._graphs[bucket]
        graph.replay()
        # The graphs share their memory, so the next replay may overwrite this output.
        return output[:rows].clone()

    def _run(self, rows: int) -> Tensor:
        return self.function(*(buffer[:rows] for buffer in self._buffers))

    def _record(self) -> None:
        if not self._buffers[0].is_cuda:
            return
        with torch.cuda.device_of(self._buffers[0]):
            memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            # A capture that fails does not put the earlier stream back by itself.
            with torch.cuda.stream(stream):
                for rows in reversed(self._buckets):
                    self._run(rows)  # Compiling kernels and allocating workspaces cannot be captured.
                    graph = torch.cuda.CUDAGraph()
                    with torch.cuda.graph(graph, pool=memory, stream=stream, capture_error_mode="thread_local"):
                        self._graphs[rows] = graph, self._run(rows)
            torch.cuda.current_stream().wait_stream(stream)


def _first(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A copy of the first row of each."""
    return [tensor[:1].clone() for tensor in tensors]
