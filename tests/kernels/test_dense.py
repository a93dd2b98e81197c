import numpy as np
import pytest
import torch

from kvboost.kernels import Layout, ReferenceKernels, Scoring, Segment, laid_out
from kvboost.kernels.dense import DenseLayer, DenseParts, run_layers

ROWS = 45


@pytest.mark.parametrize(("hidden", "inner", "width"), [(64, 128, 16), (50, 77, 6)])
def test_a_fused_layer_equals_the_twins_in_turn(native, hidden, inner, width):
    shapes = [(4 * width, hidden), *[(2 * width, hidden)] * 2, (hidden, 4 * width)]
    shapes += [(inner, hidden), (inner, hidden), (hidden, inner)]
    weights = [(0.1 * torch.randn(shape)).half() for shape in shapes]
    norms, x = (1 + torch.rand(2, hidden)).unbind(), torch.randn(1, ROWS, hidden)
    angles = (6 * torch.rand(1, ROWS, width // 2)).repeat(1, 1, 2)
    layout = Layout([Segment(np.arange(ROWS), np.arange(ROWS))], 2, x.device)
    kv, twin = torch.zeros(4, 2, 2, ROWS, width, dtype=torch.bfloat16), ReferenceKernels()
    apart = [native.pack(weight, None) for weight in weights]
    with pytest.raises(ValueError, match="lie apart"):
        DenseLayer(DenseParts(norms, 1e-5, *apart, width, Scoring(0.3)))
    packed = laid_out(apart)
    fused = DenseLayer(DenseParts(norms, 1e-5, *packed, width, Scoring(0.3)))

    def turned(heads):
        low, high = heads.chunk(2, -1)
        return heads * angles.cos() + torch.cat([-high, low], -1) * angles.sin()

    *qkv, o, gate, up, down = (weight.float().T for weight in weights)
    normed = twin.rms_norm(x, norms[0], 1e-5)
    q, k, v = ((normed @ each).unflatten(-1, (-1, width)).transpose(1, 2) for each in qkv)
    y = x + twin.attend(turned(q), turned(k), v, kv[0], layout, Scoring(0.3)).flatten(2) @ o
    normed = twin.rms_norm(y, norms[1], 1e-5)
    expected = y + (twin.silu(normed @ gate) * (normed @ up)) @ down

    turn = angles.cos(), angles.sin()
    with pytest.raises(ValueError, match="not the layout's"):
        run_layers(native, [fused], x[:, 1:], *turn, kv[:1], layout)
    out = run_layers(native, [fused], x, *turn, kv[1:2], layout)
    torch.testing.assert_close(out, expected, atol=0.05, rtol=0)
    torch.testing.assert_close(kv[1], kv[0])

    assert torch.equal(run_layers(native, [fused] * 2, x, *turn, kv[2:], layout, only_kv=True), out)
    run_layers(native, [fused], out, *turn, kv[:1], layout)
    assert torch.equal(kv[2:], kv[[1, 0]])
    with pytest.raises(ValueError, match="not that of these 2 layers"):
        run_layers(native, [fused] * 2, x, *turn, kv[3:], layout)
