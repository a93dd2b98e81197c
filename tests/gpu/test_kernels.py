import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from kvboost.cache.pool import KVPool
from kvboost.cache.spec import KVCacheSpec
from kvboost.cache.store.codec import Codec
from kvboost.cache.store.device_codec import DeviceCodec
from kvboost.kernels import (
    AttentionParams,
    Layout,
    ReferenceKernels,
    Segment,
)
from tests.kernels.weights import FORMATS, random_quantized

reference = ReferenceKernels()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "cap", "sinks", "decodes"),
    [
        (2, 2, 16, None, None, False, False),
        (6, 2, 24, 70, 1.5, False, False),
        (3, 1, 160, None, None, True, False),
        (4, 1, 16, None, None, True, True),
        (4, 2, 16, 520, None, False, True),
    ],
)
def test_attention_equals_the_reference(
    triton, device, heads, kv_heads, head_dim, window, cap, sinks, decodes
):
    slots = np.random.default_rng(0).permutation(1000)
    segments = [Segment(slots[:600], np.array([599]), 1), Segment(slots[600:601], np.array([0]))]
    if not decodes:
        segments[0] = Segment(slots[:200], np.array([3, 64, 65, 130, 190]), scored_queries=2)
        segments.append(Segment(np.append(slots[:3], slots[700:767]), np.arange(30, 70)))
    rows = sum(len(each.index) for each in segments)
    q, k, v = (
        torch.randn(1, n, rows, head_dim, device=device) for n in (heads, kv_heads, kv_heads)
    )
    pool = torch.randn(2, kv_heads, 1000, head_dim, device=device).bfloat16()
    pool[:, :, slots[segments[0].index[-1] + 1 : 600]] = torch.nan  # not written yet
    params = AttentionParams(
        head_dim**-0.5, window, cap, 3 * torch.randn(heads, device=device) if sinks else None
    )
    outcomes = []
    for kernels in (triton, reference):
        layout, layer = Layout(segments, kv_heads, device), pool.clone()
        outcomes.append(
            (kernels.attend(q, k, v, layer, layout, params), layout.attention_scores, layer)
        )
    tolerance = 3e-2 if device.type == "cuda" else 1e-5
    torch.testing.assert_close(*outcomes, atol=tolerance, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("head_dim", "half"), [(16, 8), (24, 5)])
def test_moving_equals_the_reference(triton, device, head_dim, half):
    pools, angles = (
        [torch.randn(2, 2, 2, 9, head_dim, device=device).bfloat16()],
        6 * torch.rand(3, half),
    )
    pools.append(pools[0].clone())
    for kernels, pool in zip((triton, reference), pools, strict=True):
        kernels.move(pool, np.array([4, 4, 8]), np.array([0, 7, 2]), angles.cos(), angles.sin())
    torch.testing.assert_close(*pools)


@pytest.mark.parametrize(("bits", "tokens", "head_dim"), [(16, 3, 6), (8, 65, 6), (4, 33, 38)])
def test_dequantizing_equals_the_codec(triton, device, bits, tokens, head_dim):
    shape, frequencies = (
        KVCacheSpec.uniform(2, 1, head_dim, torch.float16),
        [np.float32([[1, 0.3], [0.1, 0]])],
    )
    plain, kv = (
        Codec(shape, bits, frequencies),
        torch.randn(2, 2, 1, tokens, head_dim).half().numpy(),
    )
    data, pool = (
        memoryview(plain.encode(kv, 70)),
        KVPool(shape, tokens * shape.bytes_per_token, device),
    )
    pool.write(
        np.arange(tokens),
        DeviceCodec(shape, bits, frequencies, triton, device).decode(data, tokens, 70),
    )
    np.testing.assert_allclose(
        pool.read(np.arange(tokens)), plain.decode(data, tokens, 70), atol=4e-3
    )


@pytest.mark.parametrize(("name", "rows"), [*((name, 1) for name in FORMATS), ("Q4_K", 70)])
def test_the_quantized_product_equals_the_reference(triton, device, name, rows):
    weight = random_quantized(name, 70, 288).to(device)
    matrix = triton.pack(weight, torch.randn(70, device=device))
    x = torch.randn(1, rows, weight.shape[1], device=device)
    tolerance = 5e-2 if device.type == "cuda" else 1e-4
    torch.testing.assert_close(
        triton.linear(x, matrix), reference.linear(x, matrix), atol=tolerance, rtol=0
    )


def test_every_kernel_compiles_for_sm_80_and_sm_90(tmp_path):
    settings = {k: x for k, x in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gpu.compile"]
    settings["TRITON_CACHE_DIR"] = str(tmp_path)
    result = subprocess.run(command, env=settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = "add_scores", "attend", "dequantize", "linear", "move"
    assert sorted(set(result.stdout.split())) == [f"{x}:sm_{n}" for x in kernels for n in (80, 90)]
