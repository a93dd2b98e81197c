"""How KVBoost 0.1.0 laid out the KV of the models whose layout has changed since.

That release ran MLA, Llama 4 and layers of different widths on the Hugging Face fallback. It also
kept a copy of shared KV for each layer, and did not recognize the RoPE of GPT-J or Hunyuan.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from kvboost.cache.spec import KVCacheSpec
from kvboost.cache.store.inherited import ReleasedLayout
from kvboost.model.layers.attention import AttentionLayerSpec
from kvboost.model.layers.rope import ANGLES
from kvboost.model.spec import ModelSpec

Floats = NDArray[np.float32]

FALLBACK_SLOT_WIDTH = 64  # the least channels of its keys, and of its values


@dataclass(frozen=True)
class ReleasedKV:
    layout: ReleasedLayout
    was_fallback: bool

    def for_all_ranks(self, world_size: int) -> "ReleasedKV":
        """Return the layout of the whole model, given that of one tensor-parallel rank."""
        spec = self.layout.spec.for_all_ranks(world_size)
        return replace(self, layout=replace(self.layout, spec=spec))


def released_kv(
    spec: ModelSpec, kv_dtype: torch.dtype, fallback_dtype: torch.dtype
) -> ReleasedKV | None:
    """Return the layout in which the release stored this model's KV, or None if it is today's."""
    cache, calls = spec.cache, spec.attention_layers
    owners = [call for call in calls if call.owns_kv]
    if cache.states:
        return None
    pairs = zip(owners, cache.layers, strict=True)
    is_chunked = any(call.params.is_chunked for call in calls)
    if (
        not cache.is_uniform
        or is_chunked
        or any(call.value_dim != layer.head_dim for call, layer in pairs)
    ):
        width = max(
            FALLBACK_SLOT_WIDTH, *map(sum, zip(*_fallback_widths(cache, owners), strict=True))
        )
        old = KVCacheSpec.uniform(1, 1, width + width % 2, fallback_dtype)
        convert = partial(_from_fallback, cache, owners)
        return ReleasedKV(ReleasedLayout(old, [np.zeros((1, 0), np.float32)], convert), True)
    had_rope = all(call.key_scale is None for call in owners) and not any(
        source.buffer in ANGLES for source in spec.rope_sources if source
    )
    if had_rope and len(owners) == len(calls):
        return None
    old = KVCacheSpec.uniform(len(calls), cache.kv_heads, cache.layers[0].head_dim, kv_dtype)
    frequencies = spec.frequencies(0)[0][
        [call.kv_layer for call in calls], : None if had_rope else 0
    ]
    kept = [number for number, call in enumerate(calls) if call.owns_kv]
    convert = partial(_from_batched, kept, [] if had_rope else owners)
    return ReleasedKV(ReleasedLayout(old, [frequencies], convert), False)


def _fallback_widths(cache: KVCacheSpec, owners: list[AttentionLayerSpec]) -> list[tuple[int, int]]:
    """Return the channels of each layer's keys and values in a `transformers` cache.

    For MLA, that cache has the latent as its keys, and the key's RoPE part as its values.
    """
    return [
        (call.value_dim, layer.head_dim - call.value_dim)
        if layer.is_latent
        else (layer.kv_heads * layer.head_dim, layer.kv_heads * call.value_dim)
        for layer, call in zip(cache.layers, owners, strict=True)
    ]


def _from_fallback(cache: KVCacheSpec, owners: list[AttentionLayerSpec], kv: Floats) -> Floats:
    """Convert [1, 2, 1, tokens, all layers' channels]."""
    ends, layers = np.cumsum(_fallback_widths(cache, owners), 0).T, []
    keys, values = (np.split(kv[0, half, 0], ends[half], 1) for half in range(2))
    for layer, call, *parts in zip(cache.layers, owners, keys, values, strict=False):
        k, v = (x.reshape(len(x), layer.kv_heads, -1).swapaxes(0, 1) for x in parts)
        if layer.is_latent:
            layers.append(_in_pool_form(call, np.concatenate([v, k], -1))[None])
        else:
            padding = (0, 0), (0, 0), (0, layer.head_dim - call.value_dim)
            layers.append(np.stack([_in_pool_form(call, k), np.pad(v, padding)]))
    return cache.join([np.stack([layers[n] for n in group.layers]) for group in cache.groups])


def _from_batched(kept: list[int], to_reorder: list[AttentionLayerSpec], kv: Floats) -> Floats:
    kv = kv[kept]
    for layer, call in zip(kv, to_reorder, strict=False):
        layer[0] = _in_pool_form(call, layer[0])
    return kv


def _in_pool_form(call: AttentionLayerSpec, keys: Floats) -> Floats:
    keys = keys if call.key_scale is None else keys / call.key_scale.numpy()
    return keys if call.order is None else keys[..., call.order.numpy()]
