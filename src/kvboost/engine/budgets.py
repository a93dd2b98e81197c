"""Divides the KV budget between the model and its draft model."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kvboost.cache.memory import default_budget
from kvboost.cache.paging import min_kv_budget
from kvboost.errors import OptionError
from kvboost.kernels.spill import SpillFile
from kvboost.model import ModelRunner
from kvboost.options import Options


@dataclass(frozen=True)
class KVBudget:
    total: int  # bytes
    on_device: int | None  # None if all of it is on the device


def split_kv_budget(runners: Sequence[ModelRunner], options: Options) -> list[KVBudget]:
    """Return a budget for each runner, such that all get the same number of slots."""
    specs, total = [runner.cache_spec for runner in runners], _total_budget(runners[0], options)
    token_bytes, on_device = sum(spec.bytes_per_token for spec in specs), options.kv_budget
    least = max(
        -(-min_kv_budget(x.bytes_per_token, x.num_layers) * token_bytes // x.bytes_per_token)
        for x in specs
    )
    if on_device and on_device < least:
        raise OptionError(
            f"kv_budget is {on_device:,}, but must be at least {least} for this model"
        )
    return [
        KVBudget(
            max(1, total * spec.bytes_per_token // token_bytes),
            on_device and on_device * spec.bytes_per_token // token_bytes,
        )
        for spec in specs
    ]


def _total_budget(runner: ModelRunner, options: Options) -> int:
    """Return `max_cache_bytes` or its default. A pool on disk holds a whole context by default."""
    if options.max_cache_bytes or not options.kv_budget:
        return options.max_cache_bytes or default_budget(runner.device)
    in_host_memory = default_budget(torch.device("cpu"))
    if runner.device.type != "cpu":
        return in_host_memory
    whole_context = runner.context_length * runner.cache_spec.bytes_per_token
    return min(max(in_host_memory, whole_context), SpillFile(options.spill_dir).free_bytes // 4)
