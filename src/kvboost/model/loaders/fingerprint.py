"""The model fingerprint: a hash of everything that shapes KV, but not of the name or path."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, Self

import torch
from torch import Tensor

from kvboost.kernels.pages import advise
from kvboost.model.progress import byte_progress

PAGE_OUT = 21  # Linux's MADV_PAGEOUT, which preserves the content of any kind of memory
PART_BYTES, SAMPLE_VALUES = 1 << 26, 1 << 12

# These settings do not affect KV, and differ between ways of saving and loading one model.
IGNORED_SETTINGS = {"architectures", "dtype", "transformers_version", "use_cache", "return_dict"}


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose values are read part by part, so that it need not be in memory whole."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    parts: Callable[[], Iterable[Tensor]]  # in row-major order

    @classmethod
    def of(cls, tensor: Tensor, page_out: bool = False) -> Self:
        def parts() -> Iterator[Tensor]:
            for part in _as_bytes(tensor).split(PART_BYTES):
                yield part
                if page_out and sys.platform == "linux":
                    advise(part.data_ptr(), part.nbytes, PAGE_OUT)

        return cls(tensor.dtype, tuple(tensor.shape), parts)

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


def fingerprint(model: Any, *, page_out: bool = False) -> bytes:
    """Return the SHA-256 of a model's config, parameters and buffers.

    With `page_out`, weights that are mapped from a file are paged out again once they are hashed.
    """
    parameters = {name: LazyTensor.of(x, page_out) for name, x in model.named_parameters()}
    return hash_model(model.config, parameters | buffers_of(model))


def sampled_fingerprint(model: Any) -> bytes:
    """Return a hash like `fingerprint`, but of only the first and last values of each parameter."""

    def sampled(x: Tensor) -> LazyTensor:
        rows = [x[(end,) * (x.ndim - 1)] for end in (0, -1)] if x.ndim and x.numel() else []
        ends = [row[part] for row in rows for part in (slice(SAMPLE_VALUES), slice(-1, None))]
        return LazyTensor(x.dtype, tuple(x.shape), lambda: ends or [x])

    parameters = {name: sampled(x) for name, x in model.named_parameters()}
    return hash_model(model.config, parameters | buffers_of(model))


def buffers_of(model: Any) -> dict[str, LazyTensor]:
    """Return the buffers without their last bits, in which processors may differ at load."""
    return {n: LazyTensor.of(x.float().view(torch.int32) >> 8) for n, x in model.named_buffers()}


def hash_model(config: Any, tensors: Mapping[str, LazyTensor]) -> bytes:
    """Return the SHA-256 of a config and named tensors. Stored KV depends on every byte hashed."""
    digest = sha256(
        json.dumps([config.model_type, _settings(config)], sort_keys=True, default=str).encode()
    )
    with byte_progress("Hashing weights", sum(x.nbytes for x in tensors.values())) as advance:
        for name, tensor in sorted(tensors.items()):
            digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
            for part in tensor.parts():
                digest.update(_as_bytes(part).numpy().data)
                advance(part.nbytes)
    return digest.digest()


def _settings(config: Any) -> dict[str, Any]:
    """Return the settings that may shape KV.

    Those at their defaults are left out, so that a setting that `transformers` adds later does not
    invalidate stored KV.
    """
    defaults = {}
    with suppress(Exception):  # some configs cannot be made without arguments
        defaults = type(config)().to_dict()
    return {
        name: value
        for name, value in config.to_dict().items()
        if value != defaults.get(name)
        and name not in IGNORED_SETTINGS
        and not name.startswith(("_", "output_"))
        and not name.endswith("_token_id")
    }


def _as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().cpu().contiguous().view(-1)
    # A single value is contiguous with any stride, but only a stride of 1 can be viewed as bytes.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)
