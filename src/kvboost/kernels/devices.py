"""Device selection, CUDA streams, and uploads and input buffers that do not make the host wait."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from kvboost.errors import OptionError

MIN_BUFFER_SIZE = 1024  # elements


def best_device(requested: str | None) -> torch.device:
    """Return the requested device, which must be present, or the best one if none is requested."""
    counts = {
        "cuda": torch.cuda.device_count(),
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    present = [kind for kind, count in counts.items() if count]
    device = torch.device(requested or present[0])
    if not 0 <= (device.index or 0) < counts.get(device.type, 0):
        raise OptionError(
            f"device {requested} is not present; this machine has {', '.join(present)}"
        )
    return device


def upload(values: ArrayLike | Tensor, device: torch.device, dtype: Any = None) -> Tensor:
    """Copy `values` to the device without blocking the host.

    On CUDA the copy goes through pinned memory, because a copy from pageable memory would first
    wait for all queued work.
    """
    host = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, dtype))
    if device.type != "cuda" or not host.is_cpu:
        return host.to(device)
    return host.pin_memory().to(device, non_blocking=True)


def indices(values: ArrayLike, device: torch.device) -> Tensor:
    """Upload `values` as an int64 tensor, for use as an index."""
    return upload(values, device, np.int64)


class InputBuffers:
    """Named device buffers that are refilled in place for each forward pass.

    A buffer keeps its address until it is given more values than it can hold. It then grows to the
    next power of two, so that a slot table that gains one entry a step seldom moves.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._is_host = device.type == "cpu"
        self._buffers: dict[str, Any] = {}  # NumPy arrays on a CPU, which are faster to fill

    def fill(self, name: str, values: ArrayLike, dtype: Any) -> Tensor:
        """Copy `values` to the start of a buffer, and return that part in their shape.

        A name must always be used with the same dtype. On CUDA the copy is queued behind the
        previous pass on the current stream, and the host does not wait for it.
        """
        array = np.asarray(values, dtype)
        buffer = self._buffers.get(name)
        if buffer is None or len(buffer) < array.size:
            buffer = self._buffers[name] = self._allocate(array.size, dtype)
        view = buffer[: array.size].reshape(array.shape)
        if self._is_host:
            view[...] = array
            return torch.from_numpy(view)
        host, is_cuda = torch.from_numpy(array), self.device.type == "cuda"
        # Each copy gets its own pinned memory, which PyTorch reuses only once the copy has run.
        filled: Tensor = view.copy_(host.pin_memory() if is_cuda else host, non_blocking=is_cuda)
        return filled

    def _allocate(self, size: int, dtype: Any) -> Any:
        array = np.empty(max(MIN_BUFFER_SIZE, 1 << (size - 1).bit_length()), dtype)
        if self._is_host:
            return array
        # A tensor that is made in inference mode could not be refilled outside it.
        with torch.inference_mode(False):
            return torch.empty_like(torch.from_numpy(array), device=self.device)


def compute_stream(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context that runs on the default CUDA stream, whichever the caller is on.

    That is the stream that KV transfers wait for.
    """
    is_cuda = device.type == "cuda"
    return torch.cuda.stream(torch.cuda.default_stream(device)) if is_cuda else nullcontext()


def transfer_stream(device: torch.device, *, after_work: bool) -> AbstractContextManager[Any]:
    """Return a context that runs on the CUDA stream for KV transfers between tiers.

    With `after_work`, that stream first waits for the work queued on the default stream.
    """
    if device.type != "cuda":
        return nullcontext()
    stream = _transfer_stream(device)
    if after_work:
        stream.wait_stream(torch.cuda.default_stream(device))
    return torch.cuda.stream(stream)


@cache
def _transfer_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)
