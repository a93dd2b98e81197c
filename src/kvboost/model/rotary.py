"""Rotary positions: the rotation of a position, and the turn from one position to another."""

from typing import Any

import torch
from torch import Tensor

from kvboost.arrays import Ints

BLOCK = 1024


class Rotary:
    """Stands in for a model's rotary module. Pairs are half a head's width apart."""

    def __init__(self, module: Any, device: torch.device) -> None:
        # A dynamic module rewrites `inv_freq` if its owner ever ran it past the context.
        frequencies = module.original_inv_freq if module.rope_type == "dynamic" else module.inv_freq
        self.frequencies: Tensor = frequencies.to("cpu", torch.float32, copy=True)
        self._scaling = float(module.attention_scaling)
        width = 2 * len(frequencies)
        self._table = torch.empty(2, 0, width, dtype=torch.float32, device=device)

    def reach(self, position: int) -> None:
        """Tabulate up to `position`, in fixed blocks so that no value depends on the order."""
        blocks = []
        for start in range(self._table.shape[1], position + 1, BLOCK):
            angles = self._angles(torch.arange(start, start + BLOCK)).repeat(1, 2)
            blocks.append(torch.stack([angles.cos(), angles.sin()]) * self._scaling)
        if blocks:
            self._table = torch.cat([self._table, torch.cat(blocks, 1).to(self._table.device)], 1)

    def __call__(self, _: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        return self._table[:, position_ids].unbind()  # cos and sin: [1, rows, width]

    def turn(self, old: Ints, new: Ints) -> tuple[Tensor, Tensor]:  # [tokens, width / 2]
        """Cos and sin that take keys from positions `old` to `new`, unscaled.

        Each angle is rounded as the model rounds it, and only then are the two subtracted.
        """
        angles = self._angles(torch.tensor(new)).double() - self._angles(torch.tensor(old)).double()
        return angles.cos().float(), angles.sin().float()

    def _angles(self, positions: Tensor) -> Tensor:
        return positions[:, None].float() * self.frequencies
