"""The model spec: what the probe learns about a model, and all that `BatchedRunner` assumes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvboost.model.layers.attention import AttentionLayerSpec
from kvboost.model.layers.rope import BatchedRotary
from kvboost.rope import RopeScaling


@dataclass(frozen=True)
class RopeSource:
    """The rotary module and buffer that hold a layer's RoPE frequencies, and their sign."""

    rotary: str
    buffer: str
    sign: int


@dataclass(frozen=True)
class ModelSpec:
    """The structure of a model, as traced by the probe."""

    attention_layers: Sequence[AttentionLayerSpec]
    kv_heads: int
    head_dim: int
    vocab_size: int
    context_length: int
    scaling: RopeScaling
    rotaries: Mapping[str, BatchedRotary]
    rope_sources: Sequence[RopeSource | None]  # for each attention layer; None if it has no RoPE
    cannot_move_reason: str | None  # why text cannot be moved, if it cannot
    layers: Sequence[str]  # the decoder layers' names, if each calls attention exactly once
    # For each decoder layer, the first layer of its chain: a run of layers in which each takes the
    # previous one's output directly, with the same plain cos and sin. None if the layer is called
    # in any other way.
    chain_starts: Sequence[int | None]
    all_row_linears: frozenset[str]  # the linear layers that receive every row of a pass, in order

    def frequencies(self, rope_length: int) -> NDArray[np.float32]:  # [layers, pairs]
        """Return each layer's RoPE frequencies at a RoPE scaling length, padded with zeros."""
        used = {source.rotary for source in self.rope_sources if source}
        buffers = {name: self.rotaries[name].frequencies(rope_length) for name in used}
        rows: list[Any] = [
            s.sign * buffers[s.rotary][s.buffer].numpy() if s else [] for s in self.rope_sources
        ]
        table = np.zeros((len(rows), max(map(len, rows))), np.float32)
        for padded, row in zip(table, rows, strict=True):
            padded[: len(row)] = row
        return table
