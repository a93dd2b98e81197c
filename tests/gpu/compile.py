"""Compiles each kernel ahead of time, with the arguments that its launcher really gives it."""

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from kvboost.kernels import AttentionParams, Layout, Segment, gpu
from tests.kernels.weights import random_quantized

SHARED_MEMORY = 99 << 10  # the smallest among sm_80 and sm_90 GPUs and their relatives


def compile_instead(kernel, grid, *arguments):
    pairs = list(zip(kernel.params, arguments, strict=True))
    kinds = {p.name: "constexpr" if p.is_constexpr else mangle_type(x) for p, x in pairs}
    source = ASTSource(kernel, kinds, {p.name: x for p, x in pairs if p.is_constexpr})
    for capability in (80, 90):
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), gpu.LAUNCH_OPTIONS)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_MEMORY
        print(f"{kernel.__name__}:sm_{capability}")


if __name__ == "__main__":
    gpu._launch, kernels, rows = compile_instead, gpu.TritonKernels(), np.arange(3)
    pool, q = torch.zeros(1, 2, 2, 9, 256, dtype=torch.bfloat16), torch.zeros(1, 16, 3, 256)
    layout, params = Layout([Segment(rows, rows, 1)], 2, q.device), AttentionParams(0.1, 40, 50.0)
    kernels.attend(q, q[:, :2], q[:, :2], pool[0], layout, params)
    kernels.move(pool.to("meta"), rows, rows + 3, *torch.ones(2, 3, 64))
    kernels.dequantize(torch.zeros(2, 8, dtype=torch.uint8), 4, 32, np.ones((1, 9, 64), "f4"), pool)
    for name in ("Q2_K", "Q5_K", "MXFP4", "8 bits with zeros"):  # between them, every branch
        kernels.linear(torch.ones(70, 256), kernels.pack(random_quantized(name, 64, 256), None))
