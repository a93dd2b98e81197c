import shutil
from functools import cache

import pytest
import torch

from kvboost.kernels.native import NativeKernels, variants
from tests.kernels.worker import ARM_COMPILER, EMULATOR, Worker
from tests.tools import needs

WAYS = [(name, way) for name in variants() for way in ("built", "sanitized")]
WAYS += [] if "neon" in variants() else [("neon", "emulated")]


@pytest.fixture(scope="session")
def worker_for(tmp_path_factory):
    return cache(lambda *how: Worker(*how, tmp_path_factory.mktemp("worker")))


@pytest.fixture(params=WAYS, ids="-".join)
def native(request, worker_for, monkeypatch):
    """Yield each variant that this machine runs, as built and under sanitizers, and always NEON."""
    variant, way = request.param
    torch.manual_seed(0)
    monkeypatch.setattr(NativeKernels, "threads", 2)
    if way == "built":
        yield NativeKernels(variant)
        return
    for tool in (ARM_COMPILER, EMULATOR) if way == "emulated" else ("gcc",):
        needs(tool, shutil.which(tool))
    with worker_for(variant, way == "emulated").install(monkeypatch):
        yield NativeKernels(variant)
