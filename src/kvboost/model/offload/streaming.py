"""Layers that stay off the compute device, and pass through two buffers on it."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import torch
from torch import Tensor

from kvboost.kernels import Matrix, laid_out, spaced_size
from kvboost.kernels.spill import SpillFile, page_in, page_out


class Transport(Protocol):
    def keep(self, data: Tensor, buffer: int) -> Tensor:
        """Take the next layer's bytes. Returns where they will be once they are in that buffer."""

    def begin(self, layer: int, buffer: int, old: int | None) -> None:
        """Start to replace `old`, with which all work has been asked for."""

    def wait(self, buffer: int) -> None: ...


class Mapped:
    """From a disk to memory. A buffer is a layer's own mapping, so nothing is copied."""

    def __init__(self, folder: str | None) -> None:
        self.spill, self._thread = SpillFile(folder), ThreadPoolExecutor(1, "kvboost-weights")
        self._layers: list[Tensor] = []
        self._loading: dict[int, Future[None]] = {}

    def keep(self, data: Tensor, buffer: int) -> Tensor:
        self._layers.append(self.spill.append(data))
        return self._layers[-1]

    def begin(self, layer: int, buffer: int, old: int | None) -> None:
        def swap() -> None:
            if old is not None:
                page_out(self._layers[old])
            page_in(self._layers[layer])

        try:
            self._loading[buffer] = self._thread.submit(swap)
        except RuntimeError:  # Python is exiting, and starts no more work in threads
            swap()

    def wait(self, buffer: int) -> None:
        if loading := self._loading.pop(buffer, None):
            loading.result()


class Copied:
    """From host memory to a device: with CUDA, from pinned memory on a stream of its own."""

    def __init__(self, device: torch.device, size: int) -> None:
        self._buffers = torch.empty(2, size, dtype=torch.uint8, device=device)
        self._stream: Any = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._layers: list[Tensor] = []
        self._arrivals: dict[int, Any] = {}

    def keep(self, data: Tensor, buffer: int) -> Tensor:
        self._layers.append(data.pin_memory() if self._stream else data)
        return self._buffers[buffer, : len(data)]

    def begin(self, layer: int, buffer: int, old: int | None) -> None:
        data = self._layers[layer]
        if not self._stream:
            self._buffers[buffer, : len(data)] = data
            return
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            self._buffers[buffer, : len(data)].copy_(data, non_blocking=True)
        self._arrivals[buffer] = self._stream.record_event()

    def wait(self, buffer: int) -> None:
        if arrival := self._arrivals.pop(buffer, None):
            torch.cuda.current_stream(self._stream.device).wait_event(arrival)


def transport_for(device: torch.device, size: int, folder: str | None) -> Transport:
    return Mapped(folder) if device.type == "cpu" else Copied(device, size)


class Streamer:
    """Layer `n` always uses buffer `n % 2`, so its matrices have one address for good."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.layers = self.loads = 0
        self._held: list[int | None] = [None, None]

    def add(self, matrices: Sequence[Matrix]) -> list[Matrix]:
        """The same, as they will stand in their buffer."""
        data = torch.empty(spaced_size(matrices), dtype=torch.uint8, device="cpu")
        laid_out(matrices, data)
        self.layers += 1
        return laid_out(matrices, self.transport.keep(data, (self.layers - 1) % 2), copy=False)

    def enter(self, layer: int) -> None:
        """Wait for it, and have the next one load while it computes."""
        self._load(layer)
        self.transport.wait(layer % 2)
        if (following := (layer + 1) % self.layers) % 2 != layer % 2:
            self._load(following)

    def _load(self, layer: int) -> None:
        if (old := self._held[layer % 2]) != layer:
            self._held[layer % 2] = None  # in case it fails
            self.transport.begin(layer, layer % 2, old)
            self._held[layer % 2], self.loads = layer, self.loads + 1
