"""Replays a function as a CUDA graph, since launching a step's kernels takes several times longer than running them."""

from bisect import bisect_left
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from gateway.engine.fallbacks import fall_back, is_enabled
from gateway.engine.fusion import fusing
from gateway.engine.kernels import compare, random_like, runs_kernels

_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)

# A graph whose memory later ones share, and the stream that it was captured on.
_shared: ContextVar[list[tuple[torch.cuda.CUDAGraph, torch.cuda.Stream]]] = ContextVar("shared")


@contextmanager
def sharing_graph_memory() -> Iterator[None]:
    """The graphs captured meanwhile share one pool, and so need only as much memory as the largest of them."""
    token = _shared.set([])
    try:
        yield
    finally:
        _shared.reset(token)


class CUDAGraphRunner:
    """Runs a function as a CUDA graph.

    Calls `function` as it is until `capture`. After that, pads each batch to one of a few sizes and replays it.

    The function must not read anything back to the host, and rows of zeros must do no harm. Without CUDA it runs padded
    but uncaptured.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function
        self._buffers: Sequence[Tensor] = ()
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    @property
    def is_captured(self) -> bool:
        return bool(self._buffers) and is_enabled("graphs")

    @property
    def max_rows(self) -> int:
        """The largest batch that can be replayed, or 0 if nothing is captured."""
        return len(self._buffers[0]) if self.is_captured else 0

    @torch.inference_mode()
    def capture(
        self, *buffers: Tensor, before_check: Callable[[], object] = lambda: None, example: Sequence[Tensor] = ()
    ) -> None:
        """Records a graph for each batch size.

        Takes zeros, one tensor for each argument, with as many rows as the largest batch.

        The smallest and the largest batch are then run both ways. If anything fails, the function stays uncaptured.
        They repeat the rows of `example`, which by default is one padding row with random values. `before_check` is
        called before each run, to clear what state a padding row keeps.
        """
        if not is_enabled("graphs"):
            return
        example = example or [_random_row(buffer) for buffer in buffers]
        self._buffers, self._filled_rows = buffers, 0
        self._buckets = [rows for rows in _BUCKETS if rows < len(buffers[0])] + [len(buffers[0])]
        on_gpu = runs_kernels(buffers[0])
        try:
            with fusing(on_gpu):
                self._record()
                for rows in {1, len(buffers[0]) if on_gpu else 1}:
                    batch = [each[torch.arange(rows, device=each.device) % len(each)] for each in example]
                    before_check()
                    expected = self.function(*(each.clone() for each in batch)).clone()
                    before_check()
                    compare(self(*batch), expected)
        except Exception as error:
            self._buffers, self._graphs = (), {}
            named = getattr(self.function, "func", self.function)
            fall_back("graphs", f"the graph of {getattr(named, '__qualname__', type(named).__name__)}", error)

    @torch.inference_mode()
    def __call__(self, *inputs: Tensor) -> Tensor:
        """Runs the function, by replay if it is captured.

        An input narrower than its buffer leaves the rest of its rows as they were.
        """
        if not self.is_captured:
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
        """Warms up and records a CUDA graph for each batch size, the largest first."""
        if not self._buffers[0].is_cuda:
            return
        with torch.cuda.device_of(self._buffers[0]):
            shared = _shared.get([])
            stream = shared[0][1] if shared else torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            # A capture that fails does not put the earlier stream back by itself.
            with torch.cuda.stream(stream):
                for rows in reversed(self._buckets):
                    self._run(rows)  # Compiling kernels and allocating workspaces cannot be captured.
                    graph, memory = torch.cuda.CUDAGraph(), shared[0][0].pool() if shared else None
                    with torch.cuda.graph(graph, pool=memory, stream=stream, capture_error_mode="thread_local"):
                        self._graphs[rows] = graph, self._run(rows)
                    if not shared:
                        shared.append((graph, stream))
            torch.cuda.current_stream().wait_stream(stream)


def _random_row(buffer: Tensor) -> Tensor:
    """A padding row, with random values if they are not integers."""
    return random_like(buffer, 1, *buffer.shape[1:]).abs() if buffer.is_floating_point() else buffer[:1].clone()


def run_to_end(work: Generator[None, None, Tensor]) -> Tensor:
    """Runs a computation that can pause to its end, and returns its result. A graph cannot pause."""
    try:
        while True:
            next(work)
    except StopIteration as end:
        result: Tensor = end.value
        return result
