"""How many bytes of KV each of an engine's models may hold."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kvboost.errors import OptionError
from kvboost.kernels.spill import SpillFile
from kvboost.kv import default_budget, least_kv_budget
from kvboost.model import Runner
from kvboost.options import Options


@dataclass(frozen=True)
class Budget:
    total: int
    on_device: int | None  # None if that is all of it


def budgets_of(runners: Sequence[Runner], options: Options) -> list[Budget]:
    """Of the model and of any draft model, split so that each has as many slots."""
    shapes, total = [each.shape for each in runners], _total(runners[0], options)
    token, paged = sum(each.bytes for each in shapes), options.kv_budget
    least = max(-(-least_kv_budget(x.bytes, x.layers) * token // x.bytes) for x in shapes)
    if paged and paged < least:
        raise OptionError(f"kv_budget is {paged:,}, but must be at least {least} for this model")
    return [
        Budget(max(1, total * shape.bytes // token), paged and paged * shape.bytes // token)
        for shape in shapes
    ]


def _total(runner: Runner, options: Options) -> int:
    """A pool that spills to a disk is by default at least one whole context."""
    if options.max_cache_bytes or not options.kv_budget:
        return options.max_cache_bytes or default_budget(runner.device)
    usual = default_budget(torch.device("cpu"))
    if runner.device.type != "cpu":
        return usual
    context = runner.context * runner.shape.bytes
    return min(max(usual, context), SpillFile(options.spill_dir).room // 4)
