"""Checks on a CPU what a CUDA graph needs of each replayed stage."""

from collections import defaultdict

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gateway.engine.graphs import CUDAGraphRunner

HOST_OPERATIONS = ("item", "_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "lift_fresh", "equal")


class Trace(TorchDispatchMode):
    """What a graph would freeze: operations, shapes, constants, and the addresses of tensors made outside it."""

    def __init__(self):
        super().__init__()
        self.frozen, self._made = [], {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.overloadpacket.__name__ not in HOST_OPERATIONS
        leaves = tree_leaves((args, kwargs))
        given = {each.untyped_storage().data_ptr() for each in leaves if isinstance(each, torch.Tensor)}
        self.frozen += [operation, *map(self._describe, leaves)]
        result = operation(*args, **(kwargs or {}))
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and (address := each.untyped_storage().data_ptr()) not in given:
                self._made[address] = each  # Kept, so that its address is not used again.
        return result

    def _describe(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        return value.shape, None if value.untyped_storage().data_ptr() in self._made else value.data_ptr()


def trace_replays(monkeypatch):
    """From now on, keeps a trace of every run of each replay, by its number of rows."""
    traces, run_bucket = defaultdict(list), CUDAGraphRunner._run

    def traced(replay, rows):
        with monkeypatch.context() as patch, Trace() as trace:
            for to_host in ("tolist", "numpy", "cpu"):
                patch.setattr(torch.Tensor, to_host, None)
            patch.setattr(torch.Tensor, "is_cpu", False)  # The sampler then sorts as on a GPU.
            output = run_bucket(replay, rows)
        traces[replay, rows].append(trace.frozen)
        return output

    monkeypatch.setattr(CUDAGraphRunner, "_run", traced)
    return traces


def assert_capturable(traces, stages):
    """So many stages ran more than once in some bucket, and every run of a bucket did the same work."""
    assert len({replay for (replay, _), runs in traces.items() if len(runs) > 1}) == stages
    assert all(run == runs[0] != [] for runs in traces.values() for run in runs)
