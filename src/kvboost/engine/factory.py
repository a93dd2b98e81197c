"""Puts an engine's parts together, around a model."""

from collections.abc import Collection
from functools import cache, partial
from typing import TYPE_CHECKING, Any, cast

import torch
from transformers import PreTrainedTokenizerBase

from kvboost.cache.index import Chunker
from kvboost.cache.manager import KVCacheManager
from kvboost.cache.pool import KVPool
from kvboost.cache.store.codec import Codec
from kvboost.cache.store.device_codec import DeviceCodec
from kvboost.cache.store.factory import check_tiers, open_store
from kvboost.engine.budgets import Budget, budgets_of
from kvboost.engine.client import EngineClient
from kvboost.engine.core import EngineCore
from kvboost.engine.input_processor import InputProcessor
from kvboost.engine.speculation.draft_model import (
    DraftModel,
    check_draft,
    draft_options,
    load_draft,
)
from kvboost.errors import ModelError, OptionError
from kvboost.kernels.devices import best_device
from kvboost.model import ModelRunner, check_model, fingerprint, make_runner
from kvboost.model.parallel import ShardedRunner
from kvboost.options import Options
from kvboost.text.sentences import ends_sentence, spelling

if TYPE_CHECKING:
    from kvboost.kernels.gpu import TritonKernels


def open_driver(model: Any, tokenizer: Any, options: Options, consume: bool) -> EngineClient:
    """`model` is loaded, or is the runner of ranks that have loaded it."""
    if not isinstance(model, ShardedRunner):
        check_model(model)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise ModelError(f"expected the model's tokenizer, not {type(tokenizer).__name__}")
    device = best_device(options.device or str(model.device))
    check_tiers(options)
    check_draft(tokenizer, options)
    runner, identity = _runner(model, device, options, consume)
    identity += (
        f"{runner.kernels.name} {device.type} {options.dtype} {runner.cache_spec.dtype}".encode()
    )

    if options.draft_model:
        draft = load_draft(device, options)
        budget, for_draft = budgets_of([runner, draft], options)
        parts = _parts(draft, tokenizer, draft_options(options), for_draft)
        drafter = DraftModel(*parts, runner.vocab_size)
    else:
        (budget,), drafter = budgets_of([runner], options), None
    ends = _end_tokens(model, tokenizer)
    inputs, loop = _parts(runner, tokenizer, options, budget, ends, identity, drafter)
    return EngineClient(inputs, loop, options)


def _runner(
    model: Any, device: torch.device, options: Options, consume: bool
) -> tuple[ModelRunner, bytes]:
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
    runner: ModelRunner,
    tokenizer: Any,
    options: Options,
    budget: Budget,
    ends: Collection[int] = (),
    identity: bytes = b"",
    drafter: DraftModel | None = None,
) -> tuple[InputProcessor, EngineCore]:
    pool = runner.open_pool(budget.total, budget.on_device, options.spill_dir)
    tiers = open_store(options, pool, _codec(runner, pool, options.kv_cache_bits), identity)
    chunker = Chunker(options.chunk_size, options.chunk_strategy, partial(ends_sentence, tokenizer))
    kept = KVCacheManager(pool, tiers, chunker, options, runner.needs_snapshots)
    loop = EngineCore(runner, kept, options, cache(partial(spelling, tokenizer)), ends, drafter)
    return InputProcessor(runner, tokenizer, ends, pool.slots.total), loop


def _codec(runner: ModelRunner, pool: KVPool, bits: int) -> Codec:
    if runner.kernels.name == "triton" and pool.kv.device.type == runner.device.type:
        kernels = cast("TritonKernels", runner.kernels)
        return DeviceCodec(runner.cache_spec, bits, runner.frequencies(), kernels, runner.device)
    return Codec(runner.cache_spec, bits, runner.frequencies())
