"""Cuts a model down to one rank's part, by the plan that `transformers` has for it."""

import re
from typing import Any

from torch import Tensor, distributed, nn

from kvboost.errors import ModelError, OptionError

# What takes and gives whole rows under the plan is simply kept whole on every rank.
WHOLE = re.compile(r"replicate.*|embedding_.*|.*_gather_output|.*_split_input|.*experts.*|ep_.*")


def check_heads(config: Any, ranks: int) -> int:
    """Returns the KV heads."""
    heads = getattr(config, "num_attention_heads", 1)
    kv_heads = int(getattr(config, "num_key_value_heads", None) or heads)
    if heads % ranks or kv_heads % ranks:
        fitting = [str(n) for n in range(1, kv_heads + 1) if not kv_heads % n and not heads % n]
        raise OptionError(
            f"tensor_parallel is {ranks}, which does not divide the model's {heads} heads and "
            f"{kv_heads} KV heads; give {' or '.join(fitting)}"
        )
    return kv_heads


def shard(model: Any, rank: int, ranks: int) -> None:
    """In place. The parts are views, so a rank reads only its own from the files."""
    plan = model.tp_plan or {}
    for name, module in model.named_modules():
        style = plan.get(_general(name), "replicate")
        for key, _ in list(module.named_parameters(recurse=False)):
            own = plan.get(_general(f"{name}.{key}"), style)
            if WHOLE.fullmatch(own) or hasattr(module, "is_transposed"):
                continue
            x, is_linear = getattr(module, key).detach(), isinstance(module, nn.Linear)
            if own not in ("colwise", "rowwise") or not (is_linear or x.ndim == 1):
                raise ModelError(f"tensor_parallel cannot split {name}.{key}, whose plan is {own}")
            if own == "rowwise" and key == "bias":
                part = x * (rank == 0)
            else:
                part = x.tensor_split(ranks, -1 if own == "rowwise" else 0)[rank]
            setattr(module, key, nn.Parameter(part, False))
        if style == "rowwise":
            module.register_forward_hook(_sum_over_ranks)


def _general(name: str) -> str:
    return re.sub(r"\.\d+(?=\.|$)", ".*", name)


def _sum_over_ranks(module: nn.Module, given: Any, out: Tensor) -> Tensor:
    distributed.all_reduce(out := out.contiguous())
    return out
