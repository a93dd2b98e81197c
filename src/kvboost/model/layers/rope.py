"""RoPE cos and sin from the model's own rotary module, for the rows of many sequences at once."""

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

BLOCK = 1024  # positions by which a cos and sin table grows
# A module that only looks up a table has its frequencies read from the angles at position 1. It may
# return the sine first or the cosine.
ANGLES = "angles, sine first", "angles, cosine first"


@dataclass(frozen=True)
class HostPositions:
    """The host's copy of a pass's positions, which saves reading them back from the device."""

    positions: Ints
    lengths: Ints | None = None  # each row's RoPE scaling length, or 0; None means all zeros
    padded: Tensor | None = None  # what the model is given: on the device, with a graph's padding


current_positions: ContextVar[HostPositions] = ContextVar("current_positions")


class BatchedRotary:
    """A replacement for a rotary module that scales each row by its own RoPE scaling length.

    The model's module would scale all rows by the furthest position in the batch.
    """

    def __init__(self, module: nn.Module, threshold: int) -> None:
        self.module, self._threshold = copy.deepcopy(module).to("cpu", torch.float32), threshold
        self._tables: dict[Any, tuple[Tensor, ...]] = {}
        self._calls: dict[Any, tuple[Any, ...]] = {}
        self._returns_one_tensor = False

    @staticmethod
    def supports(module: nn.Module) -> bool:
        """Return whether this is a rotary module: it holds frequencies or a table of angles."""
        has_frequencies = any(name.endswith("inv_freq") for name in module._buffers)
        if not has_frequencies and not type(module).__name__.endswith("RotaryEmbedding"):
            return False
        return list(inspect.signature(module.forward).parameters)[1:2] == ["position_ids"]

    def __call__(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Return what the module would, usually cos and sin, each [1, rows, rotary_dim].

        Multimodal models repeat the positions of text for each axis, so only the first is read.
        """
        key, axes = (args, *kwargs.items()), position_ids.shape[:-1]
        self._calls[key] = axes, args, kwargs
        host = current_positions.get()
        unscaled = position_ids.reshape(-1, position_ids.shape[-1])[0]
        positions, lengths = host.positions, host.lengths
        if lengths is not None:
            unscaled = indices(positions := positions * (lengths == 0), x.device)
        parts = tuple(
            table[:, unscaled] for table in self._table(key, int(positions.max()), x.device)
        )
        for length in () if lengths is None else set(lengths.tolist()) - {0}:
            rows = np.flatnonzero(lengths == length)
            scaled = self._evaluate(key, torch.tensor(host.positions[rows]), length)
            for part, values in zip(parts, scaled, strict=True):
                part[:, indices(rows, x.device)] = upload(values, x.device)
        return parts[0] if self._returns_one_tensor else parts

    def frequencies(self, length: int) -> dict[str, Tensor]:
        """Return the module's frequency buffers at a RoPE scaling length."""
        for key in self._calls:
            at_one = self._evaluate(key, torch.ones(1, dtype=torch.long), length)
        buffers = {name: x.clone() for name, x in self.module.named_buffers() if "inv_freq" in name}
        if buffers or not self._calls or len(at_one) != 2:
            return buffers
        first, second = (x.flatten() for x in at_one)
        return dict(zip(ANGLES, (first.atan2(second), second.atan2(first)), strict=True))

    @property
    def tables(self) -> list[Tensor]:
        """The cos and sin tables. A table that grows is replaced by a new tensor."""
        return [part for table in self._tables.values() for part in table]

    def clear_tables(self) -> None:
        self._tables.clear()

    def _table(self, key: Any, position: int, device: torch.device) -> tuple[Tensor, ...]:
        """Return the unscaled tables, extended to cover `position`.

        They grow in fixed blocks, so that no value depends on the order of requests.
        """
        table = self._tables.get(key)
        blocks = [
            [upload(part, device) for part in self._evaluate(key, positions, 0)]
            for start in range(table[0].shape[1] if table else 0, position + 1, BLOCK)
            for positions in [torch.arange(start, start + BLOCK).clamp(max=self._threshold - 1)]
        ]
        if blocks:
            columns = zip(*([table] if table else []), *blocks, strict=True)
            self._tables[key] = tuple(torch.cat(column, 1) for column in columns)
        return self._tables[key]

    @torch.inference_mode()
    def _evaluate(self, key: Any, positions: Tensor, length: int) -> tuple[Tensor, ...]:
        """Run the module on `positions`, as if the sequence were at least `length` tokens long."""
        (axes, args, kwargs), x = self._calls[key], torch.empty(0, dtype=torch.float32)
        furthest = torch.cat([positions, positions.new_tensor([max(0, length - 1)])])
        # The first call, for a short sequence, resets any earlier scaling.
        for position_ids in (positions.new_zeros(1), furthest):
            output = self.module(x, position_ids.expand(*axes, -1), *args, **kwargs)
        self._returns_one_tensor = isinstance(output, Tensor)
        return tuple(part[:, :-1] for part in ([output] if self._returns_one_tensor else output))
