"""The model runner, which executes a `StepPlan`.

The model does only one thing: compute a set of rows, write their KV into the pool, and let each
row attend to the positions up to its own.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvboost.cache.pool import KVPool
from kvboost.cache.spec import KVCacheSpec
from kvboost.kernels import ReferenceKernels
from kvboost.kernels.devices import exclusive, upload
from kvboost.model.layers.lora import Adapter
from kvboost.model.released_kv import ReleasedKV
from kvboost.model.runner.kv_mover import KVMover
from kvboost.model.support import WeightWatch
from kvboost.reports import Support
from kvboost.rope import RopeScaling
from kvboost.step import (
    CorrectDrift,
    DeviceCosts,
    KVEdit,
    MoveKV,
    Rows,
    RowsOutput,
    StepOutput,
    StepPlan,
    SumKV,
)


class ModelRunner(ABC):
    """The base of `BatchedRunner`, of the Hugging Face fallback and of tensor parallelism."""

    config: Any
    device: torch.device
    kernels: ReferenceKernels
    cache_spec: KVCacheSpec
    context_length: int
    vocab_size: int
    linears: Mapping[str, tuple[int, int]]  # the (outputs, inputs) of layers that LoRA may target
    cannot_move_reason: str | None  # None if KV can be moved to other positions
    scaling = RopeScaling()
    needs_snapshots = False  # the model has recurrent state, so a prefix must end at a snapshot
    batches_sequences = True
    prefills_in_one_step = False  # weights are offloaded, so every extra pass is costly
    fused_layers = streamed_layers = 0
    device_costs: DeviceCosts | None = None  # measured by `warm_up` on a GPU
    weights: WeightWatch | None = None
    query_layers: Mapping[str, tuple[int, int]] = {}  # the `linears` that a calibration corrects
    calibration: Adapter | None = None
    released_kv: ReleasedKV | None = None  # None if the last release laid out KV as this does

    def execute(self, plan: StepPlan, pool: KVPool) -> StepOutput:
        """Run the plan's forward pass or its KV edit."""
        with exclusive(self.device):
            if plan.kv_edit:
                return StepOutput(kv_sums=self._edit(plan.kv_edit, pool))
            outputs = self.run([rows for each in plan.batch for rows in each.row_groups], pool)
        ends = accumulate(len(scheduled.row_groups) for scheduled in plan.batch)
        pairs = zip(plan.batch, (outputs[end - 1] for end in ends), strict=True)
        return StepOutput(tuple(x if each.sampling else _on_host(x) for each, x in pairs))

    @torch.inference_mode()
    def run(self, batch: Sequence[Rows], pool: KVPool) -> list[RowsOutput]:
        """Compute rows. Those that exit early run last, so they can attend to the others."""
        if self.weights:
            self.weights.check()
        with torch.autocast(self.device.type, enabled=False):  # the caller may have enabled it
            return self.compute(batch, pool)

    @abstractmethod
    def compute(self, batch: Sequence[Rows], pool: KVPool) -> list[RowsOutput]: ...

    @property
    def is_alive(self) -> bool:
        return True

    def close(self) -> None:  # noqa: B027
        """Stop any worker processes."""

    def open_pool(
        self, budget: int, on_device: int | None = None, spill_dir: str | None = None
    ) -> KVPool:
        return KVPool(self.cache_spec, budget, self.device, on_device, spill_dir)

    def warm_up(self, pool: KVPool, uses_graphs: bool, measures: bool = True) -> None:  # noqa: B027
        """Get a GPU ready for requests. It overwrites the pool, which must still be empty."""

    def movers(self, pool: KVPool, rope_length: int) -> list[KVMover]:
        """Return a mover for each tensor of the pool."""
        frequencies = self.frequencies(rope_length)
        return [
            KVMover(self.kernels, x.kv, frequencies[x.group][x.layers], pool.pager, x.physical)
            for x in pool.parts
        ]

    def frequencies(self, rope_length: int = 0) -> list[NDArray[np.float32]]:  # [layers, pairs]
        """Return each layer group's RoPE frequencies, in radians per position."""
        return [np.zeros((len(group.layers), 0), np.float32) for group in self.cache_spec.groups]

    def support(self) -> Support:
        return Support(
            family=self.config.model_type,
            moved_text=not self.cannot_move_reason,
            reason=self.cannot_move_reason or "its keys rotated as expected in the probe at load",
            exact_prefix="snapshots" if self.needs_snapshots else "any token",
            shared_passes=self.batches_sequences,
            kernels=self.kernels.name,
            fused_layers=self.fused_layers,
            layers=getattr(self.config, "num_hidden_layers", self.cache_spec.num_layers),
            streamed_layers=self.streamed_layers,
            context_length=self.context_length,
            bytes_per_token=self.cache_spec.bytes_per_token,
            bytes_per_state=self.cache_spec.bytes_per_state,
            operations=self.operations(),
        )

    def operations(self) -> dict[str, str]:
        """Say what runs each kind of operation on a GPU."""
        return {}

    def _edit(self, edit: KVEdit, pool: KVPool) -> list[Tensor] | None:
        movers = self.movers(pool, edit.rope_length)
        match edit.operation:
            case MoveKV(sources, targets, old_positions, new_positions):
                for mover in movers:
                    mover.move(sources, targets, old_positions, new_positions)
            case SumKV(samples, num_groups):
                return [mover.sum_groups(*samples, num_groups) for mover in movers]
            case CorrectDrift(samples, baselines, weights, receivers):
                for mover, baseline in zip(movers, baselines, strict=True):
                    change = mover.sum_groups(*samples, len(weights)) - baseline
                    mover.shift_groups(*receivers, change * upload(weights[:, None], change.device))
        return None


def _on_host(output: RowsOutput) -> RowsOutput:
    """Download logits that no sampler takes, since their request keeps them past the step."""
    return output if output.logits is None else replace(output, logits=output.logits.cpu())


def is_out_of_memory(error: BaseException) -> bool:
    # PyTorch's allocators for CPUs and for MPS raise a plain `RuntimeError`.
    messages = "allocate memory", "MPS backend out of memory"
    says_so = isinstance(error, RuntimeError) and any(x in str(error) for x in messages)
    return says_so or isinstance(error, MemoryError | torch.OutOfMemoryError)
