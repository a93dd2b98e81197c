"""What the probe learns of a model, which is all that `BatchedRunner` assumes of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvboost.model.layers.attention import AttentionLayerSpec
from kvboost.model.layers.rope import Rotary
from kvboost.rope import RopeScaling


@dataclass(frozen=True)
class Turn:
    """Where a layer's frequencies are kept."""

    rotary: str
    buffer: str
    sign: int


@dataclass(frozen=True)
class ModelSpec:
    sites: Sequence[AttentionLayerSpec]
    heads: int  # of keys and values
    width: int
    vocab_size: int
    context_length: int
    scaling: RopeScaling
    rotaries: Mapping[str, Rotary]
    turns: Sequence[Turn | None]  # of each site; None does not rotate
    cannot_move_reason: str | None  # why text cannot be moved, if it cannot
    layers: Sequence[str]  # the names of the decoder layers, if each has one site
    # For each of those, the first of the layers before it from which it is reached with nothing in
    # between, and with the same plain cos and sin. None if it is called in some other way.
    chains: Sequence[int | None]
    whole: frozenset[str]  # the linear layers that are given all of a step's rows, in order

    def frequencies(self, rope_length: int) -> NDArray[np.float32]:  # [layers, pairs]
        used = {turn.rotary for turn in self.turns if turn}
        buffers = {name: self.rotaries[name].frequencies(rope_length) for name in used}
        rows: list[Any] = [
            t.sign * buffers[t.rotary][t.buffer].numpy() if t else [] for t in self.turns
        ]
        table = np.zeros((len(rows), max(map(len, rows))), np.float32)
        for line, row in zip(table, rows, strict=True):
            line[: len(row)] = row
        return table
