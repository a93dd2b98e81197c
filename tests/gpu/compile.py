"""Prints what each kernel needs on each architecture, by Triton's real compiler and a stub driver.

Run `python -m tests.gpu.compile` without TRITON_INTERPRET. It needs no GPU.
"""

import json
import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from kvboost.kernels import AttentionParams, Layout, MatrixGroups, RecurrenceParams, Segment
from kvboost.kernels.gpu import TritonKernels, launch, move, rowwise
from kvboost.kernels.gpu.dequantize import dequantize_kv
from kvboost.kernels.layer_parts import Norm
from kvboost.kernels.reference import Activation
from kvboost.step import StateRows
from tests.kernels.weights import random_quantized

ARCHITECTURES = 80, 86, 89, 90


class StubDriver:
    """Triton keeps its compiled kernels by device, so each architecture poses as one."""

    architecture = 90

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


def compile_instead(kernel, grid, arguments, options):
    for stub.architecture in ARCHITECTURES:
        compiled = kernel.warmup(*arguments, grid=grid, **options)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            needs = {"kernel": kernel.__name__, "case": case, "sm": stub.architecture}
            needs["fuses_multiply_add"] = compiled.metadata.enable_fp_fusion
            print(json.dumps(needs | resources_of(compiled)), flush=True)


def resources_of(compiled):
    """Return the registers of a thread, the shared memory, and the bytes that are spilled.

    Those are what the stack holds besides declared arrays, such as that of the slow path of `cos`.
    """
    with TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path]
        usage = subprocess.check_output(command, text=True)
    registers, stack = (int(re.search(rf"{x}:(\d+)", usage)[1]) for x in ("REG", "STACK"))
    arrays = sum(map(int, re.findall(r"__local_depot\d*\[(\d+)\]", compiled.asm["ptx"])))
    spilled = max(0, stack - arrays - -arrays % 16)
    return {"registers": registers, "spilled": spilled, "shared": compiled.metadata.shared}


def launch_attention(head_dim, planes, rows, params, scored_queries=0):
    index, kv_heads = np.arange(rows), planes
    pool = torch.zeros(planes, kv_heads, rows, head_dim, dtype=torch.bfloat16)
    layout = Layout([Segment(index, index, scored_queries)], kv_heads, pool.device)
    q = torch.zeros(1, 16, rows, head_dim)
    kernels.attend(q, q[:, :kv_heads], q[:, :kv_heads], pool, layout, params)
    return pool, layout


def launch_everything():
    """Launch each kernel at real sizes, and yield the name of each case before it."""
    plain, full = AttentionParams(0.1), AttentionParams(0.1, 40, 50.0, torch.zeros(16))
    for head_dim, planes, params in (64, 2, full), (128, 2, plain), (256, 2, full), (576, 1, plain):
        yield f"head_dim {head_dim}"
        launch_attention(head_dim, planes, 1, params)
        pool, layout = launch_attention(head_dim, planes, 40, params, 3)
        if head_dim in (64, 256):
            heads, norm = torch.zeros(40, 16, head_dim).bfloat16(), Norm(torch.ones(head_dim), 1e-6)
            kv, rotation = heads[:, :2], torch.zeros(2, 40, head_dim).unbind()
            rowwise.rotate_and_write(heads, kv, kv, pool, layout, rotation, [norm] * 3)
            tokens, frequencies = np.arange(3), torch.ones(1, head_dim // 2)
            move.move(pool[None], frequencies, *[tokens] * 4)
            sums = move.sum_groups(pool[None], frequencies, *[tokens] * 3, 3)
            move.shift_groups(pool[None], frequencies, *[tokens] * 3, sums)

    yield "rows"
    x, norm = torch.zeros(2, 8192), Norm(torch.ones(8192), 1e-6)
    rowwise.add_and_norm(x, x.bfloat16(), norm, 0.5, norm, torch.bfloat16)
    rowwise.gate(x.bfloat16(), x.bfloat16(), Activation.GELU_TANH, torch.bfloat16)
    encoded, pool = torch.zeros(2, 16, dtype=torch.uint8), torch.zeros(1, 2, 2, 9, 256).bfloat16()
    dequantize_kv(encoded, 4, 32, np.ones((1, 9, 64), "f4"), pool)

    yield "recurrent"
    index, heads, gates = np.arange(2), torch.zeros(2, 16, 128), torch.zeros(2, 16)
    layout = Layout([Segment(index, index, state=StateRows(0, index - 1))], 1, x.device)
    kernels.convolve(x, torch.zeros(4, 8192), x[0], True, torch.zeros(1, 3, 8192), layout)
    params, states = RecurrenceParams(0.1, True, True), torch.zeros(1, 16, 128, 128)
    kernels.recur(heads, heads, heads, gates, gates, params, states, layout)

    # Between them, these formats take every branch.
    for name, rows in (
        ("Q2_K", 1),
        ("Q5_K", 1),
        ("Q4_K", 70),
        ("MXFP4", 300),
        ("8 bits with zeros", 1),
    ):
        yield f"{name}, {rows} rows"
        kernels.linear(torch.ones(rows, 256), kernels.pack(random_quantized(name, 64, 256), None))
    for name, weight, rows in (
        ("Q4_K", random_quantized("Q4_K", 64, 256), 1),
        ("bfloat16", x.view(64, 256).bfloat16(), 300),
    ):
        yield f"experts in {name}"
        groups = MatrixGroups([kernels.pack(weight, torch.ones(64))] * 2)
        kernels.batched_linear(torch.ones(2, rows, 256), groups)


if __name__ == "__main__":
    stub, kernels, seen = StubDriver(), TritonKernels(), set()
    driver.set_active(stub)
    launch.run_kernel = compile_instead
    for case in launch_everything():  # noqa: B007
        pass
