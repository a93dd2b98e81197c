"""The Hugging Face fallback, which runs one sequence at a time on the model's own attention.

One slot holds a token's keys and values from all layers. Other state, such as that of recurrent or
convolution layers, cannot be cut at a token, so it is cached as snapshots.
"""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from kvboost.arrays import Ints
from kvboost.cache.pool import KVPool
from kvboost.cache.spec import KVCacheSpec
from kvboost.errors import ModelError
from kvboost.kernels import ReferenceKernels, free_weight
from kvboost.kernels.devices import indices
from kvboost.model.compat import cache_name_of
from kvboost.model.layers.attention import set_context
from kvboost.model.layers.lora import adapter_rows_of, apply_adapters, current_adapters
from kvboost.model.layers.patched_copy import ModelPatcher
from kvboost.model.layers.weights import is_embedding, source_of
from kvboost.model.runner.base import ModelRunner
from kvboost.model.runner.fallback_cache import as_bytes, by_token, kv_layers, outline_of
from kvboost.model.support import context_length_of
from kvboost.rope import RopeScaling
from kvboost.step import Rows, RowsOutput, Segment, Snapshot

MIN_SLOT_WIDTH = 64  # channels, so that a model with no KV still has slots to hold snapshots
CUTS = (0, 5, 6, 12)  # the positions at which the check at load cuts its text
TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 8e-2}


@dataclass(eq=False)
class FallbackState:
    """A running sequence's `transformers` cache, which the model updates in place."""

    cache: Any
    length: int  # -1 during a forward pass, and after one that failed
    device: torch.device

    def snapshot(self) -> Snapshot:
        outline, others = outline_of(self.cache, self.length)
        return Snapshot(outline, as_bytes(others, self.device))


@dataclass(frozen=True)
class ResumeMethod:
    """How a model can continue from a restored cache."""

    full_windows: bool = False  # sliding-window layers keep all their KV, and rely on the mask
    snapshots: bool = False
    one_token_at_a_time: bool = False
    explicit_positions: bool = False


class FallbackRunner(ModelRunner):
    """Serves models that fail the probe, with exact prefix caching only."""

    batches_sequences = False

    def __init__(
        self,
        model: Any,
        device: torch.device,
        dtype: str | None,
        consume: bool,
        cannot_move_reason: str,
    ) -> None:
        self.config = model.config.get_text_config(decoder=True)
        self.device, self.kernels = device, ReferenceKernels()
        self.cannot_move_reason = cannot_move_reason
        self.context_length = min(
            context_length_of(self.config), RopeScaling.of(self.config).threshold
        )
        self.vocab_size = model.get_input_embeddings().num_embeddings
        self._keeps_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._cache_name = cache_name_of(model)
        self._dtype = fallback_dtype(model, device, dtype)
        is_float32 = dtype == "float32" or (not dtype and device.type == "cpu")
        self.linears = linears = {}

        def add_lora(name: str, module: Any, patched: Any) -> None:
            if (source := source_of(module)) and not is_embedding(module):
                linears[name] = source.shape
                patched.forward = partial(_with_adapters, name, copy.copy(patched).forward)

        def place(x: Tensor) -> Tensor:
            converts = x.is_floating_point() and (self._dtype != model_dtype or is_float32)
            placed = x.to(device, self._dtype if converts else x.dtype)
            if consume and placed.data_ptr() != x.data_ptr():
                free_weight(x)
            return placed

        model_dtype = model.dtype
        self._model = ModelPatcher(None, add_lora, place).copy_of(model)
        self._choose_resume_method(type(model).__module__.startswith("transformers."))

    def compute(self, batch: Sequence[Rows], pool: KVPool) -> list[RowsOutput]:
        return [self._compute_one(rows, pool) for rows in batch]

    def _compute_one(self, rows: Rows, pool: KVPool) -> RowsOutput:
        start, count = int(rows.positions[0]), len(rows.tokens)
        state = rows.state or self._restore(pool, rows.segment.table[:start], rows.snapshot)
        if not isinstance(state, FallbackState) or state.length != start:
            raise ModelError("the model failed in the middle of this text, and its state is lost")
        state.length = -1
        logits: list[Tensor] = []
        parts = count if start and self._method.one_token_at_a_time else 1
        with set_context(current_adapters, adapter_rows_of([(rows.adapter, count)], self.device)):
            for number, tokens in enumerate(np.split(rows.tokens, parts)):
                part, state.cache = self._forward(
                    tokens, state.cache, rows.logit_rows, start + number
                )
                logits.append(part)
        state.length = start + count
        self._copy_kv_to_pool(state, start, pool, rows.segment.table[rows.segment.index])
        wanted = torch.cat(logits)[-rows.logit_rows :].cpu() if rows.logit_rows else None
        return RowsOutput(wanted, state=state)

    def _restore(self, pool: KVPool, prefix: Ints, snapshot: Snapshot | None) -> FallbackState:
        """Rebuild a `transformers` cache from the slots of a cached prefix."""
        if not len(prefix):
            return FallbackState(None, 0, self.device)
        snapshot = snapshot or Snapshot(self._outline, torch.empty(0, dtype=torch.uint8))
        keys, values = pool.kv[0, :, 0, indices(prefix, self.device)]
        cache = snapshot.structure.filled(keys, values, snapshot.data)
        return FallbackState(cache, len(prefix), self.device)

    def _copy_kv_to_pool(self, state: FallbackState, start: int, pool: KVPool, slots: Ints) -> None:
        layers = kv_layers(state.cache, state.length)
        if len(layers) != len(self._outline.keys):
            raise ModelError("the model's cache has changed its structure, so it cannot be stored")
        targets = indices(slots, self.device)
        pool.kv[0, :, 0, targets] = 0
        for half, name in enumerate(("keys", "values") if layers else ()):
            flat = by_token([getattr(layer, name) for layer in layers], start)
            pool.kv[0, half, 0, targets, : flat.shape[1]] = flat.to(pool.kv.dtype)

    def _forward(
        self, tokens: Ints, cache: Any, logit_rows: int, start: int = 0
    ) -> tuple[Tensor, Any]:
        """Call the model, and return its logits and its updated cache."""
        if cache is None and self._method.full_windows:
            cache = DynamicCache(config=self.config)
            cache.layers = [
                DynamicLayer() if type(layer) is DynamicSlidingWindowLayer else layer
                for layer in cache.layers
            ]
        inputs: dict[str, Any] = {} if cache is None else {self._cache_name: cache}
        if self._keeps_logits:
            inputs["logits_to_keep"] = max(1, logit_rows)
        if self._method.explicit_positions:
            inputs["position_ids"] = indices(start + np.arange(len(tokens)), self.device)[None]
        output = self._model(input_ids=indices(tokens, self.device)[None], use_cache=True, **inputs)
        return output.logits[0, :, : self.vocab_size].float(), output.get(self._cache_name)

    @torch.inference_mode()
    def _choose_resume_method(self, is_built_in: bool) -> None:
        """Adopt the cheapest method with which a chunked prefill gives a full prefill's logits."""
        texts = np.random.default_rng(0).integers(
            self.vocab_size // 3, 2 * self.vocab_size // 3 + 1, (2, CUTS[-1])
        )
        pad: Any = getattr(self.config, "pad_token_id", None)
        if pad in range(self.vocab_size):  # some models skip this token when they count positions
            texts[0, 2] = pad
        self._method = ResumeMethod()
        try:
            expected, cache = self._forward(texts[0], None, CUTS[-1])
        except Exception as error:  # the model's own code may raise anything
            raise ModelError(f"the model does not run on text alone: {error}") from error
        if cache is None:
            raise ModelError("the model keeps no cache, so nothing of a prompt can be reused")
        self.vocab_size = expected.shape[1]
        slides = is_built_in and type(cache) is DynamicCache and any(cache.is_sliding)
        methods = (
            ResumeMethod(full_windows=slides),
            ResumeMethod(snapshots=True),
            ResumeMethod(snapshots=True, one_token_at_a_time=True),
        )
        bound, cause = TOLERANCES[self._dtype] * (expected - expected.mean()).abs().max(), None
        for method in (replace(x, explicit_positions=y) for x in methods for y in (False, True)):
            self._method, self.needs_snapshots = method, method.snapshots
            try:
                self._measure_cache(texts[1])
                if (self._prefill_in_chunks(texts) - expected).abs().max() < bound:
                    return
            except Exception as error:
                cause = error
        raise ModelError(
            "the model's chunked prefill differs from its full prefill, as with bidirectional "
            "attention, so nothing of a prompt can be reused"
        ) from cause

    def _measure_cache(self, text: Ints) -> None:
        """Learn the structure of the model's cache, and the size of a slot."""
        length = CUTS[-1] + 1
        cache = self._forward(np.resize(text, length), None, 1)[1]
        self._outline, others = outline_of(cache, length)
        if others and not self.needs_snapshots:
            raise ModelError("the model has state other than KV")
        halves = self._outline.keys, self._outline.values
        width = max(sum(tensor.shape[1] * tensor.shape[3] for tensor in half) for half in halves)
        width = max(MIN_SLOT_WIDTH, width + width % 2)
        self.cache_spec = KVCacheSpec.uniform(1, 1, width, self._dtype)

    def _prefill_in_chunks(self, texts: Ints) -> Tensor:  # [2, tokens]
        """Return the first text's logits, restoring its state from a pool before every chunk.

        The second text runs in between, which exposes a model that keeps state in its modules.
        """
        pool = KVPool(self.cache_spec, texts.size * self.cache_spec.bytes_per_token, self.device)
        tables = np.arange(texts.size).reshape(texts.shape)
        logits, snapshot, other_state = [], None, None
        for start, end in pairwise(CUTS):
            index = np.arange(start, end)
            first, second = (
                Rows(text[index], index, Segment(table, index), len(index))
                for text, table in zip(texts, tables, strict=True)
            )
            batch = replace(first, snapshot=snapshot), replace(second, state=other_state)
            output, other = self.compute(batch, pool)
            assert output.state and output.logits is not None  # noqa: PT018
            logits.append(output.logits)
            snapshot = output.state.snapshot() if self.needs_snapshots else None
            other_state = other.state
        return torch.cat(logits).to(self.device)


def fallback_dtype(model: Any, device: torch.device, dtype: str | None) -> torch.dtype:
    # PyTorch's 16-bit matrix products are several times slower on most CPUs.
    dtype = dtype or ("float32" if device.type == "cpu" else None)
    return getattr(torch, dtype) if dtype else model.dtype  # type: ignore[no-any-return]


def _with_adapters(name: str, forward: Any, x: Tensor) -> Tensor:
    return apply_adapters(name, x, forward(x))
