"""Shards a model's weights for one rank, by the model's tensor-parallel plan in `transformers`."""

import re
from typing import Any

from torch import Tensor, distributed, nn

from kvboost.errors import ModelError, OptionError

# Modules with these styles have unsharded inputs and outputs, so every rank can replicate them.
REPLICATED = re.compile(
    r"replicate.*|embedding_.*|.*_gather_output|.*_split_input|.*experts.*|ep_.*"
)


def check_heads(config: Any, world_size: int) -> int:
    """Return the number of KV heads, or raise `OptionError` if the ranks cannot share the heads."""
    heads = getattr(config, "num_attention_heads", 1)
    kv_heads = int(getattr(config, "num_key_value_heads", None) or heads)
    if heads % world_size or kv_heads % world_size:
        divisors = [str(n) for n in range(1, kv_heads + 1) if not kv_heads % n and not heads % n]
        raise OptionError(
            f"tensor_parallel is {world_size}, which does not divide the model's {heads} heads and "
            f"{kv_heads} KV heads; give {' or '.join(divisors)}"
        )
    return kv_heads


def shard(model: Any, rank: int, world_size: int) -> None:
    """Replace each weight with this rank's shard, in place.

    Shards are views of the mapped checkpoint, so a rank reads only its own from disk.
    """
    plan = model.tp_plan or {}
    for name, module in model.named_modules():
        style = plan.get(_plan_key(name), "replicate")
        for key, _ in list(module.named_parameters(recurse=False)):
            weight_style = plan.get(_plan_key(f"{name}.{key}"), style)
            if REPLICATED.fullmatch(weight_style) or hasattr(module, "is_transposed"):
                continue
            weight, is_linear = getattr(module, key).detach(), isinstance(module, nn.Linear)
            if weight_style not in ("colwise", "rowwise") or not (is_linear or weight.ndim == 1):
                raise ModelError(
                    f"tensor_parallel cannot shard {name}.{key}, whose plan is {weight_style}; "
                    "run this model without it"
                )
            if weight_style == "rowwise" and key == "bias":
                part = weight * (rank == 0)  # so that the all-reduce adds the bias once
            else:
                part = weight.tensor_split(world_size, -1 if weight_style == "rowwise" else 0)[rank]
            setattr(module, key, nn.Parameter(part, False))
        if style == "rowwise":
            module.register_forward_hook(_all_reduce)


def _plan_key(name: str) -> str:
    """Return a module's name as the plan spells it, with `*` for each layer number."""
    return re.sub(r"\.\d+(?=\.|$)", ".*", name)


def _all_reduce(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    distributed.all_reduce(output := output.contiguous())
    return output
