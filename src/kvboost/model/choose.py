"""Gives a model the runner that it has proved itself fit for."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch

from kvboost.errors import ModelError, OptionError
from kvboost.kernels import kernels_for
from kvboost.model.anatomy import Anatomy
from kvboost.model.listen import Unfit
from kvboost.model.pooled import PooledRunner
from kvboost.model.probe import probe
from kvboost.model.residence import plan_residence
from kvboost.model.runner import Runner
from kvboost.model.stock import StockRunner
from kvboost.model.streaming import Streamer, transport_for
from kvboost.model.support import WeightWatch
from kvboost.model.weights import Packer
from kvboost.options import Options

TIERS = "disk_cache_dir", "remote_cache", "max_host_bytes", "kv_cache_bits"
STREAMING = "weight_budget", "kv_budget", "speculation", "draft_model"


def make_runner(
    model: Any, device: torch.device, options: Options, consume: bool = False
) -> Runner:
    family, watch = model.config.model_type, None if consume else WeightWatch(model)
    anatomy, why = None, None
    try:
        anatomy = probe(model)
        why = anatomy.why_fixed
    except Unfit as unfit:
        why = str(unfit)
    problem = f"text cannot be moved in this {family} model: {why}"
    if why and options.strict:
        raise ModelError(f"{problem}. Give strict=False (--no-strict) to reuse exact prefixes only")
    runner: Runner
    if anatomy:
        runner = _pooled(model, anatomy, device, options, consume)
    else:
        _refuse(options, STREAMING, f"a {family} model, which runs on its own attention")
        runner = StockRunner(model, device, options.dtype, consume, str(why))
    if runner.takes_snapshots:
        _refuse(options, TIERS, f"a {family} model, whose snapshots stay in the pool")
    if why:
        warnings.warn(f"{problem}. Only exact prefixes are reused", stacklevel=3)
    runner.weights = watch
    # glibc keeps freed memory in proportion to the largest block that it has seen freed, up to
    # 32 MiB. Without this it returns each layer's activations to the system, a fifth of a read.
    torch.empty(31 << 20, dtype=torch.uint8)
    return runner


def _pooled(
    model: Any, anatomy: Anatomy, device: torch.device, options: Options, consume: bool
) -> Runner:
    dtype = options.dtype
    kernels = kernels_for(device, dtype)
    wanted = getattr(torch, dtype) if dtype else None
    weights = wanted or model.dtype
    keeps_own = dtype == "float32" or (not kernels.is_native and weights == torch.float16)
    packer = Packer(kernels, device, wanted, consume)
    kv = weights if keeps_own else torch.bfloat16
    # Ranks never stream, since all must cut a step alike.
    layers = anatomy.layers if options.tensor_parallel == 1 else ()
    if not (plan := plan_residence(model, layers, packer, options.weight_budget)):
        return PooledRunner(model, anatomy, packer, kv)
    try:
        probe(model, tiled=anatomy)
    except Unfit:
        raise OptionError("this model does not fit, and its layers cannot be streamed") from None
    streamer = Streamer(transport_for(device, plan.buffer, options.spill_dir))
    return PooledRunner(
        model, anatomy, packer, kv, streamer, plan.resident, options.max_step_tokens
    )


def _refuse(options: Options, names: Iterable[str], what: str) -> None:
    for name in names:
        value = getattr(options, name)
        if value != getattr(Options(), name) and value != "off":
            raise OptionError(f"{name} cannot serve {what}; leave it out")
