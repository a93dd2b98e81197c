"""Dummy weights that take almost no memory or time, for probing a model of any size."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvboost.kernels import Matrix, ReferenceKernels
from kvboost.model.layers.weights import Packer, WeightSource

CPU = torch.device("cpu")


class _DummyKernels(ReferenceKernels):
    """Kernels in which each output mixes two inputs, whose indices are the matrix's `weight`."""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])  # `index_select` is far faster in two dimensions
        first, second = (rows.index_select(1, inputs) for inputs in matrix.weight)
        return first.mul_(0.8).sub_(second, alpha=0.6).view(*x.shape[:-1], matrix.outputs)

    def embed(self, tokens: Tensor, matrix: Matrix) -> Tensor:
        return torch.sin((tokens[..., None] + 1) * torch.arange(1, matrix.inputs + 1) ** 1.5)


@dataclass(frozen=True)
class DummyWeights(Packer):
    """A packer that ignores the real weights. Every instance makes the same matrices."""

    kernels: ReferenceKernels = field(default_factory=_DummyKernels)
    device: torch.device = CPU
    dtype: torch.dtype = torch.float32
    generator: Any = field(default_factory=lambda: torch.Generator().manual_seed(0))
    reads_weights = False

    def pack(self, source: WeightSource, last_use: bool = False) -> Matrix:
        outputs, inputs = source.shape
        draw = partial(torch.randint, generator=self.generator, device=CPU)
        first, offset = draw(inputs, (outputs,)), draw(1, max(2, inputs), (outputs,))
        return Matrix(torch.stack([first, (first + offset) % inputs]), None, outputs, inputs)
