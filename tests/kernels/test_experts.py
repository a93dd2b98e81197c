from types import SimpleNamespace

import pytest
import torch

from kvboost.kernels import Activation, MatrixGroups
from kvboost.kernels.experts import GatedExperts
from kvboost.model.layers.experts import run_experts
from tests.kernels.weights import random_quantized

EXPERTS = 5


def projection(native, kind, outputs, inputs):
    def weight():
        if kind == "bf16":
            return torch.randn(outputs, inputs).bfloat16()
        return random_quantized(kind, outputs, inputs)

    return MatrixGroups([native.pack(weight(), torch.randn(outputs)) for _ in range(EXPERTS)])


@pytest.mark.parametrize("rows", [0, 1, 350])
@pytest.mark.parametrize("kinds", [["bf16", "bf16"], ["Q8_0", "bf16", "Q4_0"]])
def test_one_call_has_the_bits_of_the_grouped_products(native, kinds, rows):
    hidden, inner, kind = 96, 32, Activation.GELU_TANH if len(kinds) == 2 else Activation.SILU
    ups = [projection(native, x, 2 * inner // len(kinds[1:]), hidden) for x in kinds[:-1]]
    down = projection(native, kinds[-1], hidden, inner)
    x, (weights, ids) = torch.randn(rows, hidden), torch.rand(rows, EXPERTS).topk(3)

    def project(number, inputs, counts):
        parts = [down] if number else ups
        return torch.cat([native.grouped_linear(inputs, counts, part) for part in parts], 1)

    module = SimpleNamespace(
        has_gate=True, _apply_gate=lambda y: native.activate(y[:, :inner], kind) * y[:, inner:]
    )
    expected = run_experts(module, EXPERTS, project, x, ids, weights)
    assert torch.equal(GatedExperts(native, [*ups, down], kind)(x, ids, weights), expected)


def test_wrong_shapes_and_unknown_experts_are_refused(native):
    up, down = projection(native, "bf16", 16, 32), projection(native, "bf16", 32, 8)
    with pytest.raises(ValueError, match="not gated"):
        GatedExperts(native, [up, up, down], Activation.SILU)
    experts, x = GatedExperts(native, [up, down], Activation.SILU), torch.randn(1, 32)
    with pytest.raises(ValueError, match="none of the 5 experts"):
        experts(x, torch.tensor([[EXPERTS]]), torch.ones(1, 1))
    with pytest.raises(ValueError, match="cannot be routed"):
        experts(x, torch.tensor([[0], [1]]), torch.ones(2, 1))
