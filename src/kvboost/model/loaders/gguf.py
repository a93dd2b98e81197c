"""Loads the tokenizer, the config and the model of a GGUF file."""

import logging
from math import prod
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils.quantization_config import GgufConfig

from kvboost.errors import ModelError, explained
from kvboost.extras import require_extra
from kvboost.model.compat import GGUF_VERSION, require_transformers
from kvboost.model.loaders.assemble import assemble
from kvboost.model.loaders.gguf_config import (
    architecture_settings,
    check_metadata,
    config_of,
    is_read_directly,
)
from kvboost.model.loaders.gguf_header import part_names, read_header
from kvboost.model.loaders.gguf_layer_weights import WEIGHT_READERS
from kvboost.model.loaders.gguf_tokenizer import end_tokens, tokenizer_of
from kvboost.model.loaders.gguf_weights import (
    GgufWeights,
    floats_of,
    size_text,
    warn_of_expansion,
)
from kvboost.model.progress import byte_progress

log = logging.getLogger("kvboost")


class GgufFile:
    """A GGUF file, or any part of a split one. Its weights are mapped, not read."""

    def __init__(self, path: Path) -> None:
        require_extra("gguf", "a GGUF file", ModelError)
        header = read_header(path)
        check_metadata(header.metadata, str(path))
        self.path, self._metadata, self._tensors = path, header.metadata, header.tensors
        self._family = self._metadata["general.architecture"]

    def tokenizer(self) -> Any:
        with explained(f"the tokenizer of {self.path} does not load"):
            return tokenizer_of(self._metadata, str(self.path))

    def config(self) -> Any:
        if not is_read_directly(self._family):
            self._check_for_transformers()
            return AutoConfig.from_pretrained(self.path.parent, gguf_file=self.path.name)
        shapes = {name: x.shape for name, x in self._tensors.items()}
        return config_of(self._metadata, shapes, lambda name: floats_of(self._tensors[name]))

    def model(self, tokenizer: Any) -> Any:
        with explained(f"the weights of {self.path} do not load"):
            model = (
                self._load_directly()
                if is_read_directly(self._family)
                else self._load_with_transformers()
            )
        model.generation_config.eos_token_id = end_tokens(self._metadata, tokenizer)
        return model

    def _load_directly(self) -> Any:
        config = self.config()
        warn_of_expansion(self._tensors, str(self.path))
        size = sum(x.data.nbytes for x in self._tensors.values())
        layers = self._metadata[f"{self._family}.block_count"]
        reader = WEIGHT_READERS.get(self._family, GgufWeights)
        with byte_progress("Reading weights", size) as advance:  # slow only for types to expand
            weights = reader(self._tensors, self._family, config, advance, layers)
            model = assemble(config, weights.read, str(self.path))
        if weights.unread:
            raise ModelError(
                f"{self.path} has weights that are not supported, such as {min(weights.unread)}"
            )
        if "rope_freqs.weight" in self._tensors and self._family != "gemma4":  # Llama 3's scaling
            for frequencies in model.model.rotary_emb.buffers():
                frequencies /= floats_of(self._tensors["rope_freqs.weight"])
        return model

    def _load_with_transformers(self) -> Any:
        """Load any other architecture, which `transformers` dequantizes to 16 bits."""
        self._check_for_transformers()
        scaling = [
            key for key in architecture_settings(self._metadata) if key.startswith("rope.scaling.f")
        ]
        if scaling or any(name.startswith("rope_") for name in self._tensors):
            raise ModelError(f"the RoPE scaling of a {self._family} GGUF file is not supported")
        log.warning(
            "a %a GGUF file is expanded to 16 bits at load, and takes %s in place of %s",
            self._family,
            size_text(sum(2 * prod(x.shape) for x in self._tensors.values())),
            size_text(sum(x.data.nbytes for x in self._tensors.values())),
        )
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

    def _check_for_transformers(self) -> None:
        if self._family == "clip":
            raise ModelError(f"{self.path} is a vision projector; name the model's own GGUF file")
        require_transformers(GGUF_VERSION, f"loading a {self._family!a} GGUF file")
        if len(part_names(self.path.name)) > 1:
            raise ModelError(
                f"a {self._family!a} GGUF model must be one file; join the parts of {self.path} "
                "with `llama-gguf-split --merge`"
            )
