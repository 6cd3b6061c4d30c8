"""The Triton kernels: run in Triton's interpreter, and compiled for each generation of card."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from gateway.engine.quantization import Scheme

triton = pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]
# The most shared memory that one block may ask for, by compute capability.
SHARED_KB = {75: 64, 89: 99, 90: 227}


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        # The interpreter has no bfloat16 arithmetic, since NumPy has none.
        ("cpu", "float32", 2e-5),
        ("cpu", "float16", 4e-3),
        pytest.param("cuda", "float32", 2e-5, marks=pytest.mark.gpu),
        pytest.param("cuda", "float16", 4e-3, marks=pytest.mark.gpu),
        pytest.param("cuda", "bfloat16", 3e-2, marks=pytest.mark.gpu),
    ],
)
def test_each_kernel_equals_its_plain_path(device, dtype, tolerance):
    if triton.__version__.startswith("3.6.") and device == "cpu":
        pytest.skip("Triton 3.6's interpreter cannot read a loop's bounds with a recent NumPy")
    command = [sys.executable, "-m", "tests.engine.kernel_check", device, dtype]
    environment = os.environ | {"TRITON_INTERPRET": str(int(device == "cpu"))}
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) < tolerance


def published_calls(like, has_tensor_cores):
    """Heads of Qwen3 and of MiniCPM-V, and each tile of each product."""
    from gateway.engine.quantized_kernel import multiply_expanded
    from tests.engine.kernel_check import attention_call, experts_call, product_call

    yield attention_call(like, 32, 4, 128, [500], 1)
    yield experts_call(like, 1, 256, 128)
    yield product_call(like, 1, Scheme(4, 128))
    yield product_call(like, 70, Scheme(4, 32), multiply_expanded)
    if has_tensor_cores:
        yield attention_call(like, 32, 4, 128, [0], 40)
        yield attention_call(like, 8, 2, 256, [0], 40)
        yield experts_call(like, 70, 256, 128, Scheme(4, 128))
        yield product_call(like, 7, Scheme(8, 128))
        yield product_call(like, 70, Scheme(4, 32))


def spilled_bytes(kernel, folder):
    (file := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


@pytest.mark.parametrize(("capability", "dtype"), [(75, torch.float16), (89, torch.bfloat16), (90, torch.bfloat16)])
def test_every_kernel_compiles_and_fits_the_shared_memory(capability, dtype, monkeypatch, tmp_path):
    from triton.backends.compiler import GPUTarget

    target, compiled, run = GPUTarget("cuda", capability, 32), {}, triton.JITFunction.run
    card = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: capability, get_current_stream=id
    )

    def compile_only(kernel, *arguments, warmup, **settings):
        compiled[run(kernel, *arguments, warmup=True, **settings)] = kernel

    monkeypatch.setattr("triton.runtime.jit.driver", SimpleNamespace(active=card))
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    for kernel, _, given in published_calls(torch.empty(0, dtype=dtype), capability >= 80):
        kernel(*given)
    assert all(each.asm["cubin"] and each.metadata.shared <= 1024 * SHARED_KB[capability] for each in compiled)
    # With no tensor cores, a T4's attention and experts keep a little in memory.
    assert max(spilled_bytes(each, tmp_path) for each in compiled) <= (0 if capability >= 80 else 600)
    written = "".join(file.read_text() for file in ROOT.glob("gateway/engine/*_kernel.py"))
    assert {kernel.__name__ for kernel in compiled.values()} == set(re.findall(r"^ +(_\w+)\[", written, re.MULTILINE))
