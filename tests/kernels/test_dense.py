import numpy as np
import pytest
import torch

from kvboost.kernels import AttentionParams, Layout, ReferenceKernels, Segment, place_contiguously
from kvboost.kernels.dense import DenseLayer, DenseWeights, run_layers
from tests.bounds import assert_within_rounding, bfloat16_products

ROWS = 45


@pytest.mark.parametrize(("hidden", "inner", "head_dim"), [(64, 128, 16), (50, 77, 6)])
def test_a_fused_layer_equals_the_reference_kernels_in_sequence(native, hidden, inner, head_dim):
    shapes = [(4 * head_dim, hidden), *[(2 * head_dim, hidden)] * 2, (hidden, 4 * head_dim)]
    shapes += [(inner, hidden), (inner, hidden), (hidden, inner)]
    weights = [(0.1 * torch.randn(shape)).half() for shape in shapes]
    norms, x = (1 + torch.rand(2, hidden)).unbind(), torch.randn(1, ROWS, hidden)
    angles = (6 * torch.rand(1, ROWS, head_dim // 2)).repeat(1, 1, 2)
    layout = Layout([Segment(np.arange(ROWS), np.arange(ROWS))], 2, x.device)
    kv, reference = torch.zeros(4, 2, 2, ROWS, head_dim, dtype=torch.bfloat16), ReferenceKernels()
    packed = place_contiguously([native.pack(weight, None) for weight in weights])
    mixed = native.pack(weights[0].float(), None), *packed[1:]
    with pytest.raises(ValueError, match="of one dtype"):
        DenseLayer(DenseWeights(norms, 1e-5, *mixed, head_dim, AttentionParams(0.3)))
    fused = DenseLayer(DenseWeights(norms, 1e-5, *packed, head_dim, AttentionParams(0.3)))

    def rotated(heads):
        low, high = heads.chunk(2, -1)
        return heads * angles.cos() + torch.cat([-high, low], -1) * angles.sin()

    *qkv, o, gate, up, down = (weight.float().T for weight in weights)
    normed = reference.rms_norm(x, norms[0], 1e-5)
    q, k, v = ((normed @ each).unflatten(-1, (-1, head_dim)).transpose(1, 2) for each in qkv)
    inputs = rotated(q), rotated(k), v, kv[0], layout, AttentionParams(0.3)
    # Float16 weights multiply in float32, so only attention has 16-bit arithmetic.
    with bfloat16_products():
        rounded = reference.attend(*inputs)

    def layer_output(attended):
        y = x + attended.flatten(2) @ o
        normed = reference.rms_norm(y, norms[1], 1e-5)
        return y + (reference.silu(normed @ gate) * (normed @ up)) @ down

    rotation = angles.cos(), angles.sin()
    with pytest.raises(ValueError, match="do not match the layout's"):
        run_layers(native, [fused], x[:, 1:], *rotation, kv[:1], layout)
    out = run_layers(native, [fused], x, *rotation, kv[1:2], layout)
    assert_within_rounding(out, layer_output(reference.attend(*inputs)), layer_output(rounded))
    torch.testing.assert_close(kv[1], kv[0])

    assert torch.equal(
        run_layers(native, [fused] * 2, x, *rotation, kv[2:], layout, only_kv=True), out
    )
    run_layers(native, [fused], out, *rotation, kv[:1], layout)
    assert torch.equal(kv[2:], kv[[1, 0]])
    with pytest.raises(ValueError, match="does not match these 2 layers"):
        run_layers(native, [fused] * 2, x, *rotation, kv[3:], layout)
