"""Reads a model's weight matrices and packs them for the kernels."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from kvboost.kernels import Matrix, QuantFormat, Quantized, ReferenceKernels, discard, free_weight
from kvboost.kernels.formats import GROUP
from kvboost.kernels.pages import weight_bytes

STRIP = 1 << 23  # the number of weights that are packed at a time


class QuantizedModule(nn.Module, ABC):
    """A linear layer or an embedding that holds its weights in a checkpoint's quantized format."""

    bias: Tensor | None

    def __init__(self, shape: tuple[int, int], **stored: Tensor | None) -> None:
        super().__init__()
        self.shape, self.num_embeddings = shape, shape[0]
        self.is_embedding, self.factor = False, 1.0
        for name, x in ({"bias": None} | stored).items():
            self.register_parameter(name, None if x is None else nn.Parameter(x, False))

    def in_place_of(self, module: nn.Module) -> "QuantizedModule":
        """Return a copy, on the same weights, that replaces `module`.

        It takes over the factor by which Gemma scales its embeddings.
        """
        replacement = self._shallow_copy()
        replacement.is_embedding = isinstance(module, nn.Embedding)
        replacement.factor = float(getattr(module, "scalar_embed_scale", 1))
        return replacement

    def _shallow_copy(self) -> "QuantizedModule":
        """Return a copy on the same weights, whose parameters can be replaced on their own."""
        module = copy.copy(self)
        module._parameters = self._parameters.copy()
        return module

    @cached_property
    def quant_format(self) -> QuantFormat:
        """The format, which depends only on the stored shapes and dtypes.

        It is found on a blank copy. AWQ and GPTQ store an output as a column, so reading even one
        would page in the whole matrix.
        """
        blank = self._shallow_copy()
        for name, x in self.named_parameters():
            if x.ndim == 2:
                setattr(blank, name, nn.Parameter(x.new_zeros(x.shape[1]).expand_as(x), False))
        return blank.quantized(slice(0, 1)).quant_format

    @property
    def input_order(self) -> Tensor | None:
        """The input that each column of `quantized` multiplies, if they are not in order."""
        return None

    @abstractmethod
    def quantized(self, outputs: slice) -> Quantized:
        """Return these rows of the weight matrix."""

    def dequantize(self) -> Tensor:  # [outputs, inputs], float32
        weight = self.quantized(slice(0, self.shape[0])).dequantize()
        return weight if self.input_order is None else weight[:, self.input_order.argsort()]

    def forward(self, x: Tensor) -> Tensor:
        weight = self.dequantize()
        if self.is_embedding:
            return weight[x] * self.factor
        return functional.linear(x, weight.to(x.dtype)) + (0 if self.bias is None else self.bias)


@dataclass(frozen=True)
class WeightSource:
    """A weight matrix that has not been read yet."""

    shape: tuple[int, int]  # outputs, inputs
    read: Callable[[slice], Tensor | Quantized]  # returns a range of its rows
    kind: torch.dtype | QuantFormat
    bias: Tensor | None
    stored: tuple[Tensor, ...]  # the parameters that hold it
    input_order: Tensor | None = None  # as in `QuantizedModule`


def source_of(module: Any) -> WeightSource | None:
    """Return the weights of a linear layer or an embedding, or None for any other module."""
    if isinstance(module, QuantizedModule):
        stored = tuple(x for name, x in module.named_parameters() if name != "bias")
        return WeightSource(
            module.shape,
            module.quantized,
            module.quant_format,
            module.bias,
            stored,
            module.input_order,
        )
    if not (type(module) is Conv1D or _is_linear(module) or isinstance(module, nn.Embedding)):
        return None
    transposed = type(module) is Conv1D
    return plain_source(module.weight, getattr(module, "bias", None), transposed)


def plain_source(weight: Tensor, bias: Tensor | None, transposed: bool) -> WeightSource:
    view = weight.detach().T if transposed else weight.detach()
    return WeightSource(
        (view.shape[0], view.shape[1]), view.__getitem__, view.dtype, bias, (weight,)
    )


def is_embedding(module: Any) -> bool:
    return (
        module.is_embedding
        if isinstance(module, QuantizedModule)
        else isinstance(module, nn.Embedding)
    )


def _is_linear(module: Any) -> bool:
    """Return whether a module computes a plain linear layer.

    A subclass that overrides `forward` is tested on small random weights.
    """
    if not isinstance(module, nn.Linear) or type(module).forward is nn.Linear.forward:
        return isinstance(module, nn.Linear)
    miniature, generator = copy.copy(module), torch.Generator().manual_seed(0)
    weight, x, bias = torch.randn(3, 4, 4, generator=generator, dtype=torch.float32)
    parameters = {"weight": weight, "bias": None if module.bias is None else bias[0]}
    vars(miniature).update(_parameters=parameters, _modules={}, _buffers={})
    try:
        return torch.allclose(
            miniature.forward(x), functional.linear(x, *parameters.values()), atol=1e-5
        )
    except Exception:  # whatever it raises, it is not a plain linear layer
        return False


@dataclass(frozen=True)
class Packer:
    """Converts weights to the device, dtype and layout of the kernels.

    With `consume`, each original weight is freed once it is packed, so the model becomes unusable.
    """

    kernels: ReferenceKernels
    device: torch.device
    dtype: torch.dtype | None  # None leaves each weight as it is
    consume: bool = False
    reads_weights = True

    def pack(self, source: WeightSource, last_use: bool = False) -> Matrix:
        """Pack one matrix. On a CPU a large one goes in strips, so it is never in memory twice."""
        source = self._expanded(source)
        outputs, inputs = source.shape
        strip = GROUP * max(1, STRIP // inputs // GROUP)
        packs_in_strips = (
            isinstance(source.kind, QuantFormat) or self._dtype_of(source).itemsize == 2
        )
        if outputs <= strip or not (self.kernels.is_native and packs_in_strips):
            return self._pack_rows(source, slice(0, outputs))
        parts, memory, at = [], weight_bytes(self.size_of(source)), 0
        for start in range(0, outputs, strip):
            rows = slice(start, min(outputs, start + strip))
            part = self._pack_rows(source, rows, memory[at:])
            at += part.weight.nbytes
            parts.append(part.bias)
            if last_use and self.consume and source.stored[0].shape[:1] == (outputs,) != (inputs,):
                discard(source.stored[0][rows])
        weight = memory.view(part.weight.dtype).view(-1, *part.weight.shape[1:])
        bias = None if source.bias is None else torch.cat([x for x in parts if x is not None])
        return Matrix(weight, bias, outputs, inputs, part.quant_format)

    def size_of(self, source: WeightSource) -> int:
        """Return an upper bound on the bytes of the packed matrix."""
        source = self._expanded(source)
        outputs, inputs = source.shape
        if isinstance(source.kind, QuantFormat):
            return prod(source.kind.packed_shape(outputs, inputs))
        dtype = self._dtype_of(source)
        if self.kernels.is_native:
            outputs += -outputs % GROUP
            inputs += inputs % 2 * (dtype != torch.float16)
        size = outputs * inputs * dtype.itemsize
        return size + -size % GROUP

    def expands(self, source: WeightSource) -> bool:
        """Return whether a quantized matrix is converted to floats for these kernels."""
        kind = source.kind
        return isinstance(kind, QuantFormat) and not self.kernels.keeps_packed(kind, self.device)

    def _expanded(self, source: WeightSource) -> WeightSource:
        if not self.expands(source):
            return source
        dtype = self.dtype or (torch.float32 if self.device.type == "cpu" else torch.float16)

        def read(rows: slice) -> Tensor:
            return cast(Quantized, source.read(rows)).dequantize().to(dtype)

        return replace(source, read=read, kind=dtype)

    def _pack_rows(self, source: WeightSource, rows: slice, memory: Tensor | None = None) -> Matrix:
        weight = source.read(rows)
        converted = (
            self._converted(weight) if isinstance(weight, Tensor) else weight.to(self.device)
        )
        bias = None if source.bias is None else source.bias.detach()[rows].to(self.device)
        return self.kernels.pack(converted, bias, memory)

    def _dtype_of(self, source: WeightSource) -> torch.dtype:
        dtype = self.dtype or source.kind
        narrow = self.kernels.is_native or self.device.type != "cpu"
        return dtype if narrow and dtype in (torch.bfloat16, torch.float16) else torch.float32

    def release(self, weights: Sequence[Tensor], packed: Matrix) -> None:
        """Free the original weights if `consume` is set, unless `packed` shares their memory."""
        for stored in weights if self.consume else ():
            if stored.untyped_storage().data_ptr() != packed.weight.untyped_storage().data_ptr():
                free_weight(stored)

    def _converted(self, weight: Tensor) -> Tensor:
        weight = weight.to(self.device, self.dtype)
        if self.device.type != "cpu":
            return weight
        if not self.kernels.is_native:  # PyTorch's 16-bit matmuls are slower on most CPUs
            return weight.float()
        if weight.dtype in (torch.bfloat16, torch.float16):
            return weight
        narrow = weight.bfloat16()  # lossless for a 16-bit checkpoint that was loaded as float32
        return narrow if torch.equal(narrow.to(weight.dtype), weight) else weight.float()
