"""The differences between the versions of `transformers` that KVBoost supports."""

import inspect
from dataclasses import fields
from typing import Any

import transformers
from packaging.version import Version
from transformers.modeling_outputs import CausalLMOutputWithPast

from kvboost.errors import ModelError

_HAS_ONE_CACHE_NAME = any(field.name == "cache" for field in fields(CausalLMOutputWithPast))

# The keyword that passes a KV cache to a model, and the output field that returns it. Version 5.24
# renamed it, together with the `cache_params` of Mamba and xLSTM.
CACHE_NAME = "cache" if _HAS_ONE_CACHE_NAME else "past_key_values"
CACHE_NAMES = (CACHE_NAME,) if _HAS_ONE_CACHE_NAME else (CACHE_NAME, "cache_params")

# The oldest version that is trusted with the GGUF architectures that `transformers` loads for us.
GGUF_VERSION = "5.23"


def cache_name_of(model: Any) -> str:
    """Return the keyword and output field of this model's cache, which RWKV calls `state`."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in ("state", *CACHE_NAMES) if name in parameters), CACHE_NAME)


def layer_config(config: Any, number: int) -> Any:
    """Return the config of one layer. In older versions, all layers have the model's."""
    layers = getattr(config, "per_layer_config", None)
    return config if layers is None else layers[number]


def has_transformers(version: str) -> bool:
    """Return whether the installed `transformers` is this version or a later one."""
    return Version(transformers.__version__).release >= Version(version).release


def require_transformers(version: str, feature: str) -> None:
    """Raise `ModelError` if the installed `transformers` is too old for `feature`."""
    if not has_transformers(version):
        raise ModelError(
            f"{feature} needs transformers {version} or later, but {transformers.__version__} is "
            f"installed; run `pip install 'transformers>={version}'`"
        )
