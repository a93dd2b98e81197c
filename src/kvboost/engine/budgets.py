"""How many bytes of KV each of an engine's models may hold."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kvboost.cache.memory import default_budget
from kvboost.cache.paging import least_kv_budget
from kvboost.errors import OptionError
from kvboost.kernels.spill import SpillFile
from kvboost.model import ModelRunner
from kvboost.options import Options


@dataclass(frozen=True)
class Budget:
    total: int
    on_device: int | None  # None if that is all of it


def budgets_of(runners: Sequence[ModelRunner], options: Options) -> list[Budget]:
    """Of the model and of any draft model, split so that each has as many slots."""
    shapes, total = [each.cache_spec for each in runners], _total(runners[0], options)
    token, paged = sum(each.bytes_per_token for each in shapes), options.kv_budget
    least = max(
        -(-least_kv_budget(x.bytes_per_token, x.num_layers) * token // x.bytes_per_token)
        for x in shapes
    )
    if paged and paged < least:
        raise OptionError(f"kv_budget is {paged:,}, but must be at least {least} for this model")
    return [
        Budget(
            max(1, total * shape.bytes_per_token // token),
            paged and paged * shape.bytes_per_token // token,
        )
        for shape in shapes
    ]


def _total(runner: ModelRunner, options: Options) -> int:
    """A pool that spills to a disk is by default at least one whole context."""
    if options.max_cache_bytes or not options.kv_budget:
        return options.max_cache_bytes or default_budget(runner.device)
    usual = default_budget(torch.device("cpu"))
    if runner.device.type != "cpu":
        return usual
    context = runner.context_length * runner.cache_spec.bytes_per_token
    return min(max(usual, context), SpillFile(options.spill_dir).room // 4)
