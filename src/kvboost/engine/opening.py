"""Puts an engine's parts together, around a model."""

from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from kvboost.engine.drafting import DraftModel, check_draft
from kvboost.engine.driver import Driver, cache_budget
from kvboost.errors import ModelError, OptionError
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
    drafter = None
    if options.draft_model:
        drafter = DraftModel(runner, options, budget := cache_budget(runner, options))
        paged = options.kv_budget and int((1 - drafter.share) * options.kv_budget)
        options = replace(
            options, max_cache_bytes=round((1 - drafter.share) * budget), kv_budget=paged
        )
    return Driver(runner, tokenizer, ends, options, identity, drafter)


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
