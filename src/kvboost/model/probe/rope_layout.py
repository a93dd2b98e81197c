"""Infers each layer's RoPE layout from the keys of one sequence at two positions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from kvboost.model.probe.attention_trace import AttentionCall
from kvboost.model.spec import RopeSource

TOLERANCE = 5e-3  # relative to the largest key or value


@dataclass(frozen=True)
class TracePair:
    """The calls that own KV in two passes `shift` positions apart, and the RoPE frequencies."""

    near: Sequence[AttentionCall]
    far: Sequence[AttentionCall]
    shift: int
    buffers: Mapping[str, Mapping[str, Tensor]]


@dataclass(frozen=True)
class _Candidate:
    """A possible RoPE layout, in which channel `first[i]` is paired with `second[i]`."""

    source: RopeSource | None
    first: range = range(0)
    second: range = range(0)


class RopeLayout(NamedTuple):
    """How one layer's keys rotate. `AttentionLayerSpec` explains the last two fields."""

    source: RopeSource | None = None
    order: Tensor | None = None
    key_scale: Tensor | None = None


def find_rope_layouts(
    pairs: Sequence[TracePair], groups: Sequence[Sequence[int]]
) -> list[RopeLayout] | None:
    """Return each layer's RoPE layout. The layers of one of the `groups` share a pool tensor.

    The result is None if values depend on position, if a layer matches no candidate, or if no layer
    uses RoPE.
    """
    layouts = [RopeLayout()] * len(pairs[0].near)
    for layers in groups:
        head_dim, found = pairs[0].near[layers[0]].keys.shape[-1], []
        candidates = list(_candidates(pairs[0].buffers, head_dim))
        for layer in layers:
            if not (match := _match(pairs, layer, candidates)):
                return None
            found.append(match)
            # The next layer probably has the same layout.
            candidates.insert(0, candidates.pop(candidates.index(match[0])))
        half = max(len(candidate.first) for candidate, _ in found)
        for layer, (candidate, scale) in zip(layers, found, strict=True):
            order = _channel_order(candidate, half, head_dim)
            layouts[layer] = RopeLayout(candidate.source, order, scale)
    return layouts if any(layout.source for layout in layouts) else None


def _match(
    pairs: Sequence[TracePair], layer: int, candidates: Sequence[_Candidate]
) -> tuple[_Candidate, Tensor | None] | None:
    """Return the first candidate that predicts a layer's far keys, with any scale that it needs."""
    if any(_relative_error(p.near[layer].values, p.far[layer].values) > TOLERANCE for p in pairs):
        return None
    for scale, candidate in product([None, *pairs[0].near[layer].norm_weights], candidates):
        factor = 1 if scale is None else scale
        errors = (
            _relative_error(
                _rotated(p, p.near[layer].keys / factor, candidate), p.far[layer].keys / factor
            )
            for p in pairs
        )
        if all(error < TOLERANCE for error in errors):
            return candidate, scale
    return None


def _candidates(buffers: Mapping[str, Mapping[str, Tensor]], head_dim: int) -> Iterator[_Candidate]:
    """Yield half-split and interleaved layouts, at either end of a head, and last no RoPE."""
    for rotary, module_buffers in buffers.items():
        for (name, frequencies), sign in product(module_buffers.items(), (1, -1)):
            source, n = RopeSource(rotary, name, sign), len(frequencies)
            for at in dict.fromkeys([0, head_dim - 2 * n]) if 2 * n <= head_dim else ():
                yield _Candidate(source, range(at, at + n), range(at + n, at + 2 * n))
                yield _Candidate(source, range(at, at + 2 * n, 2), range(at + 1, at + 2 * n, 2))
    yield _Candidate(None)


def _rotated(pair: TracePair, keys: Tensor, candidate: _Candidate) -> Tensor:
    """Rotate near keys in place, to the far ones that a candidate predicts."""
    if source := candidate.source:
        angles = source.sign * pair.shift * pair.buffers[source.rotary][source.buffer]
        x, y = keys[..., candidate.first], keys[..., candidate.second]
        keys[..., candidate.first] = x * angles.cos() - y * angles.sin()
        keys[..., candidate.second] = y * angles.cos() + x * angles.sin()
    return keys


def _relative_error(a: Tensor, b: Tensor) -> float:
    return float(((a - b).abs().max() / b.abs().max()).nan_to_num(1))


def _channel_order(candidate: _Candidate, half: int, head_dim: int) -> Tensor | None:
    """Return the permutation into the pool's channel order, or None if none is needed.

    A layer with fewer than `half` rotated pairs is padded with unrotated channels.
    """
    unrotated = [
        channel
        for channel in range(head_dim)
        if channel not in candidate.first and channel not in candidate.second
    ]
    spare = half - len(candidate.first)
    order = [*candidate.first, *unrotated[:spare], *candidate.second, *unrotated[spare:]]
    return None if order == sorted(order) else torch.tensor(order)
