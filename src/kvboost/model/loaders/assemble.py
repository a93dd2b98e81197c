"""Builds a model from weights that are read one by one, with no random initialization."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from kvboost.errors import ModelError
from kvboost.model.layers.weights import QuantizedModule

WeightReader = Callable[[str], Tensor | QuantizedModule | None]  # takes a parameter's name


def assemble(config: Any, read: WeightReader, source: str) -> Any:
    """Build the model of `config` from the weights that `read` returns. `source` names them."""
    with no_init_weights():  # the placeholder weights are never touched, so they take no RAM
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    head = model.get_output_embeddings()
    loaded: dict[str, Any] = {}
    embedding = next(n for n, m in model.named_modules() if m is model.get_input_embeddings())
    for path, module in list(model.named_modules()):
        for key, empty in list(module.named_parameters(recurse=False)):
            name = f"{path}.{key}"
            tied = module is head and key == "weight" and config.tie_word_embeddings
            value = loaded[f"{embedding}.weight"] if tied else read(name)
            if value is None:
                raise ModelError(f"{source} lacks weights, such as {name}")
            if tuple(value.shape) != empty.shape:
                raise ModelError(
                    f"{name} of {source} is {tuple(value.shape)}, not {tuple(empty.shape)}"
                )
            if isinstance(value, QuantizedModule):
                loaded[name] = value
                model.set_submodule(path, value.in_place_of(module))
            else:
                loaded[name] = value if tied else nn.Parameter(value, False)
                setattr(model.get_submodule(path), key, loaded[name])
    model.name_or_path = source
    return model
