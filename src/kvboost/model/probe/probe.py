"""Verifies that a model can run on the batched runner, and that its KV can be moved.

The probe runs the model's own modules in float32 with dummy weights. It is therefore fast for a
model of any size, and rounding cannot hide a wrong mask or position.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from logging import ERROR
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.utils import logging

from kvboost.cache.pool import KVPool
from kvboost.cache.spec import AttentionSpec, KVCacheSpec
from kvboost.kernels import Segment
from kvboost.model.compat import CACHE_NAME
from kvboost.model.layers.attention import AttentionLayerSpec
from kvboost.model.layers.replacements import patched_copy
from kvboost.model.layers.rope import BatchedRotary
from kvboost.model.probe.attention_trace import (
    TRACING,
    AttentionCall,
    AttentionTrace,
    Unsupported,
    trace_attention,
)
from kvboost.model.probe.dummy_weights import CPU, DummyWeights
from kvboost.model.probe.module_trace import ModuleTrace
from kvboost.model.probe.rope_layout import RopeLayout, TracePair, find_rope_layouts
from kvboost.model.runner.batched import BatchedRunner
from kvboost.model.runner.fallback_cache import recurrent_tensors
from kvboost.model.spec import ModelSpec
from kvboost.model.support import context_length_of
from kvboost.rope import RopeScaling
from kvboost.step import Rows, StateRows

ROWS, SHIFT, FAR = 9, 300, 10_000
TOLERANCE = 1e-3  # relative to the largest logit


@torch.inference_mode()
def probe(model: Any, tiled: ModelSpec | None = None) -> ModelSpec:
    """Return the model's spec, or raise `Unsupported`.

    Given an earlier result as `tiled`, it verifies instead that the layers can run in tiles.
    """
    try:
        with torch.autocast("cpu", enabled=False), _without_warnings():
            spec = tiled or _trace_spec(model)
            _verify(model, spec, 3 if tiled else 0)
    except Unsupported:
        raise
    except Exception as error:  # the model's own code, which may raise anything
        raise Unsupported("its layers do not run on a packed batch") from error
    for rotary in spec.rotaries.values():
        rotary.clear_tables()
    return spec


def _trace_spec(model: Any) -> ModelSpec:
    """Build the spec from traces of a patched copy with dummy weights."""
    config = model.config.get_text_config(decoder=True)
    scaling = RopeScaling.of(config)
    context = int(context_length_of(config) * scaling.factor)
    modules = model.named_modules()
    rotaries = {
        name: BatchedRotary(module, min(scaling.threshold, context))
        for name, module in modules
        if BatchedRotary.supports(module)
    }
    if scaling != RopeScaling() and not rotaries:
        raise Unsupported("its RoPE scaling is not recognized")
    patched = patched_copy(model, TRACING, DummyWeights(), rotaries)[0]
    num_embeddings = model.get_input_embeddings().num_embeddings
    tokens = _random_tokens(num_embeddings)[0]
    shift = min(SHIFT, min(context, scaling.threshold) - ROWS)

    with ModuleTrace(patched, ROWS) as module_trace:
        trace = trace_attention(patched, tokens, 0, trace=module_trace.attention)
    if not trace.calls:
        raise Unsupported("it does not use the attention interface of `transformers`")
    owners = [number for number, call in enumerate(trace.calls) if call.shares_with is None]
    cache = KVCacheSpec(tuple(_cache_spec(trace.calls, n) for n in owners), tuple(trace.states))

    def pair(length: int, isolates_layers: bool = False) -> TracePair:
        near = trace_attention(patched, tokens, 0, length) if length else trace
        given = AttentionTrace(outputs=near.outputs if isolates_layers else [])
        far = trace_attention(patched, tokens, shift, length, given)
        buffers = {name: module.frequencies(length) for name, module in rotaries.items()}
        return TracePair(
            [near.calls[n] for n in owners], [far.calls[n] for n in owners], shift, buffers
        )

    rope_lengths, found = sorted({0, scaling.rope_length(context, context)}), None
    if rotaries:
        groups = [group.layers for group in cache.groups]
        found = find_rope_layouts([pair(length) for length in rope_lengths], groups)
        if not found:
            # A norm after RoPE makes attention depend a little on absolute positions, and with it
            # the KV of later layers. So each layer is given the same input at both positions.
            isolated = find_rope_layouts([pair(length, True) for length in rope_lengths], groups)
            found = isolated if any(x.key_scale is not None for x in isolated or ()) else None
    rope_layouts, attention_layers = found or [RopeLayout()] * len(owners), []
    for number, call in enumerate(trace.calls):
        kv_layer = owners.index(number if call.shares_with is None else call.shares_with)
        (_, order, key_scale), owns_kv = rope_layouts[kv_layer], call.shares_with is None
        attention_layers.append(
            AttentionLayerSpec(
                call.params, kv_layer, owns_kv, call.values.shape[-1], order, key_scale
            )
        )
    rotates = rotaries or getattr(config, "rotary_dim", None)
    cannot_move_reason = (
        "its RoPE layout is not recognized" if rotates else "its positions are not rotary"
    )
    layers = module_trace.layers()
    return ModelSpec(
        attention_layers=attention_layers,
        cache=cache,
        vocab_size=min(num_embeddings, trace.logits.shape[-1]),
        context_length=context,
        scaling=scaling,
        rotaries=rotaries,
        rope_sources=[layout.source for layout in rope_layouts],
        cannot_move_reason=None if found else cannot_move_reason,
        layers=layers,
        towers=frozenset(module_trace.towers()),
        all_row_linears=frozenset(module_trace.all_row_linears(layers)),
    )


def _cache_spec(calls: Sequence[AttentionCall], owner: int) -> AttentionSpec:
    """Describe a layer's KV. Its window is the longest of all the layers that read it."""
    call = calls[owner]
    kv_heads, _, head_dim = call.keys.shape
    windows = [x.params.window or 0 for x in calls if x is call or x.shares_with == owner]
    window = max(windows) if all(windows) else None
    return AttentionSpec(kv_heads, head_dim, torch.float32, window, call.is_latent)


def _verify(model: Any, spec: ModelSpec, tile: int) -> None:
    """Check that the batched runner gives the logits of the model's own eager attention.

    Two sequences, one of them far into the context, are prefilled in chunks and in shared batches.
    """
    sequences, end = _random_tokens(spec.vocab_size), min(FAR, spec.context_length)
    rotaries = {name: BatchedRotary(model.get_submodule(name), 0).module for name in spec.rotaries}
    reference = patched_copy(model, "eager", DummyWeights(), rotaries, unused=spec.towers)[0]
    far = {
        "position_ids": torch.arange(end - ROWS, end)[None],
        CACHE_NAME: _OffsetCache(end - ROWS, reference.config if spec.cache.states else None),
    }
    expected = [
        reference(input_ids=sequences[0], use_cache=False),
        reference(input_ids=sequences[1], **far),
    ]
    past = getattr(reference(input_ids=sequences[0, :, :-1], use_cache=True), CACHE_NAME)
    # State that is missed may be too faint to show in the logits.
    if spec.cache.states and len(recurrent_tensors(past)) != len(spec.cache.states):
        raise Unsupported("it has recurrent state of a kind that the kernels do not compute")
    # Some hybrids cannot count positions from their cache.
    position = {"position_ids": torch.tensor([[ROWS - 1]])} if spec.cache.states else {}
    decoded = reference(input_ids=sequences[0, :, -1:], **{CACHE_NAME: past}, **position)
    if not _close(decoded.logits[0, -1], expected[0].logits[0, -1]):
        raise Unsupported("its decode and prefill give different logits")

    runner = BatchedRunner(model, spec, DummyWeights(), torch.float32, tile=tile)
    budget = 2 * (ROWS * spec.cache.bytes_per_token + spec.cache.bytes_per_state)
    pool = KVPool(runner.cache_spec, budget, CPU, num_states=2)

    def rows(sequence: int, start: int, stop: int, logit_rows: int) -> Rows:
        index, rope_length = np.arange(start, stop), sequence * spec.scaling.rope_length(end, end)
        state = StateRows(sequence if start else -1, np.where(index == stop - 1, sequence, -1))
        segment = Segment(sequence + 2 * np.arange(ROWS), index, state=state)
        first = sequence * (end - ROWS)
        return Rows(
            sequences[sequence, 0, index].numpy(),
            first + index,
            segment,
            logit_rows,
            rope_length=rope_length,
        )

    runner.compute([rows(1, 0, 2, 0), rows(0, 0, 5, 0)], pool)
    actual = runner.compute([rows(0, 5, ROWS, 4), rows(1, 2, ROWS, 4)], pool)
    for output, full in zip(actual, expected, strict=True):
        logits = full.logits[0, -4:, : spec.vocab_size]
        if output.logits is None or not _close(output.logits, logits):
            raise Unsupported("its logits change with batching or chunked prefill")


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Keep `transformers` from warning of its slow paths, which only the probe takes."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity(max(verbosity, ERROR))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).abs().max() < TOLERANCE * expected.abs().max())


def _random_tokens(vocab_size: int) -> Tensor:  # [2, 1, ROWS]
    """Return two sequences from the middle of the vocabulary, away from the special tokens."""
    generator, third = torch.Generator().manual_seed(0), vocab_size // 3
    return torch.randint(third, 2 * third + 1, (2, 1, ROWS), generator=generator, device=CPU)


class _OffsetCache(DynamicCache):
    """An empty cache that reports a long past, to expose models that take positions from it."""

    def __init__(self, length: int, config: Any) -> None:
        super().__init__(config=config)
        self._length = length

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0
