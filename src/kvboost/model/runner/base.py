"""The one primitive: compute these rows, write their KV, and let each attend to its own past."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvboost.arrays import Ints
from kvboost.cache.pool import KVPool
from kvboost.cache.spec import KVCacheSpec
from kvboost.kernels import ReferenceKernels, Segment
from kvboost.kernels.devices import indices
from kvboost.model.layers.lora import Adapter
from kvboost.model.runner.kv_mover import KVMover
from kvboost.model.support import WeightWatch
from kvboost.reports import Support
from kvboost.rope import RopeScaling


@dataclass(eq=False)
class Carry:
    """What a sequence holds between steps, outside the pool: a stock cache of so many tokens."""

    cache: Any = None
    length: int = 0


@dataclass(frozen=True)
class Rows:
    """What one sequence asks of a step."""

    tokens: Ints
    positions: Ints
    segment: Segment
    logit_rows: int  # how many of its last rows want logits
    early_exit: bool = False  # go only as far as the KV of an early layer
    adapter: Adapter | None = None
    rope_length: int = 0  # see `RopeScaling.reach`
    carry: Carry | None = None


@dataclass(frozen=True)
class RowsOutput:
    logits: Tensor | None  # [logit rows, vocabulary], on the CPU
    # Of watched rows, their squared attention summed over layers: [rows, kv heads, table]. Of
    # shallow rows, the squared change in their values at the early layer: [rows].
    evidence: Tensor | None = None


class ModelRunner(ABC):
    """`BatchedRunner` serves the models that pass its probe, and `FallbackRunner` the others."""

    config: Any
    device: torch.device
    kernels: ReferenceKernels
    cache_spec: KVCacheSpec
    context_length: int
    vocab_size: int
    linears: Mapping[str, tuple[int, int]]  # that an adapter may change, with outputs and inputs
    cannot_move_reason: str | None  # why text cannot be moved, if it cannot
    scaling = RopeScaling()
    needs_snapshots = False  # it has state beside KV, so a prefix serves only up to a snapshot
    batches_sequences = True
    prefills_in_one_step = False  # in one step, since each pass streams the weights
    fused_layers = streamed_layers = 0
    weights: WeightWatch | None = None

    @torch.inference_mode()
    def run(self, batch: Sequence[Rows], pool: KVPool) -> list[RowsOutput]:
        """A sequence's shallow rows see its others of the same batch, but not the reverse."""
        if self.weights:
            self.weights.check()
        with torch.autocast(self.device.type, enabled=False):  # not the caller's
            return self.compute(batch, pool)

    @abstractmethod
    def compute(self, batch: Sequence[Rows], pool: KVPool) -> list[RowsOutput]: ...

    @property
    def is_alive(self) -> bool:
        return True

    def close(self) -> None:  # noqa: B027
        """End what it has outside this process."""

    def open_pool(
        self, budget: int, on_device: int | None = None, spill_dir: str | None = None
    ) -> KVPool:
        return KVPool(self.cache_spec, budget, self.device, on_device, spill_dir)

    def mover(self, pool: KVPool, rope_length: int) -> KVMover:
        return KVMover(self.kernels, pool.kv, self.frequencies(rope_length), pool.pager)

    def resume(self, pool: KVPool, slots: Ints) -> Carry | None:
        """For a sequence that begins with these slots."""
        return None

    def snapshot(self, carry: Carry) -> tuple[object, Tensor]:
        """Its state beside KV: an outline, and bytes."""
        raise NotImplementedError

    def frequencies(self, rope_length: int = 0) -> NDArray[np.float32]:  # [layers, pairs]
        """How far each pair of a key's channels turns from one position to the next."""
        return np.zeros((self.cache_spec.num_layers, 0), np.float32)

    def support(self) -> Support:
        return Support(
            family=self.config.model_type,
            moved_text=not self.cannot_move_reason,
            reason=self.cannot_move_reason or "its keys turned as expected in the probe at load",
            exact_prefix="snapshots" if self.needs_snapshots else "any token",
            shared_passes=self.batches_sequences,
            kernels=self.kernels.name,
            fused_layers=self.fused_layers,
            layers=getattr(self.config, "num_hidden_layers", self.cache_spec.num_layers),
            streamed_layers=self.streamed_layers,
            context_length=self.context_length,
            bytes_per_token=self.cache_spec.bytes_per_token,
        )

    def _tensor(self, values: Ints | list[int]) -> Tensor:
        return indices(values, self.device)
