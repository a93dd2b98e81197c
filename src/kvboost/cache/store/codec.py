"""Encodes KV as bytes, either unchanged or quantized in the manner of KIVI (arXiv 2402.02750).

It uses only NumPy, because it runs in background threads, where PyTorch would start a second OpenMP
team beside the model's.
"""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvboost.cache.spec import KVCacheSpec
from kvboost.cache.storage import HostKV

GROUP_SIZES = {8: 64, 4: 32}  # for each bit width, how many values share a scale and a minimum
HALF = np.dtype("<f2")
HALF_MAX = float(np.finfo(HALF).max)

Floats = NDArray[np.float32]


class Codec:
    """Converts between a chunk's KV and the bytes in its record.

    For quantization, keys are grouped along the tokens of each channel, with their RoPE rotation
    undone. Values are grouped along the channels of each token.
    """

    def __init__(self, spec: KVCacheSpec, bits: int, frequencies: Floats) -> None:
        """`frequencies` holds the RoPE frequencies, and is [layers, rotated channel pairs]."""
        self.spec, self.bits = spec, bits
        same_in_all_layers = (frequencies == frequencies[:1]).all()
        self._frequencies = frequencies[: 1 if same_in_all_layers else None, None, None]
        self.lossy = bits in GROUP_SIZES

    def size(self, tokens: int) -> int:
        """Return the encoded size in bytes of the KV of `tokens` tokens."""
        if not self.lossy:
            return tokens * self.spec.bytes_per_token
        return sum(_quantized_size(shape, self.bits) for shape in self._group_shapes(tokens))

    def key_size(self, tokens: int) -> int:
        """Return the size in bytes of the quantized keys, which come before the values."""
        return _quantized_size(self._group_shapes(tokens)[0], self.bits)

    def encode(self, kv: HostKV, position: int) -> bytes:
        """Encode the KV of a chunk whose first token is at `position`."""
        if not self.lossy:
            return kv.tobytes()
        floats = _to_float32(kv, self.spec.numpy_dtype)
        keys, values = self._rotate(floats[:, 0], position, -1), floats[:, 1]
        pairs = zip((keys, values), self._group_shapes(kv.shape[3]), strict=True)
        return b"".join(_quantize(x.reshape(shape), self.bits) for x, shape in pairs)

    def decode(self, data: memoryview, tokens: int, position: int) -> HostKV:
        """Decode the KV of a chunk. `data` must be `size(tokens)` bytes long."""
        layers, headers, head_dim = self.spec.num_layers, self.spec.kv_heads, self.spec.head_dim
        if not self.lossy:
            return np.frombuffer(data, self.spec.numpy_dtype).reshape(
                layers, 2, headers, tokens, head_dim
            )
        key_shape, value_shape = self._group_shapes(tokens)
        keys, values = (
            _dequantize(part, shape, self.bits).reshape(layers, headers, tokens, head_dim)
            for part, shape in ((data, key_shape), (data[self.key_size(tokens) :], value_shape))
        )
        return _from_float32(
            np.stack([self._rotate(keys, position, 1), values], 1), self.spec.numpy_dtype
        )

    def converted(self, data: memoryview, dtype: np.dtype[Any]) -> memoryview:
        """Return encoded KV that a pool of `dtype` stored, as this codec would have encoded it."""
        if self.lossy or dtype == self.spec.numpy_dtype:
            return data
        floats = _to_float32(np.frombuffer(data, dtype), dtype)
        return _from_float32(floats, self.spec.numpy_dtype).view(np.uint8).data

    def _group_shapes(self, tokens: int) -> list[tuple[int, int, int]]:
        """Return shapes for the keys and for the values, in which groups run along axis 1."""
        planes, head_dim = self.spec.num_layers * self.spec.kv_heads, self.spec.head_dim
        return [(planes, tokens, head_dim), (planes * tokens, head_dim, 1)]

    def _rotate(self, keys: Floats, position: int, direction: int) -> Floats:
        """Apply RoPE to keys that start at `position`, or undo it if `direction` is -1."""
        positions = np.arange(position, position + keys.shape[-2], dtype=np.float32)
        angles = direction * positions[:, None] * self._frequencies
        cos, sin, half = np.cos(angles), np.sin(angles), self._frequencies.shape[-1]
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


def _to_float32(kv: HostKV, dtype: np.dtype[Any]) -> Floats:
    if dtype == np.uint16:  # bfloat16
        return (kv.astype(np.uint32) << 16).view(np.float32)
    return kv.astype(np.float32)


def _from_float32(x: Floats, dtype: np.dtype[Any]) -> HostKV:
    if dtype == np.uint16:  # bfloat16
        return ((x.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
    return x.astype(dtype, copy=False)
