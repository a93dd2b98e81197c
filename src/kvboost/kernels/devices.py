"""Devices: which to use, and how to send it arrays without making the host wait."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from kvboost.errors import OptionError


def best_device(wanted: str | None) -> torch.device:
    """The wanted device if it is present, or else the best one if none is wanted."""
    counts = {
        "cuda": torch.cuda.device_count(),
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    present = [kind for kind, count in counts.items() if count]
    device = torch.device(wanted or present[0])
    if not 0 <= (device.index or 0) < counts.get(device.type, 0):
        raise OptionError(f"device {wanted} is not present; this machine has {', '.join(present)}")
    return device


def upload(values: ArrayLike | Tensor, device: torch.device, dtype: Any = None) -> Tensor:
    """A copy from ordinary memory would first wait for all the work that is queued."""
    host = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, dtype))
    if device.type != "cuda" or not host.is_cpu:
        return host.to(device)
    return host.pin_memory().to(device, non_blocking=True)


def indices(values: ArrayLike, device: torch.device) -> Tensor:
    return upload(values, device, np.int64)


def computing(device: torch.device) -> AbstractContextManager[Any]:
    """The block runs on the stream that transfers wait for, whichever the caller is on."""
    is_cuda = device.type == "cuda"
    return torch.cuda.stream(torch.cuda.default_stream(device)) if is_cuda else nullcontext()


def transferring(device: torch.device, *, after_work: bool) -> AbstractContextManager[Any]:
    """With CUDA, the block runs on the stream for KV that goes between tiers."""
    if device.type != "cuda":
        return nullcontext()
    stream = _transfers(device)
    if after_work:
        stream.wait_stream(torch.cuda.default_stream(device))
    return torch.cuda.stream(stream)


@cache
def _transfers(device: torch.device) -> Any:
    return torch.cuda.Stream(device)
