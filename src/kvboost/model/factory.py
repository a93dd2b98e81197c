"""Gives a model the runner that it has proved itself fit for."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch

from kvboost.errors import ModelError, OptionError
from kvboost.kernels import kernels_for
from kvboost.model.layers.weights import Packer
from kvboost.model.offload.placement import plan_residence
from kvboost.model.offload.streaming import Streamer, transport_for
from kvboost.model.probe.attention_trace import Unsupported
from kvboost.model.probe.probe import probe
from kvboost.model.runner.base import ModelRunner
from kvboost.model.runner.batched import BatchedRunner
from kvboost.model.runner.fallback import FallbackRunner
from kvboost.model.spec import ModelSpec
from kvboost.model.support import WeightWatch
from kvboost.options import Options

TIERS = "disk_cache_dir", "remote_cache", "max_host_bytes", "kv_cache_bits"
STREAMING = "weight_budget", "kv_budget", "speculation", "draft_model"


def make_runner(
    model: Any, device: torch.device, options: Options, consume: bool = False
) -> ModelRunner:
    family, watch = model.config.model_type, None if consume else WeightWatch(model)
    spec, why = None, None
    try:
        spec = probe(model)
        why = spec.cannot_move_reason
    except Unsupported as unfit:
        why = str(unfit)
    problem = f"text cannot be moved in this {family} model: {why}"
    if why and options.strict:
        raise ModelError(f"{problem}. Give strict=False (--no-strict) to reuse exact prefixes only")
    runner: ModelRunner
    if spec:
        runner = _pooled(model, spec, device, options, consume)
    else:
        _refuse(options, STREAMING, f"a {family} model, which runs on its own attention")
        runner = FallbackRunner(model, device, options.dtype, consume, str(why))
    if runner.needs_snapshots:
        _refuse(options, TIERS, f"a {family} model, whose snapshots stay in the pool")
    if why:
        warnings.warn(f"{problem}. Only exact prefixes are reused", stacklevel=3)
    runner.weights = watch
    # glibc keeps freed memory in proportion to the largest block that it has seen freed, up to
    # 32 MiB. Without this it returns each layer's activations to the system, a fifth of a read.
    torch.empty(31 << 20, dtype=torch.uint8)
    return runner


def _pooled(
    model: Any, spec: ModelSpec, device: torch.device, options: Options, consume: bool
) -> ModelRunner:
    dtype = options.dtype
    kernels = kernels_for(device, dtype)
    wanted = getattr(torch, dtype) if dtype else None
    weights = wanted or model.dtype
    keeps_own = dtype == "float32" or (not kernels.is_native and weights == torch.float16)
    packer = Packer(kernels, device, wanted, consume)
    kv = weights if keeps_own else torch.bfloat16
    # Ranks never stream, since all must cut a step alike.
    layers = spec.layers if options.tensor_parallel == 1 else ()
    if not (plan := plan_residence(model, layers, packer, options.weight_budget)):
        return BatchedRunner(model, spec, packer, kv)
    try:
        probe(model, tiled=spec)
    except Unsupported:
        raise OptionError("this model does not fit, and its layers cannot be streamed") from None
    streamer = Streamer(transport_for(device, plan.buffer, options.spill_dir))
    return BatchedRunner(model, spec, packer, kv, streamer, plan.resident, options.max_step_tokens)


def _refuse(options: Options, names: Iterable[str], what: str) -> None:
    for name in names:
        value = getattr(options, name)
        if value != getattr(Options(), name) and value != "off":
            raise OptionError(f"{name} cannot serve {what}; leave it out")
