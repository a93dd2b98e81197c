"""Edits KV in the pool without a forward pass: RoPE rotation, and the drift correction."""

from collections.abc import Callable, Iterator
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
    kv: Tensor  # [layers, planes, kv heads, slots, head_dim]
    frequencies: NDArray[np.float32]  # [layers, pairs]
    pager: Pager | None = None
    physical: Callable[[Ints], Ints] = np.asarray  # turns slots into indices of `kv`

    @torch.inference_mode()
    def move(self, source: Ints, target: Ints, old: Ints, new: Ints) -> None:
        """Copy KV from `source` to `target` slots, rotating keys from positions `old` to `new`."""
        source, target = self.physical(source), self.physical(target)
        for layers, rotation in self._rotations(old, new):
            self.kernels.move(self.kv[layers], source, target, *rotation)

    @torch.inference_mode()
    def sum_groups(self, slots: Ints, positions: Ints, groups: Ints, count: int) -> Tensor:
        """Sum the KV of each of `count` groups, with the keys' RoPE rotation undone."""
        slots = self.physical(slots)
        sums = self.kv.new_zeros((*self.kv.shape[:3], count, self.kv.shape[4]), dtype=torch.float32)
        for layers, rotation in self._rotations(np.zeros_like(positions), positions):
            self.kernels.sum_groups(self.kv[layers], slots, groups, *rotation, sums[layers])
        return sums  # [layers, planes, kv heads, groups, head_dim]

    @torch.inference_mode()
    def shift_groups(self, slots: Ints, positions: Ints, groups: Ints, shifts: Tensor) -> None:
        """Add its group's shift to each slot. `shifts` has the shape that `sum_groups` returns."""
        if self.pager:
            self.pager.invalidate(slots)
        slots = self.physical(slots)
        for layers, rotation in self._rotations(np.zeros_like(positions), positions):
            self.kernels.shift_groups(self.kv[layers], slots, groups, *rotation, shifts[layers])

    def _rotations(self, old: Ints, new: Ints) -> Iterator[tuple[slice, tuple[Tensor, Tensor]]]:
        """Yield each run of layers with equal frequencies, and its cos and sin: [tokens, pairs].

        Both angles are rounded to float32 as the model rounds them, and subtracted in float64. An
        offloaded pool is visited one layer at a time, so that only one is in memory.
        """
        rotations, keys = {}, [row.tobytes() for row in self.frequencies]
        for (key, _), run in groupby(range(len(keys)), lambda n: (keys[n], self.pager and n)):
            layers = list(run)
            if key not in rotations:
                frequencies = torch.tensor(self.frequencies[layers[0]])
                a, b = (
                    (torch.tensor(x)[:, None].float() * frequencies).double() for x in (old, new)
                )
                rotations[key] = (b - a).cos().float(), (b - a).sin().float()
            yield slice(layers[0], layers[-1] + 1), rotations[key]
            if self.pager:
                self.pager.release_pages(layers[0])
