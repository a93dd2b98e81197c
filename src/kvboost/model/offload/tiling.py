"""Runs each layer over a long step one tile of rows at a time, so its weights load only once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kvboost.model.layers.attention import EarlyExit, current_forward, set_context
from kvboost.model.layers.lora import AdapterRows, current_adapters


class TiledForward:
    """The `forward` of a layer that loads its weights and then runs tile by tile.

    Rows ascend within a sequence, so the KV that a tile attends to is already written.
    """

    def __init__(self, forward: Callable[..., Any], load_layer: Callable[[], None]) -> None:
        self._forward, self._load_layer = forward, load_layer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._load_layer()
        context, outputs = current_forward.get(), []
        if not context.tiles:
            return self._forward(*args, **kwargs)
        for rows, layout in context.tiles:
            tile_context = replace(context, layout=layout, tiles=())
            tile_args, tile_kwargs = _slice_rows((args, kwargs), rows, context.layout.rows)
            adapters = _slice_adapters(current_adapters.get(), rows)
            with (
                set_context(current_forward, tile_context),
                set_context(current_adapters, adapters),
            ):
                try:
                    outputs.append(self._forward(*tile_args, **tile_kwargs))
                except EarlyExit:
                    continue
        if not outputs:
            raise EarlyExit
        context.layer, context.state = tile_context.layer, tile_context.state
        if isinstance(outputs[0], Tensor):
            return torch.cat(outputs, 1)
        return torch.cat([item[0] for item in outputs], 1), *outputs[0][1:]


def _slice_rows(value: Any, rows: slice, total: int) -> Any:
    """Slice every [1, total, ...] tensor in a layer's arguments to `rows`."""
    if isinstance(value, Tensor):
        return value[:, rows] if value.shape[:2] == (1, total) else value
    if type(value) is dict:
        return {name: _slice_rows(item, rows, total) for name, item in value.items()}
    return (
        tuple(_slice_rows(item, rows, total) for item in value) if type(value) is tuple else value
    )


def _slice_adapters(adapters: Sequence[AdapterRows], rows: slice) -> list[AdapterRows]:
    """Return each adapter's rows within a tile, counted from the start of the tile."""

    def within(index: Tensor) -> Tensor:
        return index[(index >= rows.start) & (index < rows.stop)].sub(rows.start)

    return [(adapter, None if index is None else within(index)) for adapter, index in adapters]
