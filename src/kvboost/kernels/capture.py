"""Captures CUDA graphs, so that a capture that fails leaves the process usable."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch


class GraphRecorder:
    """Captures graphs that share one memory pool, and so must not run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._memory = torch.cuda.graph_pool_handle()
        # Destroying any of them frees the stream's cuBLAS workspace, which the others have
        # recorded (pytorch#193402). So all of them live as long as the recorder.
        self._graphs: list[Any] = []

    def record(self, work: Callable[[], object]) -> Any:
        """Run `work` eagerly, and then capture it. Call this inside `collector_paused`."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            work()  # compiles, and makes whatever is made at first use
            if not self._graphs:
                with _host_waits_refused():  # a host wait would break the capture
                    work()
            self._stream.synchronize()
            try:
                return self._capture(work, self._memory)
            except Exception:
                # A failed capture leaves PyTorch's random generator unusable until one succeeds.
                with suppress(RuntimeError):
                    self._capture(lambda: torch.zeros(1, device=self._device), None)
                raise

    def _capture(self, work: Callable[[], object], memory: Any) -> Any:
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        with torch.inference_mode(False):  # it makes tensors that the whole process shares
            graph.capture_begin(memory, capture_error_mode="thread_local")
        try:
            work()
        except BaseException:
            with suppress(RuntimeError):  # its message would hide the cause
                graph.capture_end()
            raise
        graph.capture_end()
        return graph


@contextmanager
def collector_paused() -> Iterator[None]:
    """Collect garbage now and not during a capture, which freeing an old graph would break."""
    was_enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _host_waits_refused() -> Iterator[None]:
    """Make PyTorch raise instead of waiting for the device. That holds for every thread."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the feature is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)
