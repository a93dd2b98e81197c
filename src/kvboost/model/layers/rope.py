"""Rotary positions, from the model's own module, for rows of many sequences at once."""

import copy
import inspect
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kvboost.arrays import Ints
from kvboost.kernels.devices import indices, upload

BLOCK = 1024


@dataclass(frozen=True)
class Places:
    """A step's positions as the host has them, which saves reading them back from a device."""

    positions: Ints
    lengths: Ints | None = None  # of text that each row is scaled for, or 0. None is all zeros


current_places: ContextVar[Places] = ContextVar("current_places")


class Rotary:
    """Stands in for a rotary module, which would scale all rows by the furthest of them."""

    def __init__(self, module: nn.Module, switch: int) -> None:
        self.module, self._switch = copy.deepcopy(module).to("cpu", torch.float32), switch
        self._tables: dict[Any, tuple[Tensor, ...]] = {}
        self._calls: dict[Any, tuple[Any, ...]] = {}
        self._gives_one = False

    @staticmethod
    def fits(module: nn.Module) -> bool:
        turns = any(name.endswith("inv_freq") for name in module._buffers)
        return turns and list(inspect.signature(module.forward).parameters)[1:2] == ["position_ids"]

    def __call__(self, x: Tensor, position_ids: Tensor, *more: Any, **named: Any) -> Any:
        """Each part is [1, rows, width]. Models for images repeat a text's positions per axis."""
        key, axes = (more, *named.items()), position_ids.shape[:-1]
        self._calls[key] = axes, more, named
        places, plain = current_places.get(), position_ids.reshape(-1, position_ids.shape[-1])[0]
        positions, lengths = places.positions, places.lengths
        if lengths is not None:
            plain = indices(positions := positions * (lengths == 0), x.device)
        parts = tuple(table[:, plain] for table in self._table(key, int(positions.max()), x.device))
        for length in () if lengths is None else set(lengths.tolist()) - {0}:
            rows = np.flatnonzero(lengths == length)
            scaled = self._evaluate(key, torch.tensor(places.positions[rows]), length)
            for part, own in zip(parts, scaled, strict=True):
                part[:, indices(rows, x.device)] = upload(own, x.device)
        return parts[0] if self._gives_one else parts

    def frequencies(self, length: int) -> dict[str, Tensor]:
        """The module's buffers, as they are for a text of that length."""
        for key in self._calls:
            self._evaluate(key, torch.zeros(1, dtype=torch.long), length)
        return {name: x.clone() for name, x in self.module.named_buffers() if "inv_freq" in name}

    def forget(self) -> None:
        self._tables.clear()

    def _table(self, key: Any, position: int, device: torch.device) -> tuple[Tensor, ...]:
        """In fixed blocks, so that no value depends on the order of asking."""
        table = self._tables.get(key)
        blocks = [
            [upload(part, device) for part in self._evaluate(key, positions, 0)]
            for start in range(table[0].shape[1] if table else 0, position + 1, BLOCK)
            for positions in [torch.arange(start, start + BLOCK).clamp(max=self._switch - 1)]
        ]
        if blocks:
            columns = zip(*([table] if table else []), *blocks, strict=True)
            self._tables[key] = tuple(torch.cat(column, 1) for column in columns)
        return self._tables[key]

    @torch.inference_mode()
    def _evaluate(self, key: Any, positions: Tensor, length: int) -> tuple[Tensor, ...]:
        (axes, more, named), x = self._calls[key], torch.empty(0, dtype=torch.float32)
        furthest = torch.cat([positions, positions.new_tensor([max(0, length - 1)])])
        for asked in (positions.new_zeros(1), furthest):  # a short text undoes an earlier scaling
            given = self.module(x, asked.expand(*axes, -1), *more, **named)
        self._gives_one = isinstance(given, Tensor)
        return tuple(part[:, :-1] for part in ([given] if self._gives_one else given))
