"""Chooses and builds a model's runner, from what the probe finds out about the model."""

import logging
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from kvboost.errors import ModelError, OptionError
from kvboost.kernels import kernels_for
from kvboost.model.layers.weights import Packer, QuantizedModule, source_of
from kvboost.model.offload.placement import plan_placement
from kvboost.model.offload.streaming import Streamer, transport_for
from kvboost.model.probe.attention_trace import Unsupported
from kvboost.model.probe.probe import probe
from kvboost.model.released_kv import released_kv
from kvboost.model.runner.base import ModelRunner
from kvboost.model.runner.batched import BatchedRunner
from kvboost.model.runner.fallback import FallbackRunner, fallback_dtype
from kvboost.model.spec import ModelSpec
from kvboost.model.support import WeightWatch
from kvboost.options import Options

TIER_OPTIONS = "disk_cache_dir", "remote_cache", "max_host_bytes", "kv_cache_bits"
BATCHED_OPTIONS = "weight_budget", "kv_budget", "speculation", "draft_model"
HYBRID_REASON = "it has recurrent layers, and hybrid_moved_text is off"
UNMEASURED = (
    "moved text has not been measured on a real hybrid model; check it on your prompts with "
    "`kvboost audit`"
)

log = logging.getLogger("kvboost")


def make_runner(
    model: Any, device: torch.device, options: Options, consume: bool = False
) -> ModelRunner:
    """Return a `BatchedRunner` if the model passes the probe, or else the Hugging Face fallback.

    With `consume`, the model's own weights are freed as they are converted.
    """
    family, watch = model.config.model_type, None if consume else WeightWatch(model)
    spec, reason = None, None
    try:
        spec = probe(model)
        reason = spec.cannot_move_reason
    except Unsupported as error:
        reason = str(error)
    is_hybrid = bool(spec and spec.cache.states)
    if spec and is_hybrid and not reason and not options.hybrid_moved_text:
        spec = replace(spec, cannot_move_reason=(reason := HYBRID_REASON))
    problem = f"text cannot be moved in this {family} model: {reason}"
    if reason and options.strict:
        raise ModelError(f"{problem}. Give strict=False (--no-strict) to reuse exact prefixes only")
    runner: ModelRunner
    if spec:
        if not spec.cache.is_uniform:
            subject = f"a {family} model, whose cache is not keys and values of one shape"
            _reject_options(options, ["kv_budget"], subject)
        old_dtype = fallback_dtype(model, device, options.dtype)
        runner = _batched_runner(model, spec, device, options, consume)
        runner.released_kv = released_kv(spec, runner.cache_spec.dtype, old_dtype)
    else:
        subject = f"a {family} model, which runs on the Hugging Face fallback"
        _reject_options(options, BATCHED_OPTIONS, subject)
        runner = FallbackRunner(model, device, options.dtype, consume, str(reason))
        if runner.needs_snapshots:
            _reject_options(options, TIER_OPTIONS, f"{subject} and keeps its snapshots in the pool")
    if reason:
        warnings.warn(f"{problem}. Only exact prefixes are reused", stacklevel=3)
    elif is_hybrid:
        warnings.warn(UNMEASURED, stacklevel=3)
    runner.weights = watch
    # glibc keeps freed memory in proportion to the largest block that it has seen freed, up to
    # 32 MiB. Without this allocation it returns each layer's activations to the system, which costs
    # a fifth of the prefill time.
    torch.empty(31 << 20, dtype=torch.uint8)
    return runner


def _batched_runner(
    model: Any, spec: ModelSpec, device: torch.device, options: Options, consume: bool
) -> ModelRunner:
    dtype = options.dtype
    kernels = kernels_for(device, dtype)
    requested = getattr(torch, dtype) if dtype else None
    weight_dtype = requested or model.dtype
    kv_follows_weights = dtype == "float32" or (
        not kernels.is_native and weight_dtype == torch.float16
    )
    packer = Packer(kernels, device, requested, consume)
    _warn_of_expansion(model, packer)
    kv_dtype = weight_dtype if kv_follows_weights else torch.bfloat16
    # Tensor-parallel ranks never stream layers, because all must tile a step identically.
    layers = [layer.name for layer in spec.layers if options.tensor_parallel == 1]
    runner_type = BatchedRunner
    if kernels.is_triton:
        from kvboost.model.runner.gpu import GPURunner  # which imports Triton

        runner_type = GPURunner
    if not (placement := plan_placement(model, layers, packer, options.weight_budget)):
        return runner_type(model, spec, packer, kv_dtype)
    try:
        probe(model, tiled=spec)
    except Unsupported:
        raise OptionError("this model does not fit, and its layers cannot be streamed") from None
    streamer = Streamer(transport_for(device, placement.buffer, options.spill_dir))
    return runner_type(
        model, spec, packer, kv_dtype, streamer, placement.resident, options.max_step_tokens
    )


def _warn_of_expansion(model: Any, packer: Packer) -> None:
    sources = (source_of(x) for x in model.modules() if isinstance(x, QuantizedModule))
    expanded = {id(x.stored[0]): x for x in sources if x and packer.expands(x)}  # tied ones once
    if expanded:
        log.warning(
            "PyTorch's kernels cannot multiply this model's quantized weights, so %d matrices are "
            "expanded to floats, which take %.1f MB. The C and Triton kernels keep them packed",
            len(expanded),
            sum(map(packer.size_of, expanded.values())) / 1e6,
        )


def _reject_options(options: Options, names: Iterable[str], subject: str) -> None:
    """Raise `OptionError` if any of these options is neither its default nor "off"."""
    for name in names:
        value = getattr(options, name)
        if value != getattr(Options(), name) and value != "off":
            raise OptionError(f"{name} cannot serve {subject}; leave it out")
