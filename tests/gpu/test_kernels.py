"""Each Triton kernel against its reference."""

import numpy as np
import pytest
import torch

from kvboost.cache.pool import KVPool
from kvboost.cache.spec import KVCacheSpec
from kvboost.cache.store.codec import Codec
from kvboost.kernels import (
    Activation,
    AttentionParams,
    Layout,
    MatrixGroups,
    RecurrenceParams,
    ReferenceKernels,
    Segment,
)
from kvboost.kernels.layer_parts import Norm
from kvboost.kernels.layout import PassShape
from kvboost.model.runner.kv_mover import KVMover
from kvboost.step import StateRows
from tests.kernels.weights import FORMATS, random_quantized

reference = ReferenceKernels()


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "planes", "options", "decodes"),
    [
        (2, 2, 16, 2, {}, False),
        (6, 2, 24, 2, {"window": 70, "cap": 1.5}, False),
        (3, 1, 160, 2, {"sinks": True}, False),
        (2, 1, 16, 2, {"window": 64, "is_chunked": True}, False),
        (4, 1, 16, 2, {"sinks": True}, True),
        (4, 2, 16, 2, {"window": 520}, True),
        (20, 1, 288, 1, {}, True),  # latents, which take two programs for each head
    ],
)
def test_attention_equals_the_reference(
    triton, device, heads, kv_heads, head_dim, planes, options, decodes, dtype, monkeypatch
):
    slots = np.random.default_rng(0).permutation(1000)
    segments = [Segment(slots[:600], np.array([599]), 1), Segment(slots[600:601], np.array([0]))]
    if not decodes:
        segments[0] = Segment(slots[:200], np.array([3, 64, 65, 130, 190]), scored_queries=2)
        segments.append(Segment(np.append(slots[:3], slots[700:767]), np.arange(30, 70), 35))
        monkeypatch.setattr("kvboost.kernels.gpu.attention.PROGRAMS", 1)  # so nothing is split
    rows = sum(len(each.index) for each in segments)
    q, k, v = (
        torch.randn(1, n, rows, head_dim, device=device) for n in (heads, kv_heads, kv_heads)
    )
    pool = torch.randn(planes, kv_heads, 1000, head_dim, device=device).to(dtype)
    pool[:, :, slots[segments[0].index[-1] + 1 : 600]] = torch.nan  # not written yet
    sinks = {"sinks": 3 * torch.randn(heads, device=device)} if "sinks" in options else {}
    params, outcomes = AttentionParams(head_dim**-0.5, **options | sinks), []
    for kernels in (triton, reference):
        layout, layer = Layout(segments, 2, device), pool.clone()
        out = kernels.attend(q, k, v, layer, layout, params)
        outcomes.append((out, layout.attention_scores, layer))
    is_float32 = dtype == torch.float32
    assert_close(*outcomes, 1e-4 if is_float32 else 4e-2)
    torch.testing.assert_close(
        outcomes[0][1], outcomes[1][1], atol=1e-6, rtol=1e-3 if is_float32 else 0.2
    )


def test_rows_of_padding_write_nothing_and_change_nothing(triton, device):
    segments = [
        Segment(np.arange(9), np.array([7, 8]), 1),
        Segment(np.arange(9, 12), np.array([2])),
    ]
    (q, k, v), pool = (
        torch.randn(3, 1, 2, 8, 16, device=device),
        torch.randn(2, 2, 12, 16, device=device),
    )
    padded, plain = (
        Layout(segments, 2, device, shape=PassShape(8, 4, 64)),
        Layout(segments, 2, device),
    )
    params, pools = AttentionParams(0.25), (pool.clone(), pool.clone())
    actual = triton.attend(q, k, v, pools[0], padded, params)[:, :3]
    expected = reference.attend(*(x[:, :, :3] for x in (q, k, v)), pools[1], plain, params)
    assert_close(
        (actual, padded.attention_scores, pools[0]), (expected, plain.attention_scores, pools[1])
    )


@pytest.mark.parametrize("has_norms", [True, False])
def test_the_norm_with_residual_equals_the_reference(device, has_norms):
    from kvboost.kernels.gpu.rowwise import add_and_norm

    x, update = torch.randn(2, 3, 50, device=device)
    first, second = (Norm(x, 0.1) if has_norms else None for x in (1 + x[0], None))
    actual = add_and_norm(x, update, first, 0.5, second, torch.float32)
    residual = 0.5 * (x + (reference.rms_norm(update, first.weight, 0.1) if first else update))
    assert_close(
        actual, (residual, reference.rms_norm(residual, None, 0.1) if second else residual)
    )


@pytest.mark.parametrize(("heads", "head_dim", "rotary_dim"), [(4, 20, 6), (6, 256, 256)])
def test_rope_with_the_kv_write_equals_the_reference(device, heads, head_dim, rotary_dim):
    from kvboost.kernels.gpu.rowwise import rotate_and_write

    def expected(x, norm, rotates):
        x = reference.rms_norm(x, norm.weight, norm.epsilon)
        low, high, rest = x.tensor_split([rotary_dim // 2, rotary_dim], -1)
        turned = x[..., :rotary_dim] * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]
        return torch.cat([turned, rest], -1) if rotates else x

    q, k, v = torch.randn(3, 2 * heads + 4, head_dim, device=device).split([2 * heads, 2, 2], 1)
    angles = (6 * torch.rand(3, rotary_dim // 2, device=device)).repeat(1, 2)
    cos, sin, weights = angles.cos(), angles.sin(), 1 + torch.rand(2, head_dim, device=device)
    norms = [Norm(weight, 1e-2) for weight in (weights[0].clone(), weights[1].clone(), None)]
    pool, slots = torch.zeros(2, 2, 9, head_dim, device=device), np.array([5, 0, 7])
    layout = Layout([Segment(slots, np.arange(3))], 2, device)
    queries = rotate_and_write(q[:, ::2], k, v, pool, layout, (cos, sin), norms)
    written = torch.zeros_like(pool)
    written[:, :, slots] = torch.stack(
        [expected(k, norms[1], True), expected(v, norms[2], False)]
    ).transpose(1, 2)
    assert_close((queries, pool), (expected(q[:, ::2], norms[0], True), written))


@pytest.mark.parametrize("kind", [Activation.SILU, Activation.GELU_TANH])
def test_the_gated_activation_equals_the_reference(device, kind):
    from kvboost.kernels.gpu.rowwise import gate

    gates, values = (3 * torch.randn(2, 2200, device=device)).chunk(2, 1)
    assert_close(gate(gates, values, kind, torch.float32), reference.activate(gates, kind) * values)


@pytest.mark.parametrize(("planes", "head_dim", "pairs"), [(2, 16, 8), (2, 200, 5), (1, 24, 4)])
def test_moving_and_drift_equal_the_reference(triton, device, planes, head_dim, pairs):
    from kvboost.model.runner.gpu import TritonMover

    random, kv = np.random.default_rng(0), torch.randn(2, planes, 2, 30, head_dim, device=device)
    frequencies = random.random((2, pairs), np.float32) ** 4  # which differ between the layers
    (source, target), outcomes = random.permutation(30)[:22].reshape(2, 11), []
    old, new, groups = *random.integers(100_000, size=(2, 11)), random.choice([0, 0, 0, 2], 11)
    shifts = torch.randn(2, planes, 2, 3, head_dim, device=device)
    for mover_type, kernels in (TritonMover, triton), (KVMover, reference):
        mover = mover_type(kernels, kv.clone(), frequencies)
        mover.move(source, target, old, new)
        sums = mover.sum_groups(target, new, groups, 3)
        mover.shift_groups(source, old, groups, shifts)
        outcomes.append((mover.kv, sums))
    assert_close(*outcomes)


def recurrent_layout(device):
    """One sequence goes on in place and leaves a snapshot, one starts, and one has a single row."""
    targets = [-1, 3, -1, -1, -1, -1, 0], [-1, 1], [4]
    segments = [
        Segment(np.arange(len(x)), np.arange(len(x)), state=StateRows(source, np.array(x)))
        for source, x in zip((0, -1, 2), targets, strict=True)
    ]
    return Layout(segments, 1, device)


@pytest.mark.parametrize(("taps", "has_silu"), [(4, True), (3, False)])
def test_the_convolution_equals_the_reference(triton, device, taps, has_silu):
    x, weight = torch.randn(10, 140, device=device), torch.randn(taps, 140, device=device)
    bias, before = x[0] if has_silu else None, torch.randn(5, 2, taps - 1, 140, device=device)
    outcomes = [
        (
            kernels.convolve(x, weight, bias, has_silu, states[:, 1], recurrent_layout(device)),
            states,
        )
        for kernels, states in ((triton, before.clone()), (reference, before.clone()))
    ]
    assert_close(*outcomes)


@pytest.mark.parametrize(("delta_rule", "key_dim", "value_dim"), [(True, 100, 20), (False, 10, 7)])
def test_linear_attention_equals_the_reference(triton, device, delta_rule, key_dim, value_dim):
    (q, k), v = (
        torch.randn(2, 10, 2, key_dim, device=device),
        torch.randn(10, 4, value_dim, device=device),
    )
    gates = -torch.rand(10, 4, device=device), torch.rand(10, 4, device=device)
    before = torch.randn(5, 2, 4, key_dim, value_dim, device=device)
    params = RecurrenceParams(0.3, delta_rule, normalizes=delta_rule)
    outcomes = [
        (kernels.recur(q, k, v, *gates, params, states[:, 1], recurrent_layout(device)), states)
        for kernels, states in ((triton, before.clone()), (reference, before.clone()))
    ]
    assert_close(*outcomes)


@pytest.mark.parametrize(("bits", "tokens", "head_dim"), [(16, 3, 6), (8, 65, 6), (4, 33, 38)])
def test_dequantizing_equals_the_codec(device, bits, tokens, head_dim):
    from kvboost.cache.store.device_codec import DeviceCodec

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
        DeviceCodec(shape, bits, frequencies, device).decode(data, tokens, 70),
    )
    np.testing.assert_allclose(
        pool.read(np.arange(tokens)), plain.decode(data, tokens, 70), atol=4e-3
    )


def rounded_product(x, weight, bias):
    """The kernels round both factors to bfloat16, and sum in float32."""
    dense = weight if isinstance(weight, torch.Tensor) else weight.dequantize()
    return (x.bfloat16().double() @ dense.bfloat16().double().T).float() + bias


@pytest.mark.parametrize(
    ("name", "rows", "inputs"),
    [
        *((name, 1, 288) for name in FORMATS),
        ("Q4_K", 70, 1024),
        ("Q4_0", 300, 96),
        ("Q6_K", 300, 256),
    ],
)
def test_the_quantized_product_equals_the_reference(
    triton, device, name, rows, inputs, monkeypatch
):
    monkeypatch.setattr("kvboost.kernels.gpu.linear.DEQUANTIZED_WEIGHTS", 10_000)
    weight, bias = random_quantized(name, 70, inputs).to(device), torch.randn(70, device=device)
    x = torch.randn(1, rows, weight.shape[1], device=device)
    expected = rounded_product(x, weight, bias)
    # cuBLAS rounds its result too. A fused multiply-add may round a weight the other way.
    tolerance = (5e-3 if rows > 256 else 1e-3) * float(expected.abs().max())
    assert_close(triton.linear(x, triton.pack(weight, bias)), expected, tolerance)


@pytest.mark.parametrize("kind", ["Q4_K", "floats", "transposed"])
@pytest.mark.parametrize("counts", [[3, 0, 17, 1], [0, 200, 0, 70]])
def test_the_experts_product_equals_the_reference(triton, device, kind, counts):
    def weight():
        if kind == "Q4_K":
            return random_quantized(kind, 70, 256).to(device)
        x = torch.randn(70, 100, device=device).bfloat16()
        return x.T.contiguous().T if kind == "transposed" else x

    experts = [(weight(), torch.randn(70, device=device).bfloat16().float()) for _ in counts]
    groups = MatrixGroups([triton.pack(*expert) for expert in experts])
    x = torch.randn(sum(counts), groups.matrices[0].inputs, device=device)
    starts = torch.tensor([0, *counts], device=device).cumsum(0).int()
    pairs = zip(x.split(counts), experts, strict=True)
    expected = torch.cat([rounded_product(rows, *expert) for rows, expert in pairs])
    assert triton.can_route(groups)
    assert_close(
        triton.routed_linear(x, starts, groups), expected, 1e-3 * float(expected.abs().max())
    )


def test_experts_of_several_formats_are_not_routed_on_the_device(triton, device):
    matrices = [
        triton.pack(random_quantized(x, 64, 256).to(device), None) for x in ("Q4_K", "Q6_K")
    ]
    assert not triton.can_route(MatrixGroups(matrices))
