"""The fakes, on a device that has memory for a step of two jobs, and on which a fast path has given way."""

from gateway.engine.fallbacks import fall_back
from tests import fakes


def load(spec):
    runner = fakes.load(spec)
    step = runner.step

    def cramped(slots):
        if len(slots) > 2:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return step(slots)

    runner.step = cramped
    fall_back("kernels", "the attention kernel", RuntimeError("Failed to find C compiler."))
    return runner
