"""Random weights in every quantized format."""

import torch

from kvboost.kernels import Quantized
from kvboost.kernels.formats import GGUF_TYPES

# The bits, the group size, the dtype of the scales, and whether there are zero points.
INTEGERS = {
    "2 bits in sixteens": (2, 16, torch.float16, True),
    "3 bits": (3, 64, torch.float32, False),
    "4 bits with zeros": (4, 128, torch.bfloat16, True),
    "8 bits with zeros": (8, 32, torch.float32, True),
}
FORMATS = [*GGUF_TYPES, *INTEGERS, "NVFP4"]


def random_bytes(*shape, below=256):
    return torch.randint(below, shape, dtype=torch.uint8)


def random_blocks(name, outputs, inputs):
    """Return GGUF blocks of random bytes, with scales that keep the weights near 1."""
    quant_format, layout, _ = GGUF_TYPES[name]
    shape = outputs, -(-inputs // quant_format.block)
    parts = {part: random_bytes(*shape, size) for part, size in layout.items()}
    largest = max(quant_format.codebook, default=2**quant_format.bits)
    largest *= 64 if quant_format.sub_scale_bits else 1
    for part in sorted(parts.keys() & {"scale", "min"}):  # so that a seed fixes the weights
        parts[part] = (torch.randn(*shape, 1) / largest).half().view(torch.uint8)
    if name == "MXFP4":
        parts["scale"] = 122 + random_bytes(*shape, 1, below=4)
    return torch.cat(list(parts.values()), 2)


def random_quantized(name, outputs, inputs):
    """Return random weights in one of FORMATS, with the inputs rounded up to whole blocks."""
    if name in GGUF_TYPES:
        return Quantized.from_gguf(name, random_blocks(name, outputs, inputs))
    bits, group, dtype, has_zeros = INTEGERS.get(name, (4, 16, torch.float32, False))
    inputs += -inputs % max(32, group)
    quants = random_bytes(outputs, inputs, below=2**bits)
    scales = (torch.randn(outputs, inputs // group) / 2**bits).to(dtype)
    if name == "NVFP4":
        return Quantized.from_fp4(quants, scales)
    zeros = random_bytes(*scales.shape, below=2**bits) if has_zeros else None
    return Quantized.from_integers(quants, bits, scales, zeros)
