"""The model spec: what the probe learns about a model, and all that `BatchedRunner` assumes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvboost.cache.spec import KVCacheSpec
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
class DecoderLayerSpec:
    """One decoder layer, with the indices of its attention calls and of its recurrent states."""

    name: str
    attention: range
    states: range
    # The first layer of its chain: a run of layers in which each takes the previous one's output
    # directly, and the same plain cos and sin. None if the layer is called in any other way.
    chain_start: int | None
    rotary_dim: int  # of that cos and sin


@dataclass(frozen=True)
class ModelSpec:
    """The structure of a model, as traced by the probe."""

    attention_layers: Sequence[AttentionLayerSpec]
    cache: KVCacheSpec  # in float32
    vocab_size: int
    context_length: int
    scaling: RopeScaling
    rotaries: Mapping[str, BatchedRotary]
    rope_sources: Sequence[RopeSource | None]  # for each layer of the pool; None if it has no RoPE
    cannot_move_reason: str | None  # why text cannot be moved, if it cannot
    layers: Sequence[DecoderLayerSpec]  # none if they could not be told apart
    towers: frozenset[str]  # the submodels that text never reaches, such as a vision encoder
    all_row_linears: frozenset[str]  # the linear layers that receive every row of a pass, in order

    def frequencies(self, rope_length: int) -> list[NDArray[np.float32]]:  # [layers, pairs]
        """Return each layer group's RoPE frequencies at a scaling length, padded with zeros."""
        used = {source.rotary for source in self.rope_sources if source}
        buffers = {name: self.rotaries[name].frequencies(rope_length) for name in used}
        rows: list[Any] = [
            s.sign * buffers[s.rotary][s.buffer].numpy() if s else [] for s in self.rope_sources
        ]
        tables = []
        for layers in (group.layers for group in self.cache.groups):
            tables.append(np.zeros((len(layers), max(len(rows[n]) for n in layers)), np.float32))
            for padded, number in zip(tables[-1], layers, strict=True):
                padded[: len(rows[number])] = rows[number]
        return tables
