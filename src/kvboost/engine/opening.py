"""Puts an engine's parts together, around a model."""

from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from kvboost.engine.drafting import DraftModel, check_draft, load_draft
from kvboost.engine.driver import Driver
from kvboost.errors import ModelError, OptionError
from kvboost.kernels.spill import SpillFile
from kvboost.kv import default_budget, least_kv_budget
from kvboost.model import Runner, best_device, check_model, fingerprint, make_runner
from kvboost.model.ranks import ShardedRunner
from kvboost.options import Options
from kvboost.store import check_tiers


def open_driver(model: Any, tokenizer: Any, options: Options, consume: bool) -> Driver:
    """`model` is loaded, or is the runner of ranks that have loaded it."""
    if not isinstance(model, ShardedRunner):
        check_model(model)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise ModelError(f"expected the model's tokenizer, not {type(tokenizer).__name__}")
    device = best_device(options.device or str(model.device))
    check_tiers(options)
    check_draft(tokenizer, options)
    runner, identity = _runner(model, device, options, consume)
    identity += f"{runner.kernels.name} {device.type} {options.dtype} {runner.shape.dtype}".encode()

    ends = model.generation_config.eos_token_id
    ends = tokenizer.eos_token_id if ends is None else ends
    ends = ends if isinstance(ends, list | tuple) else [ends]
    runners = [runner, *([load_draft(device, options)] if options.draft_model else [])]
    own, *others = _shares(runners, options)
    drafter = DraftModel(runners[1], tokenizer, others[0], runner.vocabulary) if others else None
    return Driver(runner, tokenizer, ends, own, identity, drafter)


def _shares(runners: list[Runner], options: Options) -> list[Options]:
    """The budgets of KV, split so that each runner's pool has as many slots."""
    shapes, budget = [each.shape for each in runners], _cache_budget(runners[0], options)
    token, paged = sum(each.bytes for each in shapes), options.kv_budget
    least = max(-(-least_kv_budget(x.bytes, x.layers) * token // x.bytes) for x in shapes)
    if paged and paged < least:
        raise OptionError(f"kv_budget is {paged:,}, but must be at least {least} for this model")
    return [
        replace(
            options,
            max_cache_bytes=max(1, budget * x.bytes // token),
            kv_budget=paged and paged * x.bytes // token,
        )
        for x in shapes
    ]


def _runner(
    model: Any, device: torch.device, options: Options, consume: bool
) -> tuple[Runner, bytes]:
    """And what stands for its weights, if KV may outlive it."""
    if isinstance(model, ShardedRunner):
        return model, model.fingerprint + b"%d ranks " % options.tensor_parallel
    if options.tensor_parallel > 1:
        raise OptionError("with tensor_parallel each rank loads its own part; use from_pretrained")
    outlives = options.disk_cache_dir or options.remote_cache
    weights = fingerprint(model, lets_go=bool(options.weight_budget)) if outlives else b""
    return make_runner(model, device, options, consume), weights


def _cache_budget(runner: Runner, options: Options) -> int:
    """A pool that spills to a disk is by default at least one whole context."""
    if options.max_cache_bytes or not options.kv_budget:
        return options.max_cache_bytes or default_budget(runner.device)
    usual = default_budget(torch.device("cpu"))
    if runner.device.type != "cpu":
        return usual
    return min(
        max(usual, runner.context * runner.shape.bytes), SpillFile(options.spill_dir).room // 4
    )
