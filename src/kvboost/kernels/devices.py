"""Device selection, CUDA streams, and copies between the host and a device."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from kvboost.errors import OptionError

MIN_BUFFER_SIZE = 1024  # elements

_mps_lock = threading.RLock()


def best_device(requested: str | None) -> torch.device:
    """Return the requested device, which must be present, or the best one if none is requested.

    On a Mac that is the CPU, if the C kernels are built. They keep quantized weights packed and
    fuse whole layers, where MPS runs the reference kernels.
    """
    counts = {
        "cuda": torch.cuda.device_count(),
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    present = [kind for kind, count in counts.items() if count]
    prefers_cpu = present[0] == "mps" and find_spec("kvboost.kernels._native")
    device = torch.device(requested or ("cpu" if prefers_cpu else present[0]))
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


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copy tensors to the host. On CUDA they arrive in pinned memory, after a single wait."""
    copies = [x.to("cpu", non_blocking=x.is_cuda) for x in tensors]
    wait_for(tensors[0].device)
    return copies


def wait_for(device: torch.device) -> None:
    """Wait for the work that is queued on the current stream."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    elif device.type == "mps":
        torch.mps.synchronize()


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """Time `work` on a CUDA device, including any gaps in which the device waits for the host."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record(stream := torch.cuda.current_stream(device))
    work()
    end.record(stream)
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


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
        self.reserve(name, array.size, dtype)
        view = self._buffers[name][: array.size].reshape(array.shape)
        if self._is_host:
            view[...] = array
            return torch.from_numpy(view)
        host, is_cuda = torch.from_numpy(array), self.device.type == "cuda"
        # Each copy gets its own pinned memory, which PyTorch reuses only once the copy has run.
        filled: Tensor = view.copy_(host.pin_memory() if is_cuda else host, non_blocking=is_cuda)
        return filled

    def reserve(self, name: str, size: int, dtype: Any) -> None:
        """Make room for `size` values, so that no smaller `fill` moves the buffer."""
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers[name] = self._allocate(size, dtype)

    def _allocate(self, size: int, dtype: Any) -> Any:
        array = np.empty(max(MIN_BUFFER_SIZE, 1 << (size - 1).bit_length()), dtype)
        if self._is_host:
            return array
        # A tensor that is made in inference mode could not be refilled outside it.
        with torch.inference_mode(False):
            return torch.empty_like(torch.from_numpy(array), device=self.device)


def exclusive(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context that keeps other threads off an MPS device. Other devices need none.

    MPS crashes if two threads use it at once (pytorch#197805). Take no other lock inside it.
    """
    return _mps_lock if device.type == "mps" else nullcontext()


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
        return exclusive(device)
    stream = _transfer_stream(device)
    if after_work:
        stream.wait_stream(torch.cuda.default_stream(device))
    return torch.cuda.stream(stream)


@cache
def _transfer_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)
