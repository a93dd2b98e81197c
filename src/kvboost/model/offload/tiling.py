"""Runs a layer on a long step's rows a tile at a time, so that its weights are fetched once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kvboost.model.layers.attention import Reached, current_step, holding
from kvboost.model.layers.lora import Share, current_adapters


class Tiled:
    """Rows ascend within a sequence, so each tile finds its past already written."""

    def __init__(self, forward: Callable[..., Any], enter: Callable[[], None]) -> None:
        self._forward, self._enter = forward, enter

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        self._enter()
        step, outputs = current_step.get(), []
        if not step.tiles:
            return self._forward(*arguments, **named)
        for rows, layout in step.tiles:
            own = replace(step, layout=layout, tiles=())
            some, some_named = _cut((arguments, named), rows, step.layout.rows)
            shares = _cut_shares(current_adapters.get(), rows)
            with holding(current_step, own), holding(current_adapters, shares):
                try:
                    outputs.append(self._forward(*some, **some_named))
                except Reached:
                    continue
        if not outputs:
            raise Reached
        step.layer = own.layer
        if isinstance(outputs[0], Tensor):
            return torch.cat(outputs, 1)
        return torch.cat([each[0] for each in outputs], 1), *outputs[0][1:]


def _cut(value: Any, rows: slice, total: int) -> Any:
    if isinstance(value, Tensor):
        return value[:, rows] if value.shape[:2] == (1, total) else value
    if type(value) is dict:
        return {name: _cut(each, rows, total) for name, each in value.items()}
    return tuple(_cut(each, rows, total) for each in value) if type(value) is tuple else value


def _cut_shares(shares: Sequence[Share], rows: slice) -> list[Share]:
    return [
        (adapter, own if own is None else own[(own >= rows.start) & (own < rows.stop)] - rows.start)
        for adapter, own in shares
    ]
