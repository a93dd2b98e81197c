"""Tests of the matrix products of every variant of the C kernels."""

import numpy as np
import pytest
import torch

from kvboost.kernels import MatrixGroups, ReferenceKernels
from kvboost.kernels.native import NativeKernels, variants
from kvboost.kernels.reference import round_to_int8
from kvboost.kernels.self_check import gives_right_results
from tests.kernels.weights import FORMATS, random_quantized

reference = ReferenceKernels()


def check_floats(kernels, dtype, outputs, inputs):
    weight, x = torch.randn(outputs, inputs).to(dtype), torch.randn(61, inputs)
    for bias in (None, torch.randn(outputs)):
        matrix = kernels.pack(weight, bias)
        whole = kernels.linear(x, matrix)
        rounds = dtype == torch.bfloat16 and kernels.name in ("avx512_bf16", "amx")
        operand = x.bfloat16().float() if rounds else x
        expected = reference.linear(operand, reference.pack(weight.float(), bias))
        torch.testing.assert_close(whole, expected, atol=5e-4, rtol=1e-5)
        for rows in (*range(14), 17, 33):
            assert torch.equal(kernels.linear(x[5 : 5 + rows], matrix), whole[5 : 5 + rows])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (64, 64), (70, 33)])
def test_linear_equals_the_reference_and_ignores_other_rows(any_native, dtype, outputs, inputs):
    check_floats(any_native, dtype, outputs, inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_deep_linear_equals_the_reference_and_ignores_other_rows(native, dtype):
    check_floats(native, dtype, 200, 2101)


def test_rows_beyond_one_task_are_all_multiplied(any_native):
    weight, x = torch.randn(70, 40).bfloat16(), torch.randn(500, 40).bfloat16().float()
    out = any_native.linear(x, any_native.pack(weight, None))
    torch.testing.assert_close(out, x @ weight.float().T)


@pytest.mark.parametrize("name", FORMATS)
def test_quantized_weights_multiply_as_their_values_do_and_ignore_other_rows(any_native, name):
    for outputs, inputs, rows in ((1, 1, 13), (70, 288, 250 if name == "Q4_K" else 42)):
        weight, bias = random_quantized(name, outputs, inputs), torch.randn(outputs)
        values, matrix = weight.dequantize(), any_native.pack(weight, bias)
        x, tokens = torch.randn(rows, weight.shape[1]), torch.tensor([[outputs - 1, 0]])
        x[0], x[1], x[2], x[4] = 0, 1, 1e-39, -1
        whole = any_native.linear(x, matrix)
        expected = round_to_int8(x).double() @ values.double().T + bias
        torch.testing.assert_close(whole, expected.float(), atol=2e-4, rtol=0)
        assert torch.equal(any_native.embed(tokens, matrix), values[tokens])
    for rows in (*range(10), 16, 37):
        assert torch.equal(any_native.linear(x[5 : 5 + rows], matrix), whole[5 : 5 + rows])
    x[3, 7] = torch.nan
    assert any_native.linear(x[3:4], matrix).isnan().all()


@pytest.mark.parametrize("name", FORMATS)
def test_the_largest_quants_and_activations_do_not_overflow(any_native, name):
    weight = random_quantized(name, 5, 256)
    for plane in weight.fields.keys() & {"low", "high"}:
        weight.fields[plane][:4] = torch.tensor([0, 0xFF, 0x7F, 0x80])[:, None, None]
    x = torch.tensor([1.0, -1.0] * 9)[:, None].expand(-1, 256)
    for rows in (x[:2], x):
        out = any_native.linear(rows, any_native.pack(weight, None))
        torch.testing.assert_close(out, rows @ weight.dequantize().T, atol=2e-3, rtol=1e-5)


@pytest.fixture(scope="module")
def products_of_this_processor():
    """Return inputs and outputs of the fastest variant, from before any emulator is installed."""
    torch.manual_seed(0)
    kernels, x = NativeKernels(variants()[0]), torch.randn(20, 256)
    weights = [random_quantized(name, 64, 256) for name in FORMATS]
    return kernels.name, [(x, w, kernels.linear(x, kernels.pack(w, None))) for w in weights]


def test_int8_products_have_the_same_bits_on_every_instruction_set(
    products_of_this_processor, any_native
):
    name, products = products_of_this_processor
    fused = "portable" not in (name, any_native.name)  # it has no fused multiply-add
    for x, weight, expected in products:
        out = any_native.linear(x, any_native.pack(weight, None))
        torch.testing.assert_close(out, expected, atol=0 if fused else 1e-4, rtol=0)


def test_every_variant_passes_its_check_at_start_up(any_native):
    assert gives_right_results.__wrapped__(any_native.name)


@pytest.mark.parametrize(
    "kinds", [["bf16"] * 5, ["Q4_K", "Q6_K", "Q8_0", "Q4_K", "Q4_0"], ["bf16", "Q8_0"] * 3]
)
def test_a_grouped_product_has_the_bits_of_each_matrix_alone(any_native, kinds):
    def matrix(kind):
        weight = (
            torch.randn(70, 256).bfloat16() if kind == "bf16" else random_quantized(kind, 70, 256)
        )
        return any_native.pack(weight, torch.randn(70))

    groups, counts = (
        MatrixGroups([matrix(kind) for kind in kinds[:5]]),
        np.array([3, 0, 250, 17, 1]),
    )
    x = torch.randn(counts.sum(), 256)
    pairs = zip(x.split(counts.tolist()), groups.matrices, strict=True)
    expected = torch.cat([any_native.linear(rows, each) for rows, each in pairs if len(rows)])
    assert torch.equal(any_native.grouped_linear(x, counts, groups), expected)
    if kinds[0] == kinds[1]:
        with pytest.raises(ValueError, match="do not divide"):
            any_native.grouped_linear(x[1:], counts, groups)
