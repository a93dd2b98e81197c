"""Runs one sequence at a time through the model's own attention, over a stock cache.

A slot holds one token's keys and values from all layers. Any other state, as of a recurrent or a
convolution layer, cannot be cut at a token, so it is kept in snapshots.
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
from kvboost.kernels import ReferenceKernels, Segment, give_up
from kvboost.model.layers.attention import holding
from kvboost.model.layers.lora import adapted, current_adapters, shares_of
from kvboost.model.layers.patched_copy import ModelPatcher
from kvboost.model.layers.weights import is_embedding, source_of
from kvboost.model.runner.base import Carry, ModelRunner, Rows, RowsOutput
from kvboost.model.runner.fallback_cache import Outline, as_bytes, by_token, kv_layers, outline_of
from kvboost.model.support import context_of
from kvboost.rope import RopeScaling

LEAST_WIDTH = 64  # of a slot, which snapshots fill even where there is no KV
CUTS = (0, 5, 6, 12)  # of the text with which the model proves that it can resume
TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 8e-2}


@dataclass(frozen=True)
class Way:
    """How a model can go on from a cache."""

    unwindowed: bool = False  # sliding layers keep all their KV, and leave the window to the mask
    snapshots: bool = False
    singly: bool = False  # a token at a time
    counts: bool = False  # it must be told the positions


class FallbackRunner(ModelRunner):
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
        self.device, self.kernels, self.cannot_move_reason = (
            device,
            ReferenceKernels(),
            cannot_move_reason,
        )
        self.context_length = min(context_of(self.config), RopeScaling.of(self.config).threshold)
        self.vocab_size = model.get_input_embeddings().num_embeddings
        takes = inspect.signature(model.forward).parameters
        self._keeps_logits = "logits_to_keep" in takes
        self._cache_name = "state" if "state" in takes else "cache"
        # PyTorch's 16-bit products are several times slower on most CPUs.
        dtype = dtype or ("float32" if device.type == "cpu" else None)
        self._dtype: torch.dtype = getattr(torch, dtype) if dtype else model.dtype
        self.linears = linears = {}

        def alter(name: str, module: Any, twin: Any) -> None:
            if (source := source_of(module)) and not is_embedding(module):
                linears[name] = source.shape
                twin.forward = partial(_with_adapters, name, copy.copy(twin).forward)

        def place(x: Tensor) -> Tensor:
            converts = x.is_floating_point() and (self._dtype != model_dtype or dtype == "float32")
            placed = x.to(device, self._dtype if converts else x.dtype)
            if consume and placed.data_ptr() != x.data_ptr():
                give_up(x)
            return placed

        model_dtype = model.dtype
        self._model = ModelPatcher(None, alter, place).shadow_of(model)
        self._choose_a_way(type(model).__module__.startswith("transformers."))

    def resume(self, pool: KVPool, slots: Ints) -> Carry:
        if not len(slots):
            return Carry()
        outline: Any = self._outline
        data = torch.empty(0, dtype=torch.uint8)
        if self.needs_snapshots:
            outline, data = pool.snapshots.read(int(slots[-1]))
        keys, values = pool.kv[0, :, 0, self._tensor(slots)]
        with torch.inference_mode():
            return Carry(outline.filled(keys, values, data), len(slots))

    def snapshot(self, carry: Carry) -> tuple[Outline, Tensor]:
        outline, others = outline_of(carry.cache, carry.length)
        return outline, as_bytes(others, self.device)

    def compute(self, batch: Sequence[Rows], pool: KVPool) -> list[RowsOutput]:
        return [self._run_one(rows, pool) for rows in batch]

    def _run_one(self, rows: Rows, pool: KVPool) -> RowsOutput:
        carry, start, count = rows.carry, int(rows.positions[0]), len(rows.tokens)
        if not carry or carry.length != start:
            raise ModelError("the model failed in the middle of this text, and its state is lost")
        carry.length = -1
        logits: list[Tensor] = []
        with holding(current_adapters, shares_of([(rows.adapter, count)], self.device)):
            for tokens in np.split(rows.tokens, count if start and self._way.singly else 1):
                own, carry.cache = self._forward(
                    tokens, carry.cache, rows.logit_rows, start + len(logits)
                )
                logits.append(own)
        carry.length = start + count
        layers = kv_layers(carry.cache, carry.length)
        if len(layers) != len(self._outline.keys):
            raise ModelError("the model's cache has changed its form, so it cannot be kept")
        slots = self._tensor(rows.segment.table[rows.segment.index])
        pool.kv[0, :, 0, slots] = 0
        for half, name in enumerate(("keys", "values") if layers else ()):
            flat = by_token([getattr(layer, name) for layer in layers], start)
            pool.kv[0, half, 0, slots, : flat.shape[1]] = flat.to(pool.kv.dtype)
        return RowsOutput(torch.cat(logits)[-rows.logit_rows :].cpu() if rows.logit_rows else None)

    def _forward(
        self, tokens: Ints, cache: Any, logit_rows: int, start: int = 0
    ) -> tuple[Tensor, Any]:
        if cache is None and self._way.unwindowed:
            cache = DynamicCache(config=self.config)
            slides = [type(layer) is DynamicSlidingWindowLayer for layer in cache.layers]
            cache.layers = [
                DynamicLayer() if s else x for s, x in zip(slides, cache.layers, strict=True)
            ]
        given: dict[str, Any] = {} if cache is None else {self._cache_name: cache}
        if self._keeps_logits:
            given["logits_to_keep"] = max(1, logit_rows)
        if self._way.counts:
            given["position_ids"] = self._tensor(start + np.arange(len(tokens)))[None]
        output = self._model(input_ids=self._tensor(tokens)[None], use_cache=True, **given)
        return output.logits[0, :, : self.vocab_size].float(), output.get(self._cache_name)

    @torch.inference_mode()
    def _choose_a_way(self, is_stock: bool) -> None:
        """The first that gives a whole read's logits, from the cheapest on."""
        texts = np.random.default_rng(0).integers(
            self.vocab_size // 3, 2 * self.vocab_size // 3 + 1, (2, CUTS[-1])
        )
        pad: Any = getattr(self.config, "pad_token_id", None)
        if pad in range(self.vocab_size):  # which some models leave out as they count positions
            texts[0, 2] = pad
        self._way = Way()
        try:
            whole, cache = self._forward(texts[0], None, CUTS[-1])
        except Exception as error:  # the model's own code, which may raise anything
            raise ModelError(f"the model does not run on text alone: {error}") from error
        if cache is None:
            raise ModelError("the model keeps no cache, so nothing of a prompt can be reused")
        self.vocab_size = whole.shape[1]
        slides = is_stock and type(cache) is DynamicCache and any(cache.is_sliding)
        ways = Way(unwindowed=slides), Way(snapshots=True), Way(snapshots=True, singly=True)
        cause = None
        for way in (replace(way, counts=counts) for way in ways for counts in (False, True)):
            self._way, self.needs_snapshots = way, way.snapshots
            try:
                error_of_way = (self._read_in_pieces(texts) - whole).abs().max()
                if error_of_way < TOLERANCES[self._dtype] * (whole - whole.mean()).abs().max():
                    return
            except Exception as error:
                cause = error
        raise ModelError(
            "the model reads a text differently in pieces, as one does that attends in both "
            "directions, so nothing of a prompt can be reused"
        ) from cause

    def _read_in_pieces(self, texts: Ints) -> Tensor:
        """The first text, which is put into a pool and resumed while the second is read."""
        length = CUTS[-1] + 1
        cache = self._forward(np.resize(texts[1], length), None, 1)[1]
        self._outline, others = outline_of(cache, length)
        if others and not self.needs_snapshots:
            raise ModelError("there is state beside KV")
        halves = self._outline.keys, self._outline.values
        width = max(sum(hole.shape[1] * hole.shape[3] for hole in half) for half in halves)
        self.cache_spec = KVCacheSpec.uniform(
            1, 1, max(LEAST_WIDTH, width + width % 2), self._dtype
        )
        room = 4 * (length * self.cache_spec.bytes_per_token + sum(x.nbytes for x in others))
        pool, logits = KVPool(self.cache_spec, room, self.device), []
        tables, other = pool.take(2 * CUTS[-1]).reshape(2, -1), Carry()
        for start, end in pairwise(CUTS):
            index, own = np.arange(start, end), self.resume(pool, tables[0, :start])
            batch = [
                Rows(text[index], index, Segment(table, index), len(index), carry=carry)
                for text, table, carry in zip(texts, tables, (own, other), strict=True)
            ]
            logits.append(self.compute(batch, pool)[0].logits)
            if self.needs_snapshots:
                pool.snapshots.write(int(tables[0, end - 1]), *self.snapshot(own))
        return torch.cat([each for each in logits if each is not None]).to(self.device)


def _with_adapters(name: str, forward: Any, x: Tensor) -> Tensor:
    return adapted(name, x, forward(x))
