"""Replacements for two modules of Llama 4 that follow no interface of `transformers`."""

import copy
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kvboost.kernels.devices import indices
from kvboost.model.compat import CACHE_NAME
from kvboost.model.layers.rope import current_positions


def counts_positions_from_cache(module: Any) -> bool:
    return type(module).__name__ == "Llama4TextAttention"


class AttentionAtPositions:
    """The `forward` of attention that scales its queries by position.

    The module numbers its rows from the length of its cache. So it is given this as its cache,
    which reports a length for each row: the one that makes its number its position.
    """

    def __init__(self, patched: Any) -> None:
        self._forward = copy.copy(patched).forward

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._device = hidden_states.device
        return self._forward(hidden_states, *args, **kwargs | {CACHE_NAME: self})

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        host = current_positions.get()
        positions = indices(host.positions, self._device) if host.padded is None else host.padded
        return positions - torch.arange(len(positions), device=self._device)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values


def is_dense_experts(module: Any) -> bool:
    """Return whether a module runs every expert on every row, with zeros for those not routed."""
    return type(module).__name__ == "Llama4TextExperts"


def as_interface(module: Any) -> Any:
    """Return dense experts as the experts interface of `transformers` would describe them."""

    def apply_gate(gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return up * module.act_fn(gate)  # type: ignore[no-any-return]

    weights = {name: getattr(module, name) for name in ("gate_up_proj", "down_proj")}
    layout = {"is_transposed": True, "is_concatenated": True, "has_gate": True, "has_bias": False}
    return SimpleNamespace(**weights, **layout, _apply_gate=apply_gate)
