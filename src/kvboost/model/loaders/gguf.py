"""Reads a GGUF file, and keeps its weights quantized."""

import logging
from collections import Counter
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import pre_tokenizers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.integrations.gguf.reader import GgufHeader, TensorInfo, read_gguf_metadata
from transformers.utils.quantization_config import GgufConfig

from kvboost.errors import ModelError, explained
from kvboost.extras import require_extra
from kvboost.kernels import Quantized
from kvboost.kernels.formats import GGUF_TYPES
from kvboost.model.compat import GGUF_VERSION, require_transformers
from kvboost.model.layers.weights import QuantizedModule
from kvboost.model.loaders.assemble import assemble
from kvboost.model.loaders.gguf_config import FAMILIES, architecture_settings, config_of

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
SPLIT_DIGITS = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone")
SPLIT_AS_GPT2 = ("default", "gpt-2", "phi-2", "mpt", "olmo", "jais")
ADDS_BOS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "pixtral", "tekken")
TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>")

log = logging.getLogger("kvboost")


class GgufBlocks(QuantizedModule):
    """A linear layer or an embedding whose weights have one of the `GGUF_TYPES`."""

    blocks: Tensor  # [outputs, blocks, bytes]

    def __init__(self, type_name: str, blocks: Tensor) -> None:
        inputs = blocks.shape[1] * GGUF_TYPES[type_name].quant_format.block
        super().__init__((len(blocks), inputs), blocks=blocks)
        self.type_name = type_name

    def quantized(self, outputs: slice) -> Quantized:
        return Quantized.from_gguf(self.type_name, self.blocks.detach()[outputs])


class GgufFile:
    """A GGUF file, from which a tokenizer, a config and a model can be loaded."""

    def __init__(self, path: Path) -> None:
        require_extra("gguf", "a GGUF file", ModelError)
        self.path = path
        with explained(f"{path} is truncated, or is not a GGUF file that can be read"):
            self._metadata = read_gguf_metadata(str(path))[0]
            self._tensors = {info.name: info for info in _tensors_of(path)}
        end = max((info.offset + info.nbytes for info in self._tensors.values()), default=0)
        if (size := path.stat().st_size) < end:
            raise ModelError(
                f"{path} is truncated: it has {size:,} of {end:,} bytes; fetch it again"
            )
        if self._metadata.get("split.count", 1) > 1:
            raise ModelError(f"{path} is one part of a model; join the parts with llama-gguf-split")
        self._family = self._metadata["general.architecture"]
        self._data = np.memmap(path, np.uint8, "c")
        self._dequantized: Counter[str] = Counter()

    def tokenizer(self) -> Any:
        require_transformers(GGUF_VERSION, "loading a GGUF file")
        from transformers.integrations.gguf.gguf_tokenizer_mapping import (
            GGUF_PRE_TOKENIZER_SPLITS,
            convert_gguf_tokenizer,
            get_gguf_tokenizer,
        )

        with explained(f"the tokenizer of {self.path} does not load"):
            family, parts, settings = get_gguf_tokenizer(str(self.path))
            backend = convert_gguf_tokenizer(family, parts)[0]
        split = parts.get("pre_tokenizer_type", "default")
        known = *GGUF_PRE_TOKENIZER_SPLITS, *SPLIT_DIGITS, *SPLIT_AS_GPT2
        if parts.get("tokenizer_type") == "gpt2" and split not in known:
            raise ModelError(
                f"the tokenizer of {self.path} splits text as {split!a}, which is not supported"
            )
        if split in ADDS_BOS:
            settings.setdefault("add_bos_token", True)
        if split in SPLIT_DIGITS:
            digits = pre_tokenizers.Digits(individual_digits=True)
            backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
        return PreTrainedTokenizerFast(tokenizer_object=backend, **settings)

    def config(self) -> Any:
        if self._family not in FAMILIES:
            return AutoConfig.from_pretrained(self.path.parent, gguf_file=self.path.name)
        shapes = {name: info.shape for name, info in self._tensors.items()}
        return config_of(self._metadata, shapes, self._floats)

    def model(self, tokenizer: Any) -> Any:
        with explained(f"the weights of {self.path} do not load"):
            model = (
                self._load_directly()
                if self._family in FAMILIES
                else self._load_with_transformers()
            )
        # The file names one EOS token, but a chat model has several.
        special = {x.content: n for n, x in tokenizer.added_tokens_decoder.items() if x.special}
        ends = [tokenizer.eos_token_id, *map(special.get, TURN_ENDS)]
        model.generation_config.eos_token_id = [x for x in dict.fromkeys(ends) if x is not None]
        return model

    def _load_with_transformers(self) -> Any:
        """Load an architecture outside `FAMILIES`, which `transformers` dequantizes to 16 bits."""
        scaling = [
            key for key in architecture_settings(self._metadata) if key.startswith("rope.scaling.f")
        ]
        if scaling or any(name.startswith("rope_") for name in self._tensors):
            raise ModelError(f"the rotary scaling of a {self._family} GGUF file is not supported")
        log.warning("a %a GGUF file is expanded to 16 bits at load", self._family)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            self.path.parent,
            gguf_file=self.path.name,
            dtype=torch.float16,
            output_loading_info=True,
            quantization_config=GgufConfig(dequantize=True),
        )
        if missing := loaded[1]["missing_keys"]:
            raise ModelError(f"{self.path} lacks weights, such as {min(missing)}")
        return loaded[0]

    def _load_directly(self) -> Any:
        import gguf

        config = self.config()
        if "blk.0.attn_q.bias" in self._tensors and self._family == "llama":
            raise ModelError("a llama GGUF file with biases is not supported")
        kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
        names = gguf.get_tensor_name_map(kinds[self._family], config.num_hidden_layers)
        unused = {name for name in self._tensors if not name.startswith("rope_")}

        def read(name: str) -> Tensor | QuantizedModule | None:
            gguf_name = names.get_name(name, (".weight", ".bias"))
            if gguf_name not in self._tensors:
                return None
            unused.discard(gguf_name)
            return self._weight(gguf_name, config)

        model = assemble(config, read, str(self.path))
        if unused:
            raise ModelError(
                f"{self.path} has weights that are not supported, such as {min(unused)}"
            )
        if "rope_freqs.weight" in self._tensors:  # Llama 3's scaling
            for frequencies in model.model.rotary_emb.buffers():
                frequencies /= self._floats("rope_freqs.weight")
        for kind, count in self._dequantized.items():
            log.warning("%d %s weights are expanded to 16 bits", count, kind)
        return model

    def _weight(self, name: str, config: Any) -> Tensor | QuantizedModule:
        """Return a tensor in the convention of `transformers`, still quantized if possible."""
        shape, (kind, data) = self._tensors[name].shape, self._raw(name)
        if len(shape) == 1:  # Gemma's norm weights are stored with 1 added
            return self._floats(name) - int(self._family.startswith("gemma"))
        packed = GGUF_TYPES.get(kind.name)
        x = data.view(shape[0], -1, packed.block_bytes) if packed else self._floats(name)
        if self._family == "llama" and name.endswith(("attn_q.weight", "attn_k.weight")):
            # llama.cpp's RoPE pairs adjacent channels; `transformers` pairs the halves of a head.
            x = torch.unflatten(x, 0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        return GgufBlocks(kind.name, x) if packed else x

    def _floats(self, name: str) -> Tensor:
        """Return a tensor as floats, dequantized to float16 if it is quantized."""
        import gguf

        shape, (kind, data) = self._tensors[name].shape, self._raw(name)
        if kind.name in FLOATS:
            return data.view(FLOATS[kind.name]).view(shape)
        self._dequantized[kind.name] += 1
        rows = data.numpy().reshape(prod(shape[:-1]), -1)
        return torch.from_numpy(gguf.dequantize(rows, kind)).half().view(shape)

    def _raw(self, name: str) -> tuple[Any, Tensor]:
        import gguf

        info = self._tensors[name]
        data = self._data[info.offset :][: info.nbytes]
        return gguf.GGMLQuantizationType(info.ggml_type), torch.from_numpy(data)


def _tensors_of(path: Path) -> list[TensorInfo]:
    """Return the file's tensor descriptions, with offsets from the start of the file."""
    import gguf

    with suppress(ValueError):  # this reader is far faster, but knows fewer tensor types
        header = GgufHeader.from_file(str(path))
        return [info._replace(offset=header.data_start + info.offset) for info in header.tensors]
    return [
        TensorInfo(x.name, tuple(x.shape.tolist()[::-1]), x.tensor_type, x.data_offset, x.n_bytes)
        for x in gguf.GGUFReader(path).tensors
    ]
