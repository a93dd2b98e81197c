"""KV in the pool, as if it had been read at other positions."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvboost.arrays import Ints
from kvboost.cache.paging import Pager
from kvboost.kernels import ReferenceKernels


@dataclass(frozen=True)
class KVMover:
    kernels: ReferenceKernels
    kv: Tensor  # [layers, 2, kv heads, slots, width]
    frequencies: NDArray[np.float32]  # [layers, pairs]
    pager: Pager | None = None

    @torch.inference_mode()
    def move(self, source: Ints, target: Ints, old: Ints, new: Ints) -> None:
        """Copy KV between slots, as if read at positions `new` instead of `old`."""
        for layers, turn in self._turns(old, new):
            self.kernels.move(self.kv[layers], source, target, *turn)

    @torch.inference_mode()
    def sum_groups(self, slots: Ints, positions: Ints, groups: Ints, count: int) -> Tensor:
        """The KV of each of `count` groups, summed with its keys unrotated."""
        sums = self.kv.new_zeros((*self.kv.shape[:3], count, self.kv.shape[4]), dtype=torch.float32)
        for layers, turn in self._turns(np.zeros_like(positions), positions):
            self.kernels.sum_groups(self.kv[layers], slots, groups, *turn, sums[layers])
        return sums  # [layers, 2, kv heads, groups, width]

    @torch.inference_mode()
    def shift_groups(self, slots: Ints, positions: Ints, groups: Ints, shifts: Tensor) -> None:
        """Add to each slot its group's shift, which is laid out as a sum is."""
        if self.pager:
            self.pager.forget(slots)
        for layers, turn in self._turns(np.zeros_like(positions), positions):
            self.kernels.shift_groups(self.kv[layers], slots, groups, *turn, shifts[layers])

    def _turns(self, old: Ints, new: Ints) -> Iterator[tuple[slice, tuple[Tensor, Tensor]]]:
        """Each run of layers that turn alike, with its cos and sin: [tokens, pairs].

        Each angle is rounded as the model rounds it, and only then are the two subtracted.
        """
        known, rows = {}, [row.tobytes() for row in self.frequencies]
        for (row, _), run in groupby(range(len(rows)), lambda n: (rows[n], self.pager and n)):
            layers = list(run)
            if row not in known:
                own = torch.tensor(self.frequencies[layers[0]])
                a, b = ((torch.tensor(x)[:, None].float() * own).double() for x in (old, new))
                known[row] = (b - a).cos().float(), (b - a).sin().float()
            yield slice(layers[0], layers[-1] + 1), known[row]
            if self.pager:
                self.pager.release(layers[0])
