"""Checks a variant of the C kernels against the reference, on the processor that will run it.

Some variants have been tested only under emulation. This takes a few milliseconds.
"""

from functools import cache

import torch
from torch import Tensor

from kvboost.kernels.formats import GGUF_TYPES
from kvboost.kernels.native import NativeKernels
from kvboost.kernels.quantized import Quantized
from kvboost.kernels.reference import round_to_int8

# Between them, these take every path through the int8 products.
TYPES = "Q4_K", "Q6_K", "Q8_0", "IQ4_NL"
ROWS, OUTPUTS, INPUTS = 37, 64, 256


@cache
def gives_right_results(variant: str) -> bool:
    """Return whether a variant's matrix products equal the reference, and are batch-invariant."""
    kernels, generator = NativeKernels(variant), torch.Generator().manual_seed(0)

    def random_bytes(*shape: int) -> Tensor:
        return torch.randint(256, shape, generator=generator, dtype=torch.uint8, device="cpu")

    def is_right(weight: Tensor | Quantized, x: Tensor, expected: Tensor) -> bool:
        matrix = kernels.pack(weight, None)
        whole = kernels.linear(x, matrix)
        return bool((whole - expected).abs().max() < 1e-4 * expected.abs().max()) and all(
            torch.equal(kernels.linear(x[:rows], matrix), whole[:rows]) for rows in (1, 7, 12)
        )

    x = random_bytes(ROWS, INPUTS).float() - 100  # integers, which bfloat16 holds exactly
    weight = random_bytes(OUTPUTS, INPUTS - 10).float() - 128
    results = [is_right(weight.bfloat16(), x[:, 10:], x[:, 10:].double() @ weight.double().T)]
    for name in TYPES:
        kind = GGUF_TYPES[name]
        blocks = random_bytes(OUTPUTS, INPUTS // kind.quant_format.block, kind.block_bytes)
        quantized = Quantized.from_gguf(name, blocks)
        for scales in quantized.fields.keys() & {"scale", "min"}:
            quantized.fields[scales][..., 1] = 0x30  # the high byte of a float16 near 1/8
        expected = round_to_int8(x).double() @ quantized.dequantize().double().T
        results.append(is_right(quantized, x, expected))
    return all(results)
