"""Puts an engine's parts together, around a model."""

from collections.abc import Collection
from functools import cache, partial
from typing import TYPE_CHECKING, Any, cast

import torch
from transformers import PreTrainedTokenizerBase

from kvboost.engine.budgets import Budget, budgets_of
from kvboost.engine.cache import Cache
from kvboost.engine.drafting import DraftModel, check_draft, draft_options, load_draft
from kvboost.engine.driver import Driver
from kvboost.engine.intake import Intake
from kvboost.engine.loop import Loop
from kvboost.errors import ModelError, OptionError
from kvboost.index import Cutter
from kvboost.kernels.devices import best_device
from kvboost.kv import Codec, Pool
from kvboost.kv.device_codec import DeviceCodec
from kvboost.model import Runner, check_model, fingerprint, make_runner
from kvboost.model.ranks import ShardedRunner
from kvboost.options import Options
from kvboost.store import check_tiers, open_store
from kvboost.text import ends_sentence, spelling

if TYPE_CHECKING:
    from kvboost.kernels.gpu import Triton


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

    if options.draft_model:
        draft = load_draft(device, options)
        budget, for_draft = budgets_of([runner, draft], options)
        parts = _parts(draft, tokenizer, draft_options(options), for_draft)
        drafter = DraftModel(*parts, runner.vocabulary)
    else:
        (budget,), drafter = budgets_of([runner], options), None
    ends = _end_tokens(model, tokenizer)
    intake, loop = _parts(runner, tokenizer, options, budget, ends, identity, drafter)
    return Driver(intake, loop, options)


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


def _end_tokens(model: Any, tokenizer: Any) -> frozenset[int]:
    ends = model.generation_config.eos_token_id
    ends = tokenizer.eos_token_id if ends is None else ends
    return frozenset(ends if isinstance(ends, list | tuple) else [ends])


def _parts(
    runner: Runner,
    tokenizer: Any,
    options: Options,
    budget: Budget,
    ends: Collection[int] = (),
    identity: bytes = b"",
    drafter: DraftModel | None = None,
) -> tuple[Intake, Loop]:
    pool = runner.open_pool(budget.total, budget.on_device, options.spill_dir)
    tiers = open_store(options, pool, _codec(runner, pool, options.kv_cache_bits), identity)
    cutter = Cutter(options.chunk_size, options.chunk_strategy, partial(ends_sentence, tokenizer))
    kept = Cache(pool, tiers, cutter, options, runner.takes_snapshots)
    loop = Loop(runner, kept, options, cache(partial(spelling, tokenizer)), ends, drafter)
    return Intake(runner, tokenizer, ends, pool.slots.total), loop


def _codec(runner: Runner, pool: Pool, bits: int) -> Codec:
    if runner.kernels.name == "triton" and pool.kv.device.type == runner.device.type:
        kernels = cast("Triton", runner.kernels)
        return DeviceCodec(runner.shape, bits, runner.frequencies(), kernels, runner.device)
    return Codec(runner.shape, bits, runner.frequencies())
