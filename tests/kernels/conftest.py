import os
import shutil
from contextlib import ExitStack, closing
from functools import cache

import pytest
import torch

from kvboost.kernels.native import NativeKernels, variants
from tests.kernels.worker import ARM, ARM_COMPILER, EMULATOR, X86, Worker
from tests.tools import needs

# Three threads divide most work unevenly. And on two cores OpenMP does not spin while they wait.
THREADS = 3
WAYS = [(name, way) for name in variants() for way in ("built", "sanitized")]
WAYS += [] if "neon" in variants() else [("neon", "emulated")]
OTHERS = [(name, "emulated") for name in ARM | X86 if name not in {*variants(), "neon", "avx2"}]


@pytest.fixture(scope="session")
def worker_for(tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:  # the processes of one run share their builds
        folder = folder.parent
    with ExitStack() as stack:
        yield cache(lambda *how: stack.enter_context(closing(Worker(*how, folder))))


def kernels_of(variant, way, worker_for, monkeypatch):
    """Return a variant's kernels, on THREADS threads however many torch has."""
    torch.manual_seed(0)
    monkeypatch.setattr(NativeKernels, "threads", THREADS)
    if way != "built":
        for tool in (ARM_COMPILER, EMULATOR) if way == "emulated" and variant in ARM else ("gcc",):
            needs(tool, shutil.which(tool))
        worker_for(variant, way == "emulated").install(monkeypatch)
    return NativeKernels(variant)


@pytest.fixture(params=WAYS, ids="-".join)
def native(request, worker_for, monkeypatch):
    """Each variant that this machine runs, as built and under sanitizers, and always NEON."""
    return kernels_of(*request.param, worker_for, monkeypatch)


@pytest.fixture(params=WAYS + OTHERS, ids="-".join)
def any_native(request, worker_for, monkeypatch):
    """The same as `native`, and under emulation every other variant's matrix products."""
    return kernels_of(*request.param, worker_for, monkeypatch)
