import gguf
import pytest
import torch

from kvboost.kernels import Quantized, ReferenceKernels
from kvboost.kernels.formats import GGUF_TYPES, GROUP, INTEGER_PLANES
from tests.kernels.weights import FORMATS, random_blocks, random_bytes, random_quantized

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_each_gguf_decoder_equals_that_of_the_gguf_package(name):
    blocks = random_blocks(name, 7, 512)
    expected = gguf.dequantize(blocks.flatten(1).numpy(), gguf.GGMLQuantizationType[name])
    assert torch.equal(Quantized.from_gguf(name, blocks).dequantize(), torch.from_numpy(expected))


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_packed_weights_take_at_most_four_percent_more_than_in_the_file(name):
    kind = GGUF_TYPES[name]
    assert 1 <= kind.quant_format.block_bytes / (GROUP * kind.block_bytes) < 1.04


@pytest.mark.parametrize("name", FORMATS)
def test_the_reference_kernels_read_the_packed_layout(name):
    weight, kernels = random_quantized(name, 70, 512), ReferenceKernels()
    matrix, values, x = kernels.pack(weight, None), weight.dequantize(), torch.randn(3, 512)
    assert torch.equal(kernels.embed(torch.arange(70), matrix), values)
    torch.testing.assert_close(kernels.linear(x, matrix), x @ values.T)


@pytest.mark.parametrize("group", [32, 96, 128, 768])
@pytest.mark.parametrize("bits", INTEGER_PLANES)
def test_integer_weights_are_held_exactly(bits, group):
    quants, scales = random_bytes(768, 5, below=2**bits).T, torch.randn(5, 768 // group).half()
    for zeros in (None, random_bytes(*scales.shape, below=2**bits)):
        middle = 2 ** (bits - 1) if zeros is None else zeros.repeat_interleave(group, 1)
        expected = (quants.float() - middle) * scales.repeat_interleave(group, 1)
        weight = Quantized.from_integers(quants, bits, scales, zeros)
        assert torch.equal(weight.dequantize(), expected)


def test_fp4_weights_are_held_exactly():
    codes, scales, exponents = random_bytes(5, 64, below=16), torch.randn(5, 4), random_bytes(5, 2)
    exponents = exponents.clamp(2, 250)
    values, powers = E2M1[codes.int()], 2 ** (exponents.float() - 127)
    nvfp4, mxfp4 = (Quantized.from_fp4(codes, x).dequantize() for x in (scales, exponents))
    assert torch.equal(nvfp4, values * scales.repeat_interleave(16, 1))
    assert torch.equal(mxfp4, values * powers.repeat_interleave(32, 1))


def test_rounding_fp8_to_int8_costs_under_a_quarter_of_what_fp8_did():
    original, scales = 100 * torch.randn(64, 256).clamp(-4, 4), torch.rand(64, 2) / 1e4
    fp8, factors = original.to(torch.float8_e4m3fn), scales.repeat_interleave(128, 1)
    held = Quantized.from_fp8(fp8, scales).dequantize() / factors
    assert (held - fp8.float()).norm() < (fp8.float() - original).norm() / 4


def test_weights_that_no_format_holds_are_refused():
    quants, scales = random_bytes(2, 48, below=8), torch.ones(2, 3)
    refused = {
        "7 bits": lambda: Quantized.from_integers(quants, 7, scales),
        "48 quantized inputs": lambda: Quantized.from_integers(quants, 4, scales),
        "each a multiple of 32": lambda: Quantized.from_integers(quants, 3, scales),
        "the zero of": lambda: Quantized.from_integers(quants, 4, scales, quants),
        "48 inputs are not": lambda: Quantized.from_fp8(quants, scales),
    }
    for message, call in refused.items():
        with pytest.raises(ValueError, match=message):
            call()
