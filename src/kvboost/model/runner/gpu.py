"""The batched runner on the Triton kernels, with CUDA graphs and a warm-up at load."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from kvboost.arrays import Ints
from kvboost.cache.pool import KVPool
from kvboost.kernels import Layout
from kvboost.kernels.devices import compute_stream, seconds_of, upload
from kvboost.kernels.gpu import move
from kvboost.kernels.gpu.linear import MAX_PACKED_ROWS
from kvboost.kernels.layout import PassShape
from kvboost.model.layers.replacements import Experts, linears_of
from kvboost.model.runner.batched import BatchedRunner
from kvboost.model.runner.dummy_batch import dummy_batch
from kvboost.model.runner.graphs import CudaGraphs
from kvboost.model.runner.kv_mover import KVMover
from kvboost.step import DeviceCosts, Rows

# Between them, these passes launch every variant of every kernel.
WARM_UP_SHAPES = (
    PassShape(1, 1),
    PassShape(2, 2, 1),
    PassShape(32, 1, 16),
    PassShape(32, 32),
    PassShape(MAX_PACKED_ROWS + 1, MAX_PACKED_ROWS + 1),
    PassShape(MAX_PACKED_ROWS + 1, 1),
)
MAX_GRAPH_POSITIONS = 1 << 17  # for which the RoPE tables are built at load
FEW_ROWS, MANY_ROWS = 16, 2048  # of the two passes that are timed
MIN_STEP_TOKENS, MAX_STEP_TOKENS = 512, 8192
PASS_SHARE = 0.1  # the share of a full step's time that the cost of the pass itself may take


@dataclass(frozen=True)
class TritonMover(KVMover):
    """Edits all layers in one launch."""

    def move(self, source: Ints, target: Ints, old: Ints, new: Ints) -> None:
        move.move(
            self.kv,
            self._device_frequencies,
            self.physical(source),
            self.physical(target),
            old,
            new,
        )

    def sum_groups(self, slots: Ints, positions: Ints, groups: Ints, count: int) -> Tensor:
        return move.sum_groups(
            self.kv, self._device_frequencies, self.physical(slots), positions, groups, count
        )

    def shift_groups(self, slots: Ints, positions: Ints, groups: Ints, shifts: Tensor) -> None:
        move.shift_groups(
            self.kv, self._device_frequencies, self.physical(slots), positions, groups, shifts
        )

    @cached_property
    def _device_frequencies(self) -> Tensor:
        return upload(self.frequencies, self.kv.device)


class GPURunner(BatchedRunner):
    _graphs: CudaGraphs | None = None
    _is_offloaded = False  # whether the KV pool is off the device
    _no_graphs_reason = "this is not a CUDA device"

    @torch.inference_mode()
    def warm_up(self, pool: KVPool, uses_graphs: bool, measures: bool = True) -> None:
        """Compile every kernel, capture the graphs, and measure what a pass costs."""
        if self.device.type != "cuda":
            return
        if pool.pager:
            self._is_offloaded, self._no_graphs_reason = True, "KV is offloaded"
            return
        with compute_stream(self.device), torch.autocast("cuda", enabled=False):
            for shape in WARM_UP_SHAPES:
                self._start_pass(self._dummy_batch(shape, pool), pool)
            for mover in () if self.cannot_move_reason else self.movers(pool, 0):
                zero = np.zeros(1, np.int32)
                mover.move(zero, zero, zero, zero)
                mover.shift_groups(zero, zero, zero, mover.sum_groups(zero, zero, zero, 1))
            self._no_graphs_reason = self._why_no_graphs(uses_graphs)
            if not self._no_graphs_reason:
                self._capture_graphs(pool)
            if measures and not self.streamer:
                self.device_costs = self._measure(pool)
        torch.cuda.empty_cache()

    def movers(self, pool: KVPool, rope_length: int) -> list[KVMover]:
        movers = super().movers(pool, rope_length)
        return movers if pool.pager else [TritonMover(**vars(mover)) for mover in movers]

    def operations(self) -> dict[str, str]:
        experts, is_offloaded = self._experts(), self._is_offloaded
        is_latent = any(group.shape(1)[1] == 1 for group in self.cache_spec.groups)
        formats = {bool(linear.matrix.quant_format) for linear in linears_of(self._model)}
        is_routed, costs = all(x.routes_on_device for x in experts), self.device_costs
        operations = {
            "latent_attention" if is_latent else "attention": "reference"
            if is_offloaded
            else "Triton",
            "recurrent_layers": self.cache_spec.states and "Triton",
            "float_weights": False in formats and "cuBLAS",
            "packed_weights": True in formats and f"Triton, and cuBLAS over {MAX_PACKED_ROWS} rows",
            "experts": experts and ("Triton" if is_routed else "one at a time, with a host wait"),
            "cuda_graphs": f"{len(self._graphs)} shapes"
            if self._graphs
            else f"none: {self._no_graphs_reason}",
            "pass_cost": costs and costs.describe(),
        }
        return {name: str(value) for name, value in operations.items() if value}

    def _start_pass(self, batch: Sequence[Rows], pool: KVPool) -> tuple[Tensor, Layout]:
        is_calibrated = self.calibration and any(rows.calibrated_rows for rows in batch)
        replayed = self._graphs.replay(batch, pool) if self._graphs and not is_calibrated else None
        return replayed or super()._start_pass(batch, pool)

    def _experts(self) -> list[Experts]:
        forwards = (vars(module).get("forward") for module in self._model.modules())
        return [forward for forward in forwards if isinstance(forward, Experts)]

    def _why_no_graphs(self, uses_graphs: bool) -> str:
        if not uses_graphs:
            return "cuda_graphs is off"
        if self.streamer:
            return "weights are streamed"
        return (
            "" if all(x.routes_on_device for x in self._experts()) else "experts differ in format"
        )

    def _capture_graphs(self, pool: KVPool) -> None:
        """Capture the graphs, or else warn."""
        positions = min(self.context_length, self.scaling.threshold, MAX_GRAPH_POSITIONS)
        try:
            (row,) = self._dummy_batch(PassShape(1, 1), pool)
            self._start_pass([replace(row, positions=np.array([positions - 1]))], pool)
            # The graphs go on reading these tables, even if longer ones replace them.
            self._rope_tables = [
                x for rotary in self._spec.rotaries.values() for x in rotary.tables
            ]
            graphs = CudaGraphs(pool, self.vocab_size, positions)
            graphs.capture(self._forward, scores=not self.cannot_move_reason)
        except Exception as error:  # a model's own code may do anything that a capture forbids
            self._no_graphs_reason = reason = str(error).partition("\n")[0]
            warnings.warn(f"decoding runs without CUDA graphs, more slowly: {reason}", stacklevel=2)
        else:
            self._graphs = graphs

    def _measure(self, pool: KVPool) -> DeviceCosts | None:
        """Time a short and a long pass, and find a token budget that memory has room for."""
        eagerly = super()._start_pass

        def seconds(rows: int, launch: Callable[..., object] = eagerly) -> float:
            batch = self._dummy_batch(PassShape(rows, -(-rows // MANY_ROWS)), pool)
            return min(seconds_of(partial(launch, batch, pool), self.device) for _ in range(2))

        try:
            few, many = seconds(FEW_ROWS, self._start_pass), seconds(MANY_ROWS)
        except torch.OutOfMemoryError:
            return None
        if many <= few:  # the device is busy with other work
            return None
        row_seconds, step_tokens = (many - few) / (MANY_ROWS - FEW_ROWS), MIN_STEP_TOKENS
        # A full step is too large for a graph, so it pays for its launches.
        wanted = min(seconds(FEW_ROWS) / (PASS_SHARE * row_seconds), MAX_STEP_TOKENS)
        with suppress(torch.OutOfMemoryError):
            while step_tokens < wanted:
                if step_tokens >= MANY_ROWS:
                    seconds(2 * step_tokens)
                step_tokens *= 2
        return DeviceCosts(max(0.0, few - FEW_ROWS * row_seconds), row_seconds, step_tokens)

    def _dummy_batch(self, shape: PassShape, pool: KVPool) -> list[Rows]:
        return dummy_batch(shape, pool, self.vocab_size)
