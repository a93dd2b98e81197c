import torch

from kvboost.cache import memory
from kvboost.cache.memory import default_budget


def test_the_default_budget_is_a_quarter_of_the_tightest_limit(monkeypatch):
    monkeypatch.setattr(memory, "memory_left", lambda: [8000, 4000])
    assert default_budget(torch.device("cpu")) == 1000
