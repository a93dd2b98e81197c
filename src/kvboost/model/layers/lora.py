"""LoRA adapters in PEFT's format, each applied only to the rows of the requests that use it."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvboost.errors import ModelError, explained
from kvboost.extras import require_extra
from kvboost.kernels import Matrix, ReferenceKernels
from kvboost.kernels.devices import indices

# Settings with which an adapter is still only `weight + scale * B @ A`. Any other must be unset.
SUPPORTED_SETTINGS = re.compile(
    r"r|lora_(alpha|dropout)|use_rslora|(rank|alpha|layers)_pattern|(target|exclude)_modules"
    r"|layers_to_transform|fan_in_fan_out|init_lora_weights|eva_config|runtime_config|revision"
    r"|(task|peft)_type|peft_version|auto_mapping|base_model_name_or_path|inference_mode"
)
# Other initializations change the base model's weights.
SUPPORTED_INITS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True, eq=False)
class Adapter:
    """A loaded LoRA adapter."""

    identity: bytes  # a hash of its layer names and scaled weights
    base: str | None  # the base model that its config names
    kernels: ReferenceKernels
    deltas: Mapping[str, tuple[Matrix, Matrix]]  # A and the scaled B, by layer name
    is_calibration: bool = False  # fused layers can apply it


AdapterRows = tuple[Adapter, Tensor | None]  # an adapter and its rows of a pass, or None for all

current_adapters: ContextVar[Sequence[AdapterRows]] = ContextVar("current_adapters", default=())


def adapter_rows_of(
    sequences: Sequence[tuple[Adapter | None, int]], device: torch.device
) -> list[AdapterRows]:
    """Return the rows that each adapter applies to, from each sequence's adapter and row count."""
    adapters = dict.fromkeys(adapter for adapter, _ in sequences)
    if len(adapters) == 1:
        return [(adapter, None) for adapter in adapters if adapter]

    def rows(adapter: Adapter) -> Tensor:
        selected = np.repeat(
            [other is adapter for other, _ in sequences], [count for _, count in sequences]
        )
        return indices(np.flatnonzero(selected), device)

    return [(adapter, rows(adapter)) for adapter in adapters if adapter]


def apply_adapters(name: str, x: Tensor, out: Tensor) -> Tensor:
    """Return `out`, the output of the linear layer `name` for `x`, plus the adapters' deltas."""
    for adapter, rows in current_adapters.get():
        if delta := adapter.deltas.get(name):
            linear, inputs = adapter.kernels.linear, x if rows is None else x[:, rows]
            change = linear(linear(inputs.float(), delta[0]), delta[1]).to(out.dtype)
            out = out + change if rows is None else out.index_add_(1, rows, change)
    return out


def load_adapter(
    path: str | os.PathLike[str],
    linears: Mapping[str, tuple[int, int]],
    kernels: ReferenceKernels,
    device: torch.device,
    token: str | bool | None,
) -> Adapter:
    """Load a PEFT LoRA adapter. `linears` gives each linear layer's (outputs, inputs)."""
    require_extra("lora", "an adapter", ModelError)
    from peft import PeftConfig, load_peft_weights
    from peft.tuners.tuners_utils import check_target_module_exists

    name = os.fspath(path)
    if Path(name).is_dir() and not Path(name, "adapter_config.json").is_file():
        raise ModelError(f"{name} is not an adapter's folder: it has no adapter_config.json")
    with explained(f"the adapter {name} does not load"):
        config = PeftConfig.from_pretrained(name, token=token)
        _check_supported(config)
        tensors = load_peft_weights(name, "cpu", token=token)
        targets = [layer for layer in linears if check_target_module_exists(config, layer)]
        scales = {layer: _scale(config, layer) for layer in targets}

    deltas, digest = {}, sha256()
    for layer, scale in scales.items():
        a, b = (tensors.pop(f"base_model.model.{layer}.lora_{x}.weight", None) for x in "AB")
        if a is None or b is None:
            raise ModelError(f"the adapter {name} is for another model: it has nothing for {layer}")
        if (
            a.ndim != 2
            or b.ndim != 2
            or (len(b), a.shape[1], len(a)) != (*linears[layer], b.shape[1])
        ):
            raise ModelError(
                f"the adapter {name} is for another model: its {layer} is made of "
                f"{tuple(b.shape)} and {tuple(a.shape)}, and this model's is {linears[layer]}"
            )
        pair = a.float().clone(), b.float() * scale  # copied, because the file may change
        if not all(np.isfinite(x.numpy()).all() for x in pair):
            raise ModelError(f"the adapter {name} has weights for {layer} that are not finite")
        digest.update(f"{layer} {len(a)}".encode() + b"".join(x.numpy().tobytes() for x in pair))
        first, second = (kernels.pack(x.to(device), None) for x in pair)
        deltas[layer] = first, second
    if tensors or not deltas:
        raise ModelError(
            f"the adapter {name} is for another model, or changes more than linear layers: this "
            f"model has no place for {min(tensors, default='any of it')}"
        )
    return Adapter(digest.digest(), config.base_model_name_or_path, kernels, deltas)


def _check_supported(config: Any) -> None:
    """Raise `ValueError` unless the adapter is plain LoRA."""
    if config.peft_type != "LORA":
        raise ValueError(f"it is {config.peft_type.value}, and only LoRA is served; merge it")
    defaults = type(config)().to_dict()
    unsupported = [
        k
        for k, v in config.to_dict().items()
        # For a model with experts, PEFT saves an empty `target_parameters` in place of null.
        if v not in (defaults.get(k), []) and not SUPPORTED_SETTINGS.fullmatch(k)
    ]
    if config.init_lora_weights not in SUPPORTED_INITS:
        unsupported.append("init_lora_weights")
    if unsupported:
        raise ValueError(f"its {unsupported[0]} is not served; merge it into the model with PEFT")


def _scale(config: Any, layer: str) -> float:
    """Return the factor by which PEFT scales one layer's delta."""
    from peft.utils.other import get_pattern_key

    def lookup(patterns: dict[str, float], default: float) -> float:
        return patterns.get(get_pattern_key(list(patterns), layer), default)

    rank = lookup(config.rank_pattern or {}, config.r)
    alpha = lookup(config.alpha_pattern or {}, config.lora_alpha)
    return alpha / (math.sqrt(rank) if config.use_rslora else rank)
