"""KV as bytes: as it is, or quantized in the manner of KIVI (arXiv 2402.02750).

It uses NumPy alone, as it runs beside the model, and PyTorch would start more threads there.
"""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvboost.cache.spec import KVCacheSpec
from kvboost.cache.storage import HostKV

GROUPS = {8: 64, 4: 32}  # values that share a scale and a least value, by their bits
HALF = np.dtype("<f2")
LARGEST = float(np.finfo(HALF).max)

Floats = NDArray[np.float32]


class Codec:
    """Keys are grouped by channel over tokens, before rotation; values by token over channels."""

    def __init__(self, spec: KVCacheSpec, bits: int, frequencies: Floats) -> None:
        """`frequencies` is [layers, pairs]."""
        self.spec, self.bits = spec, bits
        alike = (frequencies == frequencies[:1]).all()
        self._frequencies = frequencies[: 1 if alike else None, None, None]
        self.lossy = bits in GROUPS

    def size(self, tokens: int) -> int:
        if not self.lossy:
            return tokens * self.spec.bytes_per_token
        return sum(_size(shape, self.bits) for shape in self._grouped(tokens))

    def key_size(self, tokens: int) -> int:
        """Of quantized keys, which the values follow."""
        return _size(self._grouped(tokens)[0], self.bits)

    def encode(self, kv: HostKV, position: int) -> bytes:
        """`position` is that of the first token."""
        if not self.lossy:
            return kv.tobytes()
        floats = _widened(kv, self.spec.numpy_dtype)
        keys, values = self._turned(floats[:, 0], position, -1), floats[:, 1]
        pairs = zip((keys, values), self._grouped(kv.shape[3]), strict=True)
        return b"".join(_quantized(x.reshape(shape), self.bits) for x, shape in pairs)

    def decode(self, data: memoryview, tokens: int, position: int) -> HostKV:
        """`data` must have the size that so many tokens have."""
        layers, heads, width = self.spec.num_layers, self.spec.kv_heads, self.spec.head_dim
        if not self.lossy:
            return np.frombuffer(data, self.spec.numpy_dtype).reshape(
                layers, 2, heads, tokens, width
            )
        first, second = self._grouped(tokens)
        keys, values = (
            _expanded(part, shape, self.bits).reshape(layers, heads, tokens, width)
            for part, shape in ((data, first), (data[self.key_size(tokens) :], second))
        )
        return _narrowed(
            np.stack([self._turned(keys, position, 1), values], 1), self.spec.numpy_dtype
        )

    def _grouped(self, tokens: int) -> list[tuple[int, int, int]]:
        """The shapes of the keys and of the values, with groups running along the middle."""
        planes, width = self.spec.num_layers * self.spec.kv_heads, self.spec.head_dim
        return [(planes, tokens, width), (planes * tokens, width, 1)]

    def _turned(self, keys: Floats, position: int, direction: int) -> Floats:
        positions = np.arange(position, position + keys.shape[-2], dtype=np.float32)
        angles = direction * positions[:, None] * self._frequencies
        cos, sin, half = np.cos(angles), np.sin(angles), self._frequencies.shape[-1]
        x, y = keys[..., :half], keys[..., half : 2 * half]
        return np.concatenate([x * cos - y * sin, y * cos + x * sin, keys[..., 2 * half :]], -1)


def _size(shape: tuple[int, int, int], bits: int) -> int:
    outer, length, inner = shape
    return 2 * HALF.itemsize * outer * -(-length // GROUPS[bits]) * inner + prod(shape) * bits // 8


def _quantized(x: Floats, bits: int) -> bytes:
    """Each group's least value, then each group's step, then the codes."""
    x, top = np.nan_to_num(x).clip(-LARGEST, LARGEST), 2**bits - 1
    starts = np.arange(0, x.shape[1], GROUPS[bits])
    least = np.minimum.reduceat(x, starts, 1).astype(HALF)
    step = ((np.maximum.reduceat(x, starts, 1) - least) / top).astype(HALF)
    x -= _spread(least, x.shape[1], bits)
    x /= _spread(np.where(step, step, 1), x.shape[1], bits)
    codes = np.rint(x).clip(0, top).astype(np.uint8).ravel()
    packed = codes[0::2] | codes[1::2] << 4 if bits == 4 else codes
    return b"".join([least.tobytes(), step.tobytes(), packed.tobytes()])


def _expanded(data: memoryview, shape: tuple[int, int, int], bits: int) -> Floats:
    outer, length, inner = shape
    groups = outer, -(-length // GROUPS[bits]), inner
    scales = np.frombuffer(data, HALF, 2 * prod(groups)).reshape(2, *groups)
    codes = np.frombuffer(data, np.uint8, prod(shape) * bits // 8, scales.nbytes)
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], 1)
    least, step = (_spread(each, length, bits) for each in scales)
    return codes.reshape(shape) * step + least


def _spread(of_groups: NDArray[Any], length: int, bits: int) -> Floats:
    return of_groups.astype(np.float32).repeat(GROUPS[bits], 1)[:, :length]


def _widened(kv: HostKV, dtype: np.dtype[Any]) -> Floats:
    if dtype == np.uint16:  # bfloat16
        return (kv.astype(np.uint32) << 16).view(np.float32)
    return kv.astype(np.float32)


def _narrowed(x: Floats, dtype: np.dtype[Any]) -> HostKV:
    if dtype == np.uint16:  # bfloat16
        return ((x.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
    return x.astype(dtype, copy=False)
