"""Presents the tensors of a GGUF file as the weights of a `transformers` model, still quantized."""

import logging
import re
from collections.abc import Callable, Mapping
from math import prod
from typing import Any

import torch
from torch import Tensor

from kvboost.kernels import Quantized, discard
from kvboost.kernels.formats import GGUF_TYPES
from kvboost.model.compat import layer_config
from kvboost.model.layers.experts import ExpertMatrices
from kvboost.model.layers.weights import QuantizedModule
from kvboost.model.loaders.assemble import Weight
from kvboost.model.loaders.gguf_header import GgufTensor

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# In these, llama.cpp's RoPE pairs adjacent channels, and `transformers` pairs the halves of a head.
PAIRS_ADJACENT = "llama", "smollm3", "granite", "mistral3"
NORMS_PLUS_ONE = "gemma2", "gemma3"  # these store their norms' weights with 1 added
STRIP = 1 << 21  # the number of weights that are expanded at a time

log = logging.getLogger("kvboost")


class GgufBlocks(QuantizedModule):
    """A linear layer or an embedding whose weights have one of the `GGUF_TYPES`.

    With `rows`, the file's rows are taken in that order as they are read, so they are not copied.
    """

    blocks: Tensor  # [outputs, blocks, bytes]

    def __init__(
        self,
        type_name: str,
        blocks: Tensor,
        rows: Tensor | None = None,
        input_order: Tensor | None = None,
    ) -> None:
        inputs = blocks.shape[1] * GGUF_TYPES[type_name].quant_format.block
        super().__init__((len(blocks), inputs), blocks=blocks)
        self.type_name, self._rows, self._input_order = type_name, rows, input_order

    @property
    def input_order(self) -> Tensor | None:
        return self._input_order

    def quantized(self, outputs: slice) -> Quantized:
        blocks = self.blocks.detach()
        if self._rows is None:
            return Quantized.from_gguf(self.type_name, blocks[outputs])
        rows = self._rows[outputs].to(blocks.device)
        return Quantized.from_gguf(self.type_name, blocks.index_select(0, rows))


class GgufWeights:
    """Reads weights by their names in `transformers`, and tracks which tensors it has read."""

    def __init__(
        self,
        tensors: Mapping[str, GgufTensor],
        family: str,
        config: Any,
        on_read: Callable[[int], object],
        stored_layers: int,  # the model's, and any for multi-token prediction
    ) -> None:
        import gguf

        architectures = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
        self._names = gguf.get_tensor_name_map(architectures[family], config.num_hidden_layers)
        self.config, self._tensors, self._family = config, tensors, family
        self._on_read, self._stored_layers = on_read, stored_layers  # it takes a number of bytes
        self.unread = {name for name in tensors if not self.is_unused(name)}

    def is_unused(self, name: str) -> bool:
        """Return whether a tensor of the file is no weight of the model."""
        layer = int(found[1]) if (found := re.match(r"blk\.(\d+)\.", name)) else -1
        predicts_further = self.config.num_hidden_layers <= layer < self._stored_layers
        return name.startswith("rope_") or predicts_further

    def read(self, name: str) -> Weight | None:
        module, _, key = name.rpartition(".")
        if module.endswith(".experts"):
            return self._experts(block_of(name), key)
        tensor = self.take(f"{name}.weight" if key == "sinks" else name)
        if not (tensor := tensor or self._part_of_qkv(name)):
            return None
        if module.endswith("shared_expert_gate"):  # one row, which files store as a vector
            return floats_of(tensor).view(1, -1)
        if len(tensor.shape) == 1:
            return floats_of(tensor) - int(self._family in NORMS_PLUS_ONE)
        if self._family in PAIRS_ADJACENT and module.endswith(("q_proj", "k_proj")):
            pairs = torch.arange(tensor.shape[0]).view(-1, self.config.head_dim // 2, 2)
            return matrix_of(tensor, pairs.transpose(1, 2).flatten())
        return matrix_of(tensor)

    def take(self, name: str) -> GgufTensor | None:
        """Return the tensor that has this name in `transformers`."""
        return self.take_stored(self._names.get_name(name, (".weight", ".bias")) or "")

    def take_stored(self, gguf_name: str) -> GgufTensor | None:
        if gguf_name in self.unread:
            self.unread.remove(gguf_name)
            self._on_read(self._tensors[gguf_name].data.nbytes)
        return self._tensors.get(gguf_name)

    def _part_of_qkv(self, name: str) -> GgufTensor | None:
        """Return one projection's rows, if the file was converted with `--fuse-qkv`."""
        if not (found := re.search(r"\.(\d+)\.self_attn\.([qkv])_proj\.(weight|bias)$", name)):
            return None
        number, part, suffix = found.groups()
        if not (fused := self.take_stored(f"blk.{number}.attn_qkv.{suffix}")):
            return None
        layer = layer_config(self.config, int(number))
        size = layer.num_key_value_heads * layer.head_dim
        rows = {"q": slice(-2 * size), "k": slice(-2 * size, -size), "v": slice(-size, None)}
        return fused.rows(rows[part])

    def _experts(self, block: str, key: str) -> Weight | None:
        """Read one projection of all experts. Most files have gates and up projections apart."""
        projection = key.removesuffix("_bias").removesuffix("_proj")
        suffix = "bias" if key.endswith("_bias") else "weight"
        names = [f"{block}.ffn_{projection}_exps.{suffix}"]
        if names[0] not in self._tensors:
            names = [f"{block}.ffn_{part}_exps.{suffix}" for part in projection.split("_")]
        if len(parts := [*filter(None, map(self.take_stored, names))]) < len(names):
            return None
        if suffix == "bias":  # only gpt-oss has any, and it interleaves the two parts
            return torch.stack([floats_of(x) for x in parts], -1).flatten(1)
        return ExpertMatrices(
            *([matrix_of(GgufTensor(x.kind, x.shape[1:], each)) for each in x.data] for x in parts)
        )


def block_of(name: str) -> str:
    """Return the prefix of a layer's tensors, given the name of one in `transformers`."""
    return f"blk.{name.split('.')[2]}"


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


def matrix_of(
    tensor: GgufTensor, rows: Tensor | None = None, input_order: Tensor | None = None
) -> Tensor | GgufBlocks:
    """Return a matrix, packed if it can be. The other arguments are those of `GgufBlocks`."""
    if packed := GGUF_TYPES.get(tensor.kind):
        blocks = tensor.data.view(tensor.shape[0], -1, packed.block_bytes)
        return GgufBlocks(tensor.kind, blocks, rows, input_order)
    weight = floats_of(tensor)
    if rows is None and input_order is None:
        return weight
    weight = weight if rows is None else weight[rows]
    weight = weight if input_order is None else weight[:, input_order.argsort()]
    discard(tensor.data)
    return weight
