import shutil
from contextlib import contextmanager
from functools import cache

import pytest
import torch

from kvboost.kernels.native import NativeKernels, variants
from tests.kernels.worker import ARM, ARM_COMPILER, EMULATOR, X86, Worker
from tests.tools import needs

WAYS = [(name, way) for name in variants() for way in ("built", "sanitized")]
WAYS += [] if "neon" in variants() else [("neon", "emulated")]
OTHERS = [(name, "emulated") for name in ARM | X86 if name not in {*variants(), "neon", "avx2"}]


@pytest.fixture(scope="session")
def worker_for(tmp_path_factory):
    return cache(lambda *how: Worker(*how, tmp_path_factory.mktemp("worker")))


@contextmanager
def running(variant, way, worker_for, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(NativeKernels, "threads", 2)
    if way == "built":
        yield NativeKernels(variant)
        return
    for tool in (ARM_COMPILER, EMULATOR) if way == "emulated" and variant in ARM else ("gcc",):
        needs(tool, shutil.which(tool))
    with worker_for(variant, way == "emulated").install(monkeypatch):
        yield NativeKernels(variant)


@pytest.fixture(params=WAYS, ids="-".join)
def native(request, worker_for, monkeypatch):
    """Yield each variant that this machine runs, as built and under sanitizers, and always NEON."""
    with running(*request.param, worker_for, monkeypatch) as kernels:
        yield kernels


@pytest.fixture(params=WAYS + OTHERS, ids="-".join)
def any_native(request, worker_for, monkeypatch):
    """Yield what `native` does, and under emulation every other variant's matrix products."""
    with running(*request.param, worker_for, monkeypatch) as kernels:
        yield kernels
