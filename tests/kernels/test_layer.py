"""Fused layers against the reference kernels in sequence."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from kvboost.kernels import (
    Activation,
    AttentionParams,
    Layout,
    RecurrenceParams,
    ReferenceKernels,
    Segment,
    place_contiguously,
)
from kvboost.kernels.layer import NativeLayer
from kvboost.kernels.layer_parts import MLP, AttentionMixer, DeltaMixer, LayerCall, Norm
from kvboost.kernels.native import NativeKernels
from kvboost.step import StateRows
from tests.bounds import assert_within_rounding, bfloat16_products

ROWS, PARAMS = 45, AttentionParams(0.3)
reference = ReferenceKernels()


def matrices(native, *shapes):
    """Return float16 matrices, which multiply in float32: transposed, and packed."""
    weights = [(0.1 * torch.randn(shape)).half() for shape in shapes]
    packed = place_contiguously([native.pack(weight, None) for weight in weights])
    return [weight.float().T for weight in weights], packed


def norms(*widths):
    return [Norm(None if width is None else 1 + torch.rand(width), 1e-5) for width in widths]


def normed(x, norm):
    return reference.rms_norm(x, norm.weight, norm.epsilon) if norm else x


def one_sequence(length=ROWS):
    rows = np.arange(length)
    state = StateRows(0, np.where(rows == length - 1, 1, -1))
    return Layout([Segment(rows, rows, state=state)], 2, torch.device("cpu"))


def rotation(rotary_dim, rows=ROWS):
    angles = (6 * torch.rand(1, rows, rotary_dim // 2)).repeat(1, 1, 2)
    return angles.cos(), angles.sin()


def heads_of(x, head_dim, norm=None, cos=None, sin=None):
    heads = normed(x.unflatten(-1, (-1, head_dim)), norm).transpose(1, 2)
    if cos is None:
        return heads
    rotary, rest = heads.tensor_split([cos.shape[-1]], -1)
    low, high = rotary.chunk(2, -1)
    return torch.cat([rotary * cos + torch.cat([-high, low], -1) * sin, rest], -1)


def assert_as_reference(out, rest_of_layer, *attention_inputs):
    """Only attention has 16-bit arithmetic."""
    with bfloat16_products():
        rounded = reference.attend(*attention_inputs)
    exact = reference.attend(*attention_inputs)
    assert_within_rounding(out, rest_of_layer(exact), rest_of_layer(rounded))


@pytest.mark.parametrize(("hidden", "inner", "head_dim"), [(64, 128, 16), (50, 77, 6)])
def test_a_llama_layer(native, hidden, inner, head_dim):
    shapes = [(4 * head_dim, hidden), *[(2 * head_dim, hidden)] * 2, (hidden, 4 * head_dim)]
    shapes += [(inner, hidden), (inner, hidden), (hidden, inner)]
    (q, k, v, o, gate, up, down), packed = matrices(native, *shapes)
    (first, second), x, layout = norms(hidden, hidden), torch.randn(1, ROWS, hidden), one_sequence()
    kv, angles = torch.zeros(4, 2, 2, ROWS, head_dim, dtype=torch.bfloat16), rotation(head_dim)
    mixer = AttentionMixer(*packed[:4], 2, head_dim, PARAMS)
    with pytest.raises(ValueError, match="of one dtype"):
        NativeLayer(replace(mixer, q=native.pack(q.T, None)), first)
    fused = NativeLayer(mixer, first, mlp=MLP(*packed[4:], Activation.SILU, second))

    def run(x, layers, **options):
        return NativeLayer.run(
            native, [LayerCall(fused, [kv], layout) for kv in layers], x, *angles, **options
        )

    def rest_of_layer(attended):
        y = x + attended.flatten(2) @ o
        return y + (functional.silu(normed(y, second) @ gate) * (normed(y, second) @ up)) @ down

    inputs = [heads_of(normed(x, first) @ w, head_dim, None, *angles) for w in (q, k)]
    inputs.append(heads_of(normed(x, first) @ v, head_dim))
    assert_as_reference(out := run(x, kv[1:2]), rest_of_layer, *inputs, kv[0], layout, PARAMS)
    torch.testing.assert_close(kv[1], kv[0])

    assert torch.equal(run(x, kv[2:], only_kv=True), out)
    run(out, kv[:1])
    assert torch.equal(kv[2:], kv[[1, 0]])
    with pytest.raises(ValueError, match="do not match the layout's"):
        run(x[:, 1:], kv[:1])
    with pytest.raises(ValueError, match="inconsistent shapes"):
        run(x, kv[:1, :, :1])


def test_a_layer_with_a_gate_norms_on_every_side_and_an_input_of_its_own(native):
    shapes = (160, 50), (40, 50), (40, 50), (50, 80), (77, 50), (77, 50), (50, 77), (9, 50), (50, 9)
    (q, k, v, o, gate, up, down, own_gate, own_down), packed = matrices(native, *shapes)
    before, after, before_mlp, after_mlp, last, *head_norms = norms(*[50] * 5, 20, 20, None)
    x, own, layout = torch.randn(1, ROWS, 50), torch.randn(1, ROWS, 9), one_sequence()
    kv, angles, gelu = (
        torch.zeros(2, 2, 2, ROWS, 20, dtype=torch.bfloat16),
        rotation(6),
        Activation.GELU_TANH,
    )
    mlps = (
        MLP(*packed[4:7], gelu, before_mlp, after_mlp),
        MLP(packed[7], None, packed[8], gelu, after=last),
    )
    mixer = AttentionMixer(*packed[:4], 2, 20, PARAMS, *head_norms)

    def run(mixer, own=own):
        layer = NativeLayer(mixer, before, after, *mlps, scale=0.5)
        return NativeLayer.run(native, [LayerCall(layer, [kv[1]], layout)], x, *angles, own)

    queries, gates = (normed(x, before) @ q).unflatten(-1, (4, 2, 20)).unbind(3)

    def rest_of_layer(attended):
        y = x + normed((attended * gates.sigmoid()).flatten(2) @ o, after)
        inner = reference.activate(normed(y, before_mlp) @ gate, gelu) * (
            normed(y, before_mlp) @ up
        )
        y = y + normed(inner @ down, after_mlp)
        return 0.5 * (y + normed(reference.activate(y @ own_gate, gelu) * own @ own_down, last))

    inputs = (
        heads_of(queries.flatten(2), 20, head_norms[0], *angles),
        heads_of(normed(x, before) @ k, 20, head_norms[1], *angles),
        heads_of(normed(x, before) @ v, 20, head_norms[2]),
    )
    assert_as_reference(out := run(mixer), rest_of_layer, *inputs, kv[0], layout, PARAMS)
    assert torch.equal(run(replace(mixer, k=None, v=None)), out)  # which reads that KV
    with pytest.raises(ValueError, match="inconsistent shapes"):
        run(mixer, own[..., 1:])


@pytest.mark.parametrize("is_tiled", [False, True])
def test_a_gated_deltanet_layer(native, is_tiled):
    shapes = (2 * 2 * 10 + 6 * 7, 50), (42, 50), (6, 50), (6, 50), (50, 42)
    (qkv, z, beta, alpha, out), packed = matrices(native, *shapes)
    (before, norm), x, layout = norms(50, 7), torch.randn(1, ROWS, 50), one_sequence()
    taps, rate, bias = torch.randn(4, 82), -torch.rand(6), torch.randn(6)
    states = [torch.randn(2, 3, 82), torch.randn(2, 6, 10, 7)]
    expected_states = [each.clone() for each in states]
    layer = NativeLayer(DeltaMixer(*packed, taps, rate, bias, norm, 2, 10, is_tiled), before)
    actual = NativeLayer.run(native, [LayerCall(layer, states, layout)], x, *rotation(4))

    inputs = normed(x[0], before)
    convolved = reference.convolve(inputs @ qkv, taps, None, True, expected_states[0], layout)
    q, k, v = convolved.split([20, 20, 42], 1)
    gates = rate * functional.softplus(inputs @ alpha + bias), (inputs @ beta).sigmoid()
    heads = q.view(-1, 2, 10), k.view(-1, 2, 10), v.view(-1, 6, 7)
    params = RecurrenceParams(10**-0.5, delta_rule=True, normalizes=True)
    mixed = reference.recur(*heads, *gates, params, expected_states[1], layout)
    mixed = normed(mixed, norm) * functional.silu(inputs @ z).view(-1, 6, 7)
    mixed = mixed.view(-1, 2, 3, 7).transpose(1, 2) if is_tiled else mixed
    expected = x + mixed.flatten(1) @ out
    torch.testing.assert_close((actual, states), (expected, expected_states), atol=2e-4, rtol=0)


def test_the_number_of_threads_changes_no_bit_of_a_layer(native, monkeypatch):
    rows, hidden = 260, 128  # enough values that the row-wise steps are shared out too
    outputs = 32, 8, 8, 32, 8, 2, 2, 16, 16
    _, (q, k, v, qkv, z, beta, alpha, gate, up) = matrices(native, *((n, hidden) for n in outputs))
    _, (o, out, down) = matrices(native, (hidden, 16), (hidden, 8), (hidden, 16))
    before, after, head_norm, value_norm = norms(hidden, hidden, 8, 4)
    decay = -torch.rand(2), torch.randn(2)
    mixers = (
        AttentionMixer(q, k, v, o, 1, 8, PARAMS, head_norm, head_norm),
        DeltaMixer(qkv, z, beta, alpha, out, torch.randn(4, 32), *decay, value_norm, 1, 12),
    )
    mlps = MLP(gate, up, down, Activation.SILU, before, after), None
    layers = [NativeLayer(x, before, after, mlp) for x, mlp in zip(mixers, mlps, strict=True)]
    x, angles, layout = torch.randn(1, rows, hidden), rotation(8, rows), one_sequence(rows)

    def run():
        kv = [torch.zeros(2, 1, rows, 8, dtype=torch.bfloat16)]
        states = [torch.zeros(2, 3, 32), torch.zeros(2, 2, 12, 4)]
        calls = [LayerCall(layers[0], kv, layout), LayerCall(layers[1], states, layout)]
        return NativeLayer.run(native, calls, x, *angles), kv, states

    on_several = run()
    monkeypatch.setattr(NativeKernels, "threads", 1)
    torch.testing.assert_close(on_several, run(), atol=0, rtol=0)
