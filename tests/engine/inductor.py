"""Takes a fused function through Inductor and Triton, as a GPU would, on a machine without one."""

import copy
import re
import runpy
from unittest.mock import patch

import torch
import triton
from torch._inductor.exc import InductorError
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_heuristics
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


def generated_code(function, arguments):
    """Stops the compiler once it has written its Triton, which only a GPU could run."""
    written = []

    def write_and_stop(graph):
        written.append(graph.codegen()[0].value)
        raise InterruptedError

    def on_cpu(value):
        if isinstance(value, torch.Tensor):
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype)
        return copy.deepcopy(value).to_empty(device="cpu") if isinstance(value, torch.nn.Module) else value

    torch.compiler.reset()
    with (
        torch._inductor.config.patch(cpu_backend="triton", fx_graph_cache=False, compile_threads=1),
        torch._dynamo.config.patch(specialize_float=True),
        patch("torch.utils._triton.triton_hash_with_backend", str),
        patch.object(GraphLowering, "compile_to_module", write_and_stop),
        torch.inference_mode(),
    ):
        try:
            torch.compile(function, fullgraph=True)(*map(on_cpu, arguments))
        except InductorError:
            if not written:
                raise
    return written[0]


def compile_for_cards(code, capabilities, folder):
    """The machine code of each Triton kernel in `code`, for each generation of card."""

    def keep_signature(*_, triton_meta, **__):
        return lambda kernel: (kernel, triton_meta)

    heuristics = dict.fromkeys(["pointwise", "reduction", "persistent_reduction"], keep_signature)
    for name, source in re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)'''", code, re.DOTALL):
        (file := folder / f"{name}.py").write_text(source.replace("triton_helpers.set_driver_to_cpu()", ""))
        with patch.multiple(triton_heuristics, **heuristics):
            kernel, meta = runpy.run_path(str(file))[name]
        blocks = {each: 16 for each, kind in meta["signature"].items() if kind == "constexpr"}
        for capability in capabilities:
            program = ASTSource(kernel, meta["signature"], blocks | meta["constants"])
            yield triton.compile(program, GPUTarget("cuda", capability, 32)).asm["cubin"]
