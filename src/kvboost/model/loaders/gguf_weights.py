"""Presents the tensors of a GGUF file as the weights of a `transformers` model, still quantized."""

import logging
from collections.abc import Callable, Mapping
from math import prod
from typing import Any

import torch
from torch import Tensor

from kvboost.kernels import Quantized, discard
from kvboost.kernels.formats import GGUF_TYPES
from kvboost.model.layers.experts import ExpertMatrices
from kvboost.model.layers.weights import QuantizedModule
from kvboost.model.loaders.assemble import Weight
from kvboost.model.loaders.gguf_header import GgufTensor

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# In these, llama.cpp's RoPE pairs adjacent channels, and `transformers` pairs the halves of a head.
PAIRS_ADJACENT = "llama", "smollm3", "granite", "mistral3"
EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
STRIP = 1 << 21  # the number of weights that are expanded at a time

log = logging.getLogger("kvboost")


class GgufBlocks(QuantizedModule):
    """A linear layer or an embedding whose weights have one of the `GGUF_TYPES`.

    With `head_dim`, the rows are reordered for RoPE as they are read, so the file's are not copied.
    """

    blocks: Tensor  # [outputs, blocks, bytes]

    def __init__(self, type_name: str, blocks: Tensor, head_dim: int | None = None) -> None:
        inputs = blocks.shape[1] * GGUF_TYPES[type_name].quant_format.block
        super().__init__((len(blocks), inputs), blocks=blocks)
        self.type_name, self.head_dim = type_name, head_dim

    def quantized(self, outputs: slice) -> Quantized:
        blocks = self.blocks.detach()
        if not self.head_dim:
            return Quantized.from_gguf(self.type_name, blocks[outputs])
        rows = _in_halves(torch.arange(len(blocks), device=blocks.device), self.head_dim)[outputs]
        return Quantized.from_gguf(self.type_name, blocks.index_select(0, rows))


class GgufWeights:
    """Reads weights by their names in `transformers`, and tracks which tensors it has read."""

    def __init__(
        self,
        tensors: Mapping[str, GgufTensor],
        family: str,
        config: Any,
        on_read: Callable[[int], object],
    ) -> None:
        import gguf

        architectures = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
        self._names = gguf.get_tensor_name_map(architectures[family], config.num_hidden_layers)
        self._tensors, self._family, self._head_dim = tensors, family, config.head_dim
        self._on_read = on_read  # takes a number of bytes
        self.unread = {name for name in tensors if not name.startswith("rope_")}

    def read(self, name: str) -> Weight | None:
        module, _, key = name.rpartition(".")
        if module.endswith(".experts"):
            return self._experts(module, key)
        if not (tensor := self._take(f"{name}.weight" if key == "sinks" else name)):
            return None
        if module.endswith("shared_expert_gate"):  # one row, which files store as a vector
            return floats_of(tensor).view(1, -1)
        if len(tensor.shape) == 1:  # Gemma's norm weights are stored with 1 added
            return floats_of(tensor) - int(self._family.startswith("gemma"))
        is_rotated = self._family in PAIRS_ADJACENT and module.endswith(("q_proj", "k_proj"))
        return _matrix(tensor, self._head_dim if is_rotated else None)

    def _experts(self, module: str, key: str) -> Weight | None:
        """Read one projection of all experts. The file has gates and up projections apart."""
        projection, suffix = key.removesuffix("_bias"), "bias" if "_bias" in key else "weight"
        names = [f"{module}.{part}.{suffix}" for part in EXPERT_PARTS[projection]]
        if len(parts := [*filter(None, map(self._take, names))]) < len(names):
            return None
        if suffix == "bias":  # only gpt-oss has any, and it interleaves the two parts
            return torch.stack([floats_of(x) for x in parts], -1).flatten(1)
        return ExpertMatrices(
            *([_matrix(GgufTensor(x.kind, x.shape[1:], each)) for each in x.data] for x in parts)
        )

    def _take(self, name: str) -> GgufTensor | None:
        gguf_name = self._names.get_name(name, (".weight", ".bias")) or ""
        if gguf_name in self.unread:
            self.unread.remove(gguf_name)
            self._on_read(self._tensors[gguf_name].data.nbytes)
        return self._tensors.get(gguf_name)


def floats_of(tensor: GgufTensor) -> Tensor:
    """Return a tensor as floats. A quantized one is expanded to float16, and its pages freed."""
    import gguf

    if tensor.kind in FLOATS:
        return tensor.data.view(FLOATS[tensor.kind])
    rows, inputs = tensor.data.view(-1, tensor.data.shape[-1]), tensor.shape[-1]
    floats, step = torch.empty(len(rows), inputs, dtype=torch.float16), max(1, STRIP // inputs)
    kind = gguf.GGMLQuantizationType[tensor.kind]
    for strip, target in zip(rows.split(step), floats.split(step), strict=True):
        target.copy_(torch.from_numpy(gguf.dequantize(strip.numpy(), kind)))
    discard(tensor.data)
    return floats.view(tensor.shape)


def warn_of_expansion(tensors: Mapping[str, GgufTensor], source: str) -> None:
    """Log how much memory the tensors take whose types no kernel reads, if there are any."""
    if rare := [x for x in tensors.values() if x.kind not in FLOATS and x.kind not in GGUF_TYPES]:
        log.warning(
            "the %s weights of %s are expanded to 16 bits, and take %s in place of %s; "
            "K-quants such as Q4_K_M, and IQ4_XS, Q4_0 and Q8_0, stay packed",
            ", ".join(sorted({x.kind for x in rare})),
            source,
            size_text(sum(2 * prod(x.shape) for x in rare)),
            size_text(sum(x.data.nbytes for x in rare)),
        )


def size_text(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def _matrix(tensor: GgufTensor, head_dim: int | None = None) -> Tensor | GgufBlocks:
    if packed := GGUF_TYPES.get(tensor.kind):
        blocks = tensor.data.view(tensor.shape[0], -1, packed.block_bytes)
        return GgufBlocks(tensor.kind, blocks, head_dim)
    if not head_dim:
        return floats_of(tensor)
    reordered = _in_halves(floats_of(tensor), head_dim)
    discard(tensor.data)
    return reordered


def _in_halves(rows: Tensor, head_dim: int) -> Tensor:  # [heads * head_dim, ...]
    """Reorder each head's rows from adjacent RoPE pairs to two halves."""
    return torch.unflatten(rows, 0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
