"""The batched runner: one forward pass for the rows of all sequences, attending from the pool."""

import copy
import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from kvboost.cache.pool import KVPool
from kvboost.cache.windowed_pool import WindowedPool
from kvboost.kernels import Layout, Segment, place_contiguously
from kvboost.kernels.devices import InputBuffers, download, indices, wait_for
from kvboost.model.layers.attention import (
    ATTENTION,
    AttentionLayerSpec,
    EarlyExit,
    ForwardContext,
    LogitRows,
    current_forward,
    set_context,
)
from kvboost.model.layers.calibration import QUERY_LAYER
from kvboost.model.layers.fused import fuse_layers
from kvboost.model.layers.lora import Adapter, adapter_rows_of, current_adapters
from kvboost.model.layers.replacements import linears_of, patched_copy
from kvboost.model.layers.rope import HostPositions, current_positions
from kvboost.model.layers.weights import Packer
from kvboost.model.offload.streaming import Streamer
from kvboost.model.offload.tiling import TiledForward
from kvboost.model.runner.base import ModelRunner
from kvboost.model.runner.forward_batch import ForwardBatch
from kvboost.model.spec import ModelSpec
from kvboost.step import Rows, RowsOutput

EARLY_EXIT_LAYER = 1  # the first layer whose KV depends on the context


class BatchedRunner(ModelRunner):
    """Runs a patched copy of a model that has passed the probe, on KVBoost's kernels."""

    def __init__(
        self,
        model: Any,
        spec: ModelSpec,
        packer: Packer,
        kv_dtype: torch.dtype,
        streamer: Streamer | None = None,
        resident: int = 0,
        tile: int = 0,
    ) -> None:
        """Patch the model and pack its weights.

        A `streamer` offloads the layers after the first `resident`. With `tile`, each layer runs
        that many rows at a time.
        """
        self.streamer, self._tile = streamer, tile
        self.config = model.config.get_text_config(decoder=True)
        self.device, self.kernels, self._spec = packer.device, packer.kernels, spec
        self.cache_spec = spec.cache.with_dtype(kv_dtype)
        self.needs_snapshots = bool(spec.cache.states)
        self.context_length, self.vocab_size = spec.context_length, spec.vocab_size
        self.cannot_move_reason, self.scaling = spec.cannot_move_reason, spec.scaling
        self._attention_layers = [_to_device(self.device, layer) for layer in spec.attention_layers]
        self._buffers = InputBuffers(self.device)
        self._frequencies = lru_cache(8)(spec.frequencies)
        self._keeps_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

        names = [layer.name for layer in spec.layers]
        streamed = names[resident:] if streamer else []
        self.streamed_layers, self.prefills_in_one_step = len(streamed), bool(tile)

        # A CPU reads weights faster if they lie end to end, and a GPU joins them into one product.
        # Those that a GPU shares with the caller's model stay where they are.
        is_shared = model.device.type == self.device.type != "cpu"
        is_placed = self.kernels.is_native or (self.kernels.is_triton and not is_shared)

        def place_weights(name: str, layer: nn.Module) -> None:
            if name in streamed or (is_placed and name in names):
                linears = list(linears_of(layer))
                place = streamer.add if streamer and name in streamed else place_contiguously
                for linear, matrix in zip(linears, place([x.matrix for x in linears]), strict=True):
                    linear.matrix = matrix

        def load_layer(number: int) -> None:
            if streamer and number >= resident:
                streamer.load_layer(number - resident)

        self._model, self.linears = patched_copy(
            model, ATTENTION, packer, spec.rotaries, place_weights, spec.towers
        )
        self.query_layers = {
            name: shape
            for name, shape in self.linears.items()
            if QUERY_LAYER.fullmatch(name) and name in spec.all_row_linears
        }
        if self.kernels.is_native or self.kernels.is_triton:
            # Tiled layers are not chained, because each needs its own call to be loaded and tiled.
            unchained = [
                layer if layer.chain_start is None else replace(layer, chain_start=number)
                for number, layer in enumerate(spec.layers)
            ]
            fusion_spec = replace(spec, attention_layers=self._attention_layers)
            fusion_spec = replace(fusion_spec, layers=unchained) if tile else fusion_spec
            self.fused_layers = fuse_layers(
                self._model, fusion_spec, self.kernels, self.device, self.cache_spec, load_layer
            )
        for number, name in enumerate(names if tile else ()):
            layer = self._model.get_submodule(name)
            layer.forward = TiledForward(copy.copy(layer).forward, partial(load_layer, number))

    def frequencies(self, rope_length: int = 0) -> list[NDArray[np.float32]]:
        return self._frequencies(rope_length)

    def open_pool(
        self, budget: int, on_device: int | None = None, spill_dir: str | None = None
    ) -> KVPool:
        spec = self.cache_spec
        if on_device or not WindowedPool.can_hold(spec, self.device):
            return super().open_pool(budget, on_device, spill_dir)
        return WindowedPool(spec, budget, self.device)

    def compute(self, batch: Sequence[Rows], pool: KVPool) -> list[RowsOutput]:
        """Run the batch in as few forward passes as possible, the early-exit ones last."""
        passes: dict[tuple[bool, Adapter | None], list[int]] = {}
        for number, rows in sorted(enumerate(batch), key=lambda item: item[1].early_exit):
            # An adapter can share a pass only if its layers receive every row, so that it can
            # select its own.
            shares = not rows.adapter or rows.adapter.deltas.keys() <= self._spec.all_row_linears
            key = rows.early_exit, None if shares else rows.adapter
            passes.setdefault(key, []).append(number)
        outputs: dict[int, RowsOutput] = {}
        for (early_exit, _), numbers in passes.items():
            run = self._run_early_exit if early_exit else self._run_all_layers
            outputs |= zip(numbers, run([batch[n] for n in numbers], pool), strict=True)
        return [outputs[number] for number in range(len(batch))]

    def _run_all_layers(self, batch: Sequence[Rows], pool: KVPool) -> list[RowsOutput]:
        """Run a full forward pass, and return each sequence's logits and attention scores."""
        logits, layout = self._start_pass(batch, pool)
        scores = {n: layout.scores_of(n) for n, x in enumerate(batch) if x.segment.scored_queries}
        if not logits.is_cuda:
            logits, scores = logits.cpu(), {n: x.cpu() for n, x in scores.items()}
        elif scores:
            summed = download([x.sum((0, 1), keepdim=True) for x in scores.values()])
            scores = dict(zip(scores, summed, strict=True))
        if not len(logits) and not scores:  # nothing else will wait, and the step is being timed
            wait_for(self.device)
        parts = logits.split([rows.logit_rows for rows in batch])
        return [RowsOutput(x if len(x) else None, scores.get(n)) for n, x in enumerate(parts)]

    def _start_pass(self, batch: Sequence[Rows], pool: KVPool) -> tuple[Tensor, Layout]:
        """Launch a full forward pass, and return its logits and its layout."""
        inputs = ForwardBatch.fill(self._buffers, batch, self.cache_spec.kv_heads)
        return self._forward(batch, inputs, pool), inputs.layout

    def _forward(self, batch: Sequence[Rows], inputs: ForwardBatch, pool: KVPool) -> Tensor:
        """Launch a full forward pass on inputs that are filled in already."""
        context = self._context(inputs.layout, pool)
        context.logit_rows = None if context.tiles else self._logit_rows(batch, inputs)
        return self._call_model(batch, inputs, context)

    def _run_early_exit(self, batch: Sequence[Rows], pool: KVPool) -> list[RowsOutput]:
        """Run up to the exit layer, and return the squared change in each row's values there."""
        inputs = ForwardBatch.fill(self._buffers, batch, self.cache_spec.kv_heads)
        exit_layer = min(EARLY_EXIT_LAYER, len(self._attention_layers) - 1)
        context = self._context(inputs.layout, pool, exit_layer)
        kv_layer = self._attention_layers[exit_layer].kv_layer
        values, layout = pool.layers[kv_layer][-1], context.physical(inputs.layout, kv_layer)
        slots = layout.table[layout.base + layout.index]
        before = values[:, slots].float()
        with suppress(EarlyExit):
            self._call_model(batch, inputs, context)
        change = (values[:, slots].float() - before).transpose(0, 1).flatten(1).cpu().numpy()
        # A new token's slot held arbitrary bits, but its score is never read.
        with np.errstate(over="ignore", invalid="ignore"):
            squared = torch.from_numpy(np.square(change).sum(1))  # NumPy's sum is batch-invariant
        return [RowsOutput(None, part) for part in squared.split([len(r.tokens) for r in batch])]

    def _context(
        self, layout: Layout, pool: KVPool, exit_layer: int | None = None
    ) -> ForwardContext:
        layers = self._attention_layers
        context = ForwardContext(self.kernels, pool.layers, pool.states, layout, layers, exit_layer)
        context.slot_maps = pool.slot_maps
        if 0 < self._tile < layout.rows:
            context.tiles = layout.cut(range(0, layout.rows, self._tile))
        if pool.pager:
            context.paging = pool.pager.plan(layout)
        return context

    def _logit_rows(self, batch: Sequence[Rows], inputs: ForwardBatch) -> LogitRows | None:
        """Return the only rows that the last layers must finish, or None if they should run all.

        Only a CPU's fused layers skip rows, and it pays only if they are most of the batch.
        """
        layout, logit_indices = inputs.layout, inputs.host_logit_indices
        if (
            not (self.fused_layers and self.kernels.is_native)
            or layout.score_ends[-1]
            or layout.rows < 4 * max(len(batch), len(logit_indices))
        ):
            return None
        segments = [
            Segment(rows.segment.table, rows.segment.index[-rows.logit_rows :])
            for rows in batch
            if rows.logit_rows
        ]
        kv_heads = self.cache_spec.kv_heads
        return LogitRows(
            logit_indices, Layout(segments, kv_heads, self.device) if segments else None
        )

    def _call_model(
        self, batch: Sequence[Rows], inputs: ForwardBatch, context: ForwardContext
    ) -> Tensor:
        """Call the patched model, and return the logits: [logit rows, vocabulary]."""
        positions, lengths = inputs.host_positions, None
        if any(rows.rope_length for rows in batch) or positions.max() >= self.scaling.threshold:
            lengths = np.concatenate(
                [self.scaling.lengths(r.rope_length, r.positions) for r in batch]
            )
        adapters = adapter_rows_of(
            [(rows.adapter, len(rows.tokens)) for rows in batch], self.device
        )
        if self.calibration and any(rows.calibrated_rows for rows in batch):
            ends = zip(batch, inputs.layout.row_ends, strict=True)
            corrected = np.concatenate([np.arange(end - x.calibrated_rows, end) for x, end in ends])
            adapters.insert(0, (self.calibration, indices(corrected, self.device)))
        kept = inputs.logit_indices
        with (
            set_context(current_forward, context),
            set_context(current_positions, HostPositions(positions, lengths, inputs.positions)),
            set_context(current_adapters, adapters),
        ):
            logits: Tensor = self._model(
                input_ids=inputs.token_ids[None],
                position_ids=inputs.positions[None],
                use_cache=False,
                **({"logits_to_keep": kept} if self._keeps_logits else {}),
            ).logits[0]
        return (logits if self._keeps_logits else logits[kept])[:, : self.vocab_size]


def _to_device(device: torch.device, spec: AttentionLayerSpec) -> AttentionLayerSpec:
    tensors = spec.params.sinks, spec.order, spec.key_scale
    sinks, order, key_scale = (x if x is None else x.to(device) for x in tensors)
    return replace(spec, params=replace(spec.params, sinks=sinks), order=order, key_scale=key_scale)
