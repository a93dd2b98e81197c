"""Encodes KV as bytes, either unchanged or quantized in the manner of KIVI (arXiv 2402.02750).

It uses only NumPy, because it runs in background threads, where PyTorch would start a second OpenMP
team beside the model's.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvboost.cache.spec import HostKV, KVCacheSpec, LayerGroup

GROUP_SIZES = {8: 64, 4: 32}  # for each bit width, how many values share a scale and a minimum
HALF = np.dtype("<f2")
HALF_MAX = float(np.finfo(HALF).max)

Floats = NDArray[np.float32]


class Codec:
    """Converts between a chunk's KV and the bytes in its record.

    For quantization, keys and latents are grouped along the tokens of each channel, with their RoPE
    rotation undone. Values are grouped along the channels of each token.
    """

    def __init__(self, spec: KVCacheSpec, bits: int, frequencies: Sequence[Floats]) -> None:
        """`frequencies` holds each layer group's RoPE frequencies: [layers, rotated pairs]."""
        self.spec, self.bits, self.frequencies = spec, bits, frequencies
        self.lossy = bits in GROUP_SIZES

    def size(self, tokens: int) -> int:
        """Return the encoded size in bytes of the KV of `tokens` tokens."""
        if not self.lossy:
            return tokens * self.spec.bytes_per_token
        shapes = (shape for group in self.spec.groups for shape in _plane_shapes(group, tokens))
        return sum(_quantized_size(shape, self.bits) for shape in shapes)

    def key_size(self, tokens: int) -> int:
        """Return the size in bytes of the first group's quantized keys, which come first."""
        return _quantized_size(_plane_shapes(self.spec.groups[0], tokens)[0], self.bits)

    def encode(self, kv: HostKV, position: int) -> bytes:
        """Encode the KV of a chunk whose first token is at `position`."""
        if not self.lossy:
            return kv.tobytes()
        encoded, parts = [], self.spec.split(to_float32(kv, self.spec.numpy_dtype))
        for group, frequencies, part in zip(self.spec.groups, self.frequencies, parts, strict=True):
            planes = _rotate(part[:, 0], frequencies, position, -1), part[:, -1]
            for plane, shape in zip(planes, _plane_shapes(group, kv.shape[3]), strict=False):
                encoded.append(_quantize(plane.reshape(shape), self.bits))
        return b"".join(encoded)

    def decode(self, data: memoryview, tokens: int, position: int) -> HostKV:
        """Decode the KV of a chunk. `data` must be `size(tokens)` bytes long."""
        if not self.lossy:
            return np.frombuffer(data, self.spec.numpy_dtype).reshape(self.spec.host_shape(tokens))
        parts = []
        for group, frequencies in zip(self.spec.groups, self.frequencies, strict=True):
            planes, (layers, _, *rest) = [], group.shape(tokens)
            for shape in _plane_shapes(group, tokens):
                planes.append(_dequantize(data, shape, self.bits).reshape(layers, *rest))
                data = data[_quantized_size(shape, self.bits) :]
            planes[0] = _rotate(planes[0], frequencies, position, 1)
            parts.append(np.stack(planes, 1))
        return from_float32(self.spec.join(parts), self.spec.numpy_dtype)


def _plane_shapes(group: LayerGroup, tokens: int) -> list[tuple[int, int, int]]:
    """Return a shape for the keys and one for any values, in which groups run along axis 1."""
    layers, planes, kv_heads, _, head_dim = group.shape(tokens)
    heads = layers * kv_heads
    return [(heads, tokens, head_dim), (heads * tokens, head_dim, 1)][:planes]


def _rotate(keys: Floats, frequencies: Floats, position: int, direction: int) -> Floats:
    """Apply RoPE to keys that start at `position`, or undo it if `direction` is -1."""
    same_in_all_layers = (frequencies == frequencies[:1]).all()
    positions = np.arange(position, position + keys.shape[-2], dtype=np.float32)
    angles = positions[:, None] * frequencies[: 1 if same_in_all_layers else None, None, None]
    cos, sin, half = np.cos(direction * angles), np.sin(direction * angles), frequencies.shape[-1]
    x, y = keys[..., :half], keys[..., half : 2 * half]
    return np.concatenate([x * cos - y * sin, y * cos + x * sin, keys[..., 2 * half :]], -1)


def _quantized_size(shape: tuple[int, int, int], bits: int) -> int:
    outer, length, inner = shape
    return (
        2 * HALF.itemsize * outer * -(-length // GROUP_SIZES[bits]) * inner
        + prod(shape) * bits // 8
    )


def _quantize(x: Floats, bits: int) -> bytes:
    """Return every group's minimum, then every group's scale, then the packed integers."""
    x, max_level = np.nan_to_num(x).clip(-HALF_MAX, HALF_MAX), 2**bits - 1
    starts = np.arange(0, x.shape[1], GROUP_SIZES[bits])
    minimum = np.minimum.reduceat(x, starts, 1).astype(HALF)
    scale = ((np.maximum.reduceat(x, starts, 1) - minimum) / max_level).astype(HALF)
    x -= _repeat_groups(minimum, x.shape[1], bits)
    x /= _repeat_groups(np.where(scale, scale, 1), x.shape[1], bits)
    levels = np.rint(x).clip(0, max_level).astype(np.uint8).ravel()
    packed = levels[0::2] | levels[1::2] << 4 if bits == 4 else levels
    return b"".join([minimum.tobytes(), scale.tobytes(), packed.tobytes()])


def _dequantize(data: memoryview, shape: tuple[int, int, int], bits: int) -> Floats:
    outer, length, inner = shape
    groups = outer, -(-length // GROUP_SIZES[bits]), inner
    parameters = np.frombuffer(data, HALF, 2 * prod(groups)).reshape(2, *groups)
    levels = np.frombuffer(data, np.uint8, prod(shape) * bits // 8, parameters.nbytes)
    if bits == 4:
        levels = np.stack([levels & 15, levels >> 4], 1)
    minimum, scale = (_repeat_groups(parameter, length, bits) for parameter in parameters)
    return levels.reshape(shape) * scale + minimum


def _repeat_groups(per_group: NDArray[Any], length: int, bits: int) -> Floats:
    """Repeat each group's parameter for every value in the group."""
    return per_group.astype(np.float32).repeat(GROUP_SIZES[bits], 1)[:, :length]


def to_float32(kv: HostKV, dtype: np.dtype[Any]) -> Floats:
    if dtype == np.uint16:  # bfloat16
        return (kv.astype(np.uint32) << 16).view(np.float32)
    return kv.astype(np.float32)


def from_float32(x: Floats, dtype: np.dtype[Any]) -> HostKV:
    if dtype == np.uint16:  # bfloat16
        return ((x.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
    return x.astype(dtype, copy=False)
