"""Made-up matrices that cost nothing, for probing how a model is built, whatever its size."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvboost.kernels import Matrix, ReferenceKernels
from kvboost.model.layers.weights import Packer, Source

CPU = torch.device("cpu")


class _Kernels(ReferenceKernels):
    """Each output mixes two inputs, which a matrix's `weight` names."""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return 0.8 * x[..., matrix.weight[0]] - 0.6 * x[..., matrix.weight[1]]

    def embed(self, tokens: Tensor, matrix: Matrix) -> Tensor:
        return torch.sin((tokens[..., None] + 1) * torch.arange(1, matrix.inputs + 1) ** 1.5)


@dataclass(frozen=True)
class DummyWeights(Packer):
    """Two of them make the same matrices."""

    kernels: ReferenceKernels = field(default_factory=_Kernels)
    device: torch.device = CPU
    dtype: torch.dtype = torch.float32
    chance: Any = field(default_factory=lambda: torch.Generator().manual_seed(0))
    reads_weights = False

    def pack(self, source: Source, last_use: bool = False) -> Matrix:
        outputs, inputs = source.shape
        draw = partial(torch.randint, generator=self.chance, device=CPU)
        first, apart = draw(inputs, (outputs,)), draw(1, max(2, inputs), (outputs,))
        return Matrix(torch.stack([first, (first + apart) % inputs]), None, outputs, inputs)
