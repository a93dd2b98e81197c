"""Builds a model from weights that are read one by one, with no random initialization."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights
from transformers.pytorch_utils import Conv1D

from kvboost.errors import ModelError
from kvboost.model.layers.experts import ExpertMatrices, follows_interface
from kvboost.model.layers.weights import QuantizedModule, source_of

Weight = Tensor | QuantizedModule | ExpertMatrices
WeightReader = Callable[[str], Weight | None]  # takes the name of a parameter or a stored buffer


def assemble(config: Any, read: WeightReader, source: str) -> Any:
    """Build the model of `config` from the weights that `read` returns. `source` names them."""
    return fill(empty_model(config), read, source)


def empty_model(config: Any, model_class: Any = None) -> Any:
    """Return a model whose weights are placeholders. They are never touched, so take no RAM."""
    build = model_class._from_config if model_class else AutoModelForCausalLM.from_config
    with no_init_weights():
        return build(config, dtype=torch.bfloat16).eval()


def fill(model: Any, read: WeightReader, source: str) -> Any:
    """Give an empty model every parameter and every buffer that checkpoints store."""
    shapes = {name: tuple(x.shape) for name, x in model.state_dict().items()}
    weights = {name: _as_parameter(read(name)) for name in shapes}
    _tie_head(model, weights)
    optional = model._keys_to_ignore_on_load_missing or ()
    for name, value in weights.items():
        path, _, key = name.rpartition(".")
        module = model.get_submodule(path)
        if value is None:
            if key in module._buffers and any(re.search(x, name) for x in optional):
                continue
            raise missing_weight(source, name)
        if (shape := _shape_in(module, value)) != shapes[name]:
            raise wrong_shape(source, name, shape, shapes[name], model.config)
        if isinstance(value, QuantizedModule) and not _can_replace(module, value):
            setattr(module, key, nn.Parameter(value.dequantize(), False))
        elif isinstance(value, QuantizedModule):
            model.set_submodule(path, value.in_place_of(module))
        elif isinstance(value, ExpertMatrices):
            if not follows_interface(module):
                raise ModelError(
                    f"the quantized experts of a {model.config.model_type} model are not "
                    "supported; use a 16-bit checkpoint"
                )
            value.install(module, key)
        else:
            setattr(module, key, value.data if key in module._buffers else value)
    model.name_or_path = source
    return model


def missing_weight(source: str, name: str) -> ModelError:
    advice = (
        "if the model shares them with its embeddings, set tie_word_embeddings in config.json"
        if name == "lm_head.weight"
        else "it is incomplete, or its config describes another model"
    )
    return ModelError(f"{source} lacks weights, such as {name}; {advice}")


def wrong_shape(source: str, name: str, found: Any, expected: Any, config: Any) -> ModelError:
    found, expected = tuple(found), tuple(expected)
    vocab_size = getattr(config.get_text_config(decoder=True), "vocab_size", None)
    if found == (0,) or len(found) == 1 < len(expected):
        advice = (
            "it was saved from one rank of DeepSpeed or FSDP, so gather the weights with "
            "zero_to_fp32.py or `accelerate merge-weights`"
        )
    elif expected[:1] == (vocab_size,) and found[1:] == expected[1:]:
        advice = f"if tokens were added, set vocab_size to {found[0]} in config.json"
    else:
        advice = "its config describes another model"
    return ModelError(f"{name} of {source} is {found}, not {expected}; {advice}")


def _as_parameter(value: Weight | None) -> Weight | None:
    return nn.Parameter(value, False) if isinstance(value, Tensor) else value


def _can_replace(module: Any, value: QuantizedModule) -> bool:
    """Return whether a module only applies its matrix. An MoE router, for one, does more."""
    if isinstance(module, nn.Embedding):
        is_plain = type(module) is nn.Embedding or hasattr(module, "scalar_embed_scale")
        return is_plain and value.input_order is None
    return source_of(module) is not None


def _shape_in(module: Any, value: Weight) -> tuple[int, ...]:
    """Return a weight's shape as the module would have it. Quantized ones are never transposed."""
    shape = tuple(value.shape)
    transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
    if transposed and not isinstance(value, Tensor):
        return (*shape[:-2], shape[-1], shape[-2])
    return shape


def _tie_head(model: Any, weights: dict[str, Weight | None]) -> None:
    """Tie the LM head to the embeddings if the config says so, unless the stored two differ."""
    if not getattr(model.config, "tie_word_embeddings", False):
        return
    paths = {module: path for path, module in model.named_modules()}
    names = [
        f"{paths[x]}.weight" for x in (model.get_input_embeddings(), model.get_output_embeddings())
    ]
    stored = [x for name in names if (x := weights[name]) is not None]
    tensors = [x for x in stored if isinstance(x, Tensor)]
    if len(stored) == 1 or (len(tensors) == 2 and torch.equal(*tensors)):
        weights.update(dict.fromkeys(names, stored[0]))
