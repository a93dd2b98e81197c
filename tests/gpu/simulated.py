"""A simulated GPU, on which the real code for CUDA or MPS runs with no card.

Its tensors are in host memory, and their storages are tagged. It refuses what a device would: mixed
devices, NumPy views of device memory, and a host wait or a copy during a CUDA graph's capture. New
memory, and a download that nobody has waited for, hold NaN. It counts launches and host waits. An
operation of PyTorch is one launch, though a few take several kernels on a card.
"""

import gc
import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

EMPTY = {"empty", "empty_like", "new_empty", "empty_strided"}
FROM_HOST_DATA = {"tensor", "as_tensor", "new_tensor"}
WAITS = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"),
    *("nonzero", "argwhere", "unique", "unique_consecutive", "bincount", "masked_select"),
}
MEMORY = 1 << 30


def tensors_in(x):
    if isinstance(x, Tensor):
        return [x]
    return [each for part in x for each in tensors_in(part)] if isinstance(x, list | tuple) else []


def tag_of(x):
    return getattr(x.untyped_storage(), "tag", None)


def tagged(x, tag):
    x.untyped_storage().tag = tag
    return x


class SimulatedDevice(TorchFunctionMode):
    """With `runs_kernels` off, Triton kernels are only counted, and new memory holds zeros."""

    def __init__(self, kind="cuda", runs_kernels=True):
        super().__init__()
        self.device, self.runs_kernels = torch.device(kind, 0), runs_kernels
        self.launches, self.waits, self.downloaded, self.pinned_sizes = [], [], 0, []
        # The clock of CUDA events. A launch takes the longer of these two costs.
        self.seconds, self.launch_seconds, self.value_seconds = 0.0, 1e-5, 1e-8
        self.on_launch = self.on_triton_launch = lambda *_: None
        self._local, self._sync_debug_mode = threading.local(), 0

    def reset(self):
        self.launches, self.waits, self.downloaded = [], [], 0

    @contextmanager
    def installed(self, monkeypatch):
        from kvboost.kernels.gpu import launch

        self.run_kernel, run_thread = launch.run_kernel, threading.Thread.run

        def run_on_device(thread):  # a mode holds only in the thread that entered it
            with self:
                run_thread(thread)

        monkeypatch.setattr(threading.Thread, "run", run_on_device)
        monkeypatch.setattr(launch, "run_kernel", self._launch_triton)
        monkeypatch.setattr(Tensor, "record_stream", lambda *_: None)
        if self.device.type == "mps":
            monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
            monkeypatch.setattr(torch.mps, "synchronize", lambda: self._wait("synchronize"))
        else:
            for name, value in self._cuda_functions().items():
                monkeypatch.setattr(torch.cuda, name, value)
        with self:
            yield self

    def _cuda_functions(self):
        def stream(*_):
            return SimpleNamespace(
                device=self.device,
                synchronize=lambda: self._wait("synchronize"),
                wait_stream=lambda _: None,
                wait_event=lambda _: None,
                record_event=object,
            )

        return {
            **dict.fromkeys(["Stream", "current_stream", "default_stream"], stream),
            **dict.fromkeys(["device", "stream"], lambda _: nullcontext()),
            "device_count": lambda: 1,
            "get_sync_debug_mode": lambda: self._sync_debug_mode,
            "set_sync_debug_mode": lambda mode: setattr(self, "_sync_debug_mode", mode),
            "get_device_capability": lambda _: (9, 0),
            "get_device_name": lambda _: "Simulated",
            "mem_get_info": lambda _: (MEMORY, MEMORY),
            "graph_pool_handle": object,
            "CUDAGraph": lambda: Graph(self),
            "Event": lambda enable_timing: Event(self),
        }

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if name in ("__get__", "__set__"):
            return self._attribute(function, args)
        if name in ("to", "cpu", "cuda"):
            return self._to(name, args, kwargs)
        if name == "pin_memory":
            return args[0] if tag_of(args[0]) == "pinned" else self._pinned(args[0].clone())
        if name in ("_parse_to", "_has_compatible_shallow_copy_type"):
            return function(*args, **kwargs)
        tensors = tensors_in((*args, *kwargs.values()))
        is_on_device = any(tag_of(x) == "device" for x in tensors)
        if (asked := kwargs.get("device")) is not None and torch.device(asked).type != "meta":
            is_on_device, kwargs["device"] = torch.device(asked).type == self.device.type, "cpu"
        if kwargs.pop("pin_memory", False):
            return self._pinned(function(*args, **kwargs))
        if not is_on_device:
            return function(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert a device tensor to numpy")
        self._check_devices(name, args, kwargs, tensors)
        return self._run(name, function, args, kwargs, tensors)

    def _attribute(self, function, args):
        name, kind = getattr(function.__self__, "__name__", ""), self.device.type
        if name in ("device", "is_cpu", "is_cuda", "is_mps") and tag_of(args[0]) == "device":
            return self.device if name == "device" else name == f"is_{kind}"
        return function(*args)

    def _to(self, name, args, kwargs):
        x, copies = args[0], kwargs.pop("copy", False)
        if name == "to" and len(args) > 1 and isinstance(like := args[1], Tensor):
            device, dtype, is_async = (
                self.device if tag_of(like) == "device" else "cpu",
                like.dtype,
                False,
            )
        elif name == "to":
            device, dtype, is_async, _ = torch._C._nn._parse_to(*args[1:], **kwargs)
        else:
            device, dtype, is_async = name, None, False
        was_on_device = tag_of(x) == "device"
        is_on_device = torch.device(device).type == self.device.type if device else was_on_device
        if is_on_device == was_on_device:
            options = {"dtype": dtype or x.dtype, "copy": copies}
            if is_on_device:
                return self._run("to", Tensor.to, (x,), options, [x])
            return x.to(device, **options)
        out = x.to(dtype or x.dtype, copy=True)
        self._copy(x, is_on_device, is_async)
        if is_on_device:
            return tagged(out, "device")
        if is_async:
            self._downloads.append((self._pinned(out), out.clone()))
            out.fill_(torch.nan if out.is_floating_point() else 1)
        return out

    def _copy(self, source, is_upload, is_async):
        if self._capturing is not None:
            raise RuntimeError("a copy between the host and the device during a capture")
        self.downloaded += 0 if is_upload else source.nbytes
        self._count("copy", [source])
        if not is_async or (is_upload and tag_of(source) != "pinned"):
            self._wait("copy")

    def _check_devices(self, name, args, kwargs, tensors):
        on_host = [x for x in tensors if tag_of(x) != "device" and x.ndim]
        if name == "copy_" and on_host:
            self._copy(args[1], tag_of(args[0]) == "device", kwargs.get("non_blocking", False))
        elif name in ("__getitem__", "__setitem__") and tag_of(args[0]) == "device":
            parts = args[1] if isinstance(args[1], tuple) else args[1:2]
            is_mask = any(isinstance(x, Tensor) and x.dtype == torch.bool for x in parts)
            if on_host or is_mask or any(isinstance(x, list | np.ndarray) for x in parts):
                self._wait(name)
        elif on_host and name not in EMPTY and not name.endswith("_like"):
            raise RuntimeError(f"{name} expected all tensors to be on the same device")
        elif name in WAITS or name in FROM_HOST_DATA:
            self._wait(name)

    def _run(self, name, function, args, kwargs, tensors):
        result = function(*args, **kwargs)
        inputs = {x.untyped_storage() for x in tensors}
        outputs = tensors_in(result)
        new = [tagged(x, "device") for x in outputs if x.untyped_storage() not in inputs]
        is_in_place = (name.endswith("_") and not name.endswith("__")) or name == "__setitem__"
        is_in_place |= name.startswith("__i") and name not in WAITS | {"__iter__", "__invert__"}
        if name in EMPTY:
            self._record(lambda: self._poison(result))
            self._poison(result)
        elif (new or is_in_place) and not (name == "copy_" and len({*map(tag_of, args[:2])}) > 1):

            def again():
                fresh = tensors_in(function(*args, **kwargs))
                for old, value in zip(outputs, fresh, strict=True) if new else ():
                    old.copy_(value)

            self._record(again)
            self._count(name, new or tensors[-1:])
        return result

    def _launch_triton(self, kernel, grid, arguments, options):
        with torch._C.DisableTorchFunction():
            tensors = [x for x in arguments if isinstance(x, Tensor)]
            if any(tag_of(x) != "device" for x in tensors):
                raise ValueError(f"{kernel.__name__} cannot read a tensor of the host")

            def run():
                if self.runs_kernels:
                    self.run_kernel(kernel, grid, arguments, options)

            self.on_triton_launch(kernel, grid, arguments, options)
            self._count(kernel.__name__, [])
            self._record(run)
            if self._capturing is None:
                run()

    def _poison(self, x):
        x.fill_(torch.nan if x.is_floating_point() and self.runs_kernels else 0)

    def _pinned(self, x):
        self.pinned_sizes.append(x.nbytes)
        return tagged(x, "pinned")

    def _count(self, name, outputs):
        if outputs and not any(x.numel() for x in outputs):
            return
        seconds = self.value_seconds * sum(x.numel() for x in outputs)
        if self._capturing is None:
            self.on_launch(name)
            self.launches.append(name)
            self.seconds += max(self.launch_seconds, seconds)
        else:
            self._capturing.kernels.append(name)
            self._capturing.seconds += seconds

    def _record(self, operation):
        if self._capturing is not None:
            self._capturing.operations.append(operation)

    def _wait(self, name):
        if self._capturing is not None:
            raise RuntimeError(f"{name} is not permitted when a stream is capturing")
        if self._sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        self.waits.append(name)
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            while self._downloads:
                Tensor.copy_(*self._downloads.pop())

    @property
    def _downloads(self):
        return vars(self._local).setdefault("downloads", [])

    @property
    def _capturing(self):
        return vars(self._local).get("graph")


class Graph:
    """Like a CUDA graph, it repeats operations on the same memory, and runs no other Python."""

    def __init__(self, device):
        self._device, self.operations, self.kernels, self.seconds = device, [], [], 0.0

    def capture_begin(self, pool, capture_error_mode):
        assert not gc.isenabled(), "collecting an old graph would invalidate this capture"
        self._device._local.graph = self

    def capture_end(self):
        self._device._local.graph = None

    def replay(self):
        self._device.launches.append("graph")
        self._device.seconds += self._device.launch_seconds + self.seconds
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            for operation in self.operations:
                operation()


class Event:
    def __init__(self, device):
        self._device = device

    def record(self, stream):
        self.seconds = self._device.seconds

    def synchronize(self):
        self._device._wait("synchronize")

    def elapsed_time(self, end):
        return 1000 * (end.seconds - self.seconds)
