"""A model's matrices, and how they reach the kernels."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from kvboost.kernels import Code, Matrix, Quantized, ReferenceKernels, discard, give_up
from kvboost.kernels.pages import weight_bytes
from kvboost.kernels.quantized import GROUP

STRIP = 1 << 23  # weights that are packed at a time


class QuantizedModule(nn.Module, ABC):
    """A linear layer or an embedding, with its weights as a quantized checkpoint has them."""

    bias: Tensor | None

    def __init__(self, shape: tuple[int, int], **stored: Tensor) -> None:
        super().__init__()
        self.shape, self.num_embeddings = shape, shape[0]
        self.is_embedding, self.factor = False, 1.0
        for name, x in ({"bias": None} | stored).items():
            self.register_parameter(name, None if x is None else nn.Parameter(x, False))

    def in_place_of(self, module: nn.Module) -> "QuantizedModule":
        """With the same weights. Gemma's embeddings carry a factor."""
        own = copy.copy(self)
        own._parameters = self._parameters.copy()
        own.is_embedding = isinstance(module, nn.Embedding)
        own.factor = float(getattr(module, "scalar_embed_scale", 1))
        return own

    @property
    @abstractmethod
    def code(self) -> Code: ...

    @abstractmethod
    def quantized(self, outputs: slice) -> Quantized: ...

    def forward(self, x: Tensor) -> Tensor:
        weight = self.quantized(slice(0, self.shape[0])).expanded()
        if self.is_embedding:
            return weight[x] * self.factor
        return functional.linear(x, weight.to(x.dtype)) + (0 if self.bias is None else self.bias)


@dataclass(frozen=True)
class Source:
    """A matrix that has not been read yet."""

    shape: tuple[int, int]  # outputs, inputs
    read: Callable[[slice], Tensor | Quantized]  # some of its outputs
    kind: torch.dtype | Code
    bias: Tensor | None
    stored: tuple[Tensor, ...]  # the parameters that hold it


def source_of(module: Any) -> Source | None:
    """Of a linear layer or an embedding."""
    if isinstance(module, QuantizedModule):
        stored = tuple(x for name, x in module.named_parameters() if name != "bias")
        return Source(module.shape, module.quantized, module.code, module.bias, stored)
    if not (type(module) is Conv1D or _is_linear(module) or isinstance(module, nn.Embedding)):
        return None
    turned = type(module) is Conv1D
    return plain_source(module.weight, getattr(module, "bias", None), turned)


def plain_source(weight: Tensor, bias: Tensor | None, turned: bool) -> Source:
    view = weight.detach().T if turned else weight.detach()
    return Source((view.shape[0], view.shape[1]), view.__getitem__, view.dtype, bias, (weight,))


def is_embedding(module: Any) -> bool:
    return (
        module.is_embedding
        if isinstance(module, QuantizedModule)
        else isinstance(module, nn.Embedding)
    )


def _is_linear(module: Any) -> bool:
    """A subclass with a `forward` of its own is tried on small weights."""
    if not isinstance(module, nn.Linear) or type(module).forward is nn.Linear.forward:
        return isinstance(module, nn.Linear)
    small, chance = copy.copy(module), torch.Generator().manual_seed(0)
    weight, x, bias = torch.randn(3, 4, 4, generator=chance, dtype=torch.float32)
    own = {"weight": weight, "bias": None if module.bias is None else bias[0]}
    vars(small).update(_parameters=own, _modules={}, _buffers={})
    try:
        return torch.allclose(small.forward(x), functional.linear(x, *own.values()), atol=1e-5)
    except Exception:  # it is something else, whatever it raises
        return False


@dataclass(frozen=True)
class Packer:
    """With `consume` the model is of no further use: each weight is given up once it is packed."""

    kernels: ReferenceKernels
    device: torch.device
    dtype: torch.dtype | None  # None leaves each weight as it is
    consume: bool = False
    reads_weights = True

    def pack(self, source: Source, last_use: bool = False) -> Matrix:
        """On a CPU a large one goes in strips, so that it never stands in memory twice."""
        outputs, inputs = source.shape
        strip = GROUP * max(1, STRIP // inputs // GROUP)
        same = isinstance(source.kind, Code) or self._dtype_of(source).itemsize == 2
        if outputs <= strip or not (self.kernels.is_native and same):
            return self._packed(source, slice(0, outputs))
        parts, whole, at = [], weight_bytes(self.size_of(source)), 0
        for start in range(0, outputs, strip):
            rows = slice(start, min(outputs, start + strip))
            part = self._packed(source, rows)
            whole[at : (at := at + part.weight.nbytes)] = part.weight.flatten().view(torch.uint8)
            parts.append(part.bias)
            if last_use and self.consume and source.stored[0].shape[:1] == (outputs,) != (inputs,):
                discard(source.stored[0][rows])
        weight = whole.view(part.weight.dtype).view(-1, *part.weight.shape[1:])
        bias = None if source.bias is None else torch.cat([x for x in parts if x is not None])
        return Matrix(weight, bias, outputs, inputs, part.code)

    def size_of(self, source: Source) -> int:
        """In bytes, at most."""
        outputs, inputs = source.shape
        if isinstance(code := source.kind, Code):
            block = code.header + GROUP * code.block * code.bits // 8
            return -(-outputs // GROUP) * inputs // code.block * block
        dtype = self._dtype_of(source)
        if self.kernels.is_native:
            outputs += -outputs % GROUP
            inputs += inputs % 2 * (dtype != torch.float16)
        size = outputs * inputs * dtype.itemsize
        return size + -size % GROUP

    def _packed(self, source: Source, rows: slice) -> Matrix:
        weight = source.read(rows)
        placed = self._placed(weight) if isinstance(weight, Tensor) else weight.to(self.device)
        bias = None if source.bias is None else source.bias.detach()[rows].to(self.device)
        return self.kernels.pack(placed, bias)

    def _dtype_of(self, source: Source) -> torch.dtype:
        dtype = self.dtype or source.kind
        narrow = self.kernels.is_native or self.device.type != "cpu"
        return dtype if narrow and dtype in (torch.bfloat16, torch.float16) else torch.float32

    def done_with(self, weights: Sequence[Tensor], kept: Matrix) -> None:
        for stored in weights if self.consume else ():
            if stored.untyped_storage().data_ptr() != kept.weight.untyped_storage().data_ptr():
                give_up(stored)

    def _placed(self, weight: Tensor) -> Tensor:
        weight = weight.to(self.device, self.dtype)
        if self.device.type != "cpu":
            return weight
        if not self.kernels.is_native:  # PyTorch's 16-bit products are slower on most CPUs
            return weight.float()
        if weight.dtype in (torch.bfloat16, torch.float16):
            return weight
        narrow = weight.bfloat16()  # a 16-bit checkpoint that was loaded wide loses nothing
        return narrow if torch.equal(narrow.to(weight.dtype), weight) else weight.float()
