"""Streams offloaded layers through two buffers on the compute device."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import torch
from torch import Tensor

from kvboost.kernels import Matrix, aligned_size, place_contiguously
from kvboost.kernels.spill import SpillFile, page_in, page_out


class Transport(Protocol):
    """Holds the offloaded layers, and brings them into the two buffers."""

    def store(self, data: Tensor, buffer: int) -> Tensor:
        """Store the next layer's bytes, and return where they will be once loaded in `buffer`."""

    def prefetch(self, layer: int, buffer: int, old: int | None) -> None:
        """Start loading `layer` over `old`, all of whose work has already been queued."""

    def wait(self, buffer: int) -> None:
        """Make later work wait until the load into `buffer` has finished."""


class DiskTransport:
    """Streams from disk to RAM. A buffer is the layer's own mapping, so nothing is copied."""

    def __init__(self, folder: str | None) -> None:
        self.spill, self._thread = SpillFile(folder), ThreadPoolExecutor(1, "kvboost-weights")
        self._layers: list[Tensor] = []
        self._loading: dict[int, Future[None]] = {}

    def store(self, data: Tensor, buffer: int) -> Tensor:
        self._layers.append(self.spill.append(data))
        return self._layers[-1]

    def prefetch(self, layer: int, buffer: int, old: int | None) -> None:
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


class HostTransport:
    """Streams from host memory to a device: on CUDA, from pinned memory on a separate stream."""

    def __init__(self, device: torch.device, size: int) -> None:
        self._buffers = torch.empty(2, size, dtype=torch.uint8, device=device)
        self._stream: Any = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._layers: list[Tensor] = []
        self._copy_events: dict[int, Any] = {}

    def store(self, data: Tensor, buffer: int) -> Tensor:
        self._layers.append(data.pin_memory() if self._stream else data)
        return self._buffers[buffer, : len(data)]

    def prefetch(self, layer: int, buffer: int, old: int | None) -> None:
        data = self._layers[layer]
        if not self._stream:
            self._buffers[buffer, : len(data)] = data
            return
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            self._buffers[buffer, : len(data)].copy_(data, non_blocking=True)
        self._copy_events[buffer] = self._stream.record_event()

    def wait(self, buffer: int) -> None:
        if event := self._copy_events.pop(buffer, None):
            torch.cuda.current_stream(self._stream.device).wait_event(event)


def transport_for(device: torch.device, size: int, folder: str | None) -> Transport:
    return DiskTransport(folder) if device.type == "cpu" else HostTransport(device, size)


class Streamer:
    """Double-buffers the streamed layers.

    Layer `n` always uses buffer `n % 2`, so the addresses of its matrices never change.
    """

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.layers = self.loads = 0
        self._loaded: list[int | None] = [None, None]

    def add(self, matrices: Sequence[Matrix]) -> list[Matrix]:
        """Offload the next layer's matrices, and return them as views of their buffer."""
        data = torch.empty(aligned_size(matrices), dtype=torch.uint8, device="cpu")
        place_contiguously(matrices, data)
        self.layers += 1
        return place_contiguously(
            matrices, self.transport.store(data, (self.layers - 1) % 2), copy=False
        )

    def load_layer(self, layer: int) -> None:
        """Wait until `layer` is loaded, and prefetch the next one while it computes."""
        self._prefetch(layer)
        self.transport.wait(layer % 2)
        if (following := (layer + 1) % self.layers) % 2 != layer % 2:
            self._prefetch(following)

    def _prefetch(self, layer: int) -> None:
        if (old := self._loaded[layer % 2]) != layer:
            self._loaded[layer % 2] = None  # in case the prefetch fails
            self.transport.prefetch(layer, layer % 2, old)
            self._loaded[layer % 2], self.loads = layer, self.loads + 1
