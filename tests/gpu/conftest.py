"""These tests run on a GPU if there is one, and otherwise under Triton's interpreter."""

from importlib.util import find_spec

import pytest
import torch

from kvboost.kernels import kernels_for
from tests.tools import needs


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def triton(monkeypatch, device, _no_outside_options):
    needs("triton", find_spec("triton"))
    monkeypatch.setenv("KVBOOST_KERNELS", "triton")
    torch.manual_seed(0)
    return kernels_for(device, None)
