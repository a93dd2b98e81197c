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
from kvboost.kernels import Segment, Twins
from kvboost.kernels.devices import indices
from kvboost.kv import Pool, Shape
from kvboost.model.adapters import Adapter
from kvboost.model.moving import Mover
from kvboost.model.rotary import Scaling
from kvboost.model.support import WeightWatch
from kvboost.reports import Support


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
    shallow: bool = False  # go only as far as the KV of an early layer
    adapter: Adapter | None = None
    reach: int = 0  # see `Scaling.reach`
    carry: Carry | None = None


@dataclass(frozen=True)
class Output:
    logits: Tensor | None  # [logit rows, vocabulary], on the CPU
    # Of watched rows, their squared attention summed over layers: [rows, kv heads, table]. Of
    # shallow rows, the squared change in their values at the early layer: [rows].
    evidence: Tensor | None = None


class Runner(ABC):
    """`PooledRunner` serves the models that pass its probe, and `StockRunner` the others."""

    config: Any
    device: torch.device
    kernels: Twins
    shape: Shape
    context: int
    vocabulary: int
    linears: Mapping[str, tuple[int, int]]  # that an adapter may change, with outputs and inputs
    why_fixed: str | None  # why text cannot be moved, if it cannot
    scaling = Scaling()
    takes_snapshots = False  # it has state beside KV, so a prefix serves only up to a snapshot
    shares_passes = True
    takes_whole_prompts = False  # in one step, since each pass streams the weights
    fused_layers = streamed_layers = 0
    weights: WeightWatch | None = None

    @torch.inference_mode()
    def run(self, batch: Sequence[Rows], pool: Pool) -> list[Output]:
        """A sequence's shallow rows see its others of the same batch, but not the reverse."""
        if self.weights:
            self.weights.check()
        with torch.autocast(self.device.type, enabled=False):  # not the caller's
            return self.compute(batch, pool)

    @abstractmethod
    def compute(self, batch: Sequence[Rows], pool: Pool) -> list[Output]: ...

    @property
    def is_alive(self) -> bool:
        return True

    def close(self) -> None:  # noqa: B027
        """End what it has outside this process."""

    def open_pool(
        self, budget: int, on_device: int | None = None, spill_dir: str | None = None
    ) -> Pool:
        return Pool(self.shape, budget, self.device, on_device, spill_dir)

    def mover(self, pool: Pool, reach: int) -> Mover:
        return Mover(self.kernels, pool.kv, self.frequencies(reach), pool.pager)

    def resume(self, pool: Pool, slots: Ints) -> Carry | None:
        """For a sequence that begins with these slots."""
        return None

    def snapshot(self, carry: Carry) -> tuple[object, Tensor]:
        """Its state beside KV: an outline, and bytes."""
        raise NotImplementedError

    def frequencies(self, reach: int = 0) -> NDArray[np.float32]:  # [layers, pairs]
        """How far each pair of a key's channels turns from one position to the next."""
        return np.zeros((self.shape.layers, 0), np.float32)

    def support(self) -> Support:
        return Support(
            family=self.config.model_type,
            moved_text=not self.why_fixed,
            reason=self.why_fixed or "its keys turned as expected in the probe at load",
            exact_prefix="snapshots" if self.takes_snapshots else "any token",
            shared_passes=self.shares_passes,
            kernels=self.kernels.name,
            fused_layers=self.fused_layers,
            layers=getattr(self.config, "num_hidden_layers", self.shape.layers),
            streamed_layers=self.streamed_layers,
            context_length=self.context,
            bytes_per_token=self.shape.bytes,
        )

    def _tensor(self, values: Ints | list[int]) -> Tensor:
        return indices(values, self.device)
