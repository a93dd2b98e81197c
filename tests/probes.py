"""Probes each kind of model once, for the tests that make many engines and are not about loading.

The probe runs on dummy weights, so its result follows from the model's class and config.
"""

from copy import deepcopy

import pytest

from kvboost.model import factory
from kvboost.model.probe.probe import probe

_specs = {}


@pytest.fixture(autouse=True)
def probe_once(monkeypatch):
    def remembered(model, tiled=None):
        if tiled:
            return probe(model, tiled)
        key = type(model), model.dtype, model.config.to_json_string(use_diff=False)
        if key not in _specs:
            _specs[key] = probe(model)
        return deepcopy(_specs[key])  # since an engine fills its RoPE tables

    monkeypatch.setattr(factory, "probe", remembered)
