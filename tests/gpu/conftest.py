"""These tests run on a GPU if there is one, and otherwise under Triton's interpreter."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from kvboost.kernels import kernels_for
from tests.gpu.simulated import SimulatedDevice
from tests.tools import needs

HAS_CARD = torch.cuda.is_available()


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


def speed_up_the_interpreter(monkeypatch):
    """It runs one program at a time, and checks each integer operation for overflow in vain."""
    from triton.runtime.interpreter import interpreter_builder as builder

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
