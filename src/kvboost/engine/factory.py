"""Builds an engine around a loaded model."""

from collections.abc import Callable, Collection
from functools import cache, partial
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from kvboost.cache.index import Chunker
from kvboost.cache.manager import KVCacheManager
from kvboost.cache.pool import KVPool
from kvboost.cache.store.codec import Codec
from kvboost.cache.store.factory import Identity, check_tiers, open_tiers
from kvboost.engine.budgets import KVBudget, split_kv_budget
from kvboost.engine.client import EngineClient
from kvboost.engine.core import EngineCore
from kvboost.engine.input_processor import InputProcessor
from kvboost.engine.scheduler import Scheduler, SchedulerConfig
from kvboost.engine.speculation.draft_model import (
    DraftModel,
    check_draft_tokenizer,
    draft_options,
    load_draft_runner,
)
from kvboost.engine.speculation.speculator import Speculator
from kvboost.errors import ModelError, OptionError
from kvboost.kernels import ReferenceKernels
from kvboost.kernels.devices import best_device
from kvboost.model import ModelIdentity, ModelRunner, check_model, make_runner
from kvboost.model.layers.calibration import as_adapter, read_calibration
from kvboost.model.parallel import ShardedRunner
from kvboost.option_fields import DefaultInt
from kvboost.options import Options, Speculation
from kvboost.text.sentences import ends_sentence, token_text


def build_client(model: Any, tokenizer: Any, options: Options, consume: bool) -> EngineClient:
    """Build an engine for a `transformers` model, or for a `ShardedRunner` that has loaded one."""
    if not isinstance(model, ShardedRunner):
        check_model(model)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise ModelError(f"expected the model's tokenizer, not {type(tokenizer).__name__}")
    device = best_device(options.device or str(model.device))
    check_tiers(options)
    check_draft_tokenizer(tokenizer, options)
    runner, identity = _build_runner(model, device, options, consume)

    if options.draft_model:
        draft = load_draft_runner(device, options)
        budget, draft_budget = split_kv_budget([runner, draft], options)
        draft_engine = build_core(draft, tokenizer, draft_options(options), draft_budget)
        draft_model = DraftModel(*draft_engine, runner.vocab_size)
    else:
        (budget,), draft_model = split_kv_budget([runner], options), None
    end_tokens = _end_tokens(model, tokenizer)
    inputs, core = build_core(runner, tokenizer, options, budget, end_tokens, identity, draft_model)
    return EngineClient(inputs, core, options)


def _build_runner(
    model: Any, device: torch.device, options: Options, consume: bool
) -> tuple[ModelRunner, Identity]:
    """Return the runner, and the identity of its KV if that will outlive the process."""
    if isinstance(model, ShardedRunner):
        weights = model.fingerprint + b"%d ranks " % options.tensor_parallel
        return model, _identity(model, options, weights, False, lambda compute: weights)
    if options.tensor_parallel > 1:
        raise OptionError("with tensor_parallel each rank loads its own part; use from_pretrained")
    if not (options.disk_cache_dir or options.remote_cache or options.calibration):
        return make_runner(model, device, options, consume), Identity()
    known = ModelIdentity(model, options)
    corrections = options.calibration and read_calibration(options.calibration, known.weights)
    runner = make_runner(model, device, options, consume)
    if corrections:
        runner.calibration = as_adapter(corrections, runner.query_layers, runner.kernels, device)
    return runner, _identity(
        runner, options, known.weights, known.is_quantized, known.released_weights
    )


def _identity(
    runner: ModelRunner,
    options: Options,
    weights: bytes,
    is_quantized: bool,
    released_weights: Callable[[bool], bytes | None],
) -> Identity:
    """Name the model and its arithmetic. Stored KV is keyed by these bytes, so they must stay."""
    kernels, spec = runner.kernels, runner.cache_spec

    def name(
        weights: bytes, arithmetic: str, kv_dtype: object, device: str = runner.device.type
    ) -> bytes:
        return weights + f"{arithmetic} {device} {options.dtype} {kv_dtype}".encode()

    # The KV of a model whose layout has changed gets a name that no release has used.
    old_kv = runner.released_kv
    suffix = " quantized" * is_quantized + " by layer" * bool(old_kv or spec.states)
    own = name(weights, kernels.arithmetic + suffix, spec.dtype)

    def released(compute: bool) -> dict[bytes, torch.dtype] | None:
        if spec.states:  # no release stored the KV of a hybrid
            return {}
        if (old := released_weights(compute)) is None:
            return None
        old_kernels = ReferenceKernels() if old_kv and old_kv.was_fallback else kernels
        dtypes = {old_dtype := old_kv.layout.spec.dtype if old_kv else spec.dtype}
        if old != weights and old_dtype.itemsize == 2 and not old_kernels.is_native:
            # On these kernels, weights that were expanded to float16 had KV in float16.
            dtypes |= {torch.float16, torch.bfloat16}
        names = {name(old, old_kernels.legacy_arithmetic, x): x for x in dtypes if old}
        if old and kernels.is_native and torch.backends.mps.is_available():
            # That release ran on MPS by default, with KV in the dtype of the weights.
            kv_dtypes = torch.float16, torch.bfloat16
            names |= {name(old, ReferenceKernels.name, x, "mps"): x for x in kv_dtypes}
        return {key: dtype for key, dtype in names.items() if key != own}

    return Identity(own, released, old_kv.layout if old_kv else None)


def _end_tokens(model: Any, tokenizer: Any) -> frozenset[int]:
    ends = model.generation_config.eos_token_id
    ends = tokenizer.eos_token_id if ends is None else ends
    return frozenset(ends if isinstance(ends, list | tuple) else [ends]) - {None}


def build_core(
    runner: ModelRunner,
    tokenizer: Any,
    options: Options,
    budget: KVBudget,
    end_tokens: Collection[int] = (),
    identity: Identity | None = None,
    draft_model: DraftModel | None = None,
) -> tuple[InputProcessor, EngineCore]:
    """Build the pool, the cache and the step loop around a runner.

    With no `identity` there are no tiers. A draft model has none, because the host tier that CUDA
    gets by default would be outside `max_host_bytes`.
    """
    pool = runner.open_pool(budget.total, budget.on_device, options.spill_dir)
    runner.warm_up(pool, options.cuda_graphs)
    tiers = None
    if identity:
        codec = _codec(runner, pool, options.kv_cache_bits)
        tiers = partial(open_tiers, options, pool.device, codec, identity)
    manager = KVCacheManager(
        pool,
        Chunker(options.chunk_size, options.chunk_strategy, partial(ends_sentence, tokenizer)),
        options,
        runner.needs_snapshots,
        tiers,
    )
    one_step, costs = runner.prefills_in_one_step, runner.device_costs
    step_tokens = options.max_step_tokens
    if costs and isinstance(step_tokens, DefaultInt):
        step_tokens = costs.step_tokens
    inputs = InputProcessor(runner, tokenizer, end_tokens, pool, options)
    config = SchedulerConfig(
        options,
        token_budget=max(step_tokens, runner.context_length if one_step else 0),
        corrects_drift=not one_step,
        pass_cost_in_rows=costs.pass_cost_in_rows if costs else 0,
        token_text=cache(partial(token_text, tokenizer)),
        eos_token_ids=end_tokens,
        new_heal=inputs.for_request if options.heal else None,
    )
    uses_ngrams = options.speculation in (Speculation.AUTO, Speculation.LOOKUP)
    speculator = Speculator(manager, uses_ngrams and runner.batches_sequences, draft_model)
    core = EngineCore(Scheduler(config, manager, speculator), runner, pool)
    return inputs, core


def _codec(runner: ModelRunner, pool: KVPool, bits: int) -> Codec:
    is_on_device = runner.kernels.is_triton and pool.device.type == runner.device.type
    if is_on_device and runner.cache_spec.is_uniform:
        from kvboost.cache.store.device_codec import DeviceCodec  # which imports Triton

        return DeviceCodec(runner.cache_spec, bits, runner.frequencies(), runner.device)
    return Codec(runner.cache_spec, bits, runner.frequencies())
