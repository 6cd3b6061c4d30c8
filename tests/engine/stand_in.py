"""Makes the meta device stand in for a GPU, and refuse what CUDA would.

Its tensors have shapes and types but no values and take no memory, so a model of any size can take its steps there.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gateway.engine import experts

_PRODUCTS = ("mm", "bmm", "addmm", "addmm_", "linear", "matmul", "convolution", "conv2d", "index_copy_", "rms_norm")


class _Strict(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if any(each.is_meta for each in tensors):
            if name in ("to", "_to_copy") and torch.device("cpu") in tree_leaves((args[1:], kwargs.get("device"))):
                # What the host reads is all ones: a valid token, a loud sample.
                return torch.ones(args[0].shape, dtype=args[0].dtype, device="cpu")
            # CUDA takes a host's single number anywhere. It takes a host's indexes too, but waits to copy them.
            assert all(each.is_meta or each.ndim == 0 for each in tensors), f"{name} mixes the host and the device."
            kinds = {each.dtype for each in tensors if each.is_floating_point()}
            assert name not in _PRODUCTS or len(kinds) <= 1, f"{name} mixes {kinds}."
        return operation(*args, **kwargs)


@contextmanager
def stand_in_gpu():
    """Models load on "meta" meanwhile. The experts' kernel is replaced by the shape of its result."""

    def apply_experts(hidden, gate_up, down, order, ends, shares):
        weights = [tensor for each in (gate_up, down) for tensor in getattr(each, "tensors", [each])]
        assert all(each.is_meta and each.is_contiguous() for each in (hidden, *weights, order, ends, shares))
        assert all(each.dtype == hidden.dtype for each in (gate_up, down) if isinstance(each, torch.Tensor))
        return hidden.new_empty(len(order), down.shape[1])

    generator = torch.Generator()
    with (
        patch.object(experts.EXPERTS, "_plain", apply_experts),
        patch.object(torch, "Generator", lambda _: generator),
        _Strict(),
    ):
        yield
