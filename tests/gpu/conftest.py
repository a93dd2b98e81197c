"""These tests run on a GPU if there is one, and otherwise under Triton's interpreter."""

from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from kvboost.kernels import kernels_for
from tests.gpu.simulated import SimulatedDevice
from tests.tools import needs

HAS_CARD = torch.cuda.is_available()
PATCHED_MODULES = set()  # those whose Triton functions the interpreter has been prepared for


@pytest.fixture
def device():
    return torch.device("cuda" if HAS_CARD else "cpu")


@pytest.fixture(autouse=True)
def triton(monkeypatch, device, _no_outside_options):
    needs("triton", find_spec("triton"))
    torch.manual_seed(0)
    with monkeypatch.context() as patch:
        patch.setenv("KVBOOST_KERNELS", "triton")
        kernels = kernels_for(device, None)
    if not HAS_CARD:
        speed_up_the_interpreter(monkeypatch)
    return kernels


def on_a_large_stack(function):
    """Wrap a function in a frame so large that CPython gives it a new, mostly empty stack chunk.

    Chunks are otherwise 16 KB, and each call across the end of one maps and unmaps memory. The
    interpreter makes millions of deep calls, and can spend half of its time on that.
    """

    def call(*arguments):
        return function(*arguments)

    call.__code__ = call.__code__.replace(co_stacksize=1 << 15)
    return call


def speed_up_the_interpreter(monkeypatch):
    """Spare Triton's interpreter work that changes no result.

    It checks each integer operation for overflow and ignores the outcome. It also patches all of
    `triton.language` at each call of a kernel or a device function, though once is enough in a
    process that compiles nothing. And it runs one program at a time, so splits gain nothing.
    """
    from triton.runtime import interpreter

    from kvboost.kernels.gpu import launch

    builder, patch_language = interpreter.interpreter_builder, interpreter._patch_lang

    def patch_language_once(function):
        if function.__module__ not in PATCHED_MODULES:
            PATCHED_MODULES.add(function.__module__)
            patch_language(function)
        return SimpleNamespace(restore=lambda: None)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_language_once)
    monkeypatch.setattr(launch, "run_kernel", on_a_large_stack(launch.run_kernel))
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr("kvboost.kernels.gpu.attention.MAX_SPLITS", 2)


@pytest.fixture
def simulated(monkeypatch):
    """A simulated CUDA device that only counts the Triton kernels, so that sizes can be real."""
    with SimulatedDevice(runs_kernels=False).installed(monkeypatch) as device:
        monkeypatch.setattr("kvboost.kernels.gpu.attention.MAX_SPLITS", 64)
        yield device


@pytest.fixture
def cuda(monkeypatch):
    """Provide a CUDA device: the real one, or a simulated one with a short warm-up."""
    if HAS_CARD:
        yield
        return
    monkeypatch.setattr("kvboost.kernels.gpu.attention.MAX_SPLITS", 1)
    monkeypatch.setattr("kvboost.model.runner.graphs.CHECKED_CONTEXT", 8)
    monkeypatch.setattr("kvboost.model.runner.gpu.WARM_UP_SHAPES", ())
    monkeypatch.setattr("kvboost.cache.store.fetch.STALL_TIMEOUT", 600)
    with SimulatedDevice().installed(monkeypatch):
        yield


@pytest.fixture
def only_graphs(monkeypatch):
    """A function that names the rows of the graphs to capture. By default there are none."""

    def choose(decode=(), prefill=()):
        monkeypatch.setattr("kvboost.model.runner.graphs.DECODE_ROWS", decode)
        monkeypatch.setattr("kvboost.model.runner.graphs.PREFILL_ROWS", prefill)

    choose()
    return choose


@pytest.fixture
def always_moves(monkeypatch):
    """Leave out the measured costs, by which a tiny model would never gain from moving text."""
    monkeypatch.setattr("kvboost.model.runner.gpu.GPURunner._measure", lambda *_: None)
